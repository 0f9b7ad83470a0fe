"""Which reader a file needs, from its content."""

import re
from contextlib import suppress
from dataclasses import fields, replace
from typing import Any

from oarlock import spec
from oarlock.errors import InputError
from oarlock.formats import (
    archive,
    brat,
    columns,
    conllu,
    docbin,
    document,
    excel,
    fasttext,
    folders,
    jsonarray,
    jsonl,
    parquet,
    pubtator,
    python,
    rows,
    table,
    text,
    webanno,
    wordtag,
)
from oarlock.formats.encoding import notes_on, settle_encoding
from oarlock.formats.keys import LABEL_KEYS
from oarlock.formats.record import Layout, NotAnnotations, ReadOptions
from oarlock.formats.sources import Source, find_sources
from oarlock.formats.tokens import TAG_KEYS
from oarlock.formats.view import OVERSIZE, View

READERS: dict[str, Any] = {
    "spacy": docbin,
    "conllu": conllu,
    "columns": columns,
    "word-tag": wordtag,
    "jsonl": rows.Reader(jsonl),
    "json": rows.Reader(jsonarray),
    "python": rows.Reader(python),
    "csv": rows.Reader(table),
    "xlsx": rows.Reader(excel),
    "parquet": rows.Reader(parquet),
    "brat": brat,
    "webanno": webanno,
    "pubtator": pubtator,
    "fasttext": fasttext,
    "folders": folders,
    "text": text,
    "document": document,
}
_BY_EXTENSION = {
    **dict.fromkeys((".conll", ".iob", ".iob2", ".bio", ".bmes"), "columns"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".jsonl", ".ndjson"), "jsonl"),
    **dict.fromkeys((".txt", ".text", ".md", ""), "text"),
    ".json": "json",
    ".py": "python",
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
    """Return a format's name in lower case, or raise an `InputError` if it has no reader."""
    known = name.lower()
    if known not in READERS:
        raise InputError(f"{name!r} is not a format. Choose from {', '.join(READERS)}.")
    return known


def detect(source: Source, options: ReadOptions) -> Layout:
    """Find a file's format and encoding, and let its reader settle the rest of the layout."""
    layout = _unsettled(source, options)
    return READERS[layout.format].settle(source, layout, options)


def check_options(inputs: list[str], options: ReadOptions) -> None:
    """Refuse an option that has an effect on none of the files, unless it says what is usual."""
    unused = []
    for option in fields(spec.Annotations):
        value = getattr(options, option.name, None)
        if value and value not in _USUAL and option.name != "format":
            unused.append(option)
    if not unused:
        return
    kinds = set()
    sources = find_sources(inputs)
    for source in sources:
        with suppress(NotAnnotations):
            name = _unsettled(source, options).format
            if name == "parquet" and parquet.is_corpus_part(source):
                kinds.add("a corpus")
            else:
                kinds.add(f"the format {name}")
                unused = [option for option in unused if option.name not in READERS[name].OPTIONS]
        if not unused:
            return
    if kinds:
        raise InputError(
            f"{spec.flag_of(unused[0])} has no effect on {' or '.join(sorted(kinds))}, "
            f"as in {sources[0]}. Leave it out."
        )


def _unsettled(source: Source, options: ReadOptions) -> Layout:
    """Return a file's format and encoding, without the details that its reader settles."""
    if source.is_documentation:
        raise NotAnnotations(f"{source} looks like documentation. Name it to have it read.")
    with source.open() as stream:
        head = stream.read(_HEAD_BYTES)
    name = format_named(options.format) if options.format else _binary_format(source, head)
    if name in ("spacy", "parquet", "xlsx"):
        return Layout(name)
    encoding = settle_encoding(source, options.encoding)
    seekable = bool(_ASCII_BASED.fullmatch(encoding)) and not source.compression()
    layout = Layout("", encoding, seekable and not _LONE_RETURN.search(head))
    layout.notes.extend(notes_on(encoding, options.encoding))
    return replace(layout, format=name or _text_format(source, layout, options))


def _binary_format(source: Source, head: bytes) -> str | None:
    """Return the format that a file's name or first bytes show, or None if they show none."""
    if source.companion or source.extension == ".ann":
        return "brat"
    if head.startswith(parquet.MAGIC) and (b"\0" in head or source.extension == ".parquet"):
        return "parquet"
    if head.startswith(archive.MAGIC):
        return "xlsx"
    return "spacy" if head.startswith(docbin.MAGIC) or source.extension == ".spacy" else None


def _text_format(source: Source, layout: Layout, options: ReadOptions) -> str:
    """Return the format that a text file's first lines have, or else that its extension names."""
    lines = View(source, layout).head(_HEAD_LINES)
    by_name = _BY_EXTENSION.get(source.extension)
    if not any(line.strip() for line in lines):
        return "text"
    if lines[0] == OVERSIZE:
        lines[0] = next(View(source, layout).text())
        if lines[0].lstrip().startswith("{"):
            return "jsonl"
    elif jsonl.matches(lines):
        return "jsonl"
    if python.matches(lines):
        return "python"
    if jsonarray.matches(lines):
        return "jsonl" if by_name == "jsonl" and lines[0].rstrip().endswith("}") else "json"
    for name in ("webanno", "pubtator", "conllu", "fasttext", "word-tag"):
        if READERS[name].matches(lines):
            return name
    header_line, delimiter, names, _ = table.find_columns(lines, options) or (0, "", [], False)
    names = [name.strip().lower() for name in names]
    # Token columns with a header are a table too, but one in which quotes are only characters.
    has_ids = len(names) > 2 and any(map(rows.SENTENCE_KEY.fullmatch, set(names) - {"id"}))
    has_labelled_header = header_line > 0 and _is_labelled(names, ReadOptions())
    is_table = has_labelled_header and (has_ids or delimiter != "\t")
    if not header_line and "tag" in names:
        # Token columns have no commas between them, and blank lines between their sentences.
        has_empty_words = any(line.startswith("\t") for line in lines)
        is_table = delimiter != "\t" or (has_empty_words and all(map(str.strip, lines)))
    if columns.matches(lines) and not (is_table and len(names) > 1):
        return "columns"
    if len(names) > 1 and (by_name != "text" or _is_labelled(names, options)):
        return "csv"
    if by_name is None:
        raise NotAnnotations(
            f"{source} is in no format that Oarlock knows. If it is, name it with --format: "
            f"{', '.join(READERS)}."
        )
    return by_name


def _is_labelled(names: list[str], options: ReadOptions) -> bool:
    """Say whether a header has a column of ids, tags or labels, or the user has named the text's.

    Prose can hold the word "text" between commas, so a .txt file needs more than that to be a
    table.
    """
    return bool(options.text_column or {"id", *TAG_KEYS, *LABEL_KEYS} & set(names))
