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
from oarlock.storage.fingerprint import fingerprint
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
    """Turn a failure to read the pieces into an error that gives the remedy."""
    try:
        yield
    except (OSError, ValueError) as error:
        raise machine_fault(error) or InputError(
            f"A file in {folder} is missing or damaged. Delete that folder, which only saves "
            "work, and run the command again."
        ) from None


def piece_name(mark: str, partition: Iterable[Chunk]) -> str:
    """Return the name of a partition's piece. It is the same each time that the partition runs.

    `mark` is unique to the pass, and each item has a `key`.
    """
    return fingerprint(mark, [(one.item.key, one.start, one.stop) for one in partition])[:16]


def noted(folder: Location, piece: str) -> list[Segment]:
    """Return the segments that have been noted for a piece, if any.

    Dask repeats a finished task when its worker is lost. It then need not do its work again.
    """
    if not (note := folder / f"{piece}.done").exists():
        return []
    with damage_in(folder):
        return [Segment(**entry) for entry in note.read_json()]


class Segments:
    """Finished chunks, under the keys of their items."""

    def __init__(self, segments: Iterable[Segment] = ()) -> None:
        self._segments: dict[str, list[Segment]] = defaultdict(list)
        self.add(segments)

    def add(self, segments: Iterable[Segment]) -> None:
        """Take further segments."""
        for segment in segments:
            self._segments[segment.key].append(segment)

    def finished(self, key: str) -> list[Segment]:
        """Return the segments of an item in order, without overlaps."""
        chosen: list[Segment] = []
        for segment in sorted(self._segments.get(key, ()), key=lambda s: (s.start, -s.stop)):
            if not chosen or segment.start >= chosen[-1].stop:
                chosen.append(segment)
        return chosen

    def missing(self, key: str, whole: Chunk) -> list[Chunk]:
        """Return the parts of an item that no segment covers."""
        gaps, position = [], whole.start
        for segment in self.finished(key):
            gaps.append(replace(whole, start=position, stop=segment.start))
            position = segment.stop
        gaps.append(replace(whole, start=position))
        return [gap for gap in gaps if gap.units > 0]


class Journal(Segments):
    """Pieces are files that workers write. Each counts once the client has noted its segments."""

    def __init__(self, root: Location, durable: bool = True) -> None:
        super().__init__()
        self._durable = durable
        self.folder = root / STATE / "pieces"
        names = set(self.folder.names())
        for name in sorted(names):
            piece, _, ending = name.partition(".")
            if ending == "done" and f"{piece}.rows" in names:
                self.add(noted(self.folder, piece))

    def note(self, segments: list[Segment]) -> None:
        """Record that these segments are finished, for this run and for later ones."""
        if self._durable:
            for piece, some in groupby(segments, lambda segment: segment.piece):
                (self.folder / f"{piece}.done").write(orjson.dumps(list(map(vars, some))))
        self.add(segments)

    def keep_only(self, pieces: set[str]) -> None:
        """Delete the files of every other piece."""
        # Sorted names put a piece's note before its rows, so a kill leaves no note without rows.
        for name in self.folder.names():
            if name.partition(".")[0] not in pieces:
                (self.folder / name).remove()
