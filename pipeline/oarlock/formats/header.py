"""The names of a table's columns: from its header, or else from what the columns hold."""

from collections import Counter
from collections.abc import Sequence

from oarlock.errors import InputError
from oarlock.formats.keys import LABEL_KEYS, TEXT_KEYS
from oarlock.formats.record import ReadOptions, shown
from oarlock.formats.rows import WORD_KEYS
from oarlock.formats.sources import Source
from oarlock.formats.tags import are_tags, is_tag, respelt, spelling_of

HEADER_LINES = 30
SAMPLE_LINES = 300
_LONGEST_CLASS = 60


def find_header(rows: Sequence[tuple[int, list[str]]], options: ReadOptions) -> int | None:
    """Return the header's index among numbered rows, or None if no row names a column of text.

    Title rows may come before the header.
    """
    if options.text_column:
        wanted = {options.text_column.strip().lower()}
    else:
        wanted = {*TEXT_KEYS, *WORD_KEYS}
    candidates = [
        at for at, (_, row) in enumerate(rows) if wanted & {cell.strip().lower() for cell in row}
    ]
    if not candidates:
        return None
    # A title can be a lone word such as "Data", and the header then follows it.
    first_number, _ = rows[candidates[0]]
    for at in candidates:
        number, cells = rows[at]
        filled = [cell for cell in cells if cell.strip()]
        if len(filled) > 1:
            return at if number <= first_number + 3 else candidates[0]
    return candidates[0]


def checked(source: Source, number: int, cells: list[str]) -> list[str]:
    """Return a header's names without their padding. Two columns with one name are refused."""
    names = [cell.strip() for cell in cells]
    filled = Counter(name.lower() for name in names if name)
    if twice := next((name for name, times in filled.items() if times > 1), None):
        raise InputError(f"{source}, line {number}: two columns are called {twice!r}. Rename one.")
    return names


def missing(source: Source, number: int, opening: str) -> InputError:
    """Return the error for a table in which no column is known to hold the text."""
    return InputError(
        f"{source}, line {number}: no column of {shown(opening)} is known to hold the text. "
        "Name the one that does with --text-column, or add a header such as text,label."
    )


def without_header(given: Sequence[list[str]], options: ReadOptions) -> list[str] | None:
    """Return column names for a table whose first row is a record.

    The result is None if the first row may be a header, or if what the columns hold is in doubt.
    """
    rows = [[cell.strip() for cell in row] for row in given if any(map(str.strip, row))]
    if not rows or len(rows[0]) < 2:
        return None
    width = len(rows[0])
    if options.text_column or options.label_columns:
        roles = _roles_from_options(options, width)
    else:
        roles = _roles_from_cells(rows, width)
    if roles is None:
        return None
    return [roles.get(at, f"column {at + 1}") for at in range(width)]


def _roles_from_options(options: ReadOptions, width: int) -> dict[int, str] | None:
    """Return the roles of the text's and the label's columns, if the options give their numbers."""
    if not options.text_column or len(options.label_columns) > 1:
        return None
    numbers = [options.text_column, *filter(None, options.label_columns)]
    roles = {}
    for number, role in zip(numbers, ("text", "label"), strict=False):
        if not (number.isdecimal() and 0 < int(number) <= width):
            return None
        roles[int(number) - 1] = role
    return roles


def _roles_from_cells(rows: list[list[str]], width: int) -> dict[int, str] | None:
    """Return the roles of columns that plainly hold words and tags, or texts and classes."""
    complete = [row for row in rows if len(row) == width]
    # Repeats of the first row are left out, because it may be a header that comes again.
    sample = [rows[0], *(row for row in complete if row != rows[0])]
    if len(complete) < 0.9 * len(rows) or len(sample) < 3:
        return None
    columns = list(zip(*sample, strict=True))
    numbered = [at for at in range(width) if all(cell.isdecimal() for cell in columns[at])]
    spaced = {at: sum(" " in cell for cell in columns[at]) / len(sample) for at in range(width)}
    tagged = [at for at in range(width) if are_tags(columns[at]) and _opens_with_tag(columns[at])]
    others = [at for at in range(width) if at not in tagged and at not in numbered]
    if len(tagged) == 1 and others and spaced[others[0]] < 0.1:
        text = others[0]
        roles = {text: "word", tagged[0]: "tag"}
        if numbered:
            roles[numbered[0]] = "sentence"
    else:
        text = max(range(width), key=lambda at: sum(map(len, set(columns[at]))))
        classes = [at for at in range(width) if at != text and _are_classes(columns[at])]
        is_prose = spaced[text] > 0.3 or not "".join(columns[text]).isascii()
        if len(classes) != 1 or not is_prose:
            return None
        roles = {text: "text", classes[0]: "label"}
    is_header = rows[0][text].lower() in {*TEXT_KEYS, *WORD_KEYS, *LABEL_KEYS}
    return None if is_header else roles


def _opens_with_tag(cells: Sequence[str]) -> bool:
    """Say whether the first cell of a column of tags is one of them, and not the column's name."""
    return cells[0] in cells[1:] or is_tag(respelt(cells[0], spelling_of(cells)))


def _are_classes(cells: Sequence[str]) -> bool:
    """Say whether a column holds classes, which are short and repeat.

    The first cell must come again, or it could be the column's name.
    """
    counts = Counter(cells)
    is_short = all(0 < len(cell) <= _LONGEST_CLASS for cell in counts)
    return (
        is_short
        and counts[cells[0]] > 1
        and (len(counts) > 1 or len(cells) > 50)
        and len(counts) <= 0.7 * len(cells)
    )
