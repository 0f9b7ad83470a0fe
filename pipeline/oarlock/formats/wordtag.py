"""A sentence on each line, with each token as `word|tag`, `word|POS|tag` or `word/tag`."""

from dataclasses import replace
from itertools import islice

from oarlock.errors import InputError
from oarlock.formats import text
from oarlock.formats.record import Layout, ReadOptions, Record, Rejected, shown
from oarlock.formats.sources import Source
from oarlock.formats.tags import are_tags, scheme_of, to_iob2
from oarlock.formats.view import View

ENTRY = text.ENTRY
OPTIONS = text.OPTIONS

scan = text.scan


def _separator(lines: list[str]) -> str | None:
    """Return the character that joins most tokens to their tags, or None if none does."""
    tokens = [token for line in lines for token in line[:2000].split()]
    for mark in "|/":
        tags = [token.rpartition(mark)[2] for token in tokens if mark in token[1:]]
        if len(tags) >= 0.8 * len(tokens) and are_tags(tags):
            return mark
    return None


def matches(lines: list[str]) -> bool:
    """Say whether the lines are sentences of tagged words. One token on each line is a table."""
    return any(len(line.split()) > 1 for line in lines) and _separator(lines) is not None


def settle(source: Source, layout: Layout, options: ReadOptions) -> Layout:
    """Find the separator, the tag scheme, and whether the tokens have a part of speech."""
    lines = [line for _, line in islice(scan(View(source, layout)), 1000)]
    if (mark := _separator(lines)) is None:
        raise InputError(f"{source}: its tokens are not word|tag. Leave out --format.")
    tokens = [line.split() for line in lines]
    scheme = scheme_of([token.rpartition(mark)[2] for token in line] for line in tokens)
    with_pos = [token.count(mark) > 1 for line in tokens for token in line]
    width = 3 if sum(with_pos) > 0.8 * len(with_pos) else 2
    return replace(layout, details={"separator": mark, "scheme": scheme, "width": width})


def parse(raw: str, layout: Layout) -> Record:
    """Return a sentence's words and tags. A token that lacks either rejects the sentence."""
    details = layout.details
    tokens = (text.parse(raw, layout).text or "").split()
    mark, width = details["separator"], details["width"]
    rows = [token.rsplit(mark, width - 1) for token in tokens]
    for token, row in zip(tokens, rows, strict=True):
        if len(row) < width or not row[0]:
            raise Rejected("bad-columns", f"{shown(token)} lacks a word or a tag. Give it both")
    record = Record(row={"words": [row[0] for row in rows]})
    record.row["ents"] = to_iob2([row[-1] for row in rows], details["scheme"], record.problems)
    if width == 3:
        record.row["tags"] = [row[1] or None for row in rows]
    return record
