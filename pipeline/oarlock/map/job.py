"""The partitions of a `map`."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from oarlock.errors import InputError
from oarlock.partition.journal import Segment
from oarlock.partition.work import Partition, Stretch
from oarlock.storage.location import Location, unique_name

GROUP_BYTES = 4 << 20


@dataclass(frozen=True)
class MapJob:
    fn: Callable[[pa.RecordBatch], Any]
    batch_size: int
    folder: Location
    isolation: str
    durable: bool
    """Whether a later run may build on the pieces, even after a power cut."""

    def prepare(self) -> None:
        pass

    def run(self, partition: Partition) -> list[Segment]:
        return [self._piece(stretch) for stretch in partition]

    def give_up(self, stretch: Stretch, cause: str) -> list[Segment]:
        name = unique_name()
        (self.folder / f"{name}.rows").write(b"")
        rejected = {
            "file": str(stretch.item),
            "row": stretch.start,
            "detail": f"its process {cause}",
        }
        return [
            Segment(
                stretch.item.key, stretch.start, stretch.stop, name, 0, 0, {"rejected": rejected}
            )
        ]

    def _piece(self, stretch: Stretch) -> Segment:
        name, rows = unique_name(), 0
        with ExitStack() as stack:
            stream = stack.enter_context((self.folder / f"{name}.rows").writing(self.durable))
            writer, schema = None, None
            for table in self._results(stretch):
                if writer is None:
                    schema = table.schema
                    writer = stack.enter_context(_writer(stream, schema))
                writer.write_table(_conform(table, schema))
                rows += len(table)
        facts = {"schema": schema.serialize().hex().decode()} if schema else {}
        return Segment(stretch.item.key, stretch.start, stretch.stop, name, 0, rows, facts)

    def _results(self, stretch: Stretch) -> Any:
        """The function's results, joined into tables of a row group's size."""
        held: list[pa.Table] = []
        size = 0
        for batch in stretch.item.batches(stretch.start, stretch.stop, self.batch_size):
            result = self.fn(batch)
            if result is not None and len(table := _as_table(result)):
                held.append(table)
                size += table.nbytes
            if size > GROUP_BYTES:
                yield _joined(held)
                held, size = [], 0
        if held:
            yield _joined(held)


def _as_table(result: Any) -> pa.Table:
    try:
        return result if isinstance(result, pa.Table) else pa.table(result)
    except (TypeError, ValueError, pa.ArrowException) as error:
        raise InputError(
            f"The function returned a {type(result).__name__} that is no table ({error}). "
            "Return a pyarrow.RecordBatch, a Table or a dict of columns."
        ) from None


def mismatch(cause: object) -> InputError:
    return InputError(
        f"The function's results differ in their columns or types ({cause}). "
        "Build each with the same schema."
    )


def _joined(tables: list[pa.Table]) -> pa.Table:
    try:
        return pa.concat_tables(tables)
    except pa.ArrowException as error:
        raise mismatch(" ".join(str(error).split())) from None


def _conform(table: pa.Table, schema: pa.Schema) -> pa.Table:
    return table if table.schema.equals(schema) else _joined([schema.empty_table(), table])


def _writer(stream: Any, schema: pa.Schema) -> pq.ParquetWriter:
    """Dictionaries and compression gain little on floats, and cost most of the time."""
    floats = any("float" in str(field.type) or "double" in str(field.type) for field in schema)
    return pq.ParquetWriter(
        stream,
        schema,
        use_dictionary=False,
        write_statistics=False,
        compression="none" if floats else "lz4",
    )
