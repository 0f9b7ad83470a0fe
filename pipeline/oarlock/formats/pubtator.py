"""PubTator: an article's title and abstract, and then a line for each mention or relation."""

import re
from collections.abc import Iterator

from oarlock.formats import text
from oarlock.formats.record import TOO_LARGE, Entry, Layout, Problem, Record, Rejected, shown
from oarlock.formats.values import EVERYWHERE, read_spans
from oarlock.formats.view import OVERSIZE, View, blocks

ENTRY = Entry.BLOCK
OPTIONS = text.OPTIONS

_PASSAGE = re.compile(r"([^|\s]+)\|([ta])\|(.*)")

settle = text.settle


def matches(lines: list[str]) -> bool:
    """Say whether the first line that is not blank is a title, as in `123|t|Title`."""
    first = next((line for line in lines if line.strip()), "")
    passage = _PASSAGE.fullmatch(first)
    return passage is not None and passage[2] == "t"


def scan(view: View) -> Iterator[tuple[int, list[str]]]:
    """Yield each article's lines. A title starts an article even without a blank line before it."""
    for number, block in blocks(view):
        starts = [at for at, line in enumerate(block) if at == 0 or matches([line])]
        for start, stop in zip(starts, [*starts[1:], len(block)], strict=True):
            yield number + start, block[start:stop]


def parse(raw: list[str], layout: Layout) -> Record:
    """Return an article's title and abstract as one text, with its mentions as spans."""
    if raw == [OVERSIZE]:
        raise Rejected("too-large", TOO_LARGE)
    passages = [match for match in map(_PASSAGE.fullmatch, raw) if match]
    if not passages or passages[0][2] != "t":
        raise Rejected("bad-record", f"{shown(raw[0])} is not a title, as in 123|t|Title")
    texts = [passage[3] for passage in passages]
    as_written = " ".join(filter(None, texts))
    record = Record(text=as_written, row={"id": passages[0][1]})
    mentions = []
    for line in raw:
        if _PASSAGE.fullmatch(line):
            continue
        fields = line.split("\t")
        if len(fields) >= 5 and fields[1].strip().isdecimal():
            names = "start", "end", "text", "label", "kb_id"
            mentions.append(dict(zip(names, fields[1:], strict=False)))
        elif len(fields) < 4 or fields[1].isdecimal():  # Others are relations.
            detail = f"{shown(line)} is not five columns with tabs between them, so it is left out"
            record.problems.append(Problem("bad-span", detail))
            record.unknown.append(EVERYWHERE)
    record.spans = spans = read_spans(mentions, record)
    # Offsets count a title's last spaces, unless an editor has added those since.
    trimmed = " ".join(filter(None, map(str.rstrip, texts)))

    def fitting_spans(candidate: str) -> int:
        return sum(candidate[span.start : span.end] == span.quote for span in spans)

    record.text = max(as_written, trimmed, key=fitting_spans)
    return record
