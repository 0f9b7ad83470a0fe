"""The last pass: pieces to Parquet parts, and those to a corpus that others can see."""

import shutil
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from oarlock import log
from oarlock.corpus.manifest import MANIFEST_FILE, PROBLEMS_FILE, Corpus, Counts, count
from oarlock.corpus.schema import SCHEMA, completed
from oarlock.errors import OarlockError
from oarlock.preprocess import findings
from oarlock.preprocess.pieces import PieceReader, keep_pandas_unloaded
from oarlock.preprocess.sequence import Placed, Sequence
from oarlock.results import CorpusResult
from oarlock.runtime.partitions import Chunk, Partition
from oarlock.storage import commits, parts
from oarlock.storage.commits import CORPUS
from oarlock.storage.location import Location, unique_name, version_of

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


def runs_of(sequence: Sequence, keep: numpy.ndarray) -> list[Chunk]:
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
    return [Chunk(run, 0, run.rows, divisible=False) for run in runs]


@dataclass(frozen=True)
class Part:
    position: int
    name: str
    counts: Counts


def write_part(staging: Location, position: int, tables: Iterator[pa.Table]) -> Part:
    name, counts = unique_name(), Counts()
    with (
        (staging / name).writing() as stream,
        pq.ParquetWriter(
            stream, SCHEMA, compression="zstd", write_statistics=False, write_page_checksum=True
        ) as writer,
    ):
        for table in filter(len, tables):
            counts += count(table)
            rows_per_group = max(len(table) * GROUP_BYTES // max(table.nbytes, 1), 1)
            writer.write_table(table, row_group_size=rows_per_group)
    return Part(position, name, counts)


@dataclass(frozen=True)
class AssemblyTask:
    pieces: Location
    staging: Location
    categories: tuple[str, ...]
    isolation: str

    def prepare(self) -> None:
        keep_pandas_unloaded()

    def run(self, partition: Partition) -> Part:
        position = partition[0].item.position + partition[0].start
        return write_part(self.staging, position, self._tables(partition))

    def give_up(self, chunk: Chunk, cause: str) -> None:
        raise OarlockError(f"The process that wrote {chunk.item} {cause}. Check its memory.")

    def _tables(self, partition: Partition) -> Iterator[pa.Table]:
        reader = PieceReader(self.pieces)
        for chunk in partition:
            run: Run = chunk.item
            table = reader.rows(run.piece).slice(run.first_row, run.rows)
            sizes, lines = zip(*run.lines_before, strict=True)
            table = _with(table, "line", table["line"].to_numpy() + numpy.repeat(lines, sizes))
            table = table.slice(chunk.start, chunk.units)
            if run.keep is not None:
                table = table.filter(run.keep[chunk.start : chunk.stop])
            if len(table):
                yield completed(self._with_zeros(table), SCHEMA.names)

    def _with_zeros(self, table: pa.Table) -> pa.Table:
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


def is_current(writer: commits.Writer, wanted: str) -> bool:
    manifest = writer.state
    if manifest is None or manifest["inputs"] != wanted:
        return False
    pieces = writer.root / commits.STATE / "pieces"
    if manifest.get("problems_file") and not (pieces / manifest["problems_file"]).exists():
        return False
    with log.phase(f"Checking {writer.root}"):
        is_whole = Corpus(writer.root, manifest).is_whole()
    if not is_whole:
        log.warning(f"{writer.root} is damaged, so it is made again.")
        pieces.remove()
    return is_whole


def reveal_parts(writer: commits.Writer, written: list[Part]) -> dict[str, Any]:
    """Give staged parts their names, and return the manifest's entries about them."""
    written = sorted((part for part in written if part.counts.docs), key=lambda p: p.position)
    mark = unique_name()
    named = [(part, parts.part_name(index, mark)) for index, part in enumerate(written)]
    parts.reveal(writer, [(part.name, name) for part, name in named])
    counts = Counts()
    for part in written:
        counts += part.counts
    listed = [
        {"name": name, "docs": part.counts.docs, "version": version_of((writer.root / name).info())}
        for part, name in named
    ]
    return {**counts.as_manifest(), "parts": listed}


def show_corpus(writer: commits.Writer) -> None:
    """Make the folder show what the pointer names. After a crash, this is what repairs it."""
    manifest, root = writer.state, writer.root
    assert manifest
    parts.sweep(writer, keep=[part["name"] for part in manifest["parts"]])
    (root / MANIFEST_FILE).write_json({"format_version": CORPUS.version, **manifest})
    if manifest.get("problems_file"):
        table = root / commits.STATE / "pieces" / manifest["problems_file"]
        with table.open() as source, (root / PROBLEMS_FILE).writing() as target:
            shutil.copyfileobj(source, target)


def summarise(
    output: Location, manifest: dict[str, Any], reused: bool, scratch: bool
) -> CorpusResult:
    counts = ("docs", "tokens", "records", "repaired", "rejected", "dropped", "labels", "warnings")
    result = CorpusResult(str(output), reused=reused, **{name: manifest[name] for name in counts})
    log.info(
        f"{'Read' if scratch else f'{output}:'} {log.plural(result.docs, 'document')}, "
        f"{log.plural(result.tokens, 'token')}"
        f"{' (unchanged)' * reused}. "
        f"Of {log.plural(result.records, 'record')}, {result.repaired:,} repaired, "
        f"{result.rejected:,} rejected"
        + (f", {result.dropped:,} dropped." if result.dropped else ".")
    )
    for line in findings.label_lines(result.labels):
        log.info(f"  {line}")
    for kind in manifest["problems"]:
        log.info(
            f"  {kind['count']:,} {kind['action']} ({kind['kind']}), first {findings.where(kind)}"
        )
    if manifest["problems"]:
        table = "`oarlock preprocess` on these files" if scratch else output / PROBLEMS_FILE
        log.info(f"  For every problem, see {table}")
    for warning in result.warnings:
        log.warning(warning)
    return result
