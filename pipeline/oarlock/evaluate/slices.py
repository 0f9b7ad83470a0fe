"""Slices of the documents that are scored: by a column's values, or by what training has met.

Each slicing has one set of `GroupedCounts`, in which every slice has a range of groups of its own.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import islice
from typing import Any, Protocol

import numpy

from oarlock import log
from oarlock.corpus.manifest import Corpus
from oarlock.corpus.schema import Row
from oarlock.errors import InputError
from oarlock.evaluate.counts import GroupedCounts
from oarlock.formats.tools import columns_of
from oarlock.preprocess.findings import listed

SLICE_GROUPS = 256
MOST_VALUES = 30
MOST_COUNTED = 100_000
"""When a column has more distinct values than this, the rare ones so far are forgotten."""
LONGEST_VALUE = 200
POOLED, MISSING = "(other)", "(none)"
COLUMNS = ["meta", "file", "id"]
"""What a slicing reads of a corpus's rows."""


class Slicing(Protocol):
    """A way to sort documents into a few slices."""

    @property
    def name(self) -> str:
        """The name under which its slices are reported."""

    @property
    def values(self) -> tuple[str, ...]:
        """The name of each slice."""

    def numbers(self, rows: Iterable[Row], positions: Sequence[int]) -> numpy.ndarray:
        """Return the number of each document's slice."""


@dataclass(frozen=True)
class ByColumn:
    """A slice for each common value of a column. The last slice has all other values."""

    name: str
    values: tuple[str, ...]

    @classmethod
    def of(cls, corpus: Corpus, column: str, wanted: Iterable[str] = ()) -> "ByColumn":
        """Find the column's commonest values. The `wanted` ones are never pooled."""
        kept, counts = set(wanted), Counter[str]()
        with log.phase(f"Listing the values of {column}", corpus.docs, "documents") as shown:
            for row in corpus.rows(COLUMNS):
                counts[value_of(row, column)] += 1
                if len(counts) > MOST_COUNTED:
                    common = counts.most_common(MOST_COUNTED // 10)
                    counts = Counter(dict(common) | {one: counts[one] for one in kept})
                shown.done += 1
        if counts.keys() == {MISSING}:
            raise _no_column(corpus, column)
        if absent := sorted(value for value in kept if not counts[value]):
            known = listed([repr(value) for value, _ in counts.most_common(1000)])
            raise InputError(
                f"The gate has a floor for {column}={absent[0]}, and no document that is scored "
                f"has that value. They have {known}."
            )
        if len(counts) > MOST_VALUES:
            common = counts.most_common(MOST_VALUES - 1)
            kept.update(value for value, count in common if count > 1)
        else:
            kept.update(counts)
        return cls(column, (*sorted(kept - {POOLED}), POOLED))

    def numbers(self, rows: Iterable[Row], positions: Sequence[int]) -> numpy.ndarray:
        """Return the number of each document's slice."""
        known = {value: number for number, value in enumerate(self.values)}
        return numpy.array(
            [known.get(value_of(row, self.name), len(known) - 1) for row in rows], int
        )


def slicings_of(
    corpus: Corpus, columns: Iterable[str], floors: Iterable[tuple[str, str]] = ()
) -> tuple[ByColumn, ...]:
    """Return a slicing for each column, and for each that a floor names with one of its values."""
    wanted: dict[str, list[str]] = {column: [] for column in columns}
    for column, value in floors:
        wanted.setdefault(column, []).append(value)
    return tuple(ByColumn.of(corpus, column, values) for column, values in wanted.items())


def value_of(row: Row, column: str) -> str:
    """Return a document's value in a column, as text."""
    columns = columns_of(row)
    value = columns.get(column)
    if value is None:
        wanted = column.strip().casefold()
        named = (one for name, one in _columns(columns, row) if name.strip().casefold() == wanted)
        value = next((one for one in named if one is not None), "")
    parts = sorted(map(_as_text, value)) if isinstance(value, list) else [_as_text(value)]
    return ", ".join(parts)[:LONGEST_VALUE] or MISSING


def _as_text(value: Any) -> str:
    """A frame with an empty cell has floats for its whole numbers."""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(value).lower() if isinstance(value, bool) else str(value).strip()


def _columns(columns: dict[str, Any], row: Row) -> Iterator[tuple[str, Any]]:
    """Yield a row's columns, the keys of an object such as Prodigy's `meta`, and its own facts."""
    yield from ((name, value) for name, value in columns.items() if not isinstance(value, dict))
    for name, inner in columns.items():
        for key, value in inner.items() if isinstance(inner, dict) else ():
            yield key, value
            yield f"{name}.{key}", value
    yield "file", row.get("file")
    yield "id", row.get("id")


def _no_column(corpus: Corpus, column: str) -> InputError:
    rows = islice(corpus.rows(COLUMNS), 1000)
    pairs = (pair for row in rows for pair in _columns(columns_of(row), row))
    known = list({name: None for name, value in pairs if value not in (None, "")})
    near = get_close_matches(column, known, 1)
    remedy = f"Did you mean {near[0]}?" if near else f"Choose from {listed(known, 20)}."
    return InputError(f"The documents that are scored have no column {column!r}. {remedy}")


def new_counts(values: Sequence[str]) -> GroupedCounts:
    """Return empty counts for some slices."""
    return GroupedCounts(len(values) * SLICE_GROUPS)


def groups_of(numbers: Any, groups: Any) -> numpy.ndarray:
    """Return each document's group in a slicing's counts, from its slice and its own group."""
    return numpy.asarray(numbers, int) * SLICE_GROUPS + numpy.asarray(groups, int) % SLICE_GROUPS


def is_counted_in_slices(score: str) -> bool:
    """Say whether slices have this score. They have no tables, and of the tokens only F."""
    return score == "token_f" or not (score.startswith("token_") or "_per_" in score)
