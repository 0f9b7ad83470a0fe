"""The finished segments in input order, each with its place in the corpus and in its file."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy

from oarlock.partition.journal import Journal, Segment
from oarlock.preprocess.pieces import PieceReader
from oarlock.preprocess.survey import Item


@dataclass(frozen=True)
class Placed:
    segment: Segment
    file: str
    position: int
    """The number of rows before it."""
    lines_before: int


class Sequence:
    def __init__(self, items: list[Item], journal: Journal) -> None:
        self.placed: list[Placed] = []
        self.rows = 0
        self._reader = PieceReader(journal.folder)
        for item in items:
            lines = 0
            for segment in journal.finished(item.key):
                self.placed.append(Placed(segment, str(item.source), self.rows, lines))
                self.rows += segment.rows
                lines += segment.facts.get("lines", 0)

    def total(self, fact: str) -> int:
        return sum(placed.segment.facts.get(fact, 0) for placed in self.placed)

    def keys(self, placed: Placed) -> numpy.ndarray:
        segment = placed.segment
        return self._reader.keys(segment.piece)[segment.first_row :][: segment.rows]

    def problems(self, placed: Placed) -> Iterator[dict[str, Any]]:
        facts = placed.segment.facts
        if "skipped" in facts and not placed.segment.start:
            entry = {"kind": "not-annotations", "action": "skipped", "detail": facts["skipped"]}
            yield {"file": placed.file, "line": None, **entry}
        first, last = facts["problems"]
        if first < last:
            found = self._reader.problems(placed.segment.piece)[first:last]
            for entry in sorted(found, key=lambda entry: entry["line"]):
                yield {"file": placed.file, **entry, "line": entry["line"] + placed.lines_before}

    def place_of(self, row: int) -> tuple[str, int]:
        """The file and line of a row."""
        placed = self.placed[bisect_right(self.placed, row, key=lambda p: p.position) - 1]
        line = self.keys(placed)["line"][row - placed.position]
        return placed.file, int(line) + placed.lines_before
