"""Records as a Python literal, such as spaCy 2's `TRAIN_DATA = [...]`. Nothing is run."""

import ast
import json
import re
import warnings
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from oarlock.errors import InputError
from oarlock.formats.record import MAX_RECORD_BYTES, Entry, Layout, ReadOptions, Rejected
from oarlock.formats.shapes import is_record
from oarlock.formats.sources import Source
from oarlock.formats.view import View

ENTRY = Entry.START
OPTIONS = ("encoding",)

_ASSIGNED = re.compile(r"""(?m)^\w+ *(?::[^=\n]+)?= *[\[(]\s*[\[({]\s*\[?[urUR]?["']""")
_BARE = re.compile(
    r"""\s*(?:\[\s*)?(?:\(\s*u?(["']).*\1\s*,\s*[\[{]|\{\s*'[^']+'\s*:)"""
    r"""|\s*\[\s*(?:\[\s*'|\(\s*["'])"""
)


def matches(lines: list[str]) -> bool:
    text = "\n".join(line[:5000] for line in lines if not line.lstrip().startswith("#"))
    return bool(_BARE.match(text) or _ASSIGNED.search(text))


def settle(source: Source, layout: Layout, options: ReadOptions) -> Layout:
    return layout


def scan(view: View) -> Iterator[tuple[int, Any]]:
    return iter(_records(view.source, view.layout.encoding))


def load(raw: Any, layout: Layout) -> Any:
    if raw is None:
        raise Rejected("bad-record", "this is code, which is never run. Write its values out")
    return raw


@lru_cache(maxsize=1)
def _records(source: Source, encoding: str) -> list[tuple[int, Any]]:
    lists, loose = {}, []
    for statement in _parsed(source, encoding).body:
        value = getattr(statement, "value", None)
        if not isinstance(value, ast.List | ast.Tuple | ast.Dict):
            continue
        if isinstance(statement, ast.Expr) and is_record(whole := _value(value)):
            loose.append((value.lineno, whole))
            continue
        records = [(one.lineno, _value(one)) for one in getattr(value, "elts", ())]
        if isinstance(statement, ast.Expr):
            loose += records
        elif any(is_record(record) for _, record in records):
            lists[statement.lineno] = records
    if len(lists) + bool(loose) != 1:
        found = f"lists of records at lines {', '.join(map(str, lists))}" if lists else "no records"
        raise InputError(
            f"{source} has {found}. Give each list of (text, annotation) its own file."
        )
    return loose or next(iter(lists.values()))


def _parsed(source: Source, encoding: str) -> ast.Module:
    text = ""
    for block in View(source, Layout("python", encoding)).text():
        if len(text := text + block) > MAX_RECORD_BYTES:
            raise InputError(f"{source} is over {MAX_RECORD_BYTES >> 20} MB. Save it as JSONL.")
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(text.lstrip(" \t"))
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        line, cause = getattr(error, "lineno", None) or 1, getattr(error, "msg", "it is damaged")
        raise InputError(
            f"{source}, line {line}: this is not valid Python ({cause}). Fix it."
        ) from None


def _value(node: ast.expr) -> Any:
    try:
        return json.loads(json.dumps(ast.literal_eval(node), default=sorted))
    except (ValueError, TypeError, RecursionError, MemoryError):
        return None
