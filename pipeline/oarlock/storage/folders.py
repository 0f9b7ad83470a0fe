"""Whole folders, such as models, on any storage."""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from oarlock.storage.location import Location

KEYSTONES = ("config.cfg", "meta.json")
"""spaCy loads no model without these. They are copied last and deleted first."""


def copy_folder(
    source: Location,
    target: Location,
    copied: Callable[[int], None] = lambda size: None,
    durable: bool = False,
) -> None:
    """`copied` is told the bytes so far."""
    done = 0
    if source.is_local and target.is_local:
        # A component may leave a folder empty, and expect it when it loads.
        shutil.copytree(source.path, target.path, copy_function=lambda *_: None, dirs_exist_ok=True)
    for name in sorted(source.files(), key=lambda name: name in KEYSTONES):
        with (source / name).open() as reader, (target / name).writing(durable) as writer:
            shutil.copyfileobj(reader, writer, 1 << 20)
            done += writer.tell()
        copied(done)


def remove_folder(folder: Location) -> None:
    for name in KEYSTONES:
        (folder / name).remove()
    folder.remove()


@contextmanager
def on_local_disk(folder: Location) -> Iterator[Path]:
    """The folder itself, or for as long as the block lasts a copy of a remote one."""
    if folder.is_local:
        yield folder.path
        return
    with tempfile.TemporaryDirectory(prefix="oarlock-") as scratch:
        copy_folder(folder, Location.of(scratch))
        yield Path(scratch)
