"""One token on each line, with its tags in columns: CoNLL-2003, WNUT, Universal NER."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from oarlock.errors import InputError
from oarlock.formats.record import TOO_LARGE, Entry, Layout, ReadOptions, Record, Rejected, shown
from oarlock.formats.sources import Source
from oarlock.formats.tags import is_tag, scheme_of, to_iob2
from oarlock.formats.view import OVERSIZE, View, blocks

ENTRY = Entry.BLOCK
OPTIONS = ("encoding", "delimiter", "text_column", "label_columns")

SAMPLE_LINES = 20_000
_SPACES = re.compile("[ \t]+")
_CHUNKS = {"NP", "VP", "PP", "ADJP", "ADVP", "SBAR", "PRT", "CONJP", "INTJ", "LST", "UCP"}
_HEADINGS = {"token", "tokens", "word", "words", "form", "text"}


def _fields(line: str, separator: str) -> list[str]:
    line = line.strip(" \t") if separator == " " else line.rstrip(" \t")
    if separator in line and separator != " ":
        return [field.strip(" ") for field in line.split(separator)]
    return _SPACES.split(line)


def _sample(lines: list[str], delimiter: str | None = None) -> tuple[str, list[list[list[str]]]]:
    """The separator, and the sentences' lines that have the usual number of fields."""
    filled = [line for line in lines if line.strip() and not line.startswith("# ")]
    tabs = sum("\t" in line.strip() for line in filled) * 2 > len(filled)
    separator = delimiter or ("\t" if tabs else " ")
    widths = Counter(len(_fields(line, separator)) for line in filled)
    width = widths.most_common(1)[0][0] if widths else 0
    sentences: list[list[list[str]]] = [[]]
    for line in lines:
        if not line.strip():
            sentences.append([])
        elif len(fields := _fields(line, separator)) == width and not line.startswith("# "):
            sentences[-1].append(fields)
    return separator, [sentence for sentence in sentences if sentence]


def _tag_columns(rows: list[list[str]]) -> list[int]:
    found = []
    for column in range(1, len(rows[0]) if rows else 0):
        values = [row[column] for row in rows if row[column] not in ("-", "_")]
        tagged, outside = sum(map(is_tag, values)), values.count("O")
        bare = tagged == outside and outside * 2 > len(values)
        if values and (tagged >= 0.7 * len(values) or bare):
            found.append(column)
    return found


def matches(lines: list[str]) -> bool:
    rows = [row for sentence in _sample(lines)[1] for row in sentence]
    filled = sum(bool(line.strip()) and not line.startswith("#") for line in lines)
    return len(rows) * 2 >= filled and bool(_tag_columns(rows))


def settle(source: Source, layout: Layout, options: ReadOptions) -> Layout:
    lines = [line.rstrip("\r\n") for _, line in islice(View(source, layout).lines(), SAMPLE_LINES)]
    separator, sentences = _sample(lines, options.delimiter)
    rows = [row for sentence in sentences for row in sentence]
    width = len(rows[0]) if rows else 0
    candidates = _tag_columns(rows)
    labels = {c: {row[c][2:] for row in rows if is_tag(row[c])} - {""} for c in candidates}
    chunks = [c for c in candidates[:-1] if labels[c] and labels[c] <= _CHUNKS]
    candidates = [c for c in candidates if c not in chunks]
    candidates = [c for c in candidates if labels[c]] or candidates[-1:]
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
    numbered = sum(row[0] == str(i + 1) for s in sentences for i, row in enumerate(s))
    word = 1 if tag > 1 and numbered > 0.8 * len(rows) else 0
    if options.text_column:
        word = _number(source, options.text_column, width)
    details = {"separator": separator, "width": width, "word": word, "tag": tag}
    details["scheme"] = scheme_of([row[tag] for row in sentence[1:]] for sentence in sentences)
    if details["scheme"] != "io":
        details["scheme"] = scheme_of([row[tag] for row in sentence] for sentence in sentences)
    if chunks == [word + 2]:
        details["pos"] = word + 1
    if rows[0][word].lower() in _HEADINGS and not is_tag(rows[0][tag]):
        details["header"] = rows[0]
    return replace(layout, details=details)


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
    fields = _fields(line, details["separator"])
    if fields == details.get("header") or fields[0] == "-DOCSTART-":
        return False
    if line[0] != "#":
        return True
    if len(fields) != details["width"] or (details["separator"] not in line and line[1:2] == " "):
        return False
    return is_tag(fields[details["tag"]]) or details["scheme"] == "io" or line[1:2] != " "


def scan(view: View) -> Iterator[tuple[int, list[str]]]:
    for number, block in blocks(view):
        if lines := [line for line in block if _is_token(line, view.layout)]:
            yield number + block.index(lines[0]), lines


def parse(raw: list[str], layout: Layout) -> Record:
    if raw == [OVERSIZE]:
        raise Rejected("too-large", TOO_LARGE)
    details = layout.details
    rows = [_fields(line, details["separator"]) for line in raw]
    word, tag, width = details["word"], details["tag"], details["width"]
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
    if "pos" in details:
        record.row["tags"] = [fields[details["pos"]] for fields in rows]
    return record
