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
    words = [line.split() for line in lines if line.strip()]
    marked = sum(one[0].startswith(_MARK) or one[-1].startswith(_MARK) for one in words)
    return marked * 2 > len(words)


def parse(raw: str, layout: Layout) -> Record:
    line, names, start = (text.parse(raw, layout).text or "").strip(), [], 0
    while found := _LABEL.match(line, start):
        names.append(found[1])
        start = found.end()
    stop = len(line)
    while (at := line.rfind(_MARK, start, stop)) > 0 and (
        found := _LABEL.fullmatch(line, at, stop)
    ):
        names.append(found[1])
        stop = at
    cats = dict.fromkeys(names, 1.0) or None
    return Record(text=line[start:stop].rstrip(), cats=cats, only_positive=True)
