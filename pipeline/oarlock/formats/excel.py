"""Excel's .xlsx. Every visible sheet that has the first table's text and labels is read."""

import datetime
import io
import warnings
import zipfile
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import zip_longest
from typing import Any, NamedTuple
from xml.etree import ElementTree

from oarlock.errors import InputError, describe, machine_fault
from oarlock.formats import archive, header
from oarlock.formats.keys import LABEL_KEYS, SPAN_KEYS, TEXT_KEYS
from oarlock.formats.record import Entry, Layout, NotAnnotations, ReadOptions
from oarlock.formats.sources import Source
from oarlock.formats.values import NO_SAVED_VALUE, STARTS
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
    filled = {number: cells for number, cells in texts if any(map(str.strip, cells))}
    numbers = list(filled)
    for (column, top, _, bottom), is_formula in _special_cells(sheet):
        above = filled.get(top, [])[column - 1 : column]
        value = NO_SAVED_VALUE if is_formula else "".join(above)
        for number in numbers[bisect_left(numbers, top) : bisect_right(numbers, bottom)]:
            if value and column <= MOST_COLUMNS:
                cells = filled[number]
                cells += [""] * (column - len(cells))
                cells[column - 1] = value
    return list(filled.items())


def _special_cells(sheet: Any) -> Iterator[tuple[tuple[int, int, int, int], bool]]:
    """Yield the bounds of each formula that has no saved value, and then of each merged range.

    openpyxl shows neither while it streams a sheet. The flag says that it is a formula.
    """
    from openpyxl.utils import range_boundaries

    has_formula = False
    with sheet._get_source() as stream:
        for _, element in ElementTree.iterparse(stream):
            if element.tag.endswith("}mergeCell"):
                yield range_boundaries(element.attrib["ref"]), False
            elif element.tag.endswith("}row"):
                element.clear()
            elif element.tag.endswith("}f"):
                has_formula = True
            elif element.tag.endswith("}c") and has_formula:
                has_formula = False
                is_saved = element.findtext("{*}v") or element.get("t") in ("str", "inlineStr")
                if not is_saved and "r" in element.attrib:
                    yield range_boundaries(element.attrib["r"]), True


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


class _Table(NamedTuple):
    header_row: int
    """This is 0 if there is no header."""
    names: list[str]
    is_inferred: bool = False


def _table_in(source: Source, sheet: Sheet, options: ReadOptions) -> _Table | None:
    """Return a sheet's header, or None if no column is known to hold the text."""
    found = header.inferred(sheet[: header.SAMPLE_LINES], options)
    if found and not found.header:
        return _Table(0, found.names, True)
    at = header.find_header(sheet[: header.HEADER_LINES], options)
    if found and (at is None or at > header.MOST_TITLES):  # Otherwise the first row is a title.
        return _Table(found.header, found.names, True)
    if at is None:
        return None
    number, cells = sheet[at]
    return _Table(number, header.checked(source, number, cells))


def _name_set(names: Iterable[str]) -> set[str]:
    return {name.lower() for name in names if name}


def _needed(names: list[str], options: ReadOptions) -> set[str]:
    """Return the columns that a sheet must have to continue a table: its text and its labels."""
    given = _name_set([options.text_column or "", *options.label_columns])
    known = _name_set(names) & {*TEXT_KEYS, *LABEL_KEYS, *SPAN_KEYS, *given}
    is_of_spans = _name_set(names) & {*STARTS}
    return known if len(known) > 1 and not is_of_spans else _name_set(names)


def settle(source: Source, layout: Layout, options: ReadOptions) -> Layout:
    """Find each sheet's header, and choose the sheets that have the first table's columns."""
    sheets = {name: rows for name, rows in _sheets(source).items() if rows}
    if not sheets:
        raise InputError(f"{source} is empty: it holds no records. Leave it out, or give another.")
    tables = {}
    for name, rows in sheets.items():
        if table := _table_in(source, rows, options):
            tables[name] = table
    if not tables:
        rows = next(iter(sheets.values()))[: header.SAMPLE_LINES]
        raise header.missing(source, rows[0][0], ",".join(rows[0][1]), (cells for _, cells in rows))
    # The first table with two or more named columns counts, or else the first with one.
    first = max(tables.values(), key=lambda table: min(sum(map(bool, table.names)), 2))
    needed = _needed(first.names, options)
    read = {
        name: table[:2]
        for name, table in tables.items()
        if needed <= _name_set(table.names) and table.is_inferred == first.is_inferred
    }
    details: dict[str, Any] = {"sheets": read, "columns": first.names}
    notes = []
    if first.is_inferred:
        details["numbered"] = True
    if first.is_inferred and first.header_row:
        cells = dict(sheets[next(iter(read))])[first.header_row]
        notes.append(header.note_on(first.header_row, cells))
    if len(sheets) > 1:
        notes.append(f"read from the sheets {', '.join(read)}")
        if left_out := ", ".join(name for name in sheets if name not in read):
            notes[-1] += f", and not from {left_out}"
    return replace(layout, details=details, notes=notes)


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
