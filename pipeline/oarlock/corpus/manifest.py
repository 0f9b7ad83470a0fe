"""A committed corpus: what it holds, and reading its rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy
import pyarrow as pa
import pyarrow.parquet as pq

from oarlock.corpus.schema import DOC_COLUMNS, Row
from oarlock.errors import InputError
from oarlock.storage import commits
from oarlock.storage.location import Location

FORMAT = commits.Format("corpus", 1)
MANIFEST_FILE = "_manifest.json"
PROBLEMS_FILE = "_problems.jsonl"


@dataclass(frozen=True)
class Corpus:
    root: Location
    manifest: dict[str, Any]

    @classmethod
    def open(cls, root: Location) -> "Corpus":
        manifest = commits.latest(root, FORMAT)
        if manifest is None:
            raise InputError(f"{root} is not a finished corpus. Make it with `oarlock preprocess`.")
        return cls(root, manifest)

    @property
    def docs(self) -> int:
        return self.manifest["docs"]

    @property
    def tokens(self) -> int:
        return self.manifest["tokens"]

    @property
    def fingerprint(self) -> str:
        """Of the documents and their order, whatever files they came from."""
        return self.manifest["fingerprint"]

    @property
    def parts(self) -> list[Location]:
        return [self.root / part["name"] for part in self.manifest["parts"]]

    def tables(
        self, columns: Sequence[str] = DOC_COLUMNS, start: int = 0, stop: int | None = None
    ) -> Iterator[pa.Table]:
        """The rows from `start` to `stop`, a row group at a time."""
        stop = self.docs if stop is None else stop
        offset = 0
        for part in self.manifest["parts"]:
            if offset < stop and offset + part["docs"] > start:
                yield from self._groups(part["name"], columns, start - offset, stop - offset)
            offset += part["docs"]

    def rows(
        self, columns: Sequence[str] = DOC_COLUMNS, start: int = 0, stop: int | None = None
    ) -> Iterator[Row]:
        for table in self.tables(columns, start, stop):
            yield from to_rows(table)

    def text_hashes(self) -> numpy.ndarray:
        return numpy.concatenate([t["text_hash"].to_numpy() for t in self.tables(["text_hash"])])

    def _groups(
        self, name: str, columns: Sequence[str], start: int, stop: int
    ) -> Iterator[pa.Table]:
        try:
            with (self.root / name).open() as stream:
                yield from row_range(pq.ParquetFile(stream), start, stop, columns)
        except (FileNotFoundError, pa.ArrowInvalid):
            raise InputError(
                f"{self.root / name} is missing or damaged. Run `oarlock preprocess` again."
            ) from None


def row_range(
    file: pq.ParquetFile, start: int, stop: int, columns: Sequence[str] | None = None
) -> Iterator[pa.Table]:
    offset = 0
    for index in range(file.num_row_groups):
        size = file.metadata.row_group(index).num_rows
        first, last = max(start - offset, 0), min(stop - offset, size)
        if first < last:
            yield file.read_row_group(index, columns, use_threads=False).slice(first, last - first)
        offset += size


def to_rows(table: pa.Table | pa.RecordBatch) -> list[Row]:
    """Rows without the columns that are null throughout, which are most."""
    used = [name for name in table.column_names if table[name].null_count < len(table)]
    return table.select(used).to_pylist()


def is_corpus(root: Location) -> bool:
    return commits.kind_of(root) == FORMAT.kind
