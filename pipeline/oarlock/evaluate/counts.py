"""The counts that scores are made of, and confidence intervals from those of groups of documents.

A document's group follows from its text, and resampling draws whole groups. Memory is then the
same for any number of documents, and two models on the same documents get the same resamples.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import lru_cache
from operator import add
from typing import Any

import numpy
import srsly

GROUPS = 2048
RESAMPLES = 1000
SEPARATOR = "/"
"""This stands between a table's name and a label, as in `ents_per_type/PER`."""


ScoreCounts = list[Any]
"""A measure's name, and its true positives, false positives and false negatives."""
CountTree = dict[str, Any]


def add_into(total: CountTree, more: CountTree) -> None:
    """Add a tree of `ScoreCounts` to `total`, in place."""
    for key, value in more.items():
        if isinstance(value, dict):
            add_into(total.setdefault(key, {}), value)
        elif key in total:
            total[key] = [value[0], *map(add, total[key][1:], value[1:])]
        else:
            total[key] = value


@dataclass
class Tally:
    """What the scorers need to know of some documents. It holds only what msgpack can store."""

    counts: CountTree = field(default_factory=dict)
    pairs: list[Any] = field(default_factory=list)
    """(position, predicted, gold) for the scorers that are not sums, and only what they need."""
    categories: list[Any] = field(default_factory=list)
    """For each batch, its positions and a `categories.Block` of the last categorizer."""
    words: int = 0
    seconds: float = 0.0
    confidence: dict[str, numpy.ndarray] = field(default_factory=dict)
    """The histograms of `calibration`."""

    def add(self, other: "Tally") -> None:
        """Add the tally of other documents to this one."""
        for kind, histogram in other.confidence.items():
            self.confidence[kind] = self.confidence.get(kind, 0) + histogram
        add_into(self.counts, other.counts)
        self.pairs += other.pairs
        self.categories += other.categories
        self.words += other.words
        self.seconds += other.seconds

    def to_bytes(self) -> bytes:
        """Return the tally as msgpack, to be sent to another rank."""
        return srsly.msgpack_dumps(vars(self))

    @classmethod
    def from_bytes(cls, data: bytes) -> "Tally":
        """Return the tally that `to_bytes` has packed."""
        return cls(**srsly.msgpack_loads(data))


@dataclass(frozen=True)
class Estimate:
    """A score, and its value in each bootstrap resample of the documents."""

    value: float
    resampled: numpy.ndarray
    """The value in each resample, or NaN where a resample held nothing to score."""
    counts: tuple[int, int, int] | None = None
    """True positives, false positives and false negatives, for a score that is made of them."""
    docs: int = 0
    """How many documents bear on the score. It is 0 for a difference or a sum of scores."""

    @property
    def interval(self) -> tuple[float, float]:
        """The ends of the 95% confidence interval."""
        known = self._known()
        if not len(known):
            return float(self.value), float(self.value)
        if self.docs and self.value in (0, 1) and numpy.allclose(known, self.value):
            # No resample can differ, so this is the exact binomial interval (Clopper and Pearson).
            reach = 1 - 0.025 ** (1 / self.docs)
            return (1 - reach, 1.0) if self.value else (0.0, reach)
        low, high = numpy.percentile(known, [2.5, 97.5])
        return float(low), float(high)

    @property
    def error(self) -> float:
        """The standard error, which is the standard deviation over the resamples."""
        known = self._known()
        return float(known.std()) if len(known) else 0.0

    def at(self, value: float) -> "Estimate":
        """Return the estimate shifted to another value, with the same spread."""
        return replace(self, value=value, resampled=self.resampled + (value - self.value))

    def __sub__(self, other: "Estimate") -> "Estimate":
        """Return the paired difference. Both estimates must be of the same documents."""
        return Estimate(self.value - other.value, self.resampled - other.resampled)

    def _known(self) -> numpy.ndarray:
        return self.resampled[~numpy.isnan(self.resampled)]


NOTHING = Estimate(0.0, numpy.zeros(RESAMPLES))
"""The F of a label that the data lacks, for a model that never predicts it."""


def weighted(estimates: dict[str, Estimate], weights: dict[str, float]) -> Estimate | None:
    """Return the weighted sum of the scores that have an estimate, or None if none has."""
    parts = [(estimates[name], weight) for name, weight in weights.items() if name in estimates]
    if not parts:
        return None
    return Estimate(
        sum(part.value * weight for part, weight in parts),
        numpy.sum([part.resampled * weight for part, weight in parts], axis=0),
    )


class GroupedCounts:
    """Each score's counts in each group of documents, from which resamples are drawn."""

    def __init__(self, groups: int = GROUPS) -> None:
        self.docs = numpy.zeros(groups, "int64")
        self._measures: dict[str, str] = {}
        self._counts: dict[str, dict[int, list[int]]] = {}
        self._tables: dict[str, numpy.ndarray] = {}
        """Counts that have come as arrays. Each has a row for every group."""

    def count(self, name: str, measure: str, group: int, counts: Any) -> None:
        """Add true positives, false positives and false negatives to a score in one group."""
        if any(counts):
            self._measures[name] = measure
            held = self._counts.setdefault(name, {}).setdefault(group, [0, 0, 0])
            held[:] = held[0] + counts[0], held[1] + counts[1], held[2] + counts[2]

    def count_all(self, name: str, measure: str, groups: Any, counts: numpy.ndarray) -> None:
        """Add a row of counts to each of these groups."""
        if counts.any():
            self._measures[name] = measure
            if name not in self._tables:
                self._tables[name] = numpy.zeros((len(self.docs), 3), "int64")
            numpy.add.at(self._tables[name], groups, counts)

    def count_tree(
        self, group: int, tree: CountTree, is_wanted: Callable[[str], bool] | None = None
    ) -> None:
        """Add a scorer's counts to one group. Of a table of labels, only each F is counted."""
        for key, node in tree.items():
            if is_wanted and not is_wanted(key):
                continue
            if isinstance(node, dict):
                for label, measures in node.items():
                    self.count(f"{key}{SEPARATOR}{label}", "fscore", group, measures["f"][1:])
            else:
                self.count(key, node[0], group, node[1:])

    def add(self, other: "GroupedCounts") -> None:
        """Add the counts of other documents to these."""
        self.docs += other.docs
        for name, groups in other._counts.items():
            for group, counts in groups.items():
                self.count(name, other._measures[name], group, counts)
        for name, table in other._tables.items():
            self._measures[name] = other._measures[name]
            self._tables[name] = self._tables.get(name, 0) + table

    def parts(self, size: int) -> list["GroupedCounts"]:
        """Return the counts of each run of so many groups."""
        tables = {name: self._table(name) for name in self._measures}
        parts = []
        for start in range(0, len(self.docs), size):
            parts.append(part := GroupedCounts(size))
            part.docs = self.docs[start : start + size]
            for name, table in tables.items():
                part.count_all(name, self._measures[name], slice(None), table[start : start + size])
        return parts

    def _table(self, name: str) -> numpy.ndarray:
        table = numpy.zeros((len(self.docs), 3), "int64") + self._tables.get(name, 0)
        if listed := self._counts.get(name):
            table[list(listed)] += list(listed.values())
        return table

    def draws(self) -> numpy.ndarray:
        """Return how often each resample holds each group."""
        filled = numpy.flatnonzero(self.docs)
        drawn = numpy.zeros((len(self.docs), RESAMPLES))
        drawn[filled] = _draws(len(filled))
        return drawn.T

    def estimates(self) -> dict[str, Estimate]:
        """Return each score that has any counts, with its value in each resample."""
        by_group = self.draws().T if self._measures else numpy.empty(0)
        estimates = {}
        for name in sorted(self._measures):
            table = self._table(name)
            groups = numpy.flatnonzero(table.any(axis=1))
            counts = table[groups]
            measure = self._measures[name]
            total = counts.sum(axis=0)
            tp, fp, fn = total.tolist()
            value = float(numpy.nan_to_num(_score(measure, total)))
            resampled_counts = counts.T.astype(float).dot(by_group[groups]).T
            # A group may also hold documents that have nothing to count.
            counted = numpy.ceil(counts[:, 0] + _errors(measure, counts))
            docs = int(numpy.minimum(self.docs[groups], counted).sum())
            estimates[name] = Estimate(value, _score(measure, resampled_counts), (tp, fp, fn), docs)
        return estimates


@lru_cache(maxsize=4)
def _draws(groups: int) -> numpy.ndarray:
    """Return a row for each of so many groups, with how often each resample holds it."""
    drawn = numpy.random.default_rng(0).multinomial(groups, [1 / groups] * groups, RESAMPLES)
    return drawn.T.astype("uint8", order="C")


def _errors(measure: str, counts: numpy.ndarray) -> numpy.ndarray:
    _, fp, fn = counts.T
    return {"precision": fp, "recall": fn, "fscore": (fp + fn) / 2}[measure]


def _score(measure: str, counts: numpy.ndarray) -> numpy.ndarray:
    tp = counts.T[0]
    with numpy.errstate(invalid="ignore"):
        return tp / (tp + _errors(measure, counts))
