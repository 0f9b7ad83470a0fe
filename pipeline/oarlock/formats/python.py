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
    """Say whether the lines look like a Python literal of records, bare or assigned to a name."""
    text = "\n".join(line[:5000] for line in lines if not line.lstrip().startswith("#"))
    return bool(_BARE.match(text) or _ASSIGNED.search(text))


def settle(source: Source, layout: Layout, options: ReadOptions) -> Layout:
    """Return the layout as it is, since Python's syntax leaves nothing to decide."""
    return layout


def scan(view: View) -> Iterator[tuple[int, Any]]:
    """Return the file's records, each with its line. A record that is not a literal is None."""
    return iter(_records(view.source, view.layout.encoding))


def load(raw: Any, layout: Layout) -> Any:
    """Return the record as it is, or reject it if it is code."""
    if raw is None:
        raise Rejected("bad-record", "this is code, which is never run. Write its values out")
    return raw


@lru_cache(maxsize=1)
def _records(source: Source, encoding: str) -> list[tuple[int, Any]]:
    """Return the records of the file's one assigned list, or else those outside assignments."""
    lists = {}
    loose = []
    for statement in _parsed(source, encoding).body:
        value = getattr(statement, "value", None)
        if not isinstance(value, ast.List | ast.Tuple | ast.Dict):
            continue
        if isinstance(statement, ast.Expr) and is_record(whole := _value(value)):
            loose.append((value.lineno, whole))
            continue
        records = [(item.lineno, _value(item)) for item in getattr(value, "elts", ())]
        if isinstance(statement, ast.Expr):
            loose += records
        elif any(is_record(record) for _, record in records):
            lists[statement.lineno] = records
    candidates = list(lists.values())
    if loose:
        candidates.append(loose)
    if len(candidates) != 1:
        finding = (
            f"lists of records at lines {', '.join(map(str, lists))}" if lists else "no records"
        )
        raise InputError(
            f"{source} has {finding}. Give each list of (text, annotation) its own file."
        )
    return candidates[0]


def _parsed(source: Source, encoding: str) -> ast.Module:
    text = ""
    for block in View(source, Layout("python", encoding)).text():
        text += block
        if len(text) > MAX_RECORD_BYTES:
            raise InputError(f"{source} is over {MAX_RECORD_BYTES >> 20} MB. Save it as JSONL.")
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(text.lstrip(" \t"))
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        line = getattr(error, "lineno", None) or 1
        cause = getattr(error, "msg", "it is damaged")
        raise InputError(
            f"{source}, line {line}: this is not valid Python ({cause}). Fix it."
        ) from None


def _value(node: ast.expr) -> Any:
    """Return a literal with JSON's types, or None if the expression is no such literal."""
    try:
        return json.loads(json.dumps(ast.literal_eval(node), default=sorted))
    except (ValueError, TypeError, RecursionError, MemoryError):
        return None
