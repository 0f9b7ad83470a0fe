"""The first pass, over large files only: settle the layout, and make each one enterable."""

import json
from dataclasses import asdict, dataclass, replace

from oarlock.errors import InputError
from oarlock.formats.detect import READERS, detect
from oarlock.formats.record import Entry, Layout, NotAnnotations, ReadOptions
from oarlock.formats.sources import Source
from oarlock.formats.view import View
from oarlock.runtime.journal import Segment, Segments, noted, piece_name
from oarlock.runtime.partitions import Chunk, Partition
from oarlock.storage.location import Location

LARGE_BYTES = 128 << 10
LARGE_COMPRESSED_BYTES = 16 << 10


@dataclass(frozen=True)
class Item:
    """A file to read. A small one has no layout yet: the worker that reads it settles that."""

    source: Source
    key: str
    layout: Layout | None = None
    spool: Source | None = None
    """The raw records on a line each, if the file itself can be read only from its start."""

    def __str__(self) -> str:
        return str(self.source)

    @property
    def whole(self) -> Chunk:
        """The chunk that covers the file or its spool. It can be divided once it has a layout."""
        size = max((self.spool or self.source).size, 1)
        return Chunk(self, 0, size, divisible=self.layout is not None)


def is_large(source: Source) -> bool:
    """Say whether a file is large enough to be surveyed, and then read in several chunks."""
    name = source.location.name.lower()
    packed = name.endswith(".xlsx") or not name.endswith(source.extension)
    return source.size > (LARGE_COMPRESSED_BYTES if packed else LARGE_BYTES)


def entry_of(layout: Layout) -> Entry:
    """Return where a reader can enter a file with this layout."""
    entry = Entry.START if "unit" in layout.details else READERS[layout.format].ENTRY
    return entry if entry is Entry.ROW or layout.seekable else Entry.START


def surveyed(item: Item, surveys: Segments, folder: Location) -> Item:
    """Return the item with the layout and the spool that its survey has found, if it has one."""
    for segment in surveys.finished(survey_key(item)):
        if "layout" in (facts := segment.facts):
            spool = Source(folder / f"{segment.piece}.rows", facts["spool"], "")
            layout = Layout(**facts["layout"])
            return replace(item, layout=layout, spool=spool if facts["spool"] else None)
    return item


def survey_key(item: Item) -> str:
    """Return the key under which the journal has an item's survey."""
    return f"survey {item.key}"


@dataclass(frozen=True)
class SurveyTask:
    """Surveys large files, each of which is one chunk."""

    folder: Location
    mark: str
    options: ReadOptions
    isolation: str

    def prepare(self) -> None:
        """Do nothing, because a survey loads no model."""

    def run(self, partition: Partition) -> list[Segment]:
        """Return a segment for each file, whose facts hold its layout and its spool's size."""
        # A crash divides a file's chunk, and the whole file goes with its first part.
        return [self._survey(chunk.item) for chunk in partition if chunk.start == 0]

    def give_up(self, chunk: Chunk, cause: str) -> None:
        """Fail, because a file that cannot be opened cannot be read."""
        raise InputError(f"{chunk.item}: the process that opened it {cause}, twice. Leave it out.")

    def _survey(self, item: Item) -> Segment:
        name = piece_name(f"survey {self.mark}", [item.whole])
        facts = {}
        if finished := noted(self.folder, name):
            return finished[0]
        with (self.folder / f"{name}.rows").writing() as spool:
            try:
                layout = detect(item.source, self.options)
            except NotAnnotations:
                pass  # The reading pass meets this again, and reports it.
            else:
                if entry_of(layout) is Entry.START:
                    for record in READERS[layout.format].scan(View(item.source, layout)):
                        spool.write(json.dumps(record).encode() + b"\n")
                facts = {"layout": asdict(layout), "spool": spool.tell()}
        return Segment(survey_key(item), 0, item.whole.stop, name, 0, 0, facts)
