"""Plain text: the whole file is one document."""

from collections.abc import Iterator

from oarlock.formats import text
from oarlock.formats.record import MAX_RECORD_BYTES, Entry
from oarlock.formats.view import OVERSIZE, View

ENTRY = Entry.START
OPTIONS = text.OPTIONS

settle = text.settle
parse = text.parse


def scan(view: View) -> Iterator[tuple[int, str]]:
    """Yield the whole text as one record, or `OVERSIZE` if it is over the size limit."""
    whole = ""
    for block in view.text():
        whole += block
        if len(whole) > MAX_RECORD_BYTES:
            whole = OVERSIZE
            break
    yield 1, whole
