"""A JSON array of records, or JSON records one after another, read without holding them all."""

import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from oarlock.errors import InputError
from oarlock.formats.jsonl import unwrapped
from oarlock.formats.record import (
    MAX_RECORD_BYTES,
    TOO_LARGE,
    Entry,
    Layout,
    NotAnnotations,
    ReadOptions,
    Rejected,
)
from oarlock.formats.shapes import is_record, paragraphs_of
from oarlock.formats.sources import Source
from oarlock.formats.view import View

ENTRY = Entry.START
OPTIONS = ("encoding",)

_BETWEEN = re.compile(r"[\s,\ufeff]*")
_OPENING = re.compile(r'\s*(\[\s*([\[{\]]|"[^"]*"\s*[,\]])|\{\s*["}])')
_DECODER = json.JSONDecoder(strict=False)


def matches(lines: list[str]) -> bool:
    return _OPENING.match("\n".join(line[:500] for line in lines[:50])) is not None


def settle(source: Source, layout: Layout, options: ReadOptions) -> Layout:
    opening = list(islice(filter(None, (raw for _, raw in scan(View(source, layout)))), 20))
    if opening and not any(map(is_record, opening)):
        raise NotAnnotations(f"{source} is JSON, but not a list of records with a text each.")
    return layout


def scan(view: View) -> Iterator[tuple[int, Any]]:
    reader = _Reader(view)
    depth = 0
    while mark := reader.peek():
        if mark == "[]"[depth]:
            reader.skip()
            depth = 1 - depth
            continue
        line, value = reader.line, reader.value()
        inner = None if depth else unwrapped(value)
        for record in [value] if inner is None else inner:
            for paragraph in paragraphs_of(record):
                yield line, paragraph
    if depth:
        raise reader.error("the file ends inside its array. Copy it again")


def load(raw: Any, layout: Layout) -> Any:
    if raw is None:
        raise Rejected("not-accepted", "the record is null, as a skipped text is")
    return raw


class _Reader:
    def __init__(self, view: View) -> None:
        self.line = 1
        self._source = view.source
        self._blocks = view.text()
        self._text = ""
        self._at = 0

    def peek(self) -> str:
        """The next character that matters, or nothing at the end of the file."""
        while True:
            gap = _BETWEEN.match(self._text, self._at)
            assert gap
            self._advance(gap.end())
            if self._at < len(self._text) or not self._more():
                return self._text[self._at : self._at + 1]

    def skip(self) -> None:
        self._at += 1

    def value(self) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except RecursionError:
                raise self.error("the record is nested too deeply. Flatten it") from None
            except ValueError as error:
                position, cause = getattr(error, "pos", self._at), getattr(error, "msg", error)
                cut_off = position > len(self._text) - 16 or "Unterminated" in str(cause)
                if cut_off and len(self._text) - self._at > MAX_RECORD_BYTES:
                    raise self.error(TOO_LARGE) from None
                if cut_off and self._more():
                    continue
                self._advance(position)
                raise self.error(f"this is not valid JSON ({cause}). Fix the file") from None
            if end < len(self._text) or not self._more():
                self._advance(end)
                return value

    def error(self, message: str) -> InputError:
        return InputError(f"{self._source}, line {self.line}: {message}.")

    def _advance(self, to: int) -> None:
        self.line += self._text.count("\n", self._at, to)
        self._at = to

    def _more(self) -> bool:
        """Read at least as much again as is held, so that a long record is not parsed often."""
        held = len(self._text) - self._at
        added = "".join(islice(self._blocks, held // (1 << 18) + 1))
        if added:
            self._text, self._at = self._text[self._at :] + added, 0
        return bool(added)
