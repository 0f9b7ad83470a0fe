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
    """Say whether the lines open as a JSON array or object does."""
    return _OPENING.match("\n".join(line[:500] for line in lines[:50])) is not None


def settle(source: Source, layout: Layout, options: ReadOptions) -> Layout:
    """Refuse a JSON file in which none of the first values is a record."""
    values = (raw for _, raw in scan(View(source, layout)) if raw)
    opening = list(islice(values, 20))
    if opening and not any(map(is_record, opening)):
        raise NotAnnotations(f"{source} is JSON, but not a list of records with a text each.")
    return layout


def scan(view: View) -> Iterator[tuple[int, Any]]:
    """Yield each record with its line. Records inside a wrapper object all have the wrapper's."""
    reader = _Reader(view)
    in_array = False
    while character := reader.peek():
        bracket = "]" if in_array else "["
        if character == bracket:
            reader.skip()
            in_array = not in_array
            continue
        line = reader.line
        value = reader.value()
        records = None if in_array else unwrapped(value)
        if records is None:
            records = [value]
        for record in records:
            for paragraph in paragraphs_of(record):
                yield line, paragraph
    if in_array:
        raise reader.error("the file ends inside its array. Copy it again")


def load(raw: Any, layout: Layout) -> Any:
    """Return the record as it is, or reject it if it is null."""
    if raw is None:
        raise Rejected("not-accepted", "the record is null, as a skipped text is")
    return raw


class _Reader:
    """A cursor that decodes one JSON value at a time, and reads the file as far as it needs."""

    def __init__(self, view: View) -> None:
        self.line = 1
        self._source = view.source
        self._blocks = view.text()
        self._text = ""
        self._at = 0

    def peek(self) -> str:
        """Skip spaces and commas, and return the next character, or "" at the end of the file."""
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
                position = getattr(error, "pos", self._at)
                cause = getattr(error, "msg", error)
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
        """Read more of the file, and say whether there was any.

        At least as much is read as is already held, so that a long record is not parsed often.
        """
        held = len(self._text) - self._at
        added = "".join(islice(self._blocks, held // (1 << 18) + 1))
        if added:
            self._text = self._text[self._at :] + added
            self._at = 0
        return bool(added)
