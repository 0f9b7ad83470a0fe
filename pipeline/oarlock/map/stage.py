"""Runs a `map`, and commits its parts."""

from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

import pyarrow as pa

from oarlock import progress
from oarlock.cluster.pool import Pool
from oarlock.errors import InputError
from oarlock.map import MapResult
from oarlock.map.inputs import ParquetInput, TableInput, parquet_inputs
from oarlock.map.job import MapJob, mismatch
from oarlock.partition.driver import TRACE_FILE, Stage, run_job
from oarlock.partition.journal import Journal, Segment
from oarlock.partition.work import Stretch
from oarlock.storage import commits, parts
from oarlock.storage.fingerprint import fingerprint
from oarlock.storage.location import Location, unique_name

FORMAT = commits.Format("table", 1)
HANDOVER_BYTES_PER_SECOND = 500e6


def run_map(
    fn: Callable[[pa.RecordBatch], Any],
    source: Any,
    output: Location,
    batch_size: int,
    version: str | None,
    pool: Pool,
) -> MapResult:
    if batch_size < 1:
        raise InputError(f"batch_size must be 1 or more, not {batch_size}.")
    parts.check_usable(output)
    run = unique_name()
    stage = Stage("Mapping", "rows", first=batch_size, in_process=True)
    inputs: list[ParquetInput] | list[TableInput]
    if isinstance(source, pa.Table | pa.RecordBatch):
        table = TableInput(pa.table(source), output / commits.STATE / "pieces" / f"{run}.input")
        inputs = [table]
        stage = replace(
            stage,
            handover=table.hand_over,
            handover_seconds=source.nbytes / HANDOVER_BYTES_PER_SECOND,
        )
    else:
        inputs = parquet_inputs(source, output, fingerprint(version or run, batch_size))
    reusable = version is not None and isinstance(inputs[0] if inputs else None, ParquetInput)

    with commits.writing(output, FORMAT) as writer:
        pool.check_visible([output])
        journal = Journal(output, durable=reusable)
        work = [
            gap for item in inputs for gap in journal.missing(item.key, Stretch(item, 0, item.rows))
        ]

        def note(segments: list[Segment]) -> None:
            for segment in segments:
                journal.note([segment])

        trace = run_job(
            MapJob(fn, batch_size, journal.folder, run, reusable), work, pool, stage, note
        )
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
        journal.keep_only({segment.piece for segment in segments if reusable})
        (output / TRACE_FILE).write_json([asdict(trace)])
    for row in rejected:
        progress.say(
            f"Warning: {row['file']}, row {row['row']} is left out: {row['detail']}, twice."
        )
    return MapResult(str(output), rows, rejected, trace.reason)


def _check_schemas(segments: list[Segment]) -> None:
    stored = dict.fromkeys(segment.facts["schema"] for segment in segments)
    schemas = [pa.ipc.read_schema(pa.py_buffer(bytes.fromhex(text))) for text in stored]
    for other in schemas[1:]:
        if not other.equals(schemas[0]):
            raise mismatch(" and ".join(str(list(schema)) for schema in (schemas[0], other)))
