"""Entities, spans and categories in one form, whether people or a model gave them."""

from typing import NamedTuple

from oarlock.corpus.schema import Row, entities, hash_of, offsets

ENTS, CATS, SPANS = "ents", "cats", "spans."
"""Kinds of mark. The last is followed by the name of a group."""
MARK_COLUMNS = ["text", "words", "spaces", "ents", "spans", "cats", "predictions"]


class Mark(NamedTuple):
    kind: str
    start: int
    """In characters. A category has 0 here and as its end."""
    end: int
    label: str
    score: float | None = None
    """A model's confidence that it is right."""


def marks_of(row: Row) -> list[Mark]:
    if row.get("predictions") is not None:
        return [Mark(**one) for one in row["predictions"]]
    placed = [(ENTS, *entity) for entity in entities(row.get("ents") or [])]
    for group in row.get("spans") or ():
        placed += [
            (SPANS + group["name"], s["start"], s["end"], s["label"]) for s in group["spans"]
        ]
    starts, ends = offsets(row) if placed else ([], [])
    marks = [Mark(kind, starts[a], ends[b - 1], label) for kind, a, b, label in placed if a < b]
    chosen = (one["label"] for one in row.get("cats") or () if one["value"] >= 0.5)
    return marks + [Mark(CATS, 0, 0, label) for label in chosen]


def span_marks(marks: list[Mark]) -> list[Mark]:
    """The entities and spans. One that is both comes once."""
    found = {mark[1:4]: mark for mark in reversed(marks) if mark.kind != CATS}
    return [found[place] for place in sorted(found)]


def phrase_of(text: str) -> str:
    """What mentions of one name have in common, however they are spaced or capitalised."""
    return "".join(text.split()).casefold()


def phrase_hash(text: str) -> int:
    """Return a hash of a text that ignores its case and spacing, which a file of tokens changes."""
    return hash_of(phrase_of(text).encode())
