"""One JSON record on each line."""

import json
from collections.abc import Iterator
from typing import Any

import orjson

from oarlock.formats.keys import TEXT_KEYS
from oarlock.formats.record import TOO_LARGE, Entry, Layout, ReadOptions, Rejected
from oarlock.formats.shapes import is_record
from oarlock.formats.sources import Source
from oarlock.formats.tokens import WORD_KEYS, are_words
from oarlock.formats.values import first, folded
from oarlock.formats.view import BLANK, OVERSIZE, View

ENTRY = Entry.LINE
OPTIONS = ("encoding",)


def load(line: str, layout: Layout | None = None) -> Any:
    """Return the value on a line, or reject a line that is too large or not valid JSON."""
    if line == OVERSIZE:
        raise Rejected("too-large", TOO_LARGE)
    try:
        return orjson.loads(line)
    except orjson.JSONDecodeError:
        pass
    try:
        # This parser is slower, but it takes the NaN that pandas writes, and raw tabs in strings.
        return json.loads(line, strict=False)
    except RecursionError:
        raise Rejected("too-deep", "the record is nested too deeply. Flatten it") from None
    except ValueError as error:
        place = f" at character {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else ""
        cause = getattr(error, "msg", error)
        raise Rejected(
            "bad-json", f"this is not valid JSON{place} ({cause}). Fix the line"
        ) from None


def _loadable(lines: Iterator[str]) -> Iterator[Any]:
    for line in lines:
        try:
            yield load(line)
        except Rejected:
            continue


def matches(lines: list[str]) -> bool:
    """Say whether the first lines hold records, one on each line."""
    filled = [line for line in lines if line.strip(BLANK)][:20]
    # The records of an array may sit on a line each, and the last has no comma after it.
    if not filled or filled[0].strip(BLANK) in ("[", "{") or filled[0].rstrip().endswith(","):
        return False
    values = [value for value in _loadable(iter(filled)) if is_record(value)]
    return bool(values) and (len(filled) > 1 or not is_wrapper(values[0]))


def is_wrapper(value: Any) -> bool:
    """Say whether an object only holds a list of records, as in `{"annotations": [...]}`."""
    return unwrapped(value) is not None


def unwrapped(value: Any) -> list[Any] | None:
    """Return the records that an object holds as a list or a table, or None if it holds none.

    An object with a text or tokens of its own is a record, and not a wrapper.
    """
    if not isinstance(value, dict):
        return None
    fields = {key.lower(): inner for key, inner in value.items()}
    if (rows := _by_column(value, fields)) is not None:
        return rows
    if any(isinstance(fields.get(key), str | dict) for key in TEXT_KEYS):
        return None
    if len(value) > 1 and all(map(_has_text, value.values())):
        return [{"id": key, **record} for key, record in value.items()]
    # NER Annotator writes null for a text that was skipped.
    lists = [
        inner
        for inner in fields.values()
        if isinstance(inner, list) and is_record(next(filter(None, inner), None))
    ]
    has_own_tokens = fields.keys() & {*WORD_KEYS, "tokenized_text", "paragraphs"}
    return lists[0] if len(lists) == 1 and not has_own_tokens else None


def _has_text(value: Any) -> bool:
    fields = folded(value) if isinstance(value, dict) else {}
    has_string = any(isinstance(fields.get(key), str) for key in TEXT_KEYS)
    return has_string or any(are_words(fields.get(key)) for key in WORD_KEYS)


def _by_column(value: dict[str, Any], fields: dict[str, Any]) -> list[Any] | None:
    """Return the rows of a table that has a list or an object for each column, or is "split"."""
    names, data = value.get("columns"), value.get("data")
    if isinstance(names, list) and isinstance(data, list):
        return [
            dict(zip(map(str, names), row, strict=False)) for row in data if isinstance(row, list)
        ]
    columns = list(value.values())
    texts = first(fields, (*TEXT_KEYS, *WORD_KEYS))
    if isinstance(texts, list) and texts and not are_words(texts):
        is_even = all(isinstance(one, list) and len(one) == len(texts) for one in columns)
        if is_even and all(isinstance(text, str) or are_words(text) for text in texts[:1]):
            return [dict(zip(value, row, strict=True)) for row in zip(*columns, strict=True)]
    is_table = len(columns) > 1 and all(
        isinstance(column, dict) and column.keys() == columns[0].keys() for column in columns
    )
    if is_table and fields.keys() & {*TEXT_KEYS, *WORD_KEYS, "word", "token"}:
        return [{name: column[index] for name, column in value.items()} for index in columns[0]]
    return None


def settle(source: Source, layout: Layout, options: ReadOptions) -> Layout:
    """Return the layout as it is, since every line is read in the same way."""
    return layout


def scan(view: View) -> Iterator[tuple[int, str]]:
    """Return the lines that are not blank, each with its number."""
    return ((number, line) for number, line in view.lines() if line.strip(BLANK))
