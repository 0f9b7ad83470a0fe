"""CSV for spreadsheets, which would run a cell that starts like a formula."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from typing import IO, Any

_FORMULA = re.compile(r"(?![+-]?[\d.]+\Z)'*(\s*[=+@-]|[\t\r])")


def guarded(cell: Any) -> Any:
    """Return the cell, with a quote before it if a spreadsheet would take it for a formula."""
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def unguarded(cell: str) -> str:
    """Return the cell without the quote that `guarded` has put before it."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell, 1) else cell


def is_guarded(columns: Sequence[str]) -> bool:
    """Say whether a table has the columns of those that Oarlock writes, and so has guards.

    In other tables, a first quote is part of the text.
    """
    return {"text", "score"} <= set(columns)


def write_csv(
    rows: Iterable[Iterable[Any]], stream: IO[bytes], encoding: str = "utf-8-sig"
) -> None:
    """Write the rows as CSV, with their cells guarded.

    The default encoding adds a byte order mark, without which Excel does not take a file for UTF-8.
    """
    text = io.TextIOWrapper(stream, encoding, errors="replace", newline="")
    csv.writer(text).writerows(map(guarded, row) for row in rows)
    text.detach()
