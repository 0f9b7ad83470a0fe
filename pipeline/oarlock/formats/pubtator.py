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
    first = next((line for line in lines if line.strip()), "")
    return bool((found := _PASSAGE.fullmatch(first)) and found[2] == "t")


def scan(view: View) -> Iterator[tuple[int, list[str]]]:
    for number, block in blocks(view):
        starts = [at for at, line in enumerate(block) if not at or matches([line])]
        for start, stop in zip(starts, [*starts[1:], len(block)], strict=True):
            yield number + start, block[start:stop]


def parse(raw: list[str], layout: Layout) -> Record:
    if raw == [OVERSIZE]:
        raise Rejected("too-large", TOO_LARGE)
    passages = [found for line in raw if (found := _PASSAGE.fullmatch(line))]
    if not passages or passages[0][2] != "t":
        raise Rejected("bad-record", f"{shown(raw[0])} is not a title, as in 123|t|Title")
    record = Record(" ".join(found[3] for found in passages if found[3]), {"id": passages[0][1]})
    mentions = []
    for line in (line for line in raw if not _PASSAGE.fullmatch(line)):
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
    trimmed = " ".join(filter(None, (found[3].rstrip() for found in passages)))
    record.text = max(
        (record.text or "", trimmed),
        key=lambda text: sum(text[s[0] : s[1]] == s.quote for s in spans),
    )
    return record
