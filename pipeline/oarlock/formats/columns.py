"""One token on each line, with its tags in columns: CoNLL-2003, WNUT, Universal NER."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby, islice
from operator import and_, eq
from typing import Any

from oarlock.corpus.schema import SPANS_KEY, entities
from oarlock.corpus.views import note_source
from oarlock.errors import InputError
from oarlock.formats.conllu import TEXT
from oarlock.formats.record import (
    NESTED,
    TOO_LARGE,
    Entry,
    Layout,
    ReadOptions,
    Record,
    Rejected,
    Remark,
    shown,
)
from oarlock.formats.sources import Source
from oarlock.formats.tags import OUTSIDE, are_tags, is_tag, respelt, scheme_of, to_iob2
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
    """Split a line into its fields. `width` is the file's number of columns, if it is known."""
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
    """Return the separator, and for each sentence the lines with the usual number of fields."""
    filled = [line for line in lines if line.strip() and not line.startswith(("# ", "-DOCSTART-"))]
    mostly_tabs = sum("\t" in line.strip() for line in filled) * 2 > len(filled)
    separator = delimiter or ("\t" if mostly_tabs else " ")
    outside = [line for line in filled if line.endswith(" O")]
    typical = outside if len(outside) * 5 > len(filled) else filled
    widths = Counter(len(_fields(line, separator)) for line in typical)
    width = widths.most_common(1)[0][0] if widths else 0
    sentences: list[list[list[str]]] = [[]]
    for line in lines:
        if not line.strip():
            sentences.append([])
            continue
        fields = _fields(line, separator, width)
        if len(fields) == width and not line.startswith("# "):
            sentences[-1].append(fields)
    return separator, [sentence for sentence in sentences if sentence]


def _tag_columns(rows: list[list[str]]) -> list[int]:
    """Return the columns that hold tags. The first column counts only if no other does.

    Whole texts beside a class are not tokens, so such a table has no tag columns.
    """
    columns = list(zip(*rows, strict=True))
    worded = [column for column in columns if not all(map(str.isdecimal, column))]
    if worded and sum(" " in value for value in worded[0]) * 2 > len(rows):
        return []
    tagged = [number for number in range(1, len(columns)) if are_tags(columns[number])]
    if tagged or len(columns) < 2 or not are_tags(columns[0], bare=False):
        return tagged
    words_follow = sum(" " in word for word in columns[1]) * 2 < len(rows)
    return [0] if words_follow else []


def matches(lines: list[str]) -> bool:
    """Say whether most of the lines are tokens with a column of tags."""
    _, sentences = _sample([line[:2000] for line in lines])
    rows = [row for sentence in sentences for row in sentence]
    if len(rows) < 2 or len(rows[0]) > MOST_COLUMNS:  # A line of prose may hold "I-95".
        return False
    filled = sum(bool(line.strip()) and not line.startswith("#") for line in lines)
    return len(rows) * 2 >= filled and bool(_tag_columns(rows))


def settle(source: Source, layout: Layout, options: ReadOptions) -> Layout:
    """Find the separator, the tag scheme, any header, and which column holds what."""
    lines = [line.rstrip("\r\n") for _, line in islice(View(source, layout).lines(), SAMPLE_LINES)]
    separator, sentences = _sample(lines, options.delimiter)
    rows = [row for sentence in sentences for row in sentence]
    columns = list(zip(*rows, strict=True))
    width = len(columns)
    tagged = _tag_columns(rows)
    chunks = [at for at in tagged[:-1] if _are_chunks(columns[at])]
    candidates = [at for at in tagged if at not in chunks]
    inner = None if options.label_columns else _inner_column(columns, candidates)
    tag = _entity_column(source, options, columns, [at for at in candidates if at != inner])
    others = [at for at in range(width) if at != tag and (at == 0 or at not in tagged)]
    ids = [at for at in others[:-1] if _is_sentence_id(columns[at])]
    if options.text_column:
        word = _column_index(source, options.text_column, width)
    else:
        word = next((at for at in others if at not in ids and not _are_numbers(columns[at])), 0)
    details = {"separator": separator, "width": width, "word": word, "tag": tag}
    if inner:
        details["inner"] = inner
    ids_before_word = [at for at in ids if at < word]
    if len(sentences) == 1 and ids_before_word:
        details["ids"] = ids_before_word
    scheme = scheme_of([row[tag] for row in sentence] for sentence in sentences)
    later = scheme_of([row[tag] for row in sentence[1:]] for sentence in sentences)
    details["scheme"] = "io" if later == "io" and " " not in scheme else scheme
    if chunks == [word + 2]:  # CoNLL-2003 has the part of speech between the word and its chunk.
        details["pos"] = word + 1
    if rows[0][word].lower() in _HEADINGS and not _is_tag(rows[0][tag], details):
        details["header"] = rows[0]
    return replace(layout, details=details)


def _inner_column(columns: list[tuple[str, ...]], candidates: list[int]) -> int | None:
    """Return the second of two columns of tags, if it marks a few entities inside the first's."""
    candidates = [at for at in candidates if _labels_in(columns[at])]
    if len(candidates) != 2:
        return None
    outer, inner = ([tag != "O" for tag in columns[at]] for at in candidates)
    inside = sum(map(and_, outer, inner))
    is_nested = 0.9 * sum(inner) <= inside <= 0.5 * sum(outer)
    # A column of a weak model's predictions lies inside the gold too, but has the same tags.
    same = sum(a == b != "O" for a, b in zip(*(columns[at] for at in candidates), strict=True))
    return candidates[1] if is_nested and same <= 0.5 * inside else None


def _entity_column(
    source: Source, options: ReadOptions, columns: list[tuple[str, ...]], candidates: list[int]
) -> int:
    """Return the column of entity tags: the one that the options name, or the only likely one."""
    if len(options.label_columns) > 1:
        raise InputError(f"{source}: a token has one entity tag. Give --label-column once.")
    if options.label_columns:
        return _column_index(source, options.label_columns[0], len(columns))
    with_entities = [
        at for at in candidates if _labels_in(columns[at]) or are_tags(columns[at], bare=False)
    ]
    with_labels = [at for at in candidates if set(columns[at]) - {*OUTSIDE}]
    likely = with_entities or with_labels or candidates[-1:]
    if len(likely) == 1:
        return likely[0]
    numbers = " and ".join(str(at + 1) for at in likely)
    cause = f"columns {numbers} hold" if likely else "no column holds"
    example = likely[0] + 1 if likely else len(columns)
    raise InputError(
        f"{source}: {cause} entity tags. Choose one, as with --label-column {example}."
    )


def _labels_in(tags: Sequence[str]) -> set[str]:
    return {tag[2:] for tag in set(tags) if is_tag(tag)} - {""}


def _are_chunks(tags: Sequence[str]) -> bool:
    """Say whether a column's tags mark syntactic chunks, such as NP and VP."""
    labels = _labels_in(tags)
    return bool(labels) and labels <= _CHUNKS


def _are_numbers(values: Sequence[str]) -> bool:
    numbers = [value for value in values if _NUMBER.fullmatch(value)]
    return len(numbers) > 0.8 * len(values)


def _is_sentence_id(values: Sequence[str]) -> bool:
    """Say whether most values repeat the one before, which words hardly ever do."""
    return len(values) > 4 and sum(map(eq, values, values[1:])) > 0.6 * len(values)


def _is_tag(value: str, details: dict[str, Any]) -> bool:
    """Say whether the value is a tag in the file's own spelling."""
    return is_tag(respelt(value, details["scheme"].partition(" ")[2] or "before"))


def _column_index(source: Source, given: str, width: int) -> int:
    """Return the index of the column that an option gives by its number, counted from 1."""
    if not (given.isdecimal() and 1 <= int(given) <= width):
        raise InputError(
            f"{source} has columns 1 to {width}, and none called {given!r}. Give a number."
        )
    return int(given) - 1


def _is_token(line: str, layout: Layout) -> bool:
    """Say whether a line is a token, and not a header, a comment or `-DOCSTART-`.

    A line that starts with # is a token if it has the columns of one.
    """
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
    """Yield each sentence's lines, with its real text if a comment gives that."""
    details = view.layout.details

    def sentence_of(line: str) -> list[list[str]]:
        fields = _fields(line, details["separator"])
        return [fields[column : column + 1] for column in details["ids"]]

    for number, block in blocks(view):
        lines = [line for line in block if _is_token(line, view.layout)]
        if not lines:
            continue
        comments = block[: block.index(lines[0])]
        number += len(comments)
        text = next((match[1] for match in map(TEXT.match, comments) if match), None)
        if "ids" not in details:
            yield number, (lines, text)
            continue
        for _, group in groupby(lines, sentence_of):
            sentence = list(group)
            yield number, (sentence, text)
            number += len(sentence)


def parse(given: tuple[list[str], str | None], layout: Layout) -> Record:
    """Return a sentence's words and tags. A line without all its columns rejects the sentence."""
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
    if "inner" in details:
        inner = [fields[details["inner"]] for fields in rows]
        _add_nested(record, to_iob2(inner, details["scheme"], record.problems))
    if text:
        note_source(record.row, text, record.row["words"])
    if "pos" in details:
        record.row["tags"] = [fields[details["pos"]] for fields in rows]
    return record


def _add_nested(record: Record, inner_tags: list[str | None]) -> None:
    """Keep the entities and those of a second column as spans."""
    row, inner = record.row, entities(inner_tags)
    spans = sorted({*entities(row["ents"]), *inner})
    listed = [{"start": start, "end": end, "label": label} for start, end, label in spans]
    row["spans"] = [{"name": SPANS_KEY, "spans": listed}]
    for start, end, label in inner:
        words = shown(" ".join(row["words"][start:end]))
        record.problems.append(Remark("overlap", f"{shown(label)} ({words}) {NESTED}"))
