"""Checks on token annotation that spaCy would otherwise refuse in the middle of training."""

import re
from collections.abc import Sequence
from typing import Any

from oarlock.formats.record import Problem, shown

UNIVERSAL_POS = {
    *("ADJ", "ADP", "ADV", "AUX", "CCONJ", "CONJ", "DET", "INTJ", "NOUN", "NUM"),
    *("PART", "PRON", "PROPN", "PUNCT", "SCONJ", "SYM", "VERB", "X", "SPACE"),
}
_FEATURES = re.compile(r"([^=|]+=[^=|]+(\|[^=|]+=[^=|]+)*)?")


def is_tree(heads: Sequence[int | None]) -> bool:
    """Whether every head is a token, and following heads always ends at a root."""
    settled: set[int] = set()
    for start in range(len(heads)):
        path, token = set(), start
        while token not in settled and (head := heads[token]) is not None and head != token:
            if token in path or not 0 <= head < len(heads):
                return False
            path.add(token)
            token = head
        settled |= path
    return True


def clean(row: dict[str, Any], problems: list[Problem]) -> None:
    """Leave out what is not valid, and columns with nothing in them."""
    for column, kind, valid in (
        ("pos", "a Universal POS tag", UNIVERSAL_POS.__contains__),
        ("morphs", "a list of Feature=Value", _FEATURES.fullmatch),
    ):
        for index, value in enumerate(row.get(column, ())):
            if value is not None and not valid(value):
                problems.append(
                    Problem("bad-tag", f"{shown(value)} is not {kind}, and is left out")
                )
                row[column][index] = None
    if "heads" in row or "deps" in row:
        nothing = [None] * len(row.get("heads") or row["deps"])
        arcs = list(zip(row.get("heads", nothing), row.get("deps", nothing), strict=True))
        row["heads"] = [head if dep else None for head, dep in arcs]
        row["deps"] = [dep if head is not None else None for head, dep in arcs]
        if not is_tree(row["heads"]):
            problems.append(Problem("bad-tree", "the heads form no tree, so the parse is left out"))
            row["heads"] = row["deps"] = nothing
    for column in ("tags", "pos", "morphs", "lemmas", "heads", "deps", "ents"):
        if column in row and all(value is None for value in row[column]):
            del row[column]
