"""CSV and TSV, as spreadsheets and data frames save them."""

import csv
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from oarlock.errors import InputError
from oarlock.formats import header
from oarlock.formats.record import (
    MAX_RECORD_BYTES,
    TOO_LARGE,
    Entry,
    Layout,
    ReadOptions,
    Rejected,
)
from oarlock.formats.sheets import is_guarded, unguarded
from oarlock.formats.sources import Source
from oarlock.formats.view import OVERSIZE, View

ENTRY = Entry.START
OPTIONS = ("encoding", "delimiter")

_DELIMITERS = ("\t", ",", ";", "|")


def _cells(line: str, delimiter: str, padded: bool = True, quote: str = '"') -> list[str]:
    """Return the cells of a single line, or none if it is not valid CSV."""
    has_lone_quote = delimiter == "\t" and line.count(quote) % 2 == 1
    quoting: Any = csv.QUOTE_NONE if has_lone_quote else csv.QUOTE_MINIMAL
    dialect: dict[str, Any] = {"delimiter": delimiter, "quotechar": quote, "quoting": quoting}
    try:
        return next(csv.reader([line], skipinitialspace=padded, **dialect), [])
    except csv.Error:
        return []


def _quote_of(lines: list[str], delimiter: str) -> str:
    """Return the single quote if it is what makes the rows equally long, and else the double."""

    def widths(quote: str) -> Counter[int]:
        filled = (line for line in lines if delimiter in line)
        return Counter(len(_cells(line, delimiter, quote=quote)) for line in filled)

    if not any(line.startswith("'") or f"{delimiter}'" in line for line in lines):
        return '"'
    return "'" if len(widths("'")) == 1 < len(widths('"')) else '"'


def _rows(lines: list[str], delimiter: str) -> list[tuple[int, list[str]]]:
    """Return the rows of a file's first lines, each with the number of its last line.

    Quoted cells may hold line breaks.
    """
    quote = _quote_of(lines, delimiter)
    with suppress(csv.Error):
        reader = csv.reader(lines, delimiter=delimiter, quotechar=quote)
        rows = [(reader.line_num, row) for row in reader if row]
        # The last row may be cut off. A stray quote would swallow most of the lines.
        if len({len(row) for _, row in rows[:-1]}) == 1 and len(rows) * 10 > len(lines):
            return rows
    filled = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
    return [(number, _cells(line, delimiter, False, quote)) for number, line in filled]


class Columns(NamedTuple):
    """A table's header, and the names under which its columns are read."""

    line: int
    """The header's line, which is 0 if there is none."""
    delimiter: str
    names: list[str]
    is_inferred: bool = False


def find_columns(lines: list[str], options: ReadOptions) -> Columns | None:
    """Return a table's columns, or None if none of them is known to hold the text."""
    delimiters = [options.delimiter] if options.delimiter else _DELIMITERS
    numbered = enumerate(lines[: header.HEADER_LINES], 1)
    tried = [(number, mark, _cells(line, mark)) for number, line in numbered for mark in delimiters]
    at = header.find_header([(number, cells) for number, _, cells in tried], options)
    for delimiter in delimiters:
        rows = _rows(lines, delimiter)
        # In prose, a space follows a comma or a semicolon.
        first = rows[0][1] if rows else []
        is_prose = delimiter != "\t" and bool(first) and first[-1].startswith(" ")
        found = header.inferred(rows, options)
        if not found or (is_prose and "tag" not in found.names):
            continue
        # A row that stands just above a known header is a title.
        is_title = found.header and at is not None and tried[at][0] <= header.MOST_TITLES + 1
        if not is_title:
            return Columns(found.header, delimiter, found.names, True)
    return None if at is None else Columns(*tried[at])


def settle(source: Source, layout: Layout, options: ReadOptions) -> Layout:
    """Find the header, the delimiter, and whether cells are padded, quoted or guarded."""
    csv.field_size_limit(MAX_RECORD_BYTES)
    lines = View(source, layout).head(header.SAMPLE_LINES)
    if (columns := find_columns(lines, options)) is None:
        number, opening = next(((n, line) for n, line in enumerate(lines, 1) if line), (1, ""))
        delimiter = options.delimiter or max(
            _DELIMITERS, key=lambda mark: sum(mark in line for line in lines)
        )
        raise header.missing(source, number, opening, (row for _, row in _rows(lines, delimiter)))
    number, delimiter, cells, is_inferred = columns
    names = header.checked(source, number, cells)
    header_line = lines[number - 1] if number else ""
    details = {"header": number, "delimiter": delimiter, "columns": names, "quoted": True}
    # Spaces after delimiters are padding if the header has them, and else part of the cells.
    delimiters = header_line.count(delimiter)
    details["padded"] = delimiters > 0 and delimiters == header_line.count(f"{delimiter} ")
    details["quote"] = quote = _quote_of(lines[max(number - 1, 0) :], delimiter)
    if is_inferred:
        details["numbered"] = True
    if is_inferred and number:
        given = [cell.strip() for cell in _cells(header_line, delimiter, quote=quote)]
        details["repeated"] = given
        layout.notes.append(header.note_on(number, given))
    if is_guarded(names):
        details["guarded"] = True
    layout = replace(layout, details=details)
    details["quoted"] = _is_quoted(View(source, layout))
    return layout


def _is_quoted(view: View) -> bool:
    """Say whether quotes have their meaning in CSV, or are plain characters.

    They are plain characters if every line is a whole row, and CSV's rules would merge lines or
    fail.
    """
    details = view.layout.details
    body = (line for number, line in view.lines() if number >= details["header"] and line.strip())
    delimiters = next(body).count(details["delimiter"])
    if not all(line.count(details["delimiter"]) == delimiters for line in body):
        return True
    try:
        merged = any("\n" in cell for _, cells in scan(view) for cell in cells)
    except InputError:
        return False
    return not merged or not delimiters


def scan(view: View) -> Iterator[tuple[int, list[str]]]:
    """Yield each row's cells with its first line, leaving out blank rows and repeated headers."""
    details = view.layout.details
    csv.field_size_limit(MAX_RECORD_BYTES)
    lines = (line for number, line in view.lines() if number > details["header"])
    quoting = csv.QUOTE_MINIMAL if details["quoted"] else csv.QUOTE_NONE
    # With one column there is nothing to separate, and a comma is part of the text.
    delimiter = details["delimiter"] if len(details["columns"]) > 1 else "\x1f"
    dialect: dict[str, Any] = {"quoting": quoting, "skipinitialspace": details["padded"]}
    reader = csv.reader(
        lines, delimiter=delimiter, quotechar=details["quote"], strict=True, **dialect
    )
    number = details["header"] + 1
    try:
        for cells in reader:
            names = [cell.strip() for cell in cells]
            if any(names) and names != details.get("repeated", details["columns"]):
                yield number, cells
            number = details["header"] + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{view.source}, line {number}: the quotes of this row do not pair up ({error}). "
            'Close the quote, and write a " inside a quoted cell as "".'
        ) from None


def load(cells: list[str], layout: Layout) -> dict[str, Any]:
    """Return a row's cells by column name, or reject a row that does not fit the header."""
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
    if "guarded" in layout.details:
        names = list(map(unguarded, names))
        cells = list(map(unguarded, cells))
    cells_by_name = enumerate(zip(names, cells, strict=False), 1)
    return {
        name or f"column {index}": cell for index, (name, cell) in cells_by_name if name or cell
    }
