"""What a solver sees of a text: its words in lower case, their character n-grams, and word pairs.

Every feature is linear in the counts of the words and pairs, which are called keys here. So the
weights of a word's n-grams can be folded into the word's own, and spaCy need count nothing else.
"""

from dataclasses import dataclass
from typing import Any

import numpy
from scipy import sparse
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.utils.extmath import row_norms
from spacy.strings import StringStore
from thinc.api import NumpyOps

CHARACTERS = (2, 4)
FEW_TEXTS = 5000
"""With fewer texts, n-grams weigh twice as much, because few words are met often."""
MOST_COUNTS = 10_000_000
"""The n-grams of texts with more words and pairs would take gigabytes, and are left out."""
LONGEST_WORD = 40
"""The n-grams of a word are taken from this many of its first characters."""


@dataclass(frozen=True)
class Settings:
    """One way to fit a classifier."""

    strength: float
    """The solver's C."""
    has_pairs: bool = True
    has_idf: bool = True
    is_normalised: bool = True
    is_balanced: bool = True
    punctuation: float = 0.2
    """The weight of a token that has no letter or digit."""

    def __str__(self) -> str:
        changes = {
            "no IDF": not self.has_idf,
            "no word pairs": not self.has_pairs,
            "a bias in place of normalised counts": not self.is_normalised,
            "common classes weighing more": not self.is_balanced,
            "punctuation weighing as words": self.punctuation == 1,
        }
        return ", ".join([f"C = {self.strength:g}", *filter(changes.__getitem__, changes)])


class Counts:
    """How often each text has each key. The words' columns come first, and then the pairs'."""

    def __init__(self, texts: list[numpy.ndarray], strings: StringStore, has_pairs: bool) -> None:
        """Each text is the hashes of its words in lower case."""
        ops = NumpyOps()
        kinds = [texts, [ops.ngrams(2, text) for text in texts]] if has_pairs else [texts]
        keys, blocks = zip(*map(_counted, kinds), strict=True)
        self.keys = numpy.concatenate(keys)
        self.matrix = sparse.hstack(blocks, "csr")
        self.words = len(keys[0])
        spellings = [strings[key][:LONGEST_WORD] for key in keys[0].tolist()]
        self._is_punctuation = numpy.array([not any(map(str.isalnum, one)) for one in spellings])
        cutter = CountVectorizer(analyzer="char_wb", ngram_range=CHARACTERS, dtype=numpy.float32)
        self._ngrams = cutter.fit_transform(spellings)

    def features_of_keys(self, rows: numpy.ndarray, settings: Settings, most_keys: int) -> Any:
        """Return a sparse row of features for each key, as the texts of these rows suggest.

        A key has none if those texts lack it, or if it is not among the commonest `most_keys`.
        """
        counts = self.matrix[rows]
        texts_with_key = counts.getnnz(axis=0)
        is_pair = numpy.arange(len(self.keys)) >= self.words
        scale = numpy.ones(len(self.keys), "float32")
        scale[: self.words][self._is_punctuation] = settings.punctuation
        scale[(texts_with_key == 0) | (is_pair & (not settings.has_pairs))] = 0
        by_use = numpy.lexsort((is_pair, -texts_with_key * (scale > 0)))
        scale[by_use[most_keys:]] = 0
        keys = sparse.diags(scale, format="csc")
        words, pairs = keys[:, : self.words], keys[:, self.words :]
        kinds = [_weighed(counts, kind, settings.has_idf) for kind in (words, pairs)]
        if counts.nnz < MOST_COUNTS:
            ngrams = _weighed(counts, words @ self._ngrams, settings.has_idf)
            kinds.insert(1, 2 * ngrams if len(rows) < FEW_TEXTS else ngrams)
        return sparse.hstack(kinds, "csr")


def typical_length(features: Any) -> float:
    """Return the median length of the rows that have any feature, or 1 if none has."""
    lengths = row_norms(features)
    return float(numpy.median(lengths[lengths > 0])) if lengths.any() else 1.0


def _counted(texts: list[Any]) -> tuple[numpy.ndarray, Any]:
    keys, columns = numpy.unique(numpy.concatenate(texts), return_inverse=True)
    rows = numpy.repeat(numpy.arange(len(texts)), list(map(len, texts)))
    entries = numpy.ones(len(rows), "float32"), (rows, columns)
    return keys, sparse.csr_matrix(entries, (len(texts), len(keys)))


def _weighed(counts: Any, of_keys: Any, has_idf: bool) -> Any:
    """Return the features that are in use, scaled so that a typical text's have length 1."""
    of_keys = of_keys.tocsr()
    of_keys.eliminate_zeros()
    of_keys = of_keys[:, numpy.unique(of_keys.indices)]
    features = counts @ of_keys
    if has_idf:
        idf = numpy.log((1 + counts.shape[0]) / (1 + features.getnnz(axis=0))) + 1
        rarity = sparse.diags(idf.astype("float32"), shape=(len(idf), len(idf)))
        features, of_keys = features @ rarity, of_keys @ rarity
    return of_keys / typical_length(features)
