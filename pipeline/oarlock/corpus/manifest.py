"""A committed corpus: what it holds, counting that, and reading its rows."""

from collections import Counter
from collections.abc import Iterator, Sequence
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


@dataclass(frozen=True)
class Corpus:
    root: Location
    manifest: dict[str, Any]

    @classmethod
    def open(cls, root: Location) -> "Corpus":
        manifest = commits.latest(root, CORPUS)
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

    def gold_rows(self, columns: Sequence[str], start: int, stop: int) -> Iterator[Row]:
        """For `to_doc` alone: `cats` is a dict, which is made several times as fast as a list."""
        for whole in self.tables(columns, start, stop):
            for batch in whole.to_batches(max(len(whole) * (1 << 18) // max(whole.nbytes, 1), 1)):
                rows, cats = to_rows(batch.drop_columns("cats")), batch["cats"]
                if cats.null_count < len(cats):
                    names = cats.flatten().field("label").dictionary_encode()
                    labels = map(
                        names.dictionary.to_pylist().__getitem__, names.indices.to_numpy().tolist()
                    )
                    pairs = zip(
                        labels, cats.flatten().field("value").to_numpy().tolist(), strict=True
                    )
                    for row, count in zip(rows, cats.value_lengths().to_pylist(), strict=True):
                        row["cats"] = dict(islice(pairs, count or 0))
                yield from rows

    def take(self, positions: numpy.ndarray, columns: Sequence[str]) -> pa.Table:
        """The rows at some positions, in the order of those."""
        order, start = positions.argsort(kind="stable"), 0
        wanted, found = positions[order], []
        for table in self.tables(columns):
            first, last = wanted.searchsorted([start, start + len(table)])
            found.append(table.take(wanted[first:last] - start))
            start += len(table)
        return pa.concat_tables(found).take(order.argsort())

    def text_hashes(self) -> numpy.ndarray:
        return numpy.concatenate([t["text_hash"].to_numpy() for t in self.tables(["text_hash"])])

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
        """A part that may have changed since it was written is read through."""
        try:
            for part, file in zip(self.manifest["parts"], self.parts, strict=True):
                if (version_of(file.info()) or "") != part.get("version"):
                    tables = self._groups(part["name"], SCHEMA.names, 0, part["docs"])
                    if sum(map(len, tables)) != part["docs"]:
                        return False
        except (FileNotFoundError, InputError):
            return False
        return True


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
    return commits.kind_of(root) == CORPUS.kind


@dataclass
class Counts:
    docs: int = 0
    tokens: int = 0
    annotated: Counter[str] = field(default_factory=Counter)
    """For each kind of annotation, the documents that have it."""
    labels: Counter[tuple[str, str]] = field(default_factory=Counter)
    parsed_tokens: int = 0
    pieces: int = 0
    """Documents that were split off longer ones."""
    source_texts: int = 0
    """A sum of hashes of the real texts, which the corpus's fingerprint leaves out."""
    not_exclusive: int = 0
    """Documents with categories, of which not exactly one applies."""

    def __iadd__(self, other: "Counts") -> "Counts":
        for name, value in vars(other).items():
            if isinstance(value, Counter):
                getattr(self, name).update(value)
            else:
                setattr(self, name, getattr(self, name) + value)
        return self

    def as_manifest(self) -> dict[str, Any]:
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
            "exclusive_cats": bool(self.annotated["cats"]) and not self.not_exclusive,
        }


def count(table: pa.Table) -> Counts:
    counts = Counts(len(table), pc.sum(pc.list_value_length(table["words"])).as_py() or 0)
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
        hash_of(t.encode()) for t in table["source_text"].drop_null().to_pylist()
    )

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
    owners = _tally(pc.list_parent_indices(cats).filter(applies))
    counts.not_exclusive = counts.annotated["cats"] - sum(number == 1 for _, number in owners)
    return counts


def _tally(values: pa.Array | pa.ChunkedArray) -> list[tuple[Any, int]]:
    found = pc.value_counts(values.drop_null())
    return list(zip(found.field(0).to_pylist(), found.field(1).to_pylist(), strict=True))
