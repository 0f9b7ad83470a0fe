"""fastText: a document on each line, with its classes as `__label__name` before or after it."""

import re

from oarlock.formats import text
from oarlock.formats.record import Layout, Record

ENTRY = text.ENTRY
OPTIONS = text.OPTIONS

_LABEL = re.compile(r"__label__([^\s,]+)(?:,?\s*)")
_MARK = "__label__"

settle = text.settle
scan = text.scan


def matches(lines: list[str]) -> bool:
    """Say whether most lines start or end with a label."""
    filled = [line.split() for line in lines if line.strip()]
    marked = sum(words[0].startswith(_MARK) or words[-1].startswith(_MARK) for words in filled)
    return marked * 2 > len(filled)


def parse(raw: str, layout: Layout) -> Record:
    """Return a line's text, with the labels at its start and its end as categories."""
    line = (text.parse(raw, layout).text or "").strip()
    names = []
    start = 0
    while label := _LABEL.match(line, start):
        names.append(label[1])
        start = label.end()
    stop = len(line)
    while (at := line.rfind(_MARK, start, stop)) > 0:
        label = _LABEL.fullmatch(line, at, stop)
        if not label:
            break
        names.append(label[1])
        stop = at
    cats = dict.fromkeys(names, 1.0) or None
    return Record(text=line[start:stop].rstrip(), cats=cats, only_positive=True)
