"""Checks on token annotation that spaCy would otherwise refuse in the middle of training."""

import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import filterfalse
from typing import Any

from oarlock.formats.record import Problem, shown

UNIVERSAL_POS = {
    *("ADJ", "ADP", "ADV", "AUX", "CCONJ", "CONJ", "DET", "INTJ", "NOUN", "NUM"),
    *("PART", "PRON", "PROPN", "PUNCT", "SCONJ", "SYM", "VERB", "X", "SPACE"),
}
_FEATURES = re.compile(r"([^=|]+=[^=|]+(\|[^=|]+=[^=|]+)*)?")


def is_tree(heads: Sequence[int | None]) -> bool:
    """Say whether every head is a token, and following heads always ends at a root."""
    size = len(heads)
    first_walk = [-1] * size
    for start in range(size):
        token = start
        while first_walk[token] < 0:
            first_walk[token] = start
            if (head := heads[token]) is None or head == token:
                break
            if not 0 <= head < size or first_walk[head] == start:
                return False
            token = head
    return True


@lru_cache(maxsize=1 << 12)
def _are_features(text: str) -> bool:
    return _FEATURES.fullmatch(text) is not None


def clean(row: dict[str, Any], problems: list[Problem]) -> None:
    """Take invalid token annotation out of the row and report it, and drop empty columns."""
    for column, kind, valid in (
        ("pos", "a Universal POS tag", UNIVERSAL_POS.__contains__),
        ("morphs", "a list of Feature=Value", _are_features),
    ):
        values = row.get(column, ())
        bad = set(filterfalse(valid, set(values) - {None}))
        if not bad:
            continue
        for index, value in enumerate(values):
            if value in bad:
                problems.append(
                    Problem("bad-tag", f"{shown(value)} is not {kind}, and is left out")
                )
                values[index] = None
    if "heads" in row or "deps" in row:
        nothing = [None] * len(row.get("heads") or row["deps"])
        heads, deps = row.get("heads", nothing), row.get("deps", nothing)
        row["heads"] = [head if dep else None for head, dep in zip(heads, deps, strict=True)]
        row["deps"] = [None if head is None else dep for head, dep in zip(heads, deps, strict=True)]
        if not is_tree(row["heads"]):
            problems.append(Problem("bad-tree", "the heads form no tree, so the parse is left out"))
            row["heads"] = row["deps"] = nothing
    for column in ("tags", "pos", "morphs", "lemmas", "heads", "deps", "ents"):
        if column in row and all(value is None for value in row[column]):
            del row[column]
