"""Rows as one `.spacy` file, in bounded memory. spaCy's `DocBin` would hold them all."""

import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import islice
from tempfile import TemporaryFile
from typing import IO, Any

import numpy
import srsly
from spacy.attrs import NORM
from spacy.tokens import DocBin
from spacy.vocab import Vocab

from oarlock.corpus.docs import to_doc
from oarlock.corpus.schema import Row
from oarlock.errors import InputError

BATCH_DOCS = 100
MOST_STRINGS = 50_000
"""A vocabulary of this many strings is replaced. A word that comes again is then stored again."""
_BYTES = ("tokens", "spaces", "lengths")
_LISTS = ("strings", "cats", "flags", "span_groups", "user_data")
_EMPTY_MAP = b"\x80"
_MAP, _BIN, _ARRAY = b"\xdf", b"\xc6", b"\xdd"
"""msgpack's marks, each followed by a size in four bytes."""


def write_docbin(rows: Iterable[Row], stream: IO[bytes]) -> None:
    """Write the rows to the stream as a `.spacy` file.

    The file is one msgpack map. Each of its values waits in a temporary file of its own.
    """
    empty = DocBin()
    sizes = dict.fromkeys([*_BYTES, *_LISTS], 0)
    with ExitStack() as stack:
        spools = {name: stack.enter_context(TemporaryFile()) for name in sizes}
        for name, value in _fields(iter(rows), empty.attrs):
            sizes[name] += len(value)
            if sizes[name] >= 1 << 32:
                raise InputError(
                    "A .spacy file holds at most 4 GB of tokens. Export .jsonl, or less."
                )
            spools[name].write(value if name in _BYTES else _items(value))
        deflating = zlib.compressobj()
        head = _items(["version", empty.version, "attrs", empty.attrs])
        stream.write(deflating.compress(_MAP + (len(sizes) + 2).to_bytes(4) + head))
        for name, spool in spools.items():
            mark = _BIN if name in _BYTES else _ARRAY
            stream.write(deflating.compress(_items([name]) + mark + sizes[name].to_bytes(4)))
            spool.seek(0)
            while data := spool.read(1 << 20):
                stream.write(deflating.compress(data))
        stream.write(deflating.flush())


def _items(values: list[Any]) -> bytes:
    """Return the values packed one after another, which is a msgpack array without its header."""
    if len(values) < 16:
        header_bytes = 1
    elif len(values) < 1 << 16:
        header_bytes = 3
    else:
        header_bytes = 5
    return srsly.msgpack_dumps(values)[header_bytes:]


def _fields(rows: Iterator[Row], attrs: list[Any]) -> Iterator[tuple[str, Any]]:
    """Yield each field's name with the next portion of its value, a batch of rows at a time."""
    while batch := list(islice(rows, BATCH_DOCS)):
        # A row without norms means the words in lower case.
        vocab = Vocab(lex_attr_getters={NORM: str.lower})
        no_spans = to_doc(vocab, {"words": []}).spans.to_bytes()
        while batch:
            docs = [to_doc(vocab, row) for row in batch]
            yield "tokens", b"".join(doc.to_array(attrs).tobytes() for doc in docs)
            yield "spaces", b"".join(doc.to_array("SPACY").astype(bool).tobytes() for doc in docs)
            yield "lengths", numpy.array(list(map(len, docs)), "int32").tobytes()
            yield "cats", [doc.cats for doc in docs]
            yield "flags", [{"has_unknown_spaces": doc.has_unknown_spaces} for doc in docs]
            yield "span_groups", [doc.spans.to_bytes() if doc.spans else no_spans for doc in docs]
            yield "user_data", [row.get("user_data") or _EMPTY_MAP for row in batch]
            if len(vocab.strings) >= MOST_STRINGS:
                break
            batch = list(islice(rows, BATCH_DOCS))
        yield "strings", list(vocab.strings)
