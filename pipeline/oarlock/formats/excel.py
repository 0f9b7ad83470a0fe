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
MOST_ROWS, MOST_COLUMNS = 1 << 20, 1024

Sheet = list[tuple[int, list[str]]]


@lru_cache(maxsize=1)
def _sheets(source: Source) -> dict[str, Sheet]:
    """The rows that hold anything, with their numbers."""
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
                one.title: _rows(one) for one in book.worksheets if one.sheet_state == "visible"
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
    from openpyxl.utils.escape import unescape

    if value is None or isinstance(value, str):
        return unescape(value) if value and "_x" in value else value or ""
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        value = value.date()
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _columns(source: Source, sheet: Sheet, options: ReadOptions) -> tuple[int, list[str]] | None:
    """The header's row number, or 0 if there is none, and the names."""
    if names := header.without_header([row for _, row in sheet[: header.SAMPLE_LINES]], options):
        return 0, names
    if (at := header.find_header(sheet[: header.HEADER_LINES], options)) is None:
        return None
    return sheet[at][0], header.checked(source, *sheet[at])


def settle(source: Source, layout: Layout, options: ReadOptions) -> Layout:
    sheets = {name: rows for name, rows in _sheets(source).items() if rows}
    found = {name: one for name, rows in sheets.items() if (one := _columns(source, rows, options))}
    if not sheets:
        raise InputError(f"{source} is empty: it holds no records. Leave it out, or give another.")
    if not found:
        number, cells = next(iter(sheets.values()))[0]
        raise header.missing(source, number, ",".join(cells))
    widest = max(found.values(), key=lambda one: min(sum(map(bool, one[1])), 2))
    wanted = {name.lower() for name in widest[1] if name}
    read = {
        sheet: one for sheet, one in found.items() if {n.lower() for n in one[1] if n} == wanted
    }
    details: dict[str, Any] = {"sheets": read, "columns": widest[1]}
    if not widest[0]:
        details["numbered"] = True
    left = ", ".join(name for name in sheets if name not in read)
    note = f"read from the sheets {', '.join(read)}" + f", and not from {left}" * bool(left)
    return replace(layout, details=details, notes=[note] * (len(sheets) > 1))


def scan(view: View) -> Iterator[tuple[int, dict[str, str]]]:
    """A row's number in its sheet stands in for its line."""
    for sheet, (start, names) in view.layout.details["sheets"].items():
        for number, cells in _sheets(view.source)[sheet]:
            if number > start and [cell.strip() for cell in cells] != names:
                named = enumerate(zip_longest(names, cells, fillvalue=""), 1)
                yield (
                    number,
                    {name or f"column {n}": cell for n, (name, cell) in named if name or cell},
                )


def load(raw: dict[str, str], layout: Layout) -> dict[str, str]:
    return raw
