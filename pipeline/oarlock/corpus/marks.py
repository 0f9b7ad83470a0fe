"""Entities, spans and categories in one form, whether people or a model gave them."""

from typing import NamedTuple

import numpy

from oarlock.corpus.manifest import Corpus
from oarlock.corpus.schema import Row, entities, hash_of, offsets

ENTS, CATS, SPANS = "ents", "cats", "spans."
"""These are the kinds of mark. `SPANS` is followed by the name of a span group."""
MARK_COLUMNS = ["text", "words", "spaces", "ents", "spans", "cats", "predictions"]


class Mark(NamedTuple):
    """One entity, span or category of a document."""

    kind: str
    start: int
    """Offsets count characters. A category has 0 as its start and its end."""
    end: int
    label: str
    score: float | None = None
    """A model's confidence that it is right."""


def marks_of(row: Row) -> list[Mark]:
    """Return a row's predictions if it has that column, and otherwise its annotation.

    Of the annotation, empty spans and categories below 0.5 are left out.
    """
    if row.get("predictions") is not None:
        return [Mark(**prediction) for prediction in row["predictions"]]
    in_tokens = [(ENTS, *entity) for entity in entities(row.get("ents") or [])]
    for group in row.get("spans") or ():
        in_tokens += [
            (SPANS + group["name"], span["start"], span["end"], span["label"])
            for span in group["spans"]
        ]
    marks = []
    if in_tokens:
        starts, ends = offsets(row)
        for kind, start, end, label in in_tokens:
            if start < end:
                marks.append(Mark(kind, starts[start], ends[end - 1], label))
    for category in row.get("cats") or ():
        if category["value"] >= 0.5:
            marks.append(Mark(CATS, 0, 0, category["label"]))
    return marks


def span_marks(marks: list[Mark]) -> list[Mark]:
    """Return the entities and spans in text order. Of those that are alike, the first is kept."""
    distinct = {
        (mark.start, mark.end, mark.label): mark for mark in reversed(marks) if mark.kind != CATS
    }
    return [distinct[key] for key in sorted(distinct)]


def phrase_of(text: str) -> str:
    """Return the text without its spacing and case, so that mentions of one name are equal."""
    return "".join(text.split()).casefold()


def phrase_hash(text: str) -> int:
    """Return a hash of a text that ignores its case and spacing, which a file of tokens changes."""
    return hash_of(phrase_of(text).encode())


def phrase_hashes(corpus: Corpus) -> numpy.ndarray:
    """Return the `phrase_hash` of each document's text, in order."""
    texts = (text for table in corpus.tables(["text"]) for text in table["text"].to_pylist())
    return numpy.fromiter(map(phrase_hash, texts), "uint64", corpus.docs)
