"""Static vectors that say what a word's character n-grams suggest, fitted on the training data.

spaCy's embedding sees only a word's first letter and its last three. A ridge regression predicts,
from all its n-grams, which labels a word gets. Its weights are a table in spaCy's floret mode, so
the model gives any word its vector without Oarlock.
"""

from dataclasses import dataclass
from typing import Any

import numpy
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, cg
from spacy.attrs import LOWER
from spacy.language import Language
from spacy.strings import get_string_id
from spacy.vectors import Vectors  # type: ignore[import-not-found]
from thinc.api import Config, get_current_ops

from oarlock.corpus.manifest import Corpus
from oarlock.patches.hiding import HeldOutVectors
from oarlock.patches.internals import floret_rows

MOST_TOKENS = 1_000_000
SHORTEST, LONGEST = 3, 5
"""The lengths of the n-grams."""
LABEL_COLUMNS = ("ents", "pos", "tags")
ROWS_PER_WORD, MOST_WIDTH, MOST_BYTES = 8, 16, 4 << 20
PENALTY = 0.05
FOLDS = 4
STEPS = 15


def with_static_vectors(config: Config) -> Config:
    """Return a copy of a config, in which the shared tok2vec reads static vectors."""
    changed = config.copy()
    changed["components"]["tok2vec"]["model"]["embed"]["include_static_vectors"] = True
    return changed


@dataclass(frozen=True)
class SpellingVectors:
    """A fitted table, and what training needs to treat a word as if it had not been fitted."""

    table: numpy.ndarray
    held_out: HeldOutVectors

    @classmethod
    def fit(cls, corpus: Corpus, limit: int = 0) -> "SpellingVectors":
        """Fit a table on the first documents of a corpus. Each distinct word counts once."""
        words, targets = _targets(_first_documents(corpus, limit))
        size = min(ROWS_PER_WORD * len(words), MOST_BYTES // targets[0].nbytes)
        ngrams = _ngram_matrix(words, _floret(numpy.zeros((size, 1), "float32")))
        table = _ridge(ngrams, targets)
        fitted = ngrams @ table
        keys = numpy.array([get_string_id(word) for word in words], "uint64")
        unfitted = numpy.empty_like(fitted)
        for fold in range(FOLDS):
            is_out = keys % FOLDS == fold
            unfitted[is_out] = ngrams[is_out] @ _ridge(ngrams[~is_out], targets[~is_out])
        spread = fitted.std(axis=0) + 1e-3
        return cls(table / spread, HeldOutVectors.of(keys, fitted / spread, unfitted / spread))

    def give_to(self, nlp: Language) -> None:
        """Make the table the vectors of a pipeline that is about to be initialised."""
        nlp.vocab.vectors = _floret(self.table)
        nlp.vocab.vectors.to_ops(get_current_ops())


def _floret(table: numpy.ndarray) -> Any:
    sizes = {"minn": SHORTEST, "maxn": LONGEST, "hash_count": 1}
    return Vectors(data=table, name="spelling", mode="floret", attr=LOWER, **sizes)


def _first_documents(corpus: Corpus, limit: int) -> pa.Table:
    """Return the documents that have the first `MOST_TOKENS` tokens, and no more than a limit."""
    tables, tokens = [], 0
    for table in corpus.tables(["words", *LABEL_COLUMNS], 0, limit or corpus.docs):
        ends = tokens + pc.list_value_length(table["words"]).to_numpy().cumsum()
        tables.append(table.slice(0, ends.searchsorted(MOST_TOKENS) + 1))
        if (tokens := ends.max(initial=tokens)) >= MOST_TOKENS:
            break
    return pa.concat_tables(tables)


def _targets(table: pa.Table) -> tuple[list[str], numpy.ndarray]:
    """Return the distinct words in lower case, and for each what is to be predicted of it."""
    tokens = pc.list_flatten(table["words"]).combine_chunks().dictionary_encode()
    lowered = [word.lower() for word in tokens.dictionary.to_pylist()]
    distinct = pa.array(lowered).dictionary_encode()
    words = distinct.dictionary.to_pylist()
    numbers = distinct.indices.to_numpy()[tokens.indices.to_numpy()]
    rows = pc.list_parent_indices(table["words"]).to_numpy()
    shares = []
    for column in LABEL_COLUMNS:
        labels = pc.list_flatten(table[column]).combine_chunks()
        if column == "ents":
            labels = pc.utf8_slice_codeunits(labels, len("B-"))
        annotated = numbers[table[column].is_valid().to_numpy()[rows]]
        shares.append(_shares(annotated, labels, len(words)))
    return words, _principal(sparse.hstack(shares, "csr"))


def _shares(words: numpy.ndarray, labels: pa.Array, count: int) -> Any:
    """Return for each of `count` words the share of its annotated tokens that have each label."""
    words = words[labels.is_valid().to_numpy(zero_copy_only=False)]
    known = labels.drop_null().dictionary_encode()
    weights = 1 / numpy.bincount(words, minlength=count)[words]
    shape = count, len(known.dictionary)
    return sparse.csr_array((weights, (words, known.indices.to_numpy())), shape)


def _principal(shares: Any) -> numpy.ndarray:
    """Return the centred shares, or if there are many labels, their principal components."""
    mean = shares.mean(axis=0)
    axes = numpy.eye(len(mean), max(len(mean), 1))
    if len(mean) > MOST_WIDTH:
        covariance = (shares.T @ shares).toarray() / shares.shape[0] - numpy.outer(mean, mean)
        axes = numpy.linalg.eigh(covariance)[1][:, -MOST_WIDTH:]
        # An axis has either sign, and ranks on other kinds of CPU must choose the same.
        axes *= numpy.sign(axes[abs(axes).argmax(axis=0), range(MOST_WIDTH)])
    return (shares @ axes - mean @ axes).astype("float32")


def _ngram_matrix(words: list[str], vectors: Any) -> Any:
    """Return the matrix whose product with a floret table is the words' vectors."""
    rows = [floret_rows(vectors, word) for word in words]
    lengths = numpy.array(list(map(len, rows)))
    weights = numpy.repeat(1 / lengths, lengths).astype("float32")
    starts = numpy.concatenate([[0], lengths.cumsum()])
    return sparse.csr_array((weights, numpy.concatenate(rows), starts), (len(words), len(vectors)))


def _ridge(ngrams: Any, targets: numpy.ndarray) -> numpy.ndarray:
    """Return the table that best predicts the targets, by conjugate gradients on the dual."""

    def product(flat: numpy.ndarray) -> numpy.ndarray:
        by_word = flat.reshape(targets.shape)
        return (ngrams @ (ngrams.T @ by_word) + PENALTY * by_word).ravel()

    system = LinearOperator((targets.size, targets.size), product, dtype="float32")
    by_word, _ = cg(system, targets.ravel(), maxiter=STEPS)
    return ngrams.T @ by_word.reshape(targets.shape)
