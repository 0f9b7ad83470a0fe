"""One way from a table to annotation, for CSV, Excel, Parquet, JSON and Python alike.

A container is a module with a reader's `ENTRY`, `OPTIONS`, `settle` and `scan`, and with
`load(raw, layout)`, which gives a row as an object. A row is a document, a token or a span.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from operator import eq
from types import ModuleType
from typing import Any

from oarlock.formats import keys, objects
from oarlock.formats.record import Layout, ReadOptions, Record, Rejected, shown
from oarlock.formats.sources import Source
from oarlock.formats.tags import OUTSIDE, are_tags
from oarlock.formats.trees import UNIVERSAL_POS
from oarlock.formats.values import ENDS, SPAN_LABELS, STARTS, folded, whole
from oarlock.formats.view import View

WORD_KEYS = ("word", "token", "words", "tokens", "form")
SENTENCE_KEY = re.compile(
    r"(sent(ence)?|doc(ument)?|para(graph)?|text|utterance|s|)[\s_.#-]*(id|idx|index|no|nr|num|number|#)"
    r"|sent(ence)?|doc(ument)?"
)
_TAG_KEYS = ("ner", "ner_tag", "ner_tags", "tag", "tags", "label", "labels", "entity", "bio", "iob")
_QUOTE_KEYS = ("entity", "entity_text", "mention", "span", "span_text")
_SENTENCE_ENDS = (".", "!", "?", "。", "！", "？")
_REJECTED = "\0rejected"

Rows = Iterator[tuple[int, Any]]


class Reader:
    def __init__(self, container: ModuleType) -> None:
        self.ENTRY = container.ENTRY
        self.OPTIONS = (*container.OPTIONS, *objects.OPTIONS)
        self._container = container

    def settle(self, source: Source, layout: Layout, options: ReadOptions) -> Layout:
        layout = self._container.settle(source, layout, options)
        if layout.details.get("corpus"):
            return layout
        if "numbered" in layout.details:  # The options' numbers have become the columns' names.
            options = replace(options, text_column=None, label_columns=())
        rows = ((n, row) for n, row in self._loaded(View(source, layout)) if isinstance(row, dict))
        sample = [
            (n, folded(row)) for n, row in islice(rows, objects.SAMPLE) if _REJECTED not in row
        ]
        unit = _of_tokens(source, sample, options, layout) or _of_spans(sample, options)
        if unit:
            notes = [*layout.notes, *unit.pop("notes", ())]
            layout = replace(layout, details={**layout.details, "unit": unit}, notes=notes)
            options = replace(options, text_column=None, label_columns=())
        view = View(source, layout)
        raws = (raw for _, raw in (self.scan(view) if unit else self._loaded(view)))
        usable = (raw for raw in raws if not (isinstance(raw, dict) and _REJECTED in raw))
        return objects.settle(source, layout, options, usable)

    def scan(self, view: View) -> Rows:
        if not (unit := view.layout.details.get("unit")):
            return self._container.scan(view)
        return (_sentences if "word" in unit else _documents)(self._loaded(view), unit)

    def parse(self, raw: Any, layout: Layout) -> Record:
        if "unit" not in layout.details:
            raw = self._container.load(raw, layout)
            return raw if isinstance(raw, Record) else objects.parse(raw, layout)
        if _REJECTED in raw:
            raise Rejected(*raw[_REJECTED])
        return objects.parse(raw, layout)

    def _loaded(self, view: View) -> Rows:
        for number, raw in self._container.scan(view):
            try:
                yield number, self._container.load(raw, view.layout)
            except Rejected as rejection:
                yield number, {_REJECTED: list(rejection.problem)}


def _cell(fields: dict[str, Any], key: str | None) -> str:
    """As a spreadsheet would show it."""
    value = fields.get(key or "")
    if value is None or value != value:
        return ""
    return str(whole(value) if isinstance(value, float) and value.is_integer() else value).strip()


def _fields(row: Any) -> dict[str, Any]:
    if isinstance(row, dict):
        return folded(row)
    return {_REJECTED: ["bad-record", f"{shown(row)} is not a row like the others"]}


def _of_tokens(
    source: Source, sample: list[tuple[int, Any]], options: ReadOptions, layout: Layout
) -> dict[str, Any] | None:
    """The columns of a table whose rows are tokens, if they are."""
    rows = [fields for _, fields in sample]
    flat = [
        k for k in keys.keys_of(rows) if not any(isinstance(f.get(k), list | dict) for f in rows)
    ]
    named = [name.strip().lower() for name in options.label_columns]
    likely = [options.text_column.strip().lower()] if options.text_column else [*WORD_KEYS, "text"]
    if not (word := next((key for key in likely if key in flat), None)) or len(named) > 1:
        return None
    if sum(" " in _cell(fields, word) for fields in rows) > 0.1 * len(rows):
        return None
    columns = {key: [_cell(fields, key) for fields in rows] for key in flat if key != word}
    ids = [key for key in columns if SENTENCE_KEY.fullmatch(key) and _has_runs(columns[key])]
    is_plain = word in WORD_KEYS or bool(ids)
    tagged = [
        key
        for key in named or columns
        if key not in ids and are_tags(columns.get(key, []), is_plain)
    ]
    usual = [key for key in named or _TAG_KEYS if key in columns]
    tagged = [key for key in usual if key in tagged][:1] or [k for k in tagged if "chunk" not in k]
    if not tagged and word in WORD_KEYS and (ids or options.label_names):
        numbers = [key for key in usual if all(whole(cell) is not None for cell in columns[key])]
        tagged = (numbers or [key for key in usual if set(OUTSIDE) & set(columns[key])])[:1]
    elif not tagged:
        return None
    keys.only(source, tagged, "sets of tags")
    grammar = [
        key
        for key in ("pos", "upos", "pos_tag", "xpos", "tag")
        if key in columns and key not in tagged
    ]
    if not tagged and not grammar:
        return None
    unit: dict[str, Any] = {"word": word, "ids": ids, "columns": {}}
    is_universal = grammar and set(columns[grammar[0]]) <= UNIVERSAL_POS
    for name, found in (("ner_tags", tagged), ("tags", grammar), ("pos", is_universal and grammar)):
        if found:
            unit["columns"][name] = found[0]
    lines = [number for number, _ in sample]
    has_gaps = layout.format != "json" and lines[-1] - lines[0] >= len(lines)
    unit["ends"] = "id" if ids else "gap" if has_gaps else "stop"
    if unit["ends"] == "stop":
        unit["notes"] = ["no column numbers the sentences, so each ends at a full stop, ! or ?"]
    return unit


def _has_runs(cells: list[str]) -> bool:
    """A sentence's id is repeated on its other rows, or left out there."""
    return any(cells) and sum(map(eq, cells, cells[1:])) + cells.count("") >= 0.3 * len(cells)


def _sentences(rows: Rows, unit: dict[str, Any]) -> Rows:
    sentence: dict[str, Any] = {}
    ids: dict[str, str] = {}
    first = last = 0
    for number, row in rows:
        fields = _fields(row)
        given = {key: cell for key in unit["ids"] if (cell := _cell(fields, key))}
        is_new = {
            "id": not given.items() <= ids.items(),
            "gap": number > last + 1,
            "stop": bool(sentence) and sentence["tokens"][-1] in _SENTENCE_ENDS,
        }[unit["ends"]]
        if is_new or not sentence:
            if sentence:
                yield first, sentence
            first, sentence = number, {name: [] for name in ("tokens", *unit["columns"])}
        ids.update(given)
        last = number
        if _REJECTED in fields:
            sentence[_REJECTED] = fields[_REJECTED]
        elif not _cell(fields, unit["word"]):
            sentence[_REJECTED] = ["bad-tokens", f"the word at line {number} is empty. Fill it in"]
        for name, key in {"tokens": unit["word"], **unit["columns"]}.items():
            sentence[name].append(_cell(fields, key))
    if sentence:
        yield first, sentence


def _of_spans(sample: list[tuple[int, Any]], options: ReadOptions) -> dict[str, Any] | None:
    """The columns of a table whose rows are spans. A start and an end may also be times."""
    rows = [fields for _, fields in sample]
    present = {
        key
        for fields in rows
        for key, value in fields.items()
        if not isinstance(value, list | dict)
    }
    texts = [options.text_column.strip().lower()] if options.text_column else keys.TEXT_KEYS
    labels = [name.strip().lower() for name in options.label_columns] or [*SPAN_LABELS, "class"]
    wanted = {"text": texts, "start": STARTS, "end": ENDS, "label": labels}
    unit = {
        role: next((key for key in some if key in present), "") for role, some in wanted.items()
    }
    if not all(unit.values()) or options.text_only or len(options.label_columns) > 1:
        return None
    unit["quote"] = next((k for k in _QUOTE_KEYS if k in present and k != unit["label"]), "")
    # With the document in a column of its own, `text` is the span's.
    longer = [key for key in keys.TEXT_KEYS[1:] if key in present and unit["text"] == "text"]
    for tried in (unit, *({**unit, "text": key, "quote": "text"} for key in longer)):
        documents = [one for _, one in _documents(iter(sample), tried)]
        fits = [_is_of_words(one["text"], span) for one in documents for span in one["spans"]]
        if fits and sum(fits) > 0.5 * len(fits):
            return tried
    return None


def _is_of_words(text: str, span: dict[str, str]) -> bool:
    start, end = whole(span["start"]), whole(span["end"])
    if start is None or end is None or not 0 <= start <= end <= len(text):
        return False
    edges = text[start - 1 : start], text[end : end + 1], text[end + 1 : end + 2]
    is_open = [not (char.isascii() and char.isalnum()) for char in edges]
    return is_open[0] and (is_open[1] or is_open[2])


def _documents(rows: Rows, unit: dict[str, Any]) -> Rows:
    """Rows with one text are a document, wherever they stand. A blank text is the one above."""
    found: dict[str, tuple[int, dict[str, Any]]] = {}
    text = ""
    for number, row in rows:
        if _REJECTED in (fields := _fields(row)):
            yield number, fields
            continue
        text = str(fields[unit["text"]]) if _cell(fields, unit["text"]) else text
        _, document = found.setdefault(text, (number, {"text": text, "spans": []}))
        span = {role: _cell(fields, unit[role]) for role in ("start", "end", "label")}
        if span["start"] or span["end"] or span["label"] not in ("", "O"):
            document["spans"].append({**span, "text": _cell(fields, unit["quote"])})
    yield from found.values()
