"""`oarlock.map`: the user's own batch function over a table, with only as many workers as pay."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from oarlock import log
from oarlock.corpus.manifest import row_range
from oarlock.errors import InputError
from oarlock.formats.sources import find_sources
from oarlock.results import MapResult
from oarlock.runtime.cluster import Cluster
from oarlock.runtime.dispatch import TRACE_FILE, Pass, collect_partitions
from oarlock.runtime.graph import Graph
from oarlock.runtime.journal import Journal, Segment
from oarlock.runtime.partitions import Chunk, Partition
from oarlock.spec import as_list
from oarlock.storage import commits, parts
from oarlock.storage.fingerprint import fingerprint
from oarlock.storage.location import Location, unique_name

HANDOVER_BYTES_PER_SECOND = 500e6
GROUP_BYTES = 4 << 20


def run_map(
    fn: Callable[[pa.RecordBatch], Any],
    source: Any,
    output: Location,
    batch_size: int,
    version: str | None,
    cluster: Cluster,
) -> MapResult:
    """Apply `fn` to each batch of a table or of Parquet files, and write its results as Parquet.

    If the source is files and `version` is given, what an earlier run with that version has
    finished is reused.
    """
    if batch_size < 1:
        raise InputError(f"batch_size must be 1 or more, not {batch_size}.")
    parts.check_usable(output)
    run = unique_name()
    how = Pass("batches", "Mapping", "rows", first=batch_size, in_process=True)
    inputs: list[ParquetInput] | list[TableInput]
    if isinstance(source, pa.Table | pa.RecordBatch):
        table = TableInput(pa.table(source), output / commits.STATE / "pieces" / f"{run}.input")
        inputs = [table]
        how = replace(
            how,
            handover=table.hand_over,
            handover_seconds=source.nbytes / HANDOVER_BYTES_PER_SECOND,
        )
    else:
        inputs = parquet_inputs(source, output, fingerprint(version or run, batch_size))
    reusable = version is not None and any(isinstance(item, ParquetInput) for item in inputs)

    with commits.writing(output, commits.TABLE) as writer:
        cluster.check_visible([output])
        journal = Journal(output, durable=reusable)
        work: list[Chunk] = []
        for item in inputs:
            work += journal.missing(item.key, Chunk(item, 0, item.rows))
        task = MapTask(fn, batch_size, journal.folder, run, reusable)
        with Graph(cluster, "map") as graph:
            trace = collect_partitions(task, work, graph, how, journal.note)
        segments = [segment for item in inputs for segment in journal.finished(item.key)]
        filled = [segment for segment in segments if segment.rows]
        _check_schemas(filled)
        names = [parts.part_name(index, run) for index in range(len(filled))]
        writer.check()
        for segment, name in zip(filled, names, strict=True):
            (journal.folder / f"{segment.piece}.rows").link(output / name)
        rows = sum(segment.rows for segment in segments)
        rejected = [
            segment.facts["rejected"] for segment in segments if "rejected" in segment.facts
        ]
        writer.commit({"parts": names, "rows": rows, "rejected": rejected})
        parts.sweep(writer, keep=names)
        journal.keep_only({segment.piece for segment in segments} if reusable else set())
        (output / TRACE_FILE).write_json([asdict(trace)])
    for row in rejected:
        log.warning(f"{row['file']}, row {row['row']} is left out: {row['detail']}, twice.")
    return MapResult(str(output), rows, rejected, trace.reason)


def _check_schemas(segments: list[Segment]) -> None:
    stored = dict.fromkeys(segment.facts["schema"] for segment in segments)
    schemas = [pa.ipc.read_schema(pa.py_buffer(bytes.fromhex(text))) for text in stored]
    for other in schemas[1:]:
        if not other.equals(schemas[0]):
            raise mismatch(" and ".join(str(list(schema)) for schema in (schemas[0], other)))


@dataclass(frozen=True)
class ParquetInput:
    """A Parquet file to map, with its number of rows and its key in the journal."""

    location: Location
    rows: int
    key: str

    def __str__(self) -> str:
        return str(self.location)

    def batches(self, start: int, stop: int, size: int) -> Iterator[pa.RecordBatch]:
        """Yield the rows from `start` up to `stop`, in batches of at most `size`."""
        with self.location.open() as stream:
            for table in row_range(pq.ParquetFile(stream), start, stop):
                yield from table.to_batches(size)


class TableInput:
    """A table in memory. Workers get it through a file, which is written only if they are used."""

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
        """Write the table to the file from which workers read it."""
        assert self._table is not None
        with (
            self.file.writing(durable=False) as stream,
            pa.ipc.new_file(stream, self._table.schema) as out,
        ):
            out.write_table(self._table)

    def batches(self, start: int, stop: int, size: int) -> Iterator[pa.RecordBatch]:
        """Yield the rows from `start` up to `stop`, in batches of at most `size`."""
        table = self._table
        if table is None:
            data = pa.memory_map(self.file.url) if self.file.is_local else self.file.read()
            table = pa.ipc.open_file(data).read_all()
        for first in range(start, stop, size):
            yield from table.slice(first, min(size, stop - first)).combine_chunks().to_batches()


def parquet_inputs(source: Any, output: Location, settings: str) -> list[ParquetInput]:
    """Return the Parquet files that `source` names. `settings` go into each one's key."""
    inputs = []
    for file in find_sources(as_list(source), skip=output):
        if not file.named and (file.location.name.startswith("_") or file.is_documentation):
            continue
        if file.location.parent == output:
            raise InputError(f"{output} holds the input. Give another folder as the output.")
        try:
            with file.location.open() as stream:
                rows = pq.read_metadata(stream).num_rows
        except (pa.ArrowException, OSError) as error:
            raise InputError(f"{file} is not a Parquet file ({error}). Leave it out.") from None
        key = fingerprint(file.location.url, file.version, settings)
        inputs.append(ParquetInput(file.location, rows, key))
    return inputs


@dataclass(frozen=True)
class MapTask:
    """The task that calls the user's function on batches, and writes a file for each chunk."""

    fn: Callable[[pa.RecordBatch], Any]
    batch_size: int
    folder: Location
    isolation: str
    durable: bool
    """Whether a later run may build on its files, even after a power cut."""

    def prepare(self) -> None:
        """Do nothing, because the function travels with the task."""

    def run(self, partition: Partition) -> list[Segment]:
        """Map each chunk, and return a segment for each."""
        return [self._map_chunk(chunk) for chunk in partition]

    def give_up(self, chunk: Chunk, cause: str) -> list[Segment]:
        """Return an empty segment that notes the chunk's row as rejected."""
        name = unique_name()
        (self.folder / f"{name}.rows").write(b"")
        rejected = {
            "file": str(chunk.item),
            "row": chunk.start,
            "detail": f"its process {cause}",
        }
        return [
            Segment(chunk.item.key, chunk.start, chunk.stop, name, 0, 0, {"rejected": rejected})
        ]

    def _map_chunk(self, chunk: Chunk) -> Segment:
        name = unique_name()
        rows = 0
        with ExitStack() as stack:
            stream = stack.enter_context((self.folder / f"{name}.rows").writing(self.durable))
            writer, schema = None, None
            for table in self._results(chunk):
                if writer is None:
                    schema = table.schema
                    writer = stack.enter_context(_writer(stream, schema))
                writer.write_table(_conform(table, schema))
                rows += len(table)
        facts = {"schema": schema.serialize().hex().decode()} if schema else {}
        return Segment(chunk.item.key, chunk.start, chunk.stop, name, 0, rows, facts)

    def _results(self, chunk: Chunk) -> Any:
        """Yield the function's results, joined into tables of a row group's size."""
        held: list[pa.Table] = []
        size = 0
        for batch in chunk.item.batches(chunk.start, chunk.stop, self.batch_size):
            result = self.fn(batch)
            if result is not None and len(table := _as_table(result)):
                held.append(table)
                size += table.nbytes
            if size > GROUP_BYTES:
                yield _joined(held)
                held = []
                size = 0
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
    """Return the error for results whose schemas differ."""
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
    """Return a Parquet writer without dictionaries, and without compression if there are floats.

    Both gain little on floats, and cost most of the time.
    """
    floats = any("float" in str(field.type) or "double" in str(field.type) for field in schema)
    return pq.ParquetWriter(
        stream,
        schema,
        use_dictionary=False,
        write_statistics=False,
        compression="none" if floats else "lz4",
    )
