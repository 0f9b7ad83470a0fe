"""WebAnno TSV 3, as INCEpTION exports it. One layer of spans is read, and parts of speech."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from oarlock.errors import InputError
from oarlock.formats.record import (
    TOO_LARGE,
    CharSpan,
    Entry,
    Layout,
    Problem,
    ReadOptions,
    Record,
    Rejected,
    shown,
)
from oarlock.formats.sources import Source
from oarlock.formats.trees import clean
from oarlock.formats.view import OVERSIZE, View, blocks

ENTRY = Entry.BLOCK
OPTIONS = ("encoding", "label_columns")

_TOKEN = re.compile(r"\d+-\d+(\.\d+)?\t(\d{1,9})-(\d{1,9})\t[^\t]")
_VALUE = re.compile(r"((?:\\.|[^|\[\\])+)(?:\[(\d+)\])?")
_ESCAPES = {"t": "\t", "n": "\n", "r": "\r"}
_GRAMMAR = {"POS.PosValue": "tags", "Lemma.value": "lemmas"}
_NOT_LABELS = re.compile(r"(POS|Lemma|Stem|MorphologicalFeatures)\..*|.*\.(identifier|ROLE_.*)")


def matches(lines: list[str]) -> bool:
    """Say whether the first line that is not blank declares WebAnno TSV 3."""
    first = next((line for line in lines if line.strip()), "")
    return first.startswith("#FORMAT=WebAnno TSV 3")


def settle(source: Source, layout: Layout, options: ReadOptions) -> Layout:
    """Find the columns of the labels, parts of speech and lemmas, from the declared layers."""
    names = []
    for _, line in islice(View(source, layout).lines(), 200):
        if line.startswith("#T_SP="):
            layer, *features = line.strip().split("|")
            names += [f"{layer.rpartition('.')[2]}.{feature}" for feature in features or [""]]
    choices = [name for name in names if not _NOT_LABELS.fullmatch(name)]
    wanted = {name.lower() for name in options.label_columns}
    chosen = choices
    if wanted:
        chosen = [name for name in choices if wanted & {name.lower(), *name.lower().split(".")}]
    if len(chosen) > 1 or (wanted and not chosen):
        raise InputError(
            f"{source} has the layers and features {', '.join(choices)}. Choose the one that "
            "holds the labels with --label-column."
        )
    # The layers' columns come after three others: a token's number, offsets and text.
    columns = {_GRAMMAR[name]: at for at, name in enumerate(names, 3) if name in _GRAMMAR}
    labels = names.index(chosen[0]) + 3 if chosen else None
    return replace(layout, details={"labels": labels, "columns": columns, "width": len(names) + 3})


def scan(view: View) -> Iterator[tuple[int, list[str]]]:
    """Yield each sentence's lines, without its comments."""
    for number, block in blocks(view):
        if rows := [line for line in block if not line.startswith("#")]:
            yield number, rows


def _unescaped(text: str) -> str:
    return re.sub(r"\\(.)", lambda match: _ESCAPES.get(match[1], match[1]), text)


def parse(raw: list[str], layout: Layout) -> Record:
    """Return a sentence with its tokens and spans. Its text is rebuilt from the tokens."""
    if raw == [OVERSIZE]:
        raise Rejected("too-large", TOO_LARGE)
    details = layout.details
    record = Record(row={column: [] for column in details["columns"]})
    text = ""
    tokens: list[tuple[int, int]] = []
    spans: dict[object, CharSpan] = {}
    shift = 0  # This turns the file's offsets into those of `text`.
    previous_end = 0
    for line in raw:
        fields = line.split("\t")
        match = _TOKEN.match(line)
        if not match or len(fields) < details["width"] or (match[1] and not tokens):
            raise Rejected("bad-columns", f"{shown(line)} is not a token with all its columns")
        start = int(match[2])
        word = _unescaped(fields[2])
        if not match[1]:  # Other rows annotate a part of the token before them.
            if tokens and start > previous_end:
                text += " "
            shift = len(text) - start
            previous_end = int(match[3])
            tokens.append((len(text), len(text) + len(word)))
            text += word
            for column, at in details["columns"].items():
                record.row[column].append(None if fields[at] in "_*" else _unescaped(fields[at]))
        place = start + shift, start + shift + len(word)
        cell = fields[details["labels"]] if details["labels"] else "_"
        if cell == "_":
            continue
        for label, number in _VALUE.findall(cell):
            # The tokens of a longer span share a number.
            key = number or (place, label)
            begun = spans.get(key)
            spans[key] = CharSpan(begun.start if begun else place[0], place[1], label)
    record.text = text
    record.tokens = tokens
    record.spans = [] if details["labels"] else None
    for span in spans.values():
        if span.label == "*":
            detail = f"{shown(text[span.start : span.end])} has no label, so it is left out"
            record.problems.append(Problem("bad-span", detail))
            record.unknown.append(span[:2])
        elif record.spans is not None:
            record.spans.append(span._replace(label=_unescaped(span.label)))
    clean(record.row, record.problems)
    return record
