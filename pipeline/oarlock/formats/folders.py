"""A folder for each class, and in it a file for each document."""

from dataclasses import replace

from oarlock.formats import document
from oarlock.formats.record import Layout, NotAnnotations, ReadOptions, Record
from oarlock.formats.sources import Source
from oarlock.formats.view import View

ENTRY = document.ENTRY
OPTIONS = document.OPTIONS

scan = document.scan


def settle(source: Source, layout: Layout, options: ReadOptions) -> Layout:
    """Take the class from the folder's name. An empty file, or one in no class, is refused."""
    if source.beside_folders:
        raise NotAnnotations(f"{source} is beside the classes' folders, and in none of them.")
    if not next(View(source, layout).text(), "").strip():
        raise NotAnnotations(f"{source} is empty.")
    return replace(layout, details={"class": source.location.parent.name})


def parse(raw: str, layout: Layout) -> Record:
    """Return the file's text, with its folder's class as the one category that applies."""
    record = document.parse(raw, layout)
    record.cats = {layout.details["class"]: 1.0}
    record.only_positive = True
    return record
