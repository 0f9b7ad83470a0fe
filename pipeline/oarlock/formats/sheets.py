"""CSV for spreadsheets, which would run a cell that starts like a formula."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from typing import IO, Any

_FORMULA = re.compile(r"(?![+-]?[\d.]+\Z)'*(\s*[=+@-]|[\t\r])")


def guarded(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def unguarded(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell, 1) else cell


def is_guarded(columns: Sequence[str]) -> bool:
    """Oarlock's tables of texts have these. In others, a first quote is part of the text."""
    return {"text", "score"} <= set(columns)


def write_csv(
    rows: Iterable[Iterable[Any]], stream: IO[bytes], encoding: str = "utf-8-sig"
) -> None:
    """Excel takes a file for UTF-8 only if it starts with a byte order mark."""
    text = io.TextIOWrapper(stream, encoding, errors="replace", newline="")
    csv.writer(text).writerows(map(guarded, row) for row in rows)
    text.detach()
