"""brat's standoff format: a `.txt` file, and an `.ann` file of offsets into it."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

from oarlock.errors import InputError
from oarlock.formats.encoding import notes_on, settle_encoding
from oarlock.formats.record import (
    MAX_RECORD_BYTES,
    TOO_LARGE,
    CharSpan,
    Entry,
    Layout,
    Problem,
    ReadOptions,
    Record,
    Rejected,
    shown,
)
from oarlock.formats.sources import Source
from oarlock.formats.values import EVERYWHERE
from oarlock.formats.view import View

ENTRY = Entry.START
OPTIONS = ("encoding",)

_ENTITY = re.compile(r"T\S*\s+(\S+) (\d{1,9} \d{1,9}(?:;\d{1,9} \d{1,9})*)(?:[\t ](.*))?")


def _text_file(source: Source) -> Source:
    if source.companion is None:
        raise InputError(f"{source} has no .txt file beside it. brat needs both.")
    return replace(source, location=source.companion)


def settle(source: Source, layout: Layout, options: ReadOptions) -> Layout:
    """Return the layout with the encoding of the `.txt` file, which may have its own."""
    encoding = settle_encoding(_text_file(source), options.encoding)
    notes = dict.fromkeys([*layout.notes, *notes_on(encoding, options.encoding)])
    return replace(layout, details={"text_encoding": encoding}, notes=list(notes))


def scan(view: View) -> Iterator[tuple[int, tuple[str | None, list[str]]]]:
    """Yield the one record: the text, or None if it is too large, and the annotation lines."""
    if view.source.size > MAX_RECORD_BYTES:
        yield 1, (None, [])
        return
    text_layout = replace(view.layout, encoding=view.layout.details["text_encoding"])
    text = "".join(View(_text_file(view.source), text_layout).text())
    yield 1, (text, [line.rstrip("\r\n") for _, line in view.lines()])


def parse(raw: tuple[str | None, list[str]], layout: Layout) -> Record:
    """Return the text with its entities. Bad lines and discontinuous spans are reported."""
    text, lines = raw
    if text is None:
        raise Rejected("too-large", TOO_LARGE)
    spans: list[CharSpan] = []
    record = Record(text=text, spans=spans)
    for number, line in enumerate(lines, 1):
        # Relations, events, attributes, normalisations and notes are not entities.
        if not line.strip() or line.lstrip()[0] in "REAMN#*":
            continue
        match = _ENTITY.fullmatch(line.lstrip())
        if match is None:
            detail = f"line {number}, {shown(line)}, is not a brat annotation and is left out"
            record.problems.append(Problem("bad-span", detail))
            record.unknown.append(EVERYWHERE)
            continue
        label, offsets, quote = match.groups()
        fragments = sorted(tuple(map(int, pair.split())) for pair in offsets.split(";"))
        start, end = fragments[0][0], fragments[-1][1]
        # A span over a line break is written as fragments with only the break between them.
        gaps = [(before[1], after[0]) for before, after in pairwise(fragments)]
        if any(text[left:right].strip() and right - left > 1 for left, right in gaps):
            detail = (
                f"line {number}: spaCy has no entities in separate fragments, so it is left out"
            )
            record.problems.append(Problem("discontinuous-span", detail))
            record.unknown += [(left, right) for left, right in fragments]
        else:
            spans.append(CharSpan(start, end, label, quote or None))
    return record
