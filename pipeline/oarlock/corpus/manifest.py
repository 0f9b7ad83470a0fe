"""A committed corpus: what it holds, counting that, and reading its rows."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from oarlock.corpus.schema import ANNOTATIONS, DOC_COLUMNS, SCHEMA, Row, completed, hash_of
from oarlock.errors import InputError, machine_fault
from oarlock.storage import commits
from oarlock.storage.commits import CORPUS
from oarlock.storage.location import Location, version_of

MANIFEST_FILE = "_manifest.json"
PROBLEMS_FILE = "_problems.jsonl"
_GOLD_BATCH_BYTES = 1 << 18


@dataclass(frozen=True)
class Corpus:
    """A finished corpus: its folder, and the manifest that lists its parts and counts."""

    root: Location
    manifest: dict[str, Any]

    @classmethod
    def open(cls, root: Location) -> "Corpus":
        """Return the corpus that was last committed in a folder, or raise an `InputError`."""
        manifest = commits.latest(root, CORPUS)
        if manifest is None:
            raise InputError(f"{root} is not a finished corpus. Make it with `oarlock preprocess`.")
        return cls(root, manifest)

    @property
    def docs(self) -> int:
        """The number of documents."""
        return self.manifest["docs"]

    @property
    def tokens(self) -> int:
        """The number of tokens in all documents."""
        return self.manifest["tokens"]

    @property
    def fingerprint(self) -> str:
        """The fingerprint of the documents and their order, whatever files they came from."""
        return self.manifest["fingerprint"]

    @property
    def parts(self) -> list[Location]:
        """The Parquet files, in the order of their documents."""
        return [self.root / part["name"] for part in self.manifest["parts"]]

    def tables(
        self, columns: Sequence[str] = DOC_COLUMNS, start: int = 0, stop: int | None = None
    ) -> Iterator[pa.Table]:
        """Yield the rows from `start` to `stop` as Arrow tables, a row group at a time."""
        stop = self.docs if stop is None else stop
        offset = 0
        for part in self.manifest["parts"]:
            if offset < stop and offset + part["docs"] > start:
                yield from self._groups(part["name"], columns, start - offset, stop - offset)
            offset += part["docs"]

    def rows(
        self, columns: Sequence[str] = DOC_COLUMNS, start: int = 0, stop: int | None = None
    ) -> Iterator[Row]:
        """Yield the rows from `start` to `stop` as dicts. A column that is null may be absent."""
        for table in self.tables(columns, start, stop):
            yield from to_rows(table)

    def gold_rows(self, columns: Sequence[str], start: int, stop: int) -> Iterator[Row]:
        """Yield rows that are meant only for `to_doc`.

        Their `cats` is a dict, which is made several times as fast as a list.
        """
        for table in self.tables(columns, start, stop):
            batch_rows = max(len(table) * _GOLD_BATCH_BYTES // max(table.nbytes, 1), 1)
            for batch in table.to_batches(batch_rows):
                rows = to_rows(batch.drop_columns("cats"))
                cats = batch["cats"]
                if cats.null_count < len(cats):
                    pairs = _labels_and_values(cats)
                    for row, count in zip(rows, cats.value_lengths().to_pylist(), strict=True):
                        row["cats"] = dict(islice(pairs, count or 0))
                yield from rows

    def take(self, positions: numpy.ndarray, columns: Sequence[str]) -> pa.Table:
        """Return the rows at the given positions, in the order in which those are given."""
        order = positions.argsort(kind="stable")
        wanted = positions[order]
        taken = []
        start = 0
        for table in self.tables(columns):
            first, last = wanted.searchsorted([start, start + len(table)])
            taken.append(table.take(wanted[first:last] - start))
            start += len(table)
        return pa.concat_tables(taken).take(order.argsort())

    def text_hashes(self) -> numpy.ndarray:
        """Return the hash of each document's text, in order."""
        tables = self.tables(["text_hash"])
        return numpy.concatenate([table["text_hash"].to_numpy() for table in tables])

    def copies_in(self, other: "Corpus") -> int:
        """Return how many of these documents have a text that the other corpus has too."""
        return int(numpy.isin(self.text_hashes(), other.text_hashes()).sum())

    def _groups(
        self, name: str, columns: Sequence[str], start: int, stop: int
    ) -> Iterator[pa.Table]:
        try:
            with (self.root / name).open() as stream:
                file = pq.ParquetFile(stream, page_checksum_verification=True)
                for table in row_range(file, start, stop, columns):
                    yield completed(table, columns)
        except (OSError, pa.ArrowException) as error:
            raise machine_fault(error) or InputError(
                f"{self.root / name} is missing or damaged. Delete it, and run the command that "
                "made this corpus again, such as `oarlock preprocess`."
            ) from None

    def is_whole(self) -> bool:
        """Say whether every part is there and undamaged.

        Only a part that may have changed since it was written is read through.
        """
        try:
            for part, file in zip(self.manifest["parts"], self.parts, strict=True):
                if (version_of(file.info()) or "") != part.get("version"):
                    tables = self._groups(part["name"], SCHEMA.names, 0, part["docs"])
                    if sum(map(len, tables)) != part["docs"]:
                        return False
        except (FileNotFoundError, InputError):
            return False
        return True


def _labels_and_values(cats: pa.ListArray) -> Iterator[tuple[str, float]]:
    """Return the categories of all rows in order. Each distinct label becomes a string once."""
    categories = cats.flatten()
    encoded = categories.field("label").dictionary_encode()
    names = encoded.dictionary.to_pylist()
    labels = map(names.__getitem__, encoded.indices.to_numpy().tolist())
    values = categories.field("value").to_numpy().tolist()
    return zip(labels, values, strict=True)


def row_range(
    file: pq.ParquetFile, start: int, stop: int, columns: Sequence[str] | None = None
) -> Iterator[pa.Table]:
    """Yield a Parquet file's rows from `start` to `stop`, reading only their row groups."""
    offset = 0
    for index in range(file.num_row_groups):
        size = file.metadata.row_group(index).num_rows
        first, last = max(start - offset, 0), min(stop - offset, size)
        if first < last:
            yield file.read_row_group(index, columns, use_threads=False).slice(first, last - first)
        offset += size


def in_blocks(tables: Iterable[pa.Table], size: int) -> Iterator[pa.Table]:
    """Yield the tables' rows in tables of this size. Only the last may be smaller."""
    rest: list[pa.Table] = []
    for table in tables:
        table = pa.concat_tables([*rest, table])
        whole = len(table) - len(table) % size
        yield from (table.slice(start, size) for start in range(0, whole, size))
        rest = [table.slice(whole)] if whole < len(table) else []
    yield from rest


def to_rows(table: pa.Table | pa.RecordBatch) -> list[Row]:
    """Return the rows as dicts, without the columns that are null throughout, as most are."""
    used = [name for name in table.column_names if table[name].null_count < len(table)]
    return table.select(used).to_pylist()


def is_corpus(root: Location) -> bool:
    """Say whether a folder holds a committed corpus."""
    return commits.kind_of(root) == CORPUS.kind


@dataclass
class Counts:
    """The totals of some documents, which add up to those in a corpus's manifest."""

    docs: int = 0
    tokens: int = 0
    annotated: Counter[str] = field(default_factory=Counter)
    """For each kind of annotation, the documents that have it."""
    labels: Counter[tuple[str, str]] = field(default_factory=Counter)
    parsed_tokens: int = 0
    pieces: int = 0
    """The number of excerpts, which are the parts of documents that were split."""
    source_texts: int = 0
    """A sum of hashes of the real texts, which the corpus's fingerprint leaves out."""
    other_columns: int = 0
    """A like sum for the documents' ids, files and further columns."""
    not_exclusive: int = 0
    """The number of documents that have categories, of which not exactly one applies."""

    def __iadd__(self, other: "Counts") -> "Counts":
        for name, value in vars(other).items():
            if isinstance(value, Counter):
                getattr(self, name).update(value)
            else:
                setattr(self, name, getattr(self, name) + value)
        return self

    def as_manifest(self) -> dict[str, Any]:
        """Return the counts in the form that a manifest stores."""
        labels: dict[str, dict[str, int]] = {}
        for (kind, label), count in sorted(self.labels.items()):
            labels.setdefault(kind, {})[label] = count
        return {
            "docs": self.docs,
            "tokens": self.tokens,
            "annotated": {
                kind: self.annotated[kind] for kind in ANNOTATIONS if self.annotated[kind]
            },
            "labels": labels,
            "parsed_tokens": self.parsed_tokens,
            "pieces": self.pieces,
            "source_texts": self.source_texts % 2**53,
            "other_columns": self.other_columns % 2**53,
            "exclusive_cats": bool(self.annotated["cats"]) and not self.not_exclusive,
        }


def count(table: pa.Table) -> Counts:
    """Count the documents, tokens, annotations and labels in a table of corpus rows."""
    tokens = pc.sum(pc.list_value_length(table["words"])).as_py() or 0
    counts = Counts(docs=len(table), tokens=tokens)
    counts.annotated.update({kind: len(table) - table[kind].null_count for kind in ANNOTATIONS})
    for kind in ("ents", "tags", "pos", "deps"):
        for label, number in _tally(pc.list_flatten(table[kind])):
            if kind != "ents":
                counts.labels[kind, label] = number
            elif label.startswith("B-") and label[2:]:
                counts.labels[kind, label[2:]] = number
    counts.parsed_tokens = pc.count(pc.list_flatten(table["deps"])).as_py()
    counts.pieces = len(table) - table["document_hash"].null_count
    counts.source_texts = sum(
        hash_of(text.encode()) for text in table["source_text"].drop_null().to_pylist()
    )
    for name in ("id", "file", "meta"):
        encoded = table[name].combine_chunks().dictionary_encode()
        hashes = [hash_of(value.encode()) for value in encoded.dictionary.to_pylist()]
        by_row = numpy.array([*hashes, 0], "uint64")[encoded.indices.fill_null(-1).to_numpy()]
        counts.other_columns += int(by_row.dot(table["text_hash"].to_numpy() | 1))

    groups = pc.list_flatten(table["spans"])
    for name, _ in _tally(pc.struct_field(groups, "name")):
        named = groups.filter(pc.equal(pc.struct_field(groups, "name"), name))
        spans = pc.list_flatten(pc.struct_field(named, "spans"))
        for label, number in _tally(pc.struct_field(spans, "label")):
            counts.labels[f"spans.{name}", label] = number

    cats = table["cats"].combine_chunks()
    values = pc.list_flatten(cats)
    applies = pc.greater_equal(pc.struct_field(values, "value"), 0.5)
    names = pc.struct_field(values, "label")
    counts.labels.update({("cats", label): 0 for label, _ in _tally(names)})
    counts.labels.update({("cats", label): n for label, n in _tally(names.filter(applies))})
    applying_per_doc = [n for _, n in _tally(pc.list_parent_indices(cats).filter(applies))]
    counts.not_exclusive = counts.annotated["cats"] - applying_per_doc.count(1)
    return counts


def _tally(values: pa.Array | pa.ChunkedArray) -> list[tuple[Any, int]]:
    """Return each distinct value other than null, with how often it occurs."""
    tally = pc.value_counts(values.drop_null())
    return list(zip(tally.field(0).to_pylist(), tally.field(1).to_pylist(), strict=True))
