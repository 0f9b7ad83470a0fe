"""CoNLL-U. The tokens are the rows with whole-number ids."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice

from oarlock.corpus.schema import Row
from oarlock.corpus.views import note_source
from oarlock.errors import InputError
from oarlock.formats.record import TOO_LARGE, Entry, Layout, ReadOptions, Record, Rejected, shown
from oarlock.formats.sources import Source
from oarlock.formats.tags import scheme_of, to_iob2
from oarlock.formats.trees import clean
from oarlock.formats.view import OVERSIZE, View, blocks

ENTRY = Entry.BLOCK
OPTIONS = ("encoding",)

_EMPTY = frozenset(("_", ""))
_HEADS = {str(index + 1): index for index in range(1000)}
"""The usual heads are quicker to look up than to parse."""
_ID = re.compile(r"[0-9]{1,9}(?:([-.])([0-9]{1,9}))?")
_ENTITY = re.compile(
    r"(?:^|\|)(?:(?:name|(?i:ne|ner|ner_?tag))=([^|]+)"
    r"|(?:(?i:tag|label|entity|bio|iob)=)?(O|[BIMLUES][-_][^|=]+)(?=\||$))"
)
"""A value that stands alone, or after a key that may mean something else, must look like a tag."""
_ESCAPED = {r"\\": "\\", r"\p": "|", r"\t": "\t", r"\n": "\n", r"\r": "\r", r"\s": " "}
_ESCAPE = re.compile("|".join(map(re.escape, _ESCAPED)))
_NO_SPACE = re.compile(r"(?:^|\|)\s*SpaceAfter=No")
TEXT = re.compile(r"#\s*text\s*=\s*(.*\S)")
_SENTENCE_ID = re.compile(r"#\s*sent_id\s*=\s*(.*\S)")


def matches(lines: list[str]) -> bool:
    """Say whether most lines, other than comments, have CoNLL-U's columns."""
    rows = [line.split() for line in lines if line.strip() and not line.startswith("#")]
    fitting = [
        row for row in rows if len(row) >= 10 and _ID.fullmatch(row[0]) and _has_head(row[-4])
    ]
    return len(fitting) * 2 > len(rows)


def _has_head(value: str) -> bool:
    return value == "_" or value.isdecimal()


def settle(source: Source, layout: Layout, options: ReadOptions) -> Layout:
    """Check that tabs separate the columns, and find whether and how MISC tags entities."""
    sample = list(islice(scan(View(source, layout)), 2000))
    rows = (
        (number + offset, line)
        for number, block in sample
        for offset, line in enumerate(block)
        if not line.startswith("#")
    )
    first = next(rows, None)
    if first and all(line.rstrip().count("\t") != 9 for _, line in chain([first], rows)):
        raise InputError(
            f"{source}, line {first[0]}: CoNLL-U needs ten columns with tabs between them, "
            "and no row here has them. Separate the columns with tabs."
        )
    tags = [[_entity(line) for line in block] for _, block in sample]
    return replace(layout, details={"scheme": scheme_of(tags), "ents": any(map(any, tags))})


def _entity(line: str) -> str | None:
    """Return the entity tag in MISC, given that column or a whole line."""
    match = _ENTITY.search(line.rstrip().rpartition("\t")[2])
    if not match:
        return None
    return _ESCAPE.sub(lambda escape: _ESCAPED[escape[0]], match[1] or match[2])


def escaped(value: str) -> str:
    """Return a value for MISC, escaped as Universal Dependencies escapes `SpacesAfter`."""
    codes = {plain: code for code, plain in _ESCAPED.items()}
    return re.sub(r"[\\|\t\n\r]| \Z", lambda match: codes[match[0]], value)


def scan(view: View) -> Iterator[tuple[int, list[str]]]:
    """Yield each sentence's lines, with its comments."""
    for number, block in blocks(view):
        if not all(line.startswith("#") for line in block):
            yield number, block


def parse(raw: list[str], layout: Layout) -> Record:
    """Return a sentence with its grammar, and with its entities if MISC has any."""
    if raw == [OVERSIZE]:
        raise Rejected("too-large", TOO_LARGE)
    record = Record()
    rows: list[list[str]] = []
    ranges = []  # Each multiword token has the start and stop of its words here, and its fields.
    text = None
    for line in raw:
        if line.startswith("#"):
            if name := _SENTENCE_ID.match(line):
                record.row["id"] = name[1]
            elif given := TEXT.match(line):
                text = given[1]
            continue
        fields = line.strip(" \t").split("\t")
        if len(fields) == 10 and fields[1] and fields[0] == str(len(rows) + 1):
            rows.append(fields)
            continue
        identity = _ID.fullmatch(fields[0])
        if len(fields) != 10 or not identity or not fields[1]:
            raise Rejected(
                "bad-columns", f"{shown(line)} is not ten columns with tabs between them"
            )
        if identity[1] == "-":
            ranges.append((len(rows), int(identity[2]), fields))
        elif identity[1] is None:
            if int(fields[0]) != len(rows) + 1:
                detail = f"{shown(line)} is out of order. Put a blank line after each sentence"
                raise Rejected("bad-columns", detail)
            rows.append(fields)
    if not rows:
        raise Rejected("empty", "the sentence has no words")
    _, words, lemmas, pos, tags, features, heads, deps, _, misc = map(list, zip(*rows, strict=True))
    row = record.row
    row["words"] = words
    row["spaces"] = _spaces(words, misc, ranges)
    _note_text(row, text, ranges)
    row["pos"] = universal = [None if tag in _EMPTY else tag for tag in pos]
    # As in `spacy convert`, the tagger learns the universal tag where there is no other.
    row["tags"] = [
        fallback if tag in _EMPTY else tag for tag, fallback in zip(tags, universal, strict=True)
    ]
    row["lemmas"] = [
        None if lemma == "_" and word != "_" else lemma
        for word, lemma in zip(words, lemmas, strict=True)
    ]
    # An empty FEATS means "no features" if the word has a universal tag, and else "not annotated".
    for index, morph in enumerate(features):
        if morph in _EMPTY:
            features[index] = "" if universal[index] else None
    row["morphs"] = features
    row["heads"] = [_HEADS.get(head) or _head(head, index) for index, head in enumerate(heads)]
    for index, dep in enumerate(deps):
        if dep == "root":
            deps[index] = "ROOT"
        elif dep in _EMPTY:
            deps[index] = None
    row["deps"] = deps
    row["sent_starts"] = [True] + [False] * (len(words) - 1)
    entities = {value: _entity(value) for value in set(misc)}
    if layout.details["ents"] or any(entities.values()):
        entity_tags = [entities[value] or "O" for value in misc]
        row["ents"] = to_iob2(entity_tags, layout.details["scheme"], record.problems)
    clean(row, record.problems)
    return record


def _note_text(row: Row, text: str | None, ranges: list[tuple[int, int, list[str]]]) -> None:
    """Keep the sentence's real text.

    Without a comment that fits, the multiword tokens' own forms still tell the real text.
    """
    forms = list(row["words"])
    for start, stop, fields in ranges:
        if start < stop <= len(forms) and "".join(row["words"][start:stop]) != fields[1]:
            forms[start:stop] = [fields[1], *[None] * (stop - start - 1)]
    if text:
        note_source(row, text, forms)
    if None in forms and "source_text" not in row:
        spelt = ""
        for form, space, following in zip(forms, row["spaces"], [*forms[1:], None], strict=True):
            spelt += form or ""
            if space and following is not None:
                spelt += " "
        note_source(row, spelt, forms)


def _head(field: str, index: int) -> int | None:
    """Return the index of a word's head: its own for a root, None for `_`, and -1 if invalid."""
    if field == "_":
        return None
    if not (field.isdecimal() and len(field) < 10):
        return -1
    return int(field) - 1 if int(field) else index


def _spaces(
    words: list[str], misc: list[str], ranges: list[tuple[int, int, list[str]]]
) -> list[bool]:
    """Say for each word whether a space follows it."""
    spaces = [value == "_" or not _NO_SPACE.search(value) for value in misc]
    for start, stop, fields in ranges:
        if start < stop <= len(words):
            # "don't" can stay as it was written; "al" for "a el" cannot.
            apart = "".join(words[start:stop]) != fields[1]
            spaces[start : stop - 1] = [apart] * (stop - start - 1)
            spaces[stop - 1] = not _NO_SPACE.search(fields[9])
    spaces[-1] = False
    return spaces
