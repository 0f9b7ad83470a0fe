"""Whether what was read can be what was meant. This protects the formats that nobody foresaw."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any

import orjson

from oarlock.corpus.schema import ANNOTATIONS, Row
from oarlock.errors import InputError
from oarlock.formats.record import ReadOptions, shown
from oarlock.formats.tags import are_tag_names, are_tags, is_tag, respelt
from oarlock.formats.trees import UNIVERSAL_POS
from oarlock.formats.values import are_spans, literal
from oarlock.preprocess.sequence import Placed, Sequence

SAMPLE = 200
MOST_FILES = 50
FEWEST_LOST = 5
LOST = ("span-not-found", "span-inside-token", "bad-span")
_POS = UNIVERSAL_POS | set(
    "CC CD DT EX IN JJ JJR JJS MD NN NNP NNPS NNS POS PRP PRP$ RB RBR RP TO UH VB VBD VBG VBN VBP "  # noqa: SIM905
    "VBZ WDT WP WRB . , :".split()
)
_LIST = re.compile(r"""\s*\[\s*[\[({]*\s*(["']).*[\])}"']\s*\]\s*""", re.S)
_UNQUOTED_LIST = re.compile(r"\[[^\W\d].*,.*\]")
_PATH = re.compile(
    r"(?:\S+|(?:[A-Za-z]:)?[/\\].*)\.(?:txt|pdf|docx?|json|xml|csv|jpe?g|png|tiff?|wav|mp3)", re.I
)
_MARKUP = re.compile(r"__label__\w|<(?:ENAMEX|START:)|\[[^\[\]]{1,80}\]\([A-Za-z_]{2,30}\)")
_NOT_GOLD = re.compile(r"predict|version|relation|chunk|^meta$", re.I)


@dataclass(frozen=True)
class Doubt:
    """A sign that a file was not read as it was meant, with its remedy."""

    row: dict[str, Any]
    """A row or a problem that gives the file and line of an example."""
    cause: str
    remedy: str
    stops: bool = True
    """Whether it is an error, unless an option has said how to read the file."""


def check(sequence: Sequence, options: ReadOptions) -> list[str]:
    """Look for signs that the files were misread, and return them as warnings.

    A serious one raises `InputError` instead, unless an option has said how to read the files.
    """
    files: dict[str, list[Placed]] = {}
    for placed in sequence.placed:
        if placed.segment.rows:
            files.setdefault(placed.file, []).append(placed)
    largest = sorted(files.values(), key=_row_count, reverse=True)
    groups = [segments for segments in largest[:MOST_FILES] if _row_count(segments) > 2]
    if len(groups) != 1 or len(files) > 1:
        groups.append(list(chain.from_iterable(files.values())))
    is_told = options.format or options.text_column or options.label_columns
    warnings: dict[str, str] = {}
    for group in groups:
        rows = sequence.first_rows(group, SAMPLE)
        name = group[0].segment.facts["format"]
        for doubt in chain(
            _lost_spans(sequence, group), _in_rows(rows, name, options), _classes(sequence, rows)
        ):
            said = f"{doubt.row['file']}, line {doubt.row['line']}: {doubt.cause}."
            if doubt.stops and not is_told:
                raise InputError(
                    f"{said} {doubt.remedy}. To read it as it is, give --format {name}."
                )
            warnings.setdefault(doubt.remedy, said if doubt.stops else f"{said} {doubt.remedy}.")
    return list(warnings.values())


def _row_count(segments: list[Placed]) -> int:
    return sum(placed.segment.rows for placed in segments)


def _most(rows: list[Row], test: Callable[[str], object], share: float = 0.8) -> Row | None:
    """Return the first row whose text passes the test, if at least that `share` of them do."""
    passing = [row for row in rows if test(row["text"][:10_000])]
    return passing[0] if passing and len(passing) >= share * len(rows) else None


def _in_rows(rows: list[Row], name: str, options: ReadOptions) -> Iterator[Doubt]:
    """Yield the doubts that a sample of rows raises. `name` is that of their format."""
    column = "Name the column that holds the text with --text-column"
    if row := _most(rows, lambda text: _LIST.fullmatch(text) and literal(text) != text):
        yield Doubt(row, f"the texts are lists, such as {shown(row['text'])}", column)
    if row := _most(rows, _PATH.fullmatch):
        cause = (
            f"the texts are names of files, such as {shown(row['text'])}, which are never opened"
        )
        yield Doubt(row, cause, "Put the texts themselves in their place")
    words = [word for row in rows for word in row["words"][:SAMPLE]]
    running = sum(
        a.isdecimal() and b.isdecimal() and len(a + b) < 20 and int(b) == int(a) + 1
        for a, b in pairwise(words)
    )
    if running >= 8 and running > 0.6 * len(words):
        yield Doubt(
            rows[0], f"the words are running numbers, as in {shown(rows[0]['text'])}", column
        )
    if 2 * sum(len(word.split()) > 2 for word in words) > len(words):
        cause = f"the tokens are whole texts, such as {shown(words[0])}"
        yield Doubt(rows[0], cause, "Give each text a record of its own")
    yield from _labels(rows)
    if name == "text":
        yield from _in_prose(rows)
    if not options.text_only and not any(row.get("ents") or row.get("spans") for row in rows):
        yield from _unread(rows)


def _labels(rows: list[Row]) -> Iterator[Doubt]:
    """Yield a doubt if the entity labels or the classes look like tags of tokens, or like lists."""
    entities: dict[str, Row] = {}
    classes: dict[str, Row] = {}
    # Going backwards leaves each label with the first row that has it.
    for row in reversed(rows):
        for tag in row.get("ents") or ():
            if tag and tag[2:]:
                entities[tag[2:]] = row
        for category in row.get("cats") or ():
            classes[category["label"]] = row
    if unquoted := next(filter(_UNQUOTED_LIST.fullmatch, classes), None):
        cause = f"the classes look like lists, such as {shown(unquoted)}"
        yield Doubt(classes[unquoted], cause, 'Put quotes around each item, as in ["a", "b"]')
    for what, labels in (("entity labels", entities), ("classes", classes)):
        parts = {part for label in labels for part in re.split(r"[\s,]+", label.strip("[]'\" "))}
        if are_tag_names(labels) or are_tag_names(parts):
            kind = "IOB tags"
        elif len(parts & _POS) >= max(4, 0.8 * len(parts)):
            kind = "parts of speech"
        else:
            continue
        example = next((label for label in labels if label != "O"), "O")
        remedy = "Give a tag for each token, as in a CoNLL file, or a label for each whole entity"
        yield Doubt(
            labels[example], f"the {what} look like {kind}, such as {shown(example)}", remedy
        )


def _in_prose(rows: list[Row]) -> Iterator[Doubt]:
    """Yield a doubt if what was read as plain text looks annotated."""
    row = (
        _most(rows, lambda text: "\t" in text.strip())
        or _most(rows, _is_tagged)
        or _most(rows, _MARKUP.search, 0.5)
        or _most(rows, lambda text: isinstance(literal(text), dict))
    )
    if row and len(rows) > 2:
        cause = f"this was read as plain text, but looks annotated: {shown(row['text'])}"
        yield Doubt(row, cause, "Add a header such as text and label, or write the file as JSONL")


def _is_tagged(text: str) -> bool:
    """Say whether most words carry a tag, as in `dog/NN`, or a short line ends with one."""
    words = text.split()
    suffixes = [re.split(r"[/|_]", word)[-1] for word in words if re.search(r".[/|_].", word)]
    tags = [suffix for suffix in suffixes if _looks_like_tag(suffix)]
    if len(tags) > 0.6 * len(words):
        return True
    return 1 < len(words) < 5 and words[-1][:1].isalpha() and _looks_like_tag(words[-1])


def _looks_like_tag(word: str) -> bool:
    return word in _POS or (is_tag(respelt(word)) and word != "0")


def _unread(rows: list[Row]) -> Iterator[Doubt]:
    """Yield a doubt if a field that was only kept as `meta` looks like annotation."""
    has_labels = any(row.get(kind) for row in rows for kind in ANNOTATIONS)
    for row in rows:
        for key, value in orjson.loads(row.get("meta") or "{}").items():
            value = literal(value) if isinstance(value, str) else value
            if not _NOT_GOLD.search(key) and _is_annotation(value):
                cause = f"{key!r} looks like annotation, and was not read: {shown(value)}"
                if are_spans(value):
                    remedy = f"Give --label-column {key}"
                else:
                    remedy = 'Write its spans as "entities": [[start, end, label]], in characters'
                yield Doubt(row, cause, remedy, stops=not has_labels)
                return


def _is_annotation(value: Any, depth: int = 0) -> bool:
    """Say whether a value holds spans, tags or labelled mentions, even in nested containers."""
    items = value.split() if isinstance(value, str) else value
    if isinstance(items, dict):
        keys = " ".join(map(str, items)).lower()
        has_place = re.search(r"start|begin|offset|span|\bpos|from", keys)
        if has_place and re.search(r"label|type|tag|class|categor|entity", keys) and depth:
            return True
        items = list(items.values())
    if not isinstance(items, list | tuple) or depth > 4:
        return False
    words = [item for item in items if isinstance(item, str)]
    if are_spans(items) or (len(words) > 1 and "O" in words and are_tags(words, bare=False)):
        return True
    if depth and sorted(type(item).__name__ for item in items)[:3] == ["int", "int", "str"]:
        return True
    inner = (item for item in items[:20] if isinstance(item, dict | list | tuple))
    return any(_is_annotation(item, depth + 1) for item in inner)


def _classes(sequence: Sequence, rows: list[Row]) -> Iterator[Doubt]:
    """Yield a doubt if nearly every document has a class of its own."""
    categories = chain.from_iterable(row.get("cats") or () for row in rows)
    counts = Counter(category["label"] for category in categories if category["value"])
    if counts.total() < 10 or len(counts) < 0.8 * counts.total():
        return
    names: set[str] = set()
    for placed in sequence.placed:
        names.update(placed.segment.facts.get("categories", ()))
    if len(names) >= 0.7 * sequence.rows:
        cause = f"there are {len(names):,} classes for {sequence.rows:,} documents, such as"
        remedy = "Name the column that holds the classes with --label-column"
        yield Doubt(rows[0], f"{cause} {shown(next(iter(counts)))}", remedy)


def _lost_spans(sequence: Sequence, group: list[Placed]) -> Iterator[Doubt]:
    """Yield a doubt if most spans had no place among the tokens."""
    problems = chain.from_iterable(map(sequence.problems_in, group))
    lost = [p for p in problems if p["kind"] in LOST and p["action"] == "repaired"]
    parsed = sum(placed.segment.facts.get("spans", 0) for placed in group)
    malformed = [problem for problem in lost if problem["kind"] == "bad-span"]
    total = max(parsed + len(malformed), len(lost))
    if len(lost) >= FEWEST_LOST and len(lost) * 2 > total:
        cause = f"{len(lost):,} of {total:,} spans are lost. The first: {lost[0]['detail']}"
        remedy = "Offsets must count the characters of this text, and --lang must be its language"
        yield Doubt(lost[0], cause, remedy)
