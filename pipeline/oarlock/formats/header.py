"""The names of a table's columns: from its header, or else from what the columns hold."""

from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import median
from typing import NamedTuple

from oarlock.errors import InputError
from oarlock.formats.keys import LABEL_KEYS, TEXT_KEYS
from oarlock.formats.record import ReadOptions, shown
from oarlock.formats.rows import WORD_KEYS
from oarlock.formats.sources import Source
from oarlock.formats.tags import are_tags, is_tag, respelt, spelling_of

HEADER_LINES = 30
SAMPLE_LINES = 300
_LONGEST_CLASS = 60
MOST_TITLES = 3
"""So many rows may stand above a header that has to be told from them."""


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
            return at if number <= first_number + MOST_TITLES else candidates[0]
    return candidates[0]


def checked(source: Source, number: int, cells: list[str]) -> list[str]:
    """Return a header's names without their padding. Two columns with one name are refused."""
    names = [cell.strip() for cell in cells]
    filled = Counter(name.lower() for name in names if name)
    if twice := next((name for name, times in filled.items() if times > 1), None):
        raise InputError(f"{source}, line {number}: two columns are called {twice!r}. Rename one.")
    return names


def missing(
    source: Source, number: int, opening: str, rows: Iterable[list[str]] = ()
) -> InputError:
    """Return the error for a table in which no column is known to hold the text."""
    sample = _filled(rows)
    width = len(sample[0]) if sample else 0
    columns = list(zip(*(row for row in sample if len(row) == width), strict=True))
    text = max(range(width), key=lambda at: _length(columns[at]), default=0)
    classes = [str(at + 1) for at in range(width) if at != text and _are_classes(columns[at])]
    if len(classes) > 1:
        return InputError(
            f"{source}, line {number}: the table has no header, and columns "
            f"{' and '.join(classes)} could each hold the labels. Add a header such as text,label, "
            f"or give --text-column {text + 1} --label-column {classes[0]}."
        )
    return InputError(
        f"{source}, line {number}: no column of {shown(opening)} is known to hold the text. "
        "Add a header such as text,label, or give --text-column and --label-column the columns' "
        "names or, if there is no header, their numbers."
    )


class Inferred(NamedTuple):
    """The names of a table's columns, from what they hold."""

    names: list[str]
    header: int
    """The number of a row that is a header though none of its names is known, or else 0."""


def _filled(rows: Iterable[list[str]]) -> list[list[str]]:
    return [[cell.strip() for cell in row] for row in rows if any(map(str.strip, row))]


def _length(column: Sequence[str]) -> int:
    return sum(map(len, set(column)))


def inferred(given: Sequence[tuple[int, list[str]]], options: ReadOptions) -> Inferred | None:
    """Return column names for a table that has no header, or one whose names say nothing.

    The result is None if the header may have known names, or if what the columns hold is in doubt.
    """
    numbers = [number for number, row in given if any(map(str.strip, row))]
    rows = _filled(row for _, row in given)
    is_named = bool(options.text_column or options.label_columns)
    wide = (at for at, row in enumerate(rows[: MOST_TITLES + 1]) if sum(map(bool, row)) > 1)
    top = next(wide, None)
    if not is_named and top is not None and (names := _unknown_header(rows[top:])):
        return Inferred(names, numbers[top])
    if not rows or (width := len(rows[0])) < 2:
        return None
    roles = _roles_from_options(options, width) if is_named else _roles_from_cells(rows, width)
    if roles is None:
        return None
    return Inferred([roles.get(at, f"column {at + 1}") for at in range(width)], 0)


def _unknown_header(rows: list[list[str]]) -> list[str] | None:
    """Return the names of a table whose first row only names its texts and its classes.

    The label's column may be named after a class. The text's name must then be its one lone word.
    """
    first, body = rows[0], [row for row in rows[1:] if row != rows[0]]
    if {cell.lower() for cell in first} & {*TEXT_KEYS, *WORD_KEYS} or not body:
        return None
    roles = {role: at for at, role in (_roles_from_cells(body, len(first), True) or {}).items()}
    if roles.keys() != {"text", "label"}:
        return None
    name, label = first[roles["text"]], first[roles["label"]]
    body = [row for row in body if len(row) == len(first)]
    texts, classes = ([row[roles[role]] for row in body] for role in ("text", "label"))
    if label in classes:
        has_lone_words = any(" " not in text for text in texts)
        is_known = name.lower().removesuffix("s") in TEXT_KEYS
        is_header = is_known or (name.isidentifier() and name.isascii() and not has_lone_words)
    else:
        is_header = len(name.split()) <= 3 and name[-1:] not in ("", *".!?")
        is_header = is_header and len(name) < median(map(len, texts))
    if not is_header:
        return None
    names = [f"input_{cell}" if cell.lower() in LABEL_KEYS else cell for cell in first]
    names[roles["text"]], names[roles["label"]] = "text", "label"
    return names


def note_on(number: int, cells: list[str]) -> str:
    """Return the note on a header that was known only by what stands below it."""
    return f"line {number}, {shown(', '.join(filter(None, cells)))}, was taken for a header"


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


def _roles_from_cells(
    rows: list[list[str]], width: int, is_body: bool = False
) -> dict[int, str] | None:
    """Return the roles of columns that plainly hold words and tags, or texts and classes."""
    complete = [row for row in rows if len(row) == width]
    # Repeats of the first row are left out, because it may be a header that comes again.
    sample = [*complete[:1], *(row for row in complete if row != complete[0])]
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
        text = max(range(width), key=lambda at: _length(columns[at]))
        classes = [at for at in range(width) if at != text and _are_classes(columns[at], is_body)]
        is_prose = spaced[text] > 0.3 or not "".join(columns[text]).isascii()
        if len(classes) != 1 or not is_prose:
            return None
        roles = {text: "text", classes[0]: "label"}
    is_header = sample[0][text].lower() in {*TEXT_KEYS, *WORD_KEYS, *LABEL_KEYS}
    return None if is_header else roles


def _opens_with_tag(cells: Sequence[str]) -> bool:
    """Say whether the first cell of a column of tags is one of them, and not the column's name."""
    return cells[0] in cells[1:] or is_tag(respelt(cells[0], spelling_of(cells)))


def _are_classes(cells: Sequence[str], is_body: bool = False) -> bool:
    """Say whether a column holds classes, which are short and repeat.

    Unless they are the rows below a header, the first cell must come again, or it could be a name.
    """
    counts = Counter(cells)
    is_short = all(0 < len(cell) <= _LONGEST_CLASS for cell in counts)
    return (
        is_short
        and (is_body or counts[cells[0]] > 1)
        and (len(counts) > 1 or len(cells) > 50)
        and len(counts) <= 0.7 * len(cells)
    )
