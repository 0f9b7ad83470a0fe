"""A folder of Parquet parts that other tools open as it is."""

import re
from collections.abc import Iterable

from oarlock.errors import InputError
from oarlock.storage.commits import STATE, Writer
from oarlock.storage.location import Location

_PART = re.compile(r"part-\d{6}-[0-9a-f]+\.parquet")


def part_name(index: int, mark: str) -> str:
    """Return a part's file name. The hexadecimal `mark` tells it from the parts it replaces."""
    return f"part-{index:06}-{mark}.parquet"


def check_usable(root: Location) -> None:
    """Refuse a folder unless it is new, empty or Oarlock's: other files would be read as rows."""
    names = [name for name in root.names() if not name.startswith(".")]
    if names and STATE not in names:
        raise InputError(
            f"{root} holds {names[0]}, which Oarlock did not write. Give a new or empty folder."
        )


def staging(writer: Writer) -> Location:
    """Return the folder where parts wait until all are written, hidden from Parquet readers."""
    return writer.root / STATE / "staged" / f"{writer.generation:08}"


def reveal(writer: Writer, staged: Iterable[tuple[str, str]]) -> None:
    """Move staged files to their final names, ready for the commit that lists them."""
    writer.check()
    for name, final in staged:
        (staging(writer) / name).move(writer.root / final)


def sweep(writer: Writer, keep: Iterable[str]) -> None:
    """After a commit, delete the parts that it does not list."""
    writer.check()
    for name in set(writer.root.names()) - set(keep):
        if _PART.fullmatch(name):
            (writer.root / name).remove()
    staging(writer).parent.remove()
