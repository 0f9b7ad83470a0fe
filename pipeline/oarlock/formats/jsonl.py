"""One JSON record on each line."""

import json
from collections.abc import Iterator
from typing import Any

import orjson

from oarlock.formats.keys import TEXT_KEYS
from oarlock.formats.record import TOO_LARGE, Entry, Layout, ReadOptions, Rejected
from oarlock.formats.shapes import is_record
from oarlock.formats.sources import Source
from oarlock.formats.tokens import WORD_KEYS
from oarlock.formats.view import BLANK, OVERSIZE, View

ENTRY = Entry.LINE
OPTIONS = ("encoding",)


def load(line: str, layout: Layout | None = None) -> Any:
    if line == OVERSIZE:
        raise Rejected("too-large", TOO_LARGE)
    try:
        return orjson.loads(line)
    except orjson.JSONDecodeError:
        pass
    try:
        # Slower, but it takes the NaN that pandas writes, and raw tabs inside strings.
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
    filled = [line for line in lines if line.strip(BLANK)][:20]
    # The records of an array may sit on a line each, and the last has no comma after it.
    if not filled or filled[0].strip(BLANK) in ("[", "{") or filled[0].rstrip().endswith(","):
        return False
    values = [value for value in _loadable(iter(filled)) if is_record(value)]
    return bool(values) and (len(filled) > 1 or not is_wrapper(values[0]))


def is_wrapper(value: Any) -> bool:
    """Whether an object only holds a list of records, as in `{"annotations": [...]}`."""
    return unwrapped(value) is not None


def unwrapped(value: Any) -> list[Any] | None:
    if not isinstance(value, dict):
        return None
    fields = {key.lower(): inner for key, inner in value.items()}
    if (rows := _by_column(value, fields)) is not None:
        return rows
    if any(isinstance(fields.get(key), str | dict) for key in TEXT_KEYS):
        return None
    # NER Annotator writes null for a text that was skipped.
    lists = [
        v for v in fields.values() if isinstance(v, list) and is_record(next(filter(None, v), None))
    ]
    is_own = fields.keys() & {*WORD_KEYS, "tokenized_text", "paragraphs"}
    return lists[0] if len(lists) == 1 and not is_own else None


def _by_column(value: dict[str, Any], fields: dict[str, Any]) -> list[Any] | None:
    """The rows of a table as pandas writes it by default, or with `orient="split"`."""
    names, data = value.get("columns"), value.get("data")
    if isinstance(names, list) and isinstance(data, list):
        return [
            dict(zip(map(str, names), row, strict=False)) for row in data if isinstance(row, list)
        ]
    columns = list(value.values())
    is_table = len(columns) > 1 and all(
        isinstance(one, dict) and one.keys() == columns[0].keys() for one in columns
    )
    if is_table and fields.keys() & {*TEXT_KEYS, *WORD_KEYS, "word", "token"}:
        return [{name: one[index] for name, one in value.items()} for index in columns[0]]
    return None


def settle(source: Source, layout: Layout, options: ReadOptions) -> Layout:
    return layout


def scan(view: View) -> Iterator[tuple[int, str]]:
    return ((number, line) for number, line in view.lines() if line.strip(BLANK))
