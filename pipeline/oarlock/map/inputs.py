"""What `map` reads: Parquet files, or a table in the caller's memory."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from oarlock.corpus.manifest import row_range
from oarlock.errors import InputError
from oarlock.formats.sources import find_sources
from oarlock.preprocess import as_list
from oarlock.storage.fingerprint import fingerprint
from oarlock.storage.location import Location


@dataclass(frozen=True)
class ParquetInput:
    location: Location
    rows: int
    key: str

    def __str__(self) -> str:
        return str(self.location)

    def batches(self, start: int, stop: int, size: int) -> Iterator[pa.RecordBatch]:
        with self.location.open() as stream:
            for table in row_range(pq.ParquetFile(stream), start, stop):
                yield from table.to_batches(size)


class TableInput:
    """Workers get the table through a file, which is written only if they are used."""

    def __init__(self, table: pa.Table, file: Location) -> None:
        self.rows = len(table)
        self.key = file.name
        self.file = file
        self._table: pa.Table | None = table

    def __str__(self) -> str:
        return "the table"

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_table": None}

    def hand_over(self) -> None:
        assert self._table is not None
        with (
            self.file.writing(durable=False) as stream,
            pa.ipc.new_file(stream, self._table.schema) as out,
        ):
            out.write_table(self._table)

    def batches(self, start: int, stop: int, size: int) -> Iterator[pa.RecordBatch]:
        table = self._table
        if table is None:
            data = pa.memory_map(self.file.url) if self.file.is_local else self.file.read()
            table = pa.ipc.open_file(data).read_all()
        for first in range(start, stop, size):
            yield from table.slice(first, min(size, stop - first)).combine_chunks().to_batches()


def parquet_inputs(source: Any, output: Location, settings: str) -> list[ParquetInput]:
    inputs = []
    for found in find_sources(as_list(source), skip=output):
        if not found.named and (found.location.name.startswith("_") or found.is_documentation):
            continue
        if found.location.parent == output:
            raise InputError(f"{output} holds the input. Give another folder as the output.")
        try:
            with found.location.open() as stream:
                rows = pq.read_metadata(stream).num_rows
        except (pa.ArrowException, OSError) as error:
            raise InputError(f"{found} is not a Parquet file ({error}). Leave it out.") from None
        inputs.append(
            ParquetInput(
                found.location, rows, fingerprint(found.location.url, found.version, settings)
            )
        )
    return inputs
