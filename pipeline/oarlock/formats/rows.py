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
_GRAMMAR_KEYS = ("pos", "upos", "pos_tag", "xpos", "tag")
_QUOTE_KEYS = ("entity", "entity_text", "mention", "span", "span_text")
_SENTENCE_ENDS = (".", "!", "?", "。", "！", "？")
LONGEST_SENTENCE = 100
"""Rows without a word part the sentences if they are no longer than this on average."""
_REJECTED = "\0rejected"

Rows = Iterator[tuple[int, Any]]


class Reader:
    """The reader of a container's format, which makes records of the container's rows."""

    def __init__(self, container: ModuleType) -> None:
        self.ENTRY = container.ENTRY
        self.OPTIONS = (*container.OPTIONS, *objects.OPTIONS)
        self._container = container

    def settle(self, source: Source, layout: Layout, options: ReadOptions) -> Layout:
        """Find whether each row is a document, a token or a span, and which columns hold what."""
        layout = self._container.settle(source, layout, options)
        if layout.details.get("corpus"):
            return layout
        if "numbered" in layout.details:  # The options' numbers have become the columns' names.
            options = replace(options, text_column=None, label_columns=())
        sample = self._sample(View(source, layout))
        spans = _span_columns(sample, options)
        unit = _token_unit(source, sample, options, layout) or _span_unit(sample, spans)
        if spans and not unit and not options.label_columns:
            doubt = (
                f"{keys.listed([spans[0]['start'], spans[0]['end']])} are not offsets of words in "
                "the texts, so the rows were not read as spans"
            )
            layout = replace(layout, notes=[*layout.notes, doubt])
        if unit:
            notes = [*layout.notes, *unit.pop("notes", ())]
            layout = replace(layout, details={**layout.details, "unit": unit}, notes=notes)
            options = replace(options, text_column=None, label_columns=())
        view = View(source, layout)
        documents = self.scan(view) if unit else self._loaded(view)
        usable = (raw for _, raw in documents if not (isinstance(raw, dict) and _REJECTED in raw))
        return objects.settle(source, layout, options, usable)

    def scan(self, view: View) -> Rows:
        """Return the raw documents. Rows of tokens or of spans are gathered into documents."""
        if not (unit := view.layout.details.get("unit")):
            return self._container.scan(view)
        if "word" in unit:
            return _sentences(self._loaded(view), unit)
        return _documents(self._loaded(view), unit)

    def parse(self, raw: Any, layout: Layout) -> Record:
        """Return the record of a raw document, or raise `Rejected`."""
        if "unit" not in layout.details:
            raw = self._container.load(raw, layout)
            return raw if isinstance(raw, Record) else objects.parse(raw, layout)
        if _REJECTED in raw:
            raise Rejected(*raw[_REJECTED])
        return objects.parse(raw, layout)

    def _sample(self, view: View) -> list[tuple[int, Any]]:
        """Return the first rows that are objects, with folded keys and without rejected ones."""
        rows = ((number, row) for number, row in self._loaded(view) if isinstance(row, dict))
        first_rows = islice(rows, objects.SAMPLE)
        return [(number, folded(row)) for number, row in first_rows if _REJECTED not in row]

    def _loaded(self, view: View) -> Rows:
        """Yield each row as an object. A rejected row has its problem under `_REJECTED`."""
        for number, raw in self._container.scan(view):
            try:
                yield number, self._container.load(raw, view.layout)
            except Rejected as rejection:
                yield number, {_REJECTED: list(rejection.problem)}


def _cell(fields: dict[str, Any], key: str | None) -> str:
    """Return a cell as text, as a spreadsheet would show it."""
    value = fields.get(key or "")
    if value is None or value != value:
        return ""
    if isinstance(value, float) and value.is_integer():
        value = whole(value)
    return str(value).strip()


def _fields(row: Any) -> dict[str, Any]:
    if isinstance(row, dict):
        return folded(row)
    return {_REJECTED: ["bad-record", f"{shown(row)} is not a row like the others"]}


def _token_unit(
    source: Source, sample: list[tuple[int, Any]], options: ReadOptions, layout: Layout
) -> dict[str, Any] | None:
    """Return the columns of a table whose rows are tokens, or None if its rows are not."""
    rows = [fields for _, fields in sample]
    nested = {key for row in rows for key, value in row.items() if isinstance(value, list | dict)}
    flat = [key for key in keys.keys_of(rows) if key not in nested]
    likely = [options.text_column.strip().lower()] if options.text_column else [*WORD_KEYS, "text"]
    word = next((key for key in likely if key in flat), None)
    if not word or len(options.label_columns) > 1:
        return None
    if sum(" " in _cell(fields, word) for fields in rows) > 0.1 * len(rows):
        return None
    columns = {key: [_cell(fields, key) for fields in rows] for key in flat if key != word}
    ids = [key for key in columns if SENTENCE_KEY.fullmatch(key) and _has_runs(columns[key])]
    tagged = _entity_columns(columns, word, ids, options)
    if tagged is None:
        return None
    keys.only(source, tagged, "sets of tags")
    grammar = [key for key in _GRAMMAR_KEYS if key in columns and key not in tagged]
    if not tagged and not grammar:
        return None
    unit: dict[str, Any] = {"word": word, "ids": ids, "columns": {}}
    if tagged:
        unit["columns"]["ner_tags"] = tagged[0]
    if grammar:
        unit["columns"]["tags"] = grammar[0]
        if set(columns[grammar[0]]) <= UNIVERSAL_POS:
            unit["columns"]["pos"] = grammar[0]
    lines = [number for number, _ in sample]
    gaps = 0 if layout.format == "json" else lines[-1] - lines[0] + 1 - len(lines)
    blank = [at for at, fields in enumerate(rows) if not _cell(fields, word)]
    are_untagged = all(columns[key][at] in ("", *OUTSIDE) for key in tagged for at in blank)
    if ids:
        unit["ends"] = "id"
    elif len(blank) > gaps and are_untagged and len(blank) * LONGEST_SENTENCE >= len(rows):
        unit["ends"] = "blank"
    elif gaps > 0:
        unit["ends"] = "gap"
    else:
        unit["ends"] = "stop"
        unit["notes"] = ["no column numbers the sentences, so each ends at a full stop, ! or ?"]
    return unit


def _entity_columns(
    columns: dict[str, list[str]], word: str, ids: list[str], options: ReadOptions
) -> list[str] | None:
    """Return the columns that may hold entity tags, or None if the rows are not tokens after all.

    An empty list means that the rows may be tokens, but have no entity tags.
    """
    named = [name.strip().lower() for name in options.label_columns]
    allows_bare = word in WORD_KEYS or bool(ids)
    candidates = [key for key in named or columns if key not in ids]
    tagged = [key for key in candidates if are_tags(columns.get(key, []), bare=allows_bare)]
    usual = [key for key in named or _TAG_KEYS if key in columns]
    for key in usual:
        if key in tagged:
            return [key]
    if not_chunks := [key for key in tagged if "chunk" not in key]:
        return not_chunks
    if word not in WORD_KEYS or not (ids or options.label_names):
        return None
    numbered = [key for key in usual if all(whole(cell) is not None for cell in columns[key])]
    with_outside = [key for key in usual if set(OUTSIDE) & set(columns[key])]
    return (numbered or with_outside)[:1]


def _has_runs(cells: list[str]) -> bool:
    """Say whether a column may hold sentence ids, which later rows repeat or leave out."""
    repeats = sum(map(eq, cells, cells[1:]))
    return any(cells) and repeats + cells.count("") >= 0.3 * len(cells)


def _sentences(rows: Rows, unit: dict[str, Any]) -> Rows:
    """Gather rows of tokens into sentences, and yield each with its first line."""
    sentence: dict[str, Any] = {}
    ids: dict[str, str] = {}
    first = last = 0
    for number, row in rows:
        fields = _fields(row)
        given = {key: cell for key in unit["ids"] if (cell := _cell(fields, key))}
        word = _cell(fields, unit["word"])
        if word == "-DOCSTART-" or (
            unit["ends"] == "blank" and not word and _REJECTED not in fields
        ):
            if sentence:
                yield first, sentence
            sentence = {}
            continue
        if not sentence:
            is_new = True
        elif unit["ends"] == "id":
            is_new = not given.items() <= ids.items()
        elif unit["ends"] in ("gap", "blank"):
            is_new = number > last + 1
        else:
            is_new = sentence["tokens"][-1] in _SENTENCE_ENDS
        if is_new:
            if sentence:
                yield first, sentence
            first = number
            sentence = {name: [] for name in ("tokens", *unit["columns"])}
        ids.update(given)
        last = number
        if _REJECTED in fields:
            sentence[_REJECTED] = fields[_REJECTED]
        elif not word:
            sentence[_REJECTED] = ["bad-tokens", f"the word at line {number} is empty. Fill it in"]
        for name, key in {"tokens": unit["word"], **unit["columns"]}.items():
            sentence[name].append(_cell(fields, key))
    if sentence:
        yield first, sentence


def _span_columns(sample: list[tuple[int, Any]], options: ReadOptions) -> list[dict[str, Any]]:
    """Return each way in which a table's columns could hold spans, to judge by their names."""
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
        role: next((key for key in names if key in present), "") for role, names in wanted.items()
    }
    if not all(unit.values()) or options.text_only or len(options.label_columns) > 1:
        return []
    quotes = (key for key in _QUOTE_KEYS if key in present and key != unit["label"])
    unit["quote"] = next(quotes, "")
    candidates = [unit]
    if unit["text"] == "text":
        # With the document in a column of its own, `text` is the span's.
        for key in keys.TEXT_KEYS[1:]:
            if key in present:
                candidates.append({**unit, "text": key, "quote": "text"})
    return candidates


def _span_unit(
    sample: list[tuple[int, Any]], candidates: list[dict[str, Any]]
) -> dict[str, Any] | None:
    """Return the columns of a table whose rows are spans, or None if its rows are not.

    A start and an end may also be times, so most of them must lie at the edges of words.
    """
    for candidate in candidates:
        fits = []
        for _, document in _documents(iter(sample), candidate):
            fits += [_is_of_words(document["text"], span) for span in document["spans"]]
        if fits and sum(fits) > 0.5 * len(fits):
            return candidate
    return None


def _is_of_words(text: str, span: dict[str, str]) -> bool:
    """Say whether a span starts and ends at the edges of words. Its end may be one short."""
    start, end = whole(span["start"]), whole(span["end"])
    if start is None or end is None or not 0 <= start <= end <= len(text):
        return False
    before = text[start - 1 : start]
    after = text[end : end + 1]
    next_after = text[end + 1 : end + 2]
    return _is_word_break(before) and (_is_word_break(after) or _is_word_break(next_after))


def _is_word_break(character: str) -> bool:
    return not (character.isascii() and character.isalnum())


def _documents(rows: Rows, unit: dict[str, Any]) -> Rows:
    """Gather rows of spans into documents, and yield each with its first line.

    Rows with one text are a document, wherever they stand. A blank text stands for the one above.
    """
    by_text: dict[str, tuple[int, dict[str, Any]]] = {}
    text = ""
    for number, row in rows:
        fields = _fields(row)
        if _REJECTED in fields:
            yield number, fields
            continue
        if _cell(fields, unit["text"]):
            text = str(fields[unit["text"]])
        _, document = by_text.setdefault(text, (number, {"text": text, "spans": []}))
        span = {role: _cell(fields, unit[role]) for role in ("start", "end", "label")}
        if span["start"] or span["end"] or span["label"] not in ("", "O"):
            document["spans"].append({**span, "text": _cell(fields, unit["quote"])})
    yield from by_text.values()
