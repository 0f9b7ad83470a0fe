"""What a partition writes: its rows, a key for each row, and its problems."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy
import orjson
import pyarrow as pa

from oarlock.corpus.schema import ANNOTATIONS, SCHEMA, Row, hash_of, to_batch
from oarlock.formats.record import Rejected
from oarlock.preprocess.edits import label_count
from oarlock.runtime.journal import damage_in
from oarlock.storage.location import Location

PIECE_SCHEMA = SCHEMA.append(pa.field("only_positive", pa.bool_()))
"""A row with `only_positive` and no `cats` has no labels, of whichever kind the corpus has."""
KEY = numpy.dtype([("text", "<u8"), ("annotation", "<u8"), ("labels", "<i4"), ("line", "<i8")])
CONVERTED_CHARACTERS = 20_000
"""Rows go to Arrow in small batches, while they are still in the processor's cache."""
WRITTEN_BYTES = 4 << 20
"""They are written in large ones, because compressing a column has a fixed cost."""
_HASHED = ("words", "spaces", "heads", "ent_kb_ids", "only_positive", *ANNOTATIONS)
_HASHED_IF_PRESENT = ("user_data", "norms", "ent_ids")
"""Most corpora have none of these, and keep the fingerprint that the first release gave them."""
LABEL_BITS = 32
"""The high half of a key's `annotation` hashes the labels alone, so that it shows conflicts."""
OBJECTS_BETWEEN_COLLECTIONS = 50_000


def key_of(row: Row) -> tuple[int, int, int]:
    """Return the hash of a row's text, the hash of its annotation, and its number of labels.

    The number is -1 if it is not annotated. A row that Arrow could not store is rejected here.
    """
    try:
        annotation = _hash(row, _HASHED)
        if any(map(row.get, _HASHED_IF_PRESENT)):
            annotation ^= _hash(row, _HASHED_IF_PRESENT) >> LABEL_BITS
        text = hash_of(row["text"].encode())
        ((row.get("id") or "") + (row.get("source_text") or "")).encode()
    except (TypeError, UnicodeError):
        detail = "a label or id is not valid in the file's encoding. Check --encoding"
        raise Rejected("bad-encoding", detail) from None
    is_annotated = any(row.get(kind) is not None for kind in ANNOTATIONS)
    return text, annotation, label_count(row) if is_annotated else -1


def _hash(row: Row, columns: tuple[str, ...]) -> int:
    return hash_of(orjson.dumps(list(map(row.get, columns)), default=bytes.hex))


class PieceWriter:
    """The writer of one piece. It streams the rows, and collects their keys and the problems."""

    def __init__(self, name: str, writer: pa.RecordBatchFileWriter) -> None:
        self.name = name
        self.keys: list[tuple[int, int, int, int]] = []
        self.problems: list[dict[str, Any]] = []
        self._writer = writer
        self._rows: list[Row] = []
        self._characters = 0
        self._batches: list[pa.RecordBatch] = []
        self._bytes = 0

    def add(self, row: Row, key: tuple[int, int, int], line: int) -> None:
        """Add a row, with its key from `key_of` and its line in the input."""
        row["text_hash"] = key[0]
        row["line"] = line
        self.keys.append((*key, line))
        self._rows.append(row)
        self._characters += len(row["text"]) + len(row.get("meta") or "")
        if self._characters > CONVERTED_CHARACTERS:
            self._convert()
            if self._bytes > WRITTEN_BYTES:
                self.flush()

    def flush(self) -> None:
        """Write all the rows that have been added but not yet written."""
        self._convert()
        if self._batches:
            self._writer.write_batch(pa.concat_batches(self._batches))
        self._batches = []
        self._bytes = 0

    def _convert(self) -> None:
        if self._rows:
            batch = to_batch(self._rows, PIECE_SCHEMA)
            self._batches.append(batch)
            self._bytes += batch.get_total_buffer_size()
        self._rows = []
        self._characters = 0


@contextmanager
def new_piece(folder: Location, name: str) -> Iterator[PieceWriter]:
    """Give a writer whose rows, keys and problems are on storage when the block ends."""
    options = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
    with (
        (folder / f"{name}.rows").writing() as stream,
        pa.ipc.new_file(stream, PIECE_SCHEMA, options=options) as writer,
    ):
        piece = PieceWriter(name, writer)
        yield piece
        piece.flush()
    (folder / f"{name}.keys").write(numpy.array(piece.keys, dtype=KEY).tobytes())
    if piece.problems:
        (folder / f"{name}.problems").write(orjson.dumps(piece.problems))


class PieceReader:
    """Reads pieces, keeping the last one of each kind: neighbouring segments share a piece."""

    def __init__(self, folder: Location) -> None:
        self._folder = folder
        self._last: dict[str, tuple[str, Any]] = {}

    def rows(self, piece: str) -> pa.Table:
        """Return all the rows of a piece."""
        options = pa.ipc.IpcReadOptions(use_threads=False)
        return self._read(
            piece, "rows", lambda data: pa.ipc.open_file(data, options=options).read_all()
        )

    def keys(self, piece: str) -> numpy.ndarray:
        """Return the `KEY` of each of a piece's rows."""
        return self._read(piece, "keys", lambda data: numpy.frombuffer(data, dtype=KEY))

    def problems(self, piece: str) -> list[dict[str, Any]]:
        """Return the problems that were noted in a piece, which must have some."""
        return self._read(piece, "problems", orjson.loads)

    def _read(self, piece: str, kind: str, decode: Any) -> Any:
        if kind not in self._last or self._last[kind][0] != piece:
            self._last.pop(kind, None)
            with damage_in(self._folder):
                self._last[kind] = (piece, decode((self._folder / f"{piece}.{kind}").read()))
        return self._last[kind][1]


@contextmanager
def rare_collections() -> Iterator[None]:
    """Make garbage collections rare for the length of the block.

    Rows hold no cycles, but live long enough to make Python search all its objects for some.
    """
    before = gc.get_threshold()
    gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
    try:
        yield
    finally:
        gc.set_threshold(*before)
