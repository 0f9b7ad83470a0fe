"""One JSON record on each line."""

import json
from collections.abc import Iterator
from typing import Any

import orjson

from oarlock.formats import objects
from oarlock.formats.record import TOO_LARGE, Entry, Layout, ReadOptions, Record, Rejected
from oarlock.formats.sources import Source
from oarlock.formats.view import BLANK, OVERSIZE, View

ENTRY = Entry.LINE
OPTIONS = ("encoding", *objects.OPTIONS)


def load(line: str) -> Any:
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
    values = [value for value in _loadable(iter(filled)) if objects.is_record(value)]
    return bool(values) and (len(filled) > 1 or not is_wrapper(values[0]))


def is_wrapper(value: Any) -> bool:
    """Whether an object only holds a list of records, as in `{"annotations": [...]}`."""
    return unwrapped(value) is not None


def unwrapped(value: Any) -> list[Any] | None:
    if not isinstance(value, dict):
        return None
    fields = {key.lower(): inner for key, inner in value.items()}
    if any(isinstance(fields.get(key), str | dict) for key in objects.TEXT_KEYS):
        return None
    lists = [v for v in fields.values() if isinstance(v, list) and v and objects.is_record(v[0])]
    return lists[0] if len(lists) == 1 and "tokens" not in fields else None


def settle(source: Source, layout: Layout, options: ReadOptions) -> Layout:
    lines = (line for _, line in scan(View(source, layout)))
    return objects.settle(source, layout, options, _loadable(lines))


def scan(view: View) -> Iterator[tuple[int, str]]:
    return ((number, line) for number, line in view.lines() if line.strip(BLANK))


def parse(raw: str, layout: Layout) -> Record:
    return objects.parse(load(raw), layout)
