"""spaCy's own `.spacy` files."""

from collections.abc import Iterator
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from oarlock.errors import InputError, describe, machine_fault
from oarlock.formats.record import Entry, Layout, ReadOptions, Record
from oarlock.formats.sources import Source
from oarlock.formats.view import View

if TYPE_CHECKING:
    from spacy.tokens import DocBin
    from spacy.vocab import Vocab

ENTRY = Entry.ROW
OPTIONS = ()
MAGIC = b"\x78\x9c"
BLOCK_DOCS = 500


@lru_cache(maxsize=1)
def _load(source: Source) -> tuple["DocBin", "Vocab"]:
    """Return the file's documents and their vocabulary.

    The file is one compressed block, so the result is kept for the file's next partition.
    """
    from spacy.tokens import DocBin
    from spacy.vocab import Vocab

    with source.open() as stream:
        docs = DocBin(store_user_data=True).from_bytes(stream.read())
    vocab = Vocab()
    for string in docs.strings:
        vocab.strings.add(string)
    docs.strings = set()
    return docs, vocab


def _some(whole: "DocBin", start: int, stop: int) -> "DocBin":
    # `copy` is avoided, because spaCy has made it serialise all documents.
    part = object.__new__(type(whole))
    vars(part).update(vars(whole))
    for name in ("tokens", "spaces", "cats", "span_groups", "user_data", "flags"):
        setattr(part, name, getattr(whole, name)[start:stop])
    return part


def settle(source: Source, layout: Layout, options: ReadOptions) -> Layout:
    """Return the layout as it is, since a `.spacy` file leaves nothing to decide."""
    return layout


def scan(view: View) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each document in the view as a row. A document's number stands in for its line."""
    from oarlock.corpus.docs import to_row
    from oarlock.formats.docbin_arrays import plain_rows

    try:
        whole, vocab = _load(view.source)
        wanted = view.rows(len(whole))
        for start in range(wanted.start, wanted.stop, BLOCK_DOCS):
            block = _some(whole, start, min(start + BLOCK_DOCS, wanted.stop))
            for number, row in enumerate(plain_rows(block, vocab.strings), start):
                yield number + 1, row or to_row(*_some(whole, number, number + 1).get_docs(vocab))
    except InputError:
        raise
    except Exception as error:
        raise machine_fault(error) or InputError(
            f"{view.source} is not a whole .spacy file ({describe(error)[:200]}). Save it again."
        ) from None


def parse(raw: dict[str, Any], layout: Layout) -> Record:
    """Return a document's row as a record."""
    return Record(text=raw["text"], row=raw)
