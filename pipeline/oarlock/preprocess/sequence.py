"""The finished segments in input order, and the documents among them that have the same text."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy

from oarlock.corpus.manifest import to_rows
from oarlock.preprocess.pieces import LABEL_BITS, PieceReader
from oarlock.runtime.journal import Segment, Segments
from oarlock.storage.location import Location

KEYS_PER_PASS = 250_000
MOST_PASSES = 32


@dataclass(frozen=True)
class Placed:
    """A segment with its place in the input: its file, and the rows and lines before it."""

    segment: Segment
    file: str
    position: int
    """The number of rows before it."""
    lines_before: int


class Sequence:
    """The segments of all files in input order, from which the corpus is made."""

    def __init__(self, files: dict[str, str], segments: Segments, folder: Location) -> None:
        """`files` has each file's name under its key, in order. `folder` holds the pieces."""
        self.placed: list[Placed] = []
        self.rows = 0
        self._reader = PieceReader(folder)
        for key, file in files.items():
            lines = 0
            for segment in segments.finished(key):
                self.placed.append(Placed(segment, file, self.rows, lines))
                self.rows += segment.rows
                lines += segment.facts.get("lines", 0)

    def total(self, fact: str) -> int:
        """Return the sum of a count, such as "records", over all segments."""
        return sum(placed.segment.facts.get(fact, 0) for placed in self.placed)

    def keys(self, placed: Placed) -> numpy.ndarray:
        """Return the keys of a segment's rows."""
        segment = placed.segment
        return self._reader.keys(segment.piece)[segment.first_row :][: segment.rows]

    def first_rows(self, placed: list[Placed], count: int) -> list[dict[str, Any]]:
        """Return the first `count` rows of some segments, with lines counted in the whole file."""
        rows: list[dict[str, Any]] = []
        for current in placed:
            segment = current.segment
            if size := min(segment.rows, count - len(rows)):
                table = self._reader.rows(segment.piece).slice(segment.first_row, size)
                for row in to_rows(table):
                    rows.append({**row, "line": row["line"] + current.lines_before})
        return rows

    def problems(self) -> Iterator[dict[str, Any]]:
        """Return the problems of all files, in input order."""
        return chain.from_iterable(map(self.problems_in, self.placed))

    def problems_in(self, placed: Placed) -> Iterator[dict[str, Any]]:
        """Yield a segment's problems in the order of their lines, each with its file."""
        facts = placed.segment.facts
        if "skipped" in facts and not placed.segment.start:
            entry = {"kind": "not-annotations", "action": "skipped", "detail": facts["skipped"]}
            yield {"file": placed.file, "line": None, **entry}
        first, last = facts["problems"]
        if first < last:
            entries = self._reader.problems(placed.segment.piece)[first:last]
            for entry in sorted(entries, key=lambda entry: entry["line"]):
                yield {"file": placed.file, **entry, "line": entry["line"] + placed.lines_before}

    def place_of(self, row: int) -> tuple[str, int]:
        """Return the file and line of a row."""
        placed = self.placed[bisect_right(self.placed, row, key=lambda p: p.position) - 1]
        line = self.keys(placed)["line"][row - placed.position]
        return placed.file, int(line) + placed.lines_before


@dataclass
class Duplicates:
    """The documents that repeat another's text, and the texts whose copies disagree."""

    surplus: numpy.ndarray = field(default_factory=lambda: numpy.zeros(0, dtype="int64"))
    """The rows that are not the copy of their text to keep, in order."""
    conflicts: int = 0
    """The number of texts that are labelled in more than one way."""
    first_conflict: int | None = None
    """A row whose labels differ from another copy's, to be shown as an example."""


def find_duplicates(sequence: Sequence) -> Duplicates:
    """Find the repeated texts. A large corpus takes several passes, each over a share of hashes."""
    duplicates = Duplicates()
    passes = min(sequence.rows // KEYS_PER_PASS + 1, MOST_PASSES)
    surplus = [duplicates.surplus]
    for bucket in range(passes):
        keys, rows = _bucket(sequence, bucket, passes)
        # Within each text, the last copy that has any annotation comes first.
        order = numpy.lexsort((-rows, keys["labels"] < 0, keys["text"]))
        keys, rows = keys[order], rows[order]
        _, firsts, texts = numpy.unique(keys["text"], return_index=True, return_inverse=True)
        labels = keys["annotation"] >> LABEL_BITS
        agrees = labels == labels[firsts][texts]
        # Of the copies that agree with it, the earliest is kept, so that a repeat changes nothing.
        kept = rows[firsts]
        numpy.minimum.at(kept, texts[agrees], rows[agrees])
        surplus.append(rows[rows != kept[texts]])
        differing = numpy.flatnonzero(~agrees)
        if len(differing):
            duplicates.conflicts += len(numpy.unique(keys["text"][differing]))
            first = int(rows[differing].min())
            if duplicates.first_conflict is None or first < duplicates.first_conflict:
                duplicates.first_conflict = first
    duplicates.surplus = numpy.sort(numpy.concatenate(surplus))
    return duplicates


def _bucket(sequence: Sequence, bucket: int, passes: int) -> tuple[numpy.ndarray, numpy.ndarray]:
    keys, rows = [], []
    for placed in sequence.placed:
        if placed.segment.rows:
            all_keys = sequence.keys(placed)
            chosen = numpy.flatnonzero(all_keys["text"] % passes == bucket)
            keys.append(all_keys[chosen])
            rows.append(chosen + placed.position)
    return numpy.concatenate(keys, dtype=keys[0].dtype, casting="no"), numpy.concatenate(rows)
