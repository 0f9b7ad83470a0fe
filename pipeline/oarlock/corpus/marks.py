"""Entities, spans and categories in one form, whether people or a model gave them."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy
import pyarrow as pa
import pyarrow.compute as pc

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


def rarest_labels(corpus: Corpus) -> numpy.ndarray:
    """Return a number for each document's rarest class, entity or span label. Rarer ones are lower.

    The documents that have no label share the highest number.
    """
    counts = Counter[str]()
    for kind, labels in corpus.manifest["labels"].items():
        if kind in (ENTS, CATS) or kind.startswith(SPANS):
            counts.update(labels)
    by_rarity = pa.array(sorted(counts, key=lambda label: (counts[label], label)), pa.string())
    found = []
    for table in corpus.tables([ENTS, CATS, "spans"]):
        rarest = numpy.full(len(table), len(by_rarity))
        for rows, labels in _labels_in(table):
            numbers = pc.index_in(labels, by_rarity).fill_null(len(by_rarity))
            numpy.minimum.at(rarest, rows.to_numpy(), numbers.to_numpy())
        found.append(rarest)
    return numpy.concatenate(found)


def _labels_in(table: pa.Table) -> Iterator[tuple[pa.Array, pa.Array]]:
    """Yield the labels of a table's entities, classes and spans, with the row of each."""
    ents, cats, groups = (table[name].combine_chunks() for name in (ENTS, CATS, "spans"))
    yield pc.list_parent_indices(ents), pc.utf8_slice_codeunits(ents.flatten(), 2)
    applies = pc.greater_equal(cats.flatten().field("value"), 0.5)
    yield (
        pc.list_parent_indices(cats).filter(applies),
        cats.flatten().field("label").filter(applies),
    )
    spans = groups.flatten().field("spans")
    rows = pc.list_parent_indices(groups).take(pc.list_parent_indices(spans))
    yield rows, spans.flatten().field("label")


def teachers_doubts(corpus: Corpus) -> numpy.ndarray | None:
    """Return a teacher's doubt of each of a student's documents, or NaN where people labelled it.

    The result is None for a corpus that is no student's.
    """
    if "teacher" not in corpus.manifest:
        return None
    return numpy.concatenate([table["doubt"].to_numpy() for table in corpus.tables(["doubt"])])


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
