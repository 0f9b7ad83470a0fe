"""Counts of documents, tokens, annotations and labels, which add up over parts."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from oarlock.corpus.schema import ANNOTATIONS


@dataclass
class Counts:
    docs: int = 0
    tokens: int = 0
    annotated: Counter[str] = field(default_factory=Counter)
    """For each kind of annotation, the documents that have it."""
    labels: Counter[tuple[str, str]] = field(default_factory=Counter)
    parsed_tokens: int = 0
    not_exclusive: int = 0
    """Documents with categories, of which not exactly one applies."""

    def __iadd__(self, other: "Counts") -> "Counts":
        for name, value in vars(other).items():
            if isinstance(value, Counter):
                getattr(self, name).update(value)
            else:
                setattr(self, name, getattr(self, name) + value)
        return self

    def as_manifest(self) -> dict[str, Any]:
        labels: dict[str, dict[str, int]] = {}
        for (kind, label), count in sorted(self.labels.items()):
            labels.setdefault(kind, {})[label] = count
        return {
            "docs": self.docs,
            "tokens": self.tokens,
            "annotated": {
                kind: self.annotated[kind] for kind in ANNOTATIONS if self.annotated[kind]
            },
            "labels": labels,
            "parsed_tokens": self.parsed_tokens,
            "exclusive_cats": bool(self.annotated["cats"]) and not self.not_exclusive,
        }


def count(table: pa.Table) -> Counts:
    counts = Counts(len(table), pc.sum(pc.list_value_length(table["words"])).as_py() or 0)
    counts.annotated.update({kind: len(table) - table[kind].null_count for kind in ANNOTATIONS})
    for kind in ("ents", "tags", "pos", "deps"):
        for label, number in _tally(pc.list_flatten(table[kind])):
            if kind != "ents":
                counts.labels[kind, label] = number
            elif label.startswith("B-") and label[2:]:
                counts.labels[kind, label[2:]] = number
    counts.parsed_tokens = pc.count(pc.list_flatten(table["deps"])).as_py()

    groups = pc.list_flatten(table["spans"])
    for name, _ in _tally(pc.struct_field(groups, "name")):
        named = groups.filter(pc.equal(pc.struct_field(groups, "name"), name))
        spans = pc.list_flatten(pc.struct_field(named, "spans"))
        for label, number in _tally(pc.struct_field(spans, "label")):
            counts.labels[f"spans.{name}", label] = number

    cats = table["cats"].combine_chunks()
    values = pc.list_flatten(cats)
    applies = pc.greater_equal(pc.struct_field(values, "value"), 0.5)
    names = pc.struct_field(values, "label")
    counts.labels.update({("cats", label): 0 for label, _ in _tally(names)})
    counts.labels.update({("cats", label): n for label, n in _tally(names.filter(applies))})
    owners = _tally(pc.list_parent_indices(cats).filter(applies))
    counts.not_exclusive = counts.annotated["cats"] - sum(number == 1 for _, number in owners)
    return counts


def _tally(values: pa.Array | pa.ChunkedArray) -> list[tuple[Any, int]]:
    found = pc.value_counts(values.drop_null())
    return list(zip(found.field(0).to_pylist(), found.field(1).to_pylist(), strict=True))
