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
    if source.beside_folders:
        raise NotAnnotations(f"{source} is beside the classes' folders, and in none of them.")
    if not next(View(source, layout).text(), "").strip():
        raise NotAnnotations(f"{source} is empty.")
    return replace(layout, details={"class": source.location.parent.name})


def parse(raw: str, layout: Layout) -> Record:
    record = document.parse(raw, layout)
    record.cats, record.only_positive = {layout.details["class"]: 1.0}, True
    return record
