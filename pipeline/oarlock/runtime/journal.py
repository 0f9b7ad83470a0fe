"""The ranges that are finished, so that a rerun does only what is missing or changed."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import orjson

from oarlock.errors import InputError, machine_fault
from oarlock.runtime.partitions import Chunk
from oarlock.storage.commits import STATE
from oarlock.storage.location import Location


@dataclass(frozen=True)
class Segment:
    """A finished chunk, whose results are `rows` rows of a piece from `first_row` on."""

    key: str
    """Names the item, its version, and the settings that it was done with."""
    start: int
    stop: int
    piece: str
    first_row: int
    rows: int
    facts: dict[str, Any]


@contextmanager
def damage_in(folder: Location) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise machine_fault(error) or InputError(
            f"A file in {folder} is missing or damaged. Delete that folder, which only saves "
            "work, and run the command again."
        ) from None


class Journal:
    """Pieces are files that workers write. Each counts once the client has noted its segments."""

    def __init__(self, root: Location, durable: bool = True) -> None:
        self._durable = durable
        self.folder = root / STATE / "pieces"
        self._segments: dict[str, list[Segment]] = defaultdict(list)
        names = set(self.folder.names())
        for name in sorted(names):
            piece, _, ending = name.partition(".")
            if ending == "done" and f"{piece}.rows" in names:
                with damage_in(self.folder):
                    self._remember(Segment(**entry) for entry in (self.folder / name).read_json())

    def note(self, segments: list[Segment]) -> None:
        if self._durable:
            for piece, some in groupby(segments, lambda segment: segment.piece):
                (self.folder / f"{piece}.done").write(orjson.dumps(list(map(vars, some))))
        self._remember(segments)

    def finished(self, key: str) -> list[Segment]:
        """The segments of an item in order, without overlaps."""
        chosen: list[Segment] = []
        for segment in sorted(self._segments.get(key, ()), key=lambda s: (s.start, -s.stop)):
            if not chosen or segment.start >= chosen[-1].stop:
                chosen.append(segment)
        return chosen

    def missing(self, key: str, whole: Chunk) -> list[Chunk]:
        gaps, position = [], whole.start
        for segment in self.finished(key):
            gaps.append(replace(whole, start=position, stop=segment.start))
            position = segment.stop
        gaps.append(replace(whole, start=position))
        return [gap for gap in gaps if gap.units > 0]

    def keep_only(self, pieces: set[str]) -> None:
        # Sorted names put a piece's note before its rows, so a kill leaves no note without rows.
        for name in self.folder.names():
            if name.partition(".")[0] not in pieces:
                (self.folder / name).remove()

    def _remember(self, segments: Iterable[Segment]) -> None:
        for segment in segments:
            self._segments[segment.key].append(segment)
