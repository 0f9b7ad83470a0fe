"""Plain text: a document on each line."""

from collections.abc import Iterator

from oarlock.formats.record import TOO_LARGE, Entry, Layout, ReadOptions, Record, Rejected
from oarlock.formats.sources import Source
from oarlock.formats.view import OVERSIZE, View

ENTRY = Entry.LINE
OPTIONS = ("encoding",)


def settle(source: Source, layout: Layout, options: ReadOptions) -> Layout:
    return layout


def scan(view: View) -> Iterator[tuple[int, str]]:
    return ((number, line.rstrip("\r\n")) for number, line in view.lines() if line.strip())


def parse(raw: str, layout: Layout) -> Record:
    if raw == OVERSIZE:
        raise Rejected("too-large", TOO_LARGE)
    return Record(text=raw)
