"""Which reader a file needs, from its content."""

import re
from contextlib import suppress
from dataclasses import fields, replace
from itertools import islice
from types import ModuleType

from oarlock import spec
from oarlock.errors import InputError
from oarlock.formats import (
    brat,
    columns,
    conllu,
    docbin,
    document,
    jsonarray,
    jsonl,
    parquet,
    table,
    text,
)
from oarlock.formats.encoding import settle_encoding
from oarlock.formats.objects import LABEL_KEYS
from oarlock.formats.record import Layout, NotAnnotations, ReadOptions
from oarlock.formats.sources import Source, find_sources
from oarlock.formats.view import OVERSIZE, View

READERS: dict[str, ModuleType] = {
    "spacy": docbin,
    "conllu": conllu,
    "columns": columns,
    "jsonl": jsonl,
    "json": jsonarray,
    "brat": brat,
    "csv": table,
    "parquet": parquet,
    "text": text,
    "document": document,
}
ALIASES = {"conll": "columns", "iob": "columns", "tsv": "csv", "labelstudio": "json"}
_BY_EXTENSION = {
    **dict.fromkeys((".conll", ".iob", ".iob2", ".bio"), "columns"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".jsonl", ".ndjson"), "jsonl"),
    **dict.fromkeys((".txt", ".text", ".md", ""), "text"),
    ".json": "json",
    ".conllu": "conllu",
    ".spacy": "spacy",
    ".parquet": "parquet",
}
_USUAL = ("utf-8", "utf8", "UTF-8", "UTF8", ",", "text")
_HEAD_BYTES = 1 << 16
_HEAD_LINES = 300
_LONE_RETURN = re.compile(rb"\r[^\n]")
_ASCII_BASED = re.compile(r"utf-8|ascii|cp125\d|iso8859-\d+|latin-1|koi8-\w|mac-\w+")


def format_named(name: str) -> str:
    known = ALIASES.get(name.lower(), name.lower())
    if known not in READERS:
        raise InputError(f"{name!r} is not a format. Choose from {', '.join(READERS)}.")
    return known


def detect(source: Source, options: ReadOptions) -> Layout:
    layout = _unsettled(source, options)
    return READERS[layout.format].settle(source, layout, options)


def check_options(inputs: list[str], options: ReadOptions) -> None:
    """Refuse an option that has an effect on none of the files, unless it says what is usual."""
    given = {one: getattr(options, one.name, None) for one in fields(spec.Annotations)}
    idle = [one for one, value in given.items() if value and value not in _USUAL]
    idle, kinds = [one for one in idle if one.name != "format"], set()
    sources = find_sources(inputs) if idle else []
    for source in sources:
        if not idle:
            return
        with suppress(NotAnnotations):
            name = _unsettled(source, options).format
            is_part = name == "parquet" and parquet.is_corpus_part(source)
            kinds.add("a corpus" if is_part else f"the format {name}")
            idle = [one for one in idle if is_part or one.name not in READERS[name].OPTIONS]
    if idle and kinds:
        raise InputError(
            f"{spec.flag_of(idle[0])} has no effect on {' or '.join(sorted(kinds))}, "
            f"as in {sources[0]}. Leave it out."
        )


def _unsettled(source: Source, options: ReadOptions) -> Layout:
    if source.is_documentation:
        raise NotAnnotations(f"{source} looks like documentation. Name it to have it read.")
    with source.open() as stream:
        head = stream.read(_HEAD_BYTES)
    name = format_named(options.format) if options.format else _binary_format(source, head)
    if name in ("spacy", "parquet"):
        return Layout(name)
    encoding = settle_encoding(source, head, options.encoding)
    seekable = bool(_ASCII_BASED.fullmatch(encoding)) and not source.compression()
    layout = Layout("", encoding, seekable and not _LONE_RETURN.search(head))
    if encoding == "cp1252" and not options.encoding:
        layout.notes.append("not UTF-8, so read as Windows-1252. --encoding names another")
    return replace(layout, format=name or _text_format(source, layout, options))


def _binary_format(source: Source, head: bytes) -> str | None:
    if source.companion or source.extension == ".ann":
        return "brat"
    if head.startswith(parquet.MAGIC) and (b"\0" in head or source.extension == ".parquet"):
        return "parquet"
    return "spacy" if head.startswith(docbin.MAGIC) or source.extension == ".spacy" else None


def _text_format(source: Source, layout: Layout, options: ReadOptions) -> str:
    lines, size = [], 0
    for _, line in islice(View(source, layout).lines(), _HEAD_LINES):
        lines.append(line.rstrip("\r\n"))
        size += len(line)
        if size > _HEAD_BYTES and len(lines) > 2:
            break
    by_name = _BY_EXTENSION.get(source.extension)
    if not any(line.strip() for line in lines):
        return "text"
    if lines[0] == OVERSIZE:
        lines[0] = next(View(source, layout).text())
        if lines[0].lstrip().startswith("{"):
            return "jsonl"
    elif jsonl.matches(lines):
        return "jsonl"
    if jsonarray.matches(lines):
        return "jsonl" if by_name == "jsonl" and lines[0].rstrip().endswith("}") else "json"
    if conllu.matches(lines):
        return "conllu"
    if columns.matches(lines):
        return "columns"
    header = table.find_header(lines, options)
    if header and len(header[2]) > 1 and (by_name != "text" or _is_labelled(header[2], options)):
        return "csv"
    if by_name is None:
        raise NotAnnotations(
            f"{source} is in no format that Oarlock knows. If it is, name it with --format: "
            f"{', '.join(READERS)}."
        )
    return by_name


def _is_labelled(names: list[str], options: ReadOptions) -> bool:
    """Prose can hold the word "text" between commas, so a .txt file needs more to be a table."""
    return bool(options.text_column or {"id", *LABEL_KEYS} & {name.lower() for name in names})
