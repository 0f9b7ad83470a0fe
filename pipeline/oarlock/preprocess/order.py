"""The step between reading and assembly: what can be known only once every file has been read.

It puts the rows in order, finds duplicates, and lists the problems.
"""

import hashlib
from collections import Counter
from dataclasses import dataclass, field
from itertools import chain, groupby
from typing import Any

import numpy
import orjson

from oarlock.errors import InputError, OarlockError
from oarlock.formats.record import NOT_ACCEPTED, ReadOptions
from oarlock.preprocess import findings, plausibility
from oarlock.preprocess.sequence import Placed, Sequence, find_duplicates
from oarlock.runtime.journal import Segment, Segments
from oarlock.runtime.partitions import Chunk, Partition
from oarlock.storage.location import Location

_REMEDIES = {
    "empty": " Remove those, or name the column that holds the text with --text-column.",
    "bad-record": " Give every record the shape of the others.",
    "bad-tokens": " Give each record a list of its words, and a tag for each.",
    "bad-span": " Give spans as [[start, end, label]].",
}
"""What to do about a kind of rejection whose own description may not say."""


@dataclass
class RowRange:
    """Rows that are neighbours in the corpus and in one piece. Many small files make one range."""

    piece: str
    first_row: int
    position: int
    """The number of rows that were read before it."""
    rows: int = 0
    lines_before: list[tuple[int, int]] = field(default_factory=list)
    """For each of its segments, the number of rows and the lines of the file before them."""
    keep: numpy.ndarray | None = None
    """Which of its rows stay, if any is removed as a duplicate."""

    def continues_with(self, placed: Placed) -> bool:
        """Say whether a segment's rows follow these in the same piece."""
        segment = placed.segment
        return (segment.piece, segment.first_row) == (self.piece, self.first_row + self.rows)


@dataclass(frozen=True)
class Order:
    """What the assembly and the manifest need to know of all that was read."""

    ranges: list[RowRange]
    categories: tuple[str, ...]
    has_spans: bool
    entries: dict[str, Any]
    """The manifest's entries that do not depend on the written parts."""
    file_warnings: list[str]
    label_warnings: list[str]
    """Warnings about labels that people gave, which would mean nothing for a model's."""
    folder_warnings: list[str]
    """Warnings that hold only if the corpus turns out to have no annotation."""


@dataclass(frozen=True)
class OrderTask:
    """Makes the `Order`. Its inputs are the segments of every partition that was read."""

    folder: Location
    files: dict[str, str]
    """Each file's name under its key, in the order of the input."""
    problems_file: str
    options: ReadOptions
    edited_labels: set[str]
    dedupe: bool
    strict: bool
    predicts: bool
    isolation: str

    def prepare(self) -> None:
        """Do nothing, because this task loads no model."""

    def run(self, _: Partition, *read: list[Segment]) -> Order:
        """Check what was read, write the table of problems, and return the order."""
        sequence = Sequence(self.files, Segments(chain(*read)), self.folder)
        _check_every_file_gave_records(sequence)
        _check_few_are_rejected(sequence, self.options)
        doubts = [] if self.predicts else plausibility.check(sequence, self.options)
        duplicates = find_duplicates(sequence)
        removed = duplicates.surplus if self.dedupe else duplicates.surplus[:0]
        keep = numpy.ones(sequence.rows, dtype=bool)
        keep[removed] = False
        entries = {
            **{fact: sequence.total(fact) for fact in ("records", "repaired", "rejected")},
            "nested": sequence.total("nested"),
            "dropped": sequence.total("dropped") + len(removed),
            "duplicates": len(duplicates.surplus),
            "conflicting_duplicates": duplicates.conflicts,
            "problems": _write_problems(
                sequence, removed, self.folder / self.problems_file, self.strict
            ),
            "problems_file": self.problems_file,
            "fingerprint": _content_fingerprint(sequence, keep),
        }
        if unusable := _unusable_records(sequence):
            entries["unusable"] = unusable
        categories: set[str] = set()
        for placed in sequence.placed:
            categories.update(placed.segment.facts.get("categories", ()))
        if categories and not sequence.total("partial_cats"):
            entries["complete_cats"] = True
        return Order(
            _ranges_of(sequence, keep),
            tuple(sorted(categories)),
            bool(sequence.total("spans")),
            entries,
            file_warnings=doubts + findings.file_notes(sequence),
            label_warnings=[
                *findings.absent_labels(sequence, self.edited_labels),
                *findings.duplicate_texts(duplicates, sequence, self.dedupe),
                *findings.unlabelled_runs(sequence),
            ],
            folder_warnings=findings.folders(sequence),
        )

    def give_up(self, chunk: Chunk, cause: str, *_: list[Segment]) -> None:
        """Fail, because no one record is to blame."""
        raise OarlockError(f"The process that looked for duplicates {cause}. Check its memory.")


def _ranges_of(sequence: Sequence, keep: numpy.ndarray) -> list[RowRange]:
    ranges: list[RowRange] = []
    for placed in sequence.placed:
        if rows := placed.segment.rows:
            if not ranges or not ranges[-1].continues_with(placed):
                segment = placed.segment
                ranges.append(RowRange(segment.piece, segment.first_row, placed.position))
            ranges[-1].rows += rows
            ranges[-1].lines_before.append((rows, placed.lines_before))
    for row_range in ranges:
        kept = keep[row_range.position : row_range.position + row_range.rows]
        row_range.keep = None if kept.all() else kept
    return ranges


def _check_every_file_gave_records(sequence: Sequence) -> None:
    usable: Counter[str] = Counter()
    for placed in sequence.placed:
        facts = placed.segment.facts
        usable[placed.file] += placed.segment.rows + facts.get("dropped", 0)
        if "skipped" in facts:
            usable[placed.file] += 1
    for file, records in usable.items():
        if records:
            continue
        if first := next((p for p in sequence.problems() if p["file"] == file), None):
            raise InputError(f"{findings.where(first)} No record of this file is usable.")
        raise InputError(f"{file} is empty: it holds no records. Leave it out, or give another.")
    if not sequence.rows:
        first = next(sequence.problems())
        raise InputError(f"No document is left for the corpus. {findings.where(first)}")


def _check_few_are_rejected(sequence: Sequence, options: ReadOptions) -> None:
    """Refuse a file of which over half is rejected. What an annotator has rejected is no fault."""
    harmless = {NOT_ACCEPTED, "empty"} if options.text_only else {NOT_ACCEPTED}
    for file, segments in groupby(sequence.placed, lambda placed: placed.file):
        own = list(segments)
        records, rejected = (
            sum(placed.segment.facts.get(fact, 0) for placed in own)
            for fact in ("records", "rejected")
        )
        if 2 * rejected <= records:
            continue
        kinds = Counter[str]()
        firsts: dict[str, dict[str, Any]] = {}
        for problem in chain.from_iterable(map(sequence.problems_in, own)):
            if problem["action"] == "rejected" and problem["kind"] not in harmless:
                kinds[problem["kind"]] += 1
                firsts.setdefault(problem["kind"], problem)
        if kinds.total() > records - rejected:
            ((kind, count),) = kinds.most_common(1)
            remedy = _REMEDIES.get(kind, "")
            raise InputError(
                f"{kinds.total():,} of the {records:,} records of {file} are rejected, "
                f"{count:,} of them as this one: {findings.where(firsts[kind])}{remedy}"
            )


def _write_problems(
    sequence: Sequence, removed: numpy.ndarray, table: Location, strict: bool
) -> list[dict[str, Any]]:
    """Write the table, and return each kind of problem with its count and first example."""
    kinds: dict[tuple[str, str], dict[str, Any]] = {}
    with table.writing() as stream:

        def write(problem: dict[str, Any]) -> None:
            if strict and problem["action"] not in ("dropped", "kept"):
                raise InputError(f"{findings.where(problem)} Fix it, or leave out --strict.")
            stream.write(orjson.dumps(problem, option=orjson.OPT_APPEND_NEWLINE))
            kind = kinds.setdefault((problem["action"], problem["kind"]), {**problem, "count": 0})
            kind["count"] += 1

        for problem in sequence.problems():
            write(problem)
        for row in removed.tolist():
            file, line = sequence.place_of(row)
            detail = "another document has the same text, with the same labels or later ones"
            what = {"kind": "duplicate", "action": "dropped", "detail": detail}
            write({"file": file, "line": line, **what})
    return list(kinds.values())


def _unusable_records(sequence: Sequence) -> dict[str, dict[str, Any]]:
    """Count each file's records that are rejected, other than by an annotator. Name the first."""
    records = Counter[str]()
    files: dict[str, dict[str, Any]] = {}
    for placed in sequence.placed:
        records[placed.file] += placed.segment.facts.get("records", 0)
        if count := placed.segment.facts.get("unusable"):
            if placed.file not in files:
                rejected = (p for p in sequence.problems_in(placed) if p["action"] == "rejected")
                first = next(problem for problem in rejected if problem["kind"] != NOT_ACCEPTED)
                files[placed.file] = {"count": 0, "first": findings.where(first)}
            files[placed.file]["count"] += count
    return {file: {**found, "records": records[file]} for file, found in files.items()}


def _content_fingerprint(sequence: Sequence, keep: numpy.ndarray) -> str:
    total = hashlib.sha256()
    for placed in sequence.placed:
        if placed.segment.rows:
            keys = sequence.keys(placed)[keep[placed.position :][: placed.segment.rows]]
            total.update(numpy.column_stack([keys["text"], keys["annotation"]]).tobytes())
    return total.hexdigest()[:20]
