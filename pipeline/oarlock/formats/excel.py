"""Excel's .xlsx. Every visible sheet that has the first table's columns is read."""

import datetime
import io
import warnings
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import zip_longest
from typing import Any

from oarlock.errors import InputError, describe, machine_fault
from oarlock.formats import archive, header
from oarlock.formats.record import Entry, Layout, NotAnnotations, ReadOptions
from oarlock.formats.sources import Source
from oarlock.formats.view import View

ENTRY = Entry.START
OPTIONS = ()
MAX_UNPACKED_BYTES = 200 << 20
MOST_ROWS = 1 << 20
MOST_COLUMNS = 1024

Sheet = list[tuple[int, list[str]]]


@lru_cache(maxsize=1)
def _sheets(source: Source) -> dict[str, Sheet]:
    """Return each visible sheet's rows that hold anything, with their numbers."""
    import openpyxl

    with source.open() as stream:
        data = io.BytesIO(stream.read(MAX_UNPACKED_BYTES))
    try:
        with zipfile.ZipFile(data) as packed, warnings.catch_warnings(action="ignore"):
            if not any(name.startswith("xl/") for name in packed.namelist()):
                raise NotAnnotations(
                    f"{source} is not an .xlsx workbook. Save it as CSV or, if it is an archive, "
                    "let its name end in .zip."
                )
            archive.check_size(source, packed, MAX_UNPACKED_BYTES, "Save it as CSV")
            book = openpyxl.load_workbook(data, read_only=True, data_only=True, keep_links=False)
            return {
                sheet.title: _rows(sheet)
                for sheet in book.worksheets
                if sheet.sheet_state == "visible"
            }
    except InputError:
        raise
    except Exception as error:
        raise machine_fault(error) or InputError(
            f"{source} is not a whole .xlsx workbook ({describe(error)[:200]}). Save it as CSV."
        ) from None


def _rows(sheet: Any) -> Sheet:
    sheet.reset_dimensions()  # Programs misstate them.
    rows = zip(range(1, MOST_ROWS + 1), sheet.iter_rows(values_only=True), strict=False)
    texts = ((number, list(map(_text, row[:MOST_COLUMNS]))) for number, row in rows if row)
    return [(number, cells) for number, cells in texts if any(map(str.strip, cells))]


def _text(value: Any) -> str:
    """Return a cell as text, without a time of midnight or the `.0` of a whole number."""
    from openpyxl.utils.escape import unescape

    if value is None:
        return ""
    if isinstance(value, str):
        return unescape(value) if "_x" in value else value
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        value = value.date()
    elif isinstance(value, float) and value.is_integer():
        value = int(value)
    return str(value)


def _columns(source: Source, sheet: Sheet, options: ReadOptions) -> tuple[int, list[str]] | None:
    """Return the header's row number, or 0 if there is none, and the columns' names.

    The result is None if no column is known to hold the text.
    """
    if names := header.without_header([row for _, row in sheet[: header.SAMPLE_LINES]], options):
        return 0, names
    if (at := header.find_header(sheet[: header.HEADER_LINES], options)) is None:
        return None
    number, cells = sheet[at]
    return number, header.checked(source, number, cells)


def _name_set(names: list[str]) -> set[str]:
    return {name.lower() for name in names if name}


def settle(source: Source, layout: Layout, options: ReadOptions) -> Layout:
    """Find each sheet's header, and choose the sheets that have the first table's columns."""
    sheets = {name: rows for name, rows in _sheets(source).items() if rows}
    if not sheets:
        raise InputError(f"{source} is empty: it holds no records. Leave it out, or give another.")
    tables = {}
    for name, rows in sheets.items():
        if table := _columns(source, rows, options):
            tables[name] = table
    if not tables:
        number, cells = next(iter(sheets.values()))[0]
        raise header.missing(source, number, ",".join(cells))
    # The first table with two or more named columns counts, or else the first with one.
    header_row, columns = max(tables.values(), key=lambda table: min(sum(map(bool, table[1])), 2))
    read = {
        name: (row, names)
        for name, (row, names) in tables.items()
        if _name_set(names) == _name_set(columns)
    }
    details: dict[str, Any] = {"sheets": read, "columns": columns}
    if not header_row:
        details["numbered"] = True
    note = f"read from the sheets {', '.join(read)}"
    if left_out := ", ".join(name for name in sheets if name not in read):
        note += f", and not from {left_out}"
    return replace(layout, details=details, notes=[note] if len(sheets) > 1 else [])


def scan(view: View) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield each row's cells by column name. A row's number in its sheet stands in for its line."""
    for sheet, (header_row, names) in view.layout.details["sheets"].items():
        for number, cells in _sheets(view.source)[sheet]:
            if number <= header_row or [cell.strip() for cell in cells] == names:
                continue
            row = {}
            for column, (name, cell) in enumerate(zip_longest(names, cells, fillvalue=""), 1):
                if name or cell:
                    row[name or f"column {column}"] = cell
            yield number, row


def load(raw: dict[str, str], layout: Layout) -> dict[str, str]:
    """Return the row as it is, since `scan` has already named its cells."""
    return raw
