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
_GRAMMAR = {"POS.PosValue": "tags", "Lemma.value": "lemmas"}
_NOT_LABELS = re.compile(r"(POS|Lemma|Stem|MorphologicalFeatures)\..*|.*\.(identifier|ROLE_.*)")


def matches(lines: list[str]) -> bool:
    return next((line for line in lines if line.strip()), "").startswith("#FORMAT=WebAnno TSV 3")


def settle(source: Source, layout: Layout, options: ReadOptions) -> Layout:
    names = []
    for _, line in islice(View(source, layout).lines(), 200):
        if line.startswith("#T_SP="):
            layer, *features = line.strip().split("|")
            names += [f"{layer.rpartition('.')[2]}.{feature}" for feature in features or [""]]
    choices = [name for name in names if not _NOT_LABELS.fullmatch(name)]
    wanted = {name.lower() for name in options.label_columns}
    chosen = [name for name in choices if wanted & {name.lower(), *name.lower().split(".")}]
    chosen = chosen if wanted else choices
    if len(chosen) > 1 or (wanted and not chosen):
        raise InputError(
            f"{source} has the layers and features {', '.join(choices)}. Choose the one that "
            "holds the labels with --label-column."
        )
    columns = {_GRAMMAR[name]: at for at, name in enumerate(names, 3) if name in _GRAMMAR}
    labels = names.index(chosen[0]) + 3 if chosen else None
    return replace(layout, details={"labels": labels, "columns": columns, "width": len(names) + 3})


def scan(view: View) -> Iterator[tuple[int, list[str]]]:
    for number, block in blocks(view):
        if rows := [line for line in block if not line.startswith("#")]:
            yield number, rows


def _unescaped(text: str) -> str:
    return re.sub(
        r"\\(.)", lambda found: {"t": "\t", "n": "\n", "r": "\r"}.get(found[1], found[1]), text
    )


def parse(raw: list[str], layout: Layout) -> Record:
    if raw == [OVERSIZE]:
        raise Rejected("too-large", TOO_LARGE)
    details, text, tokens = layout.details, "", list[tuple[int, int]]()
    record, spans, shift, reached = Record(), dict[object, CharSpan](), 0, 0
    record.row.update({column: [] for column in details["columns"]})
    for line in raw:
        fields, found = line.split("\t"), _TOKEN.match(line)
        if not found or len(fields) < details["width"] or (found[1] and not tokens):
            raise Rejected("bad-columns", f"{shown(line)} is not a token with all its columns")
        start, word = int(found[2]), _unescaped(fields[2])
        if not found[1]:  # Other rows annotate a part of the token before them.
            text += " " * bool(tokens and start > reached)
            shift, reached = len(text) - start, int(found[3])
            tokens.append((len(text), len(text) + len(word)))
            text += word
            for column, at in details["columns"].items():
                record.row[column].append(None if fields[at] in "_*" else _unescaped(fields[at]))
        place = start + shift, start + shift + len(word)
        cell = fields[details["labels"]] if details["labels"] else "_"
        for label, number in _VALUE.findall(cell if cell != "_" else ""):
            first = spans.get(key := number or (place, label))
            spans[key] = CharSpan(first.start if first else place[0], place[1], label)
    record.text, record.tokens, record.spans = text, tokens, [] if details["labels"] else None
    for span in spans.values():
        if span.label == "*":
            detail = f"{shown(text[span.start : span.end])} has no label, so it is left out"
            record.problems.append(Problem("bad-span", detail))
            record.unknown.append(span[:2])
        elif record.spans is not None:
            record.spans.append(span._replace(label=_unescaped(span.label)))
    clean(record.row, record.problems)
    return record
