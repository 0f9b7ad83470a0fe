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
    """Its place among numbered rows. Title rows may come before it."""
    wanted = {options.text_column.strip().lower()} if options.text_column else None
    wanted = wanted or {*TEXT_KEYS, *WORD_KEYS}
    found = [
        at for at, (_, row) in enumerate(rows) if wanted & {cell.strip().lower() for cell in row}
    ]
    # A title can be a lone word such as "Data", and the header then follows it.
    several = [at for at in found if sum(bool(cell.strip()) for cell in rows[at][1]) > 1]
    if several and rows[several[0]][0] <= rows[found[0]][0] + 3:
        return several[0]
    return next(iter(found), None)


def checked(source: Source, number: int, cells: list[str]) -> list[str]:
    names = [cell.strip() for cell in cells]
    filled = Counter(name.lower() for name in names if name)
    if twice := next((name for name, times in filled.items() if times > 1), None):
        raise InputError(f"{source}, line {number}: two columns are called {twice!r}. Rename one.")
    return names


def missing(source: Source, number: int, opening: str) -> InputError:
    return InputError(
        f"{source}, line {number}: no column of {shown(opening)} is known to hold the text. "
        "Name the one that does with --text-column, or add a header such as text,label."
    )


def without_header(given: Sequence[list[str]], options: ReadOptions) -> list[str] | None:
    """Names for a table whose first row is a record, if what its columns are is beyond doubt."""
    rows = [[cell.strip() for cell in row] for row in given if any(map(str.strip, row))]
    if not rows or (width := len(rows[0])) < 2:
        return None
    names = [f"column {number}" for number in range(1, width + 1)]
    if options.text_column or options.label_columns:
        named = zip([options.text_column, *options.label_columns], ("text", "label"), strict=False)
        numbers = {name: number for number, name in named if number}
        if not all(n.isdecimal() and 0 < int(n) <= width for n in numbers.values()):
            return None
        if "text" in numbers and len(options.label_columns) < 2:
            for name, number in numbers.items():
                names[int(number) - 1] = name
            return names
        return None
    whole = [row for at, row in enumerate(rows) if len(row) == width and (not at or row != rows[0])]
    columns = list(zip(*whole, strict=True))
    if sum(len(row) == width for row in rows) < 0.9 * len(rows) or len(whole) < 3:
        return None
    numbered = [at for at in range(width) if all(cell.isdecimal() for cell in columns[at])]
    spaced = {at: sum(" " in cell for cell in columns[at]) / len(whole) for at in range(width)}
    tagged = [at for at in range(width) if are_tags(columns[at]) and _opens_with_tag(columns[at])]
    others = [at for at in range(width) if at not in tagged and at not in numbered]
    if len(tagged) == 1 and others and spaced[others[0]] < 0.1:
        roles = {others[0]: "word", tagged[0]: "tag", **dict.fromkeys(numbered[:1], "sentence")}
    else:
        text = max(range(width), key=lambda at: sum(map(len, set(columns[at]))))
        classes = [at for at in range(width) if at != text and _are_classes(columns[at])]
        is_prose = spaced[text] > 0.3 or not "".join(columns[text]).isascii()
        if len(classes) != 1 or not is_prose:
            return None
        roles = {text: "text", classes[0]: "label"}
    known = {*TEXT_KEYS, *WORD_KEYS, *LABEL_KEYS}
    if any(rows[0][at].lower() in known for at, role in roles.items() if role in ("text", "word")):
        return None
    return [roles.get(at, name) for at, name in enumerate(names)]


def _opens_with_tag(cells: Sequence[str]) -> bool:
    return cells[0] in cells[1:] or is_tag(respelt(cells[0], spelling_of(cells)))


def _are_classes(cells: Sequence[str]) -> bool:
    """The first must come again, or it could be the column's name."""
    counts = Counter(cells)
    is_short = all(0 < len(cell) <= _LONGEST_CLASS for cell in counts)
    return (
        is_short
        and counts[cells[0]] > 1
        and (len(counts) > 1 or len(cells) > 50)
        and len(counts) <= 0.7 * len(cells)
    )
