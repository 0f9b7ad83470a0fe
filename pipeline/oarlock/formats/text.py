"""Plain text: a document on each line."""

from collections.abc import Iterator

from oarlock.formats.record import TOO_LARGE, Entry, Layout, ReadOptions, Record, Rejected
from oarlock.formats.sources import Source
from oarlock.formats.view import OVERSIZE, View

ENTRY = Entry.LINE
OPTIONS = ("encoding",)


def settle(source: Source, layout: Layout, options: ReadOptions) -> Layout:
    """Return the layout as it is, since this format leaves nothing to decide."""
    return layout


def scan(view: View) -> Iterator[tuple[int, str]]:
    """Return the lines that are not blank, each with its number and without its ending."""
    return ((number, line.rstrip("\r\n")) for number, line in view.lines() if line.strip())


def parse(raw: str, layout: Layout) -> Record:
    """Return the text as a record without annotation, or reject it if it is too large."""
    if raw == OVERSIZE:
        raise Rejected("too-large", TOO_LARGE)
    return Record(text=raw)
