"""`oarlock.Corpus.v1`: spaCy's corpus reader, over Parquet in place of `.spacy` files."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path

from spacy.language import Language
from spacy.tokens import Doc
from spacy.training import Corpus as DocBinCorpus
from spacy.training import Example

from oarlock.corpus.docs import to_doc
from oarlock.corpus.manifest import Corpus
from oarlock.corpus.schema import Row
from oarlock.errors import InputError
from oarlock.storage.location import Location


def examples_of(
    nlp: Language, docs: Iterable[Doc], gold_preproc: bool = False, max_length: int = 0
) -> Iterator[Example]:
    """Pair each gold Doc with the Doc to predict on, by spaCy's own rules."""
    rules = DocBinCorpus("", max_length=max_length)
    make = rules.make_examples_gold_preproc if gold_preproc else rules.make_examples
    return make(nlp, docs)


def create_reader(
    path: Path | str | None,
    gold_preproc: bool = False,
    max_length: int = 0,
    limit: int = 0,
    augmenter: Callable | None = None,
) -> Callable[[Language], Iterable[Example]]:
    """Return a reader of the corpus at `path`, with the options of `spacy.Corpus.v1`."""
    if path is None:
        raise InputError("The corpus has no path. Set --paths.train and --paths.dev.")

    def rows() -> Iterator[Row]:
        return Corpus.open(Location.of(path)).rows()

    return reader_of_rows(rows, gold_preproc, max_length, limit, augmenter)


def reader_of_rows(
    rows: Callable[[], Iterable[Row]],
    gold_preproc: bool = False,
    max_length: int = 0,
    limit: int = 0,
    augmenter: Callable | None = None,
) -> Callable[[Language], Iterable[Example]]:
    """Return a reader that makes Examples of `rows()`, which it calls anew for each pass."""

    def read(nlp: Language) -> Iterator[Example]:
        wanted = islice(rows(), limit if limit >= 1 else None)
        docs = (to_doc(nlp.vocab, row) for row in wanted)
        for example in examples_of(nlp, docs, gold_preproc, max_length):
            if augmenter:
                yield from augmenter(nlp, example)
            else:
                yield example

    return read
