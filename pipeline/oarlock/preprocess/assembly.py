"""The last pass: pieces to Parquet parts, and those to a corpus that others can see."""

import shutil
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from oarlock import log
from oarlock.corpus.manifest import MANIFEST_FILE, PROBLEMS_FILE, Corpus, Counts, count
from oarlock.corpus.schema import SCHEMA, SPANS_KEY, completed
from oarlock.errors import OarlockError
from oarlock.patches.imports import keep_pandas_unloaded
from oarlock.preprocess import findings
from oarlock.preprocess.order import Order
from oarlock.preprocess.pieces import PieceReader
from oarlock.results import CorpusResult
from oarlock.runtime.partitions import Chunk, Partition
from oarlock.storage import commits, parts
from oarlock.storage.commits import CORPUS
from oarlock.storage.location import Location, unique_name, version_of

GROUP_BYTES = 2 << 20


@dataclass(frozen=True)
class Part:
    """A Parquet file that is staged, with the number of rows before it."""

    position: int
    name: str
    counts: Counts


def write_part(staging: Location, position: int, tables: Iterator[pa.Table]) -> Part:
    """Stage one Parquet file, and count what it holds."""
    name = unique_name()
    counts = Counts()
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
    """Writes a Parquet part for each partition of the rows. Its input is their `Order`."""

    pieces: Location
    staging: Location
    isolation: str

    @staticmethod
    def chunks(order: Order) -> list[Chunk]:
        """Return the work: a chunk for each range of rows, since its piece is read whole."""
        return [
            Chunk(
                f"documents from number {rows.position + 1}",
                rows.position,
                rows.position + rows.rows,
                divisible=False,
            )
            for rows in order.ranges
        ]

    def prepare(self) -> None:
        """Keep Arrow from loading pandas."""
        keep_pandas_unloaded()

    def run(self, partition: Partition, order: Order) -> Part:
        """Write the partition's part."""
        return write_part(self.staging, partition[0].start, self._tables(partition, order))

    def give_up(self, chunk: Chunk, cause: str, _: Order) -> None:
        """Fail, because every row here has been read without harm before."""
        raise OarlockError(f"The process that wrote {chunk.item} {cause}. Check its memory.")

    def _tables(self, partition: Partition, order: Order) -> Iterator[pa.Table]:
        reader = PieceReader(self.pieces)
        for chunk in partition:
            after = bisect_right(
                order.ranges, chunk.start, key=lambda row_range: row_range.position
            )
            rows = order.ranges[after - 1]
            table = reader.rows(rows.piece).slice(rows.first_row, rows.rows)
            sizes, lines = zip(*rows.lines_before, strict=True)
            table = _with_column(
                table, "line", table["line"].to_numpy() + numpy.repeat(lines, sizes)
            )
            first = chunk.start - rows.position
            table = table.slice(first, chunk.units)
            if rows.keep is not None:
                table = table.filter(rows.keep[first : first + chunk.units])
            if len(table):
                table = _with_blanks_annotated(table, order)
                yield completed(_with_zeros(table, order.categories), SCHEMA.names)


def _with_blanks_annotated(table: pa.Table, order: Order) -> pa.Table:
    """Give the rows that only say they have no labels the kind of annotation that others have."""
    is_blank = pc.and_(table["only_positive"].fill_null(False), table["cats"].is_null())
    if not ((order.has_spans or order.categories) and pc.any(is_blank).as_py()):
        return table
    rows = table.to_pylist()
    for row in compress(rows, is_blank.to_pylist()):
        if order.has_spans:
            row.update(ents=["O"] * len(row["words"]), spans=[{"name": SPANS_KEY, "spans": []}])
        else:
            row["cats"] = []
    return pa.Table.from_pylist(rows, table.schema)


def _with_zeros(table: pa.Table, categories: tuple[str, ...]) -> pa.Table:
    """Where a file lists only the labels that apply, write the zeros of all others."""
    closed = pc.and_(table["only_positive"].fill_null(False), table["cats"].is_valid()).to_numpy()
    if not closed.any():
        return table
    cats = table["cats"].combine_chunks()
    entries = cats.flatten()
    names = pa.array(categories, pa.string())
    values = numpy.full((len(table), len(names)), numpy.nan)
    values[closed] = 0.0
    columns = pc.index_in(entries.field("label"), names).to_numpy()
    values[cats.value_parent_indices().to_numpy(), columns] = entries.field("value").to_numpy()
    known = ~numpy.isnan(values)
    filled = pa.StructArray.from_arrays(
        [names.take(known.nonzero()[1]), pa.array(values[known])], ["label", "value"]
    )
    offsets = numpy.concatenate([[0], known.sum(axis=1).cumsum()]).astype("int32")
    return _with_column(
        table, "cats", pa.ListArray.from_arrays(offsets, filled, mask=cats.is_null())
    )


def _with_column(table: pa.Table, name: str, values: pa.Array | numpy.ndarray) -> pa.Table:
    array = values if isinstance(values, pa.Array) else pa.array(values)
    return table.set_column(table.schema.get_field_index(name), name, array)


def is_current(writer: commits.Writer, wanted: str) -> bool:
    """Say whether the committed corpus is whole, and made from the inputs that are `wanted`."""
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


def manifest_of(*written: Part) -> dict[str, Any]:
    """Return a manifest's counts, and its list of parts, which have their staged names."""
    in_order = sorted((part for part in written if part.counts.docs), key=lambda p: p.position)
    counts = Counts()
    for part in in_order:
        counts += part.counts
    listed = [{"name": part.name, "docs": part.counts.docs} for part in in_order]
    return {**counts.as_manifest(), "parts": listed}


def commit_corpus(writer: commits.Writer, manifest: dict[str, Any]) -> None:
    """Give the manifest's staged parts their final names, and commit it."""
    mark = unique_name()
    final = {
        part["name"]: {**part, "name": parts.part_name(index, mark)}
        for index, part in enumerate(manifest["parts"])
    }
    parts.reveal(writer, [(staged, part["name"]) for staged, part in final.items()])
    for part in final.values():
        part["version"] = version_of((writer.root / part["name"]).info())
    writer.commit({**manifest, "parts": list(final.values())})


def show_corpus(writer: commits.Writer) -> None:
    """Make the folder show what the pointer names. After a crash, this is what repairs it."""
    manifest = writer.state
    root = writer.root
    assert manifest
    parts.sweep(writer, keep=[part["name"] for part in manifest["parts"]])
    (root / MANIFEST_FILE).write_json({"format_version": CORPUS.version, **manifest})
    if manifest.get("problems_file"):
        table = root / commits.STATE / "pieces" / manifest["problems_file"]
        with table.open() as source, (root / PROBLEMS_FILE).writing() as target:
            shutil.copyfileobj(source, target)


def result_of(output: Location, manifest: dict[str, Any], reused: bool) -> CorpusResult:
    """Return what the corpus holds, and what became of its input's records."""
    counts = ("docs", "tokens", "records", "repaired", "rejected", "dropped", "labels", "warnings")
    return CorpusResult(str(output), reused=reused, **{name: manifest[name] for name in counts})


def summarise(
    result: CorpusResult, output: Location, manifest: dict[str, Any], scratch: bool
) -> None:
    """Say what the corpus holds, and what was wrong with its input."""
    size = f"{log.plural(result.docs, 'document')}, {log.plural(result.tokens, 'token')}"
    if result.reused:
        size += " (unchanged)"
    nested = manifest.get("nested", 0)
    fates = f"{result.repaired - nested:,} repaired, {result.rejected:,} rejected"
    if nested:
        fates += f", {nested:,} with nested spans"
    if result.dropped:
        fates += f", {result.dropped:,} dropped"
    subject = "Read" if scratch else f"{output}:"
    log.info(f"{subject} {size}. Of {log.plural(result.records, 'record')}, {fates}.")
    for line in findings.label_lines(result.labels):
        log.info(f"  {line}")
    for kind in manifest["problems"]:
        said = f"{kind['count']:,} {kind['action']} ({kind['kind']}), first {findings.where(kind)}"
        if kind["action"] == "rejected":
            log.warning(said)
        else:
            log.info(f"  {said}")
    if manifest["problems"]:
        table = "`oarlock preprocess` on these files" if scratch else output / PROBLEMS_FILE
        log.info(f"  For every problem, see {table}")
    for warning in result.warnings:
        log.warning(warning)
