"""CSV and TSV with a header, as spreadsheets and data frames save them."""

import ast
import csv
import json
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

from oarlock.errors import InputError
from oarlock.formats import objects, tokens
from oarlock.formats.record import (
    MAX_RECORD_BYTES,
    TOO_LARGE,
    Entry,
    Layout,
    ReadOptions,
    Record,
    Rejected,
    shown,
)
from oarlock.formats.sources import Source
from oarlock.formats.view import OVERSIZE, View

ENTRY = Entry.START
OPTIONS = ("encoding", "delimiter", *objects.OPTIONS)

_DELIMITERS = ("\t", ",", ";", "|")
_LISTS = {*tokens.WORD_KEYS, *objects.SPAN_KEYS, *objects.LABEL_KEYS, "ner_tags", "tags", "cats"}
_HEADER_LINES = 30
# NumPy prints an array with spaces, and Python would join its strings into one.
_NUMPY_ITEM = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|-?\d+""")
_NUMPY_ARRAY = re.compile(rf"\[\s*(?:(?:{_NUMPY_ITEM.pattern})\s+)+(?:{_NUMPY_ITEM.pattern})\s*\]")


def find_header(lines: list[str], options: ReadOptions) -> tuple[int, str, list[str]] | None:
    """The header's line number, the delimiter and the names. Title rows may come before it."""
    wanted = {options.text_column.strip().lower()} if options.text_column else None
    wanted = wanted or {*objects.TEXT_KEYS, *tokens.WORD_KEYS}
    found = []
    for number, line in enumerate(lines[:_HEADER_LINES], 1):
        for delimiter in [options.delimiter] if options.delimiter else _DELIMITERS:
            try:
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            except csv.Error:
                continue
            names = [cell.strip() for cell in cells]
            if wanted & {name.lower() for name in names}:
                found.append((number, delimiter, names))
    # A title can be a lone word such as "Data", and the header then follows it.
    several = [one for one in found if sum(map(bool, one[2])) > 1]
    if found and several and several[0][0] <= found[0][0] + 3:
        return several[0]
    return found[0] if found else None


def settle(source: Source, layout: Layout, options: ReadOptions) -> Layout:
    csv.field_size_limit(MAX_RECORD_BYTES)
    lines = [line.rstrip("\r\n") for _, line in islice(View(source, layout).lines(), _HEADER_LINES)]
    header = find_header(lines, options)
    if header is None:
        number, opening = next(((n, line) for n, line in enumerate(lines, 1) if line), (1, ""))
        raise InputError(
            f"{source}, line {number}: no column of {shown(opening)} is known to hold the text. "
            "Name the one that does with --text-column, or add a header such as text,label."
        )
    number, delimiter, names = header
    filled = [name.lower() for name in names if name]
    if twice := next((name for name in filled if filled.count(name) > 1), None):
        raise InputError(f"{source}, line {number}: two columns are called {twice!r}. Rename one.")
    details = {"header": number, "delimiter": delimiter, "columns": names, "quoted": True}
    # Spaces after delimiters are padding if the header has them, and else part of the cells.
    details["padded"] = (
        0 < lines[number - 1].count(delimiter) == lines[number - 1].count(f"{delimiter} ")
    )
    layout = replace(layout, details=details)
    details["quoted"] = _is_quoted(View(source, layout))
    rows = (cells for _, cells in scan(View(source, layout)))
    return objects.settle(source, layout, options, _readable(rows, layout))


def _readable(rows: Iterator[list[str]], layout: Layout) -> Iterator[dict[str, Any]]:
    for cells in rows:
        try:
            yield _as_object(cells, layout)
        except Rejected:
            continue


def _is_quoted(view: View) -> bool:
    """Quotes are plain characters if every line is a whole row, and CSV's rules merge or fail."""
    details = view.layout.details
    body = (line for number, line in view.lines() if number >= details["header"] and line.strip())
    delimiters = next(body).count(details["delimiter"])
    whole_rows = [line.count(details["delimiter"]) == delimiters for line in body]
    if not all(whole_rows):
        return True
    try:
        merged = any("\n" in cell for _, cells in scan(view) for cell in cells)
    except InputError:
        return False
    return not merged or not delimiters


def scan(view: View) -> Iterator[tuple[int, list[str]]]:
    details = view.layout.details
    csv.field_size_limit(MAX_RECORD_BYTES)
    lines = (line for number, line in view.lines() if number > details["header"])
    quoting = csv.QUOTE_MINIMAL if details["quoted"] else csv.QUOTE_NONE
    # With one column there is nothing to separate, and a comma is part of the text.
    delimiter = details["delimiter"] if len(details["columns"]) > 1 else "\x1f"
    dialect: dict[str, Any] = {"quoting": quoting, "skipinitialspace": details["padded"]}
    reader = csv.reader(lines, delimiter=delimiter, strict=True, **dialect)
    number = details["header"] + 1
    try:
        for cells in reader:
            names = [cell.strip() for cell in cells]
            if any(names) and names != details["columns"]:
                yield number, cells
            number = details["header"] + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{view.source}, line {number}: the quotes of this row do not pair up ({error}). "
            'Close the quote, and write a " inside a quoted cell as "".'
        ) from None


def _as_object(cells: list[str], layout: Layout) -> dict[str, Any]:
    if cells == [OVERSIZE]:
        raise Rejected("too-large", TOO_LARGE)
    names = layout.details["columns"]
    used = max(index for index, name in enumerate(names) if name) + 1
    if len(cells) < used or any(cell.strip() for cell in cells[len(names) :]):
        raise Rejected(
            "bad-columns",
            f"the row has {len(cells)} cells and the header {len(names)}. "
            f"Put quotes around cells that hold {layout.details['delimiter']!r}",
        )
    text = layout.details.get("text")
    return {
        name or f"column {index}": _list(cell) if name.lower() in _LISTS - {text} else cell
        for index, (name, cell) in enumerate(zip(names, cells, strict=False), 1)
        if name or cell
    }


def _list(cell: str) -> Any:
    """A cell that spells a list or a mapping in JSON, Python or NumPy; any other stays text."""
    text = cell.strip()
    if not text.startswith(("[", "{")):
        return cell or None
    if _NUMPY_ARRAY.fullmatch(text):
        text = f"[{','.join(_NUMPY_ITEM.findall(text))}]"
    for read in (json.loads, ast.literal_eval):
        try:
            return read(text)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return cell


def parse(raw: list[str], layout: Layout) -> Record:
    return objects.parse(_as_object(raw, layout), layout)
