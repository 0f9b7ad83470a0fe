"""The last pass: pieces to Parquet parts, with what is known only after reading everything."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from oarlock.corpus.counts import Counts, count
from oarlock.corpus.schema import SCHEMA
from oarlock.errors import OarlockError
from oarlock.partition.work import Partition, Stretch
from oarlock.preprocess.lean import keep_pandas_unloaded
from oarlock.preprocess.pieces import PieceReader
from oarlock.preprocess.sequence import Placed, Sequence
from oarlock.storage.location import Location, unique_name

GROUP_BYTES = 2 << 20


@dataclass
class Run:
    """Rows that are neighbours in the corpus and in one piece. Many small files make one run."""

    piece: str
    first_row: int
    position: int
    rows: int = 0
    lines_before: list[tuple[int, int]] = field(default_factory=list)
    """For each of its segments, the number of rows and the lines of the file before them."""
    keep: numpy.ndarray | None = None

    def __str__(self) -> str:
        return f"documents from number {self.position + 1}"

    def continues_with(self, placed: Placed) -> bool:
        segment = placed.segment
        return (segment.piece, segment.first_row) == (self.piece, self.first_row + self.rows)


def runs_of(sequence: Sequence, keep: numpy.ndarray) -> list[Stretch]:
    runs: list[Run] = []
    for placed in sequence.placed:
        if segment_rows := placed.segment.rows:
            if not runs or not runs[-1].continues_with(placed):
                runs.append(Run(placed.segment.piece, placed.segment.first_row, placed.position))
            runs[-1].rows += segment_rows
            runs[-1].lines_before.append((segment_rows, placed.lines_before))
    for run in runs:
        kept = keep[run.position : run.position + run.rows]
        run.keep = None if kept.all() else kept
    return [Stretch(run, 0, run.rows, divisible=False) for run in runs]


@dataclass(frozen=True)
class Part:
    position: int
    name: str
    counts: Counts


def write_part(staging: Location, position: int, tables: Iterator[pa.Table]) -> Part:
    name, counts = unique_name(), Counts()
    with (
        (staging / name).writing() as stream,
        pq.ParquetWriter(stream, SCHEMA, compression="zstd", write_statistics=False) as writer,
    ):
        for table in filter(len, tables):
            counts += count(table)
            rows_per_group = max(len(table) * GROUP_BYTES // max(table.nbytes, 1), 1)
            writer.write_table(table, row_group_size=rows_per_group)
    return Part(position, name, counts)


@dataclass(frozen=True)
class AssemblyJob:
    pieces: Location
    staging: Location
    categories: tuple[str, ...]
    isolation: str

    def prepare(self) -> None:
        keep_pandas_unloaded()

    def run(self, partition: Partition) -> Part:
        position = partition[0].item.position + partition[0].start
        return write_part(self.staging, position, self._tables(partition))

    def give_up(self, stretch: Stretch, cause: str) -> None:
        raise OarlockError(f"The process that wrote {stretch.item} {cause}. Check its memory.")

    def _tables(self, partition: Partition) -> Iterator[pa.Table]:
        reader = PieceReader(self.pieces)
        for stretch in partition:
            run: Run = stretch.item
            table = reader.rows(run.piece).slice(run.first_row, run.rows)
            sizes, lines = zip(*run.lines_before, strict=True)
            table = _with(table, "line", table["line"].to_numpy() + numpy.repeat(lines, sizes))
            table = table.slice(stretch.start, stretch.units)
            if run.keep is not None:
                table = table.filter(run.keep[stretch.start : stretch.stop])
            if len(table):
                yield self._completed(table).select(SCHEMA.names)

    def _completed(self, table: pa.Table) -> pa.Table:
        """Where a file lists only the labels that apply, write the zeros of all others."""
        closed = table["only_positive"].fill_null(False).to_numpy()
        if not closed.any():
            return table
        cats = table["cats"].combine_chunks()
        entries = cats.flatten()
        names = pa.array(self.categories, pa.string())
        values = numpy.full((len(table), len(names)), numpy.nan)
        values[closed] = 0.0
        columns = pc.index_in(entries.field("label"), names).to_numpy()
        values[cats.value_parent_indices().to_numpy(), columns] = entries.field("value").to_numpy()
        known = ~numpy.isnan(values)
        filled = pa.StructArray.from_arrays(
            [names.take(known.nonzero()[1]), pa.array(values[known])], ["label", "value"]
        )
        offsets = numpy.concatenate([[0], known.sum(axis=1).cumsum()]).astype("int32")
        return _with(table, "cats", pa.ListArray.from_arrays(offsets, filled, mask=cats.is_null()))


def _with(table: pa.Table, name: str, values: pa.Array | numpy.ndarray) -> pa.Table:
    array = values if isinstance(values, pa.Array) else pa.array(values)
    return table.set_column(table.schema.get_field_index(name), name, array)
