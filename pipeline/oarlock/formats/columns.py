"""One token on each line, with its tags in columns: CoNLL-2003, WNUT, Universal NER."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby, islice
from operator import eq
from typing import Any

from oarlock.corpus.views import note_source
from oarlock.errors import InputError
from oarlock.formats.conllu import TEXT
from oarlock.formats.record import TOO_LARGE, Entry, Layout, ReadOptions, Record, Rejected, shown
from oarlock.formats.sources import Source
from oarlock.formats.tags import are_tags, is_tag, respelt, scheme_of, to_iob2
from oarlock.formats.view import OVERSIZE, View, blocks

ENTRY = Entry.BLOCK
OPTIONS = ("encoding", "delimiter", "text_column", "label_columns")

SAMPLE_LINES = 20_000
MOST_COLUMNS = 40
_SPACES = re.compile("[ \t]+")
_NUMBER = re.compile(r"\d[\d.:_E+-]*")
_CHUNKS = {"NP", "VP", "PP", "ADJP", "ADVP", "SBAR", "PRT", "CONJP", "INTJ", "LST", "UCP"}
_HEADINGS = {"token", "tokens", "word", "words", "form", "text"}


def _fields(line: str, separator: str, width: int = 0) -> list[str]:
    line = line.strip(" \t") if separator == " " else line.rstrip(" \t")
    if separator in line and separator != " ":
        return [field.strip(" ") for field in line.split(separator)]
    fields = _SPACES.split(line)
    # The last tag's label may have spaces of its own.
    if 1 < width < len(fields):
        tag, *rest = map(respelt, fields[width - 1 :])
        if tag != "O" and is_tag(tag) and not any(map(is_tag, rest)):
            return [*fields[: width - 1], " ".join(fields[width - 1 :])]
    return fields


def _sample(lines: list[str], delimiter: str | None = None) -> tuple[str, list[list[list[str]]]]:
    """The separator, and the sentences' lines that have the usual number of fields."""
    filled = [line for line in lines if line.strip() and not line.startswith(("# ", "-DOCSTART-"))]
    tabs = sum("\t" in line.strip() for line in filled) * 2 > len(filled)
    separator = delimiter or ("\t" if tabs else " ")
    outside = [line for line in filled if line.endswith(" O")]
    typical = outside if len(outside) * 5 > len(filled) else filled
    widths = Counter(len(_fields(line, separator)) for line in typical)
    width = widths.most_common(1)[0][0] if widths else 0
    sentences: list[list[list[str]]] = [[]]
    for line in lines:
        if not line.strip():
            sentences.append([])
        elif len(fields := _fields(line, separator, width)) == width and not line.startswith("# "):
            sentences[-1].append(fields)
    return separator, [sentence for sentence in sentences if sentence]


def _tag_columns(rows: list[list[str]]) -> list[int]:
    """The first column counts only if no other does. Whole texts beside a class are not tokens."""
    columns = list(zip(*rows, strict=True))
    worded = [column for column in columns if not all(map(str.isdecimal, column))]
    if worded and sum(" " in value for value in worded[0]) * 2 > len(rows):
        return []
    found = [number for number, column in enumerate(columns) if number and are_tags(column)]
    is_first = len(columns) > 1 and not found and are_tags(columns[0], bare=False)
    return [0] if is_first and sum(" " in word for word in columns[1]) * 2 < len(rows) else found


def matches(lines: list[str]) -> bool:
    rows = [row for sentence in _sample([line[:2000] for line in lines])[1] for row in sentence]
    if len(rows) < 2 or len(rows[0]) > MOST_COLUMNS:  # A line of prose may hold "I-95".
        return False
    filled = sum(bool(line.strip()) and not line.startswith("#") for line in lines)
    return len(rows) * 2 >= filled and bool(_tag_columns(rows))


def settle(source: Source, layout: Layout, options: ReadOptions) -> Layout:
    lines = [line.rstrip("\r\n") for _, line in islice(View(source, layout).lines(), SAMPLE_LINES)]
    separator, sentences = _sample(lines, options.delimiter)
    rows = [row for sentence in sentences for row in sentence]
    width = len(rows[0]) if rows else 0
    tagged = _tag_columns(rows)
    labels = {
        c: {tag[2:] for tag in {row[c] for row in rows} if is_tag(tag)} - {""} for c in tagged
    }
    chunks = [c for c in tagged[:-1] if labels[c] and labels[c] <= _CHUNKS]
    candidates = [c for c in tagged if c not in chunks]
    marked = [c for c in candidates if labels[c] or are_tags([row[c] for row in rows], bare=False)]
    candidates = marked or candidates[-1:]
    if len(options.label_columns) > 1:
        raise InputError(f"{source}: a token has one entity tag. Give --label-column once.")
    if options.label_columns:
        tag = _number(source, options.label_columns[0], width)
    elif len(candidates) == 1:
        tag = candidates[0]
    else:
        found = " and ".join(str(c + 1) for c in candidates)
        cause = f"columns {found} hold" if found else "no column holds"
        raise InputError(f"{source}: {cause} entity tags. Choose one with --label-column NUMBER.")
    others = [c for c in range(width) if c != tag and (c not in tagged or not c)]
    ids = [c for c in others[:-1] if _is_sentence_id([row[c] for row in rows])]
    numbers = [
        c for c in others if sum(bool(_NUMBER.fullmatch(row[c])) for row in rows) > 0.8 * len(rows)
    ]
    word = next((c for c in others if c not in ids and c not in numbers), 0)
    if options.text_column:
        word = _number(source, options.text_column, width)
    details = {"separator": separator, "width": width, "word": word, "tag": tag}
    if len(sentences) == 1 and (before := [c for c in ids if c < word]):
        details["ids"] = before
    scheme = scheme_of([row[tag] for row in sentence] for sentence in sentences)
    later = scheme_of([row[tag] for row in sentence[1:]] for sentence in sentences)
    details["scheme"] = "io" if later == "io" and " " not in scheme else scheme
    if chunks == [word + 2]:
        details["pos"] = word + 1
    if rows[0][word].lower() in _HEADINGS and not _is_tag(rows[0][tag], details):
        details["header"] = rows[0]
    return replace(layout, details=details)


def _is_sentence_id(values: list[str]) -> bool:
    """Words hardly ever repeat their neighbour."""
    return len(values) > 4 and sum(map(eq, values, values[1:])) > 0.6 * len(values)


def _is_tag(value: str, details: dict[str, Any]) -> bool:
    return is_tag(respelt(value, details["scheme"].partition(" ")[2] or "before"))


def _number(source: Source, given: str, width: int) -> int:
    if not (given.isdecimal() and 1 <= int(given) <= width):
        raise InputError(
            f"{source} has columns 1 to {width}, and none called {given!r}. Give a number."
        )
    return int(given) - 1


def _is_token(line: str, layout: Layout) -> bool:
    """A line that starts with # is a token if it has the columns of one."""
    if line[0] not in "#-" and "header" not in layout.details:
        return True
    details = layout.details
    fields = _fields(line, details["separator"], details["width"])
    if fields == details.get("header") or "-DOCSTART-" in fields[:2]:
        return False
    if line[0] != "#":
        return True
    if len(fields) != details["width"] or (details["separator"] not in line and line[1:2] == " "):
        return False
    return _is_tag(fields[details["tag"]], details) or details["scheme"] == "io" or line[1:2] != " "


def scan(view: View) -> Iterator[tuple[int, tuple[list[str], str | None]]]:
    """A sentence's lines, and its real text if a comment gives that."""
    details = view.layout.details

    def sentence_of(line: str) -> list[list[str]]:
        fields = _fields(line, details["separator"])
        return [fields[column : column + 1] for column in details["ids"]]

    for number, block in blocks(view):
        if lines := [line for line in block if _is_token(line, view.layout)]:
            comments = block[: block.index(lines[0])]
            number += len(comments)
            text = next((found[1] for found in map(TEXT.match, comments) if found), None)
            runs = groupby(lines, sentence_of) if "ids" in details else [(None, lines)]
            for _, run in runs:
                yield number, (sentence := list(run), text)
                number += len(sentence)


def parse(given: tuple[list[str], str | None], layout: Layout) -> Record:
    raw, text = given
    if raw == [OVERSIZE]:
        raise Rejected("too-large", TOO_LARGE)
    details = layout.details
    word, tag, width = details["word"], details["tag"], details["width"]
    rows = [_fields(line, details["separator"], width) for line in raw]
    for line, fields in zip(raw, rows, strict=True):
        if len(fields) != width or not fields[word]:
            raise Rejected(
                "bad-columns",
                f"{shown(line)} in this sentence does not have the file's {width} columns. "
                "Give every token its tags",
            )
    record = Record(row={"words": [fields[word] for fields in rows]})
    tags = [fields[tag] for fields in rows]
    record.row["ents"] = to_iob2(tags, details["scheme"], record.problems)
    if text:
        note_source(record.row, text, record.row["words"])
    if "pos" in details:
        record.row["tags"] = [fields[details["pos"]] for fields in rows]
    return record
