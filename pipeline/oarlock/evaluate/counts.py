"""The counts that scores are made of, and confidence intervals from those of groups of documents.

A document's group follows from its text, and resampling draws whole groups. Memory is then the
same for any number of documents, and two models on the same documents get the same resamples.
"""

from dataclasses import dataclass, field
from operator import add
from typing import Any

import numpy
import srsly

GROUPS = 2048
RESAMPLES = 1000
SEPARATOR = "/"
"""Between a table's name and a label, as in `ents_per_type/PER`."""


ScoreCounts = list[Any]
"""A measure's name, and its true positives, false positives and false negatives."""
Tree = dict[str, Any]


def add_into(total: Tree, more: Tree) -> None:
    for key, value in more.items():
        if isinstance(value, dict):
            add_into(total.setdefault(key, {}), value)
        elif key in total:
            total[key] = [value[0], *map(add, total[key][1:], value[1:])]
        else:
            total[key] = value


@dataclass
class Tally:
    """Holds only what msgpack can."""

    counts: Tree = field(default_factory=dict)
    pairs: list[Any] = field(default_factory=list)
    """(position, predicted, gold) for the scorers that are not sums, and only what they need."""
    categories: list[Any] = field(default_factory=list)
    """For each batch, its positions and a `categories.Block` of the last categorizer."""
    words: int = 0
    seconds: float = 0.0
    confidence: dict[str, numpy.ndarray] = field(default_factory=dict)
    """The histograms of `calibration`."""

    def add(self, other: "Tally") -> None:
        for kind, histogram in other.confidence.items():
            self.confidence[kind] = self.confidence.get(kind, 0) + histogram
        add_into(self.counts, other.counts)
        self.pairs += other.pairs
        self.categories += other.categories
        self.words += other.words
        self.seconds += other.seconds

    def to_bytes(self) -> bytes:
        return srsly.msgpack_dumps(vars(self))

    @classmethod
    def from_bytes(cls, data: bytes) -> "Tally":
        return cls(**srsly.msgpack_loads(data))


@dataclass(frozen=True)
class Estimate:
    value: float
    resampled: numpy.ndarray
    """NaN where a resample held nothing to score."""
    counts: tuple[int, int, int] | None = None
    """True positives, false positives and false negatives, for a score that is made of them."""

    @property
    def interval(self) -> tuple[float, float]:
        """At 95%."""
        known = self._known()
        low, high = numpy.percentile(known, [2.5, 97.5]) if len(known) else (self.value,) * 2
        return float(low), float(high)

    @property
    def error(self) -> float:
        return float(known.std()) if len(known := self._known()) else 0.0

    def at(self, value: float) -> "Estimate":
        return Estimate(value, self.resampled + (value - self.value), self.counts)

    def __sub__(self, other: "Estimate") -> "Estimate":
        """The paired difference, if both are of the same documents."""
        return Estimate(self.value - other.value, self.resampled - other.resampled)

    def _known(self) -> numpy.ndarray:
        return self.resampled[~numpy.isnan(self.resampled)]


NOTHING = Estimate(0.0, numpy.zeros(RESAMPLES))
"""The F of a label that the data lacks, for a model that never predicts it."""


def weighted(estimates: dict[str, Estimate], weights: dict[str, float]) -> Estimate | None:
    """The sum over those scores that there are."""
    parts = [(estimates[name], weight) for name, weight in weights.items() if name in estimates]
    if not parts:
        return None
    return Estimate(
        sum(part.value * weight for part, weight in parts),
        numpy.sum([part.resampled * weight for part, weight in parts], axis=0),
    )


class GroupedCounts:
    def __init__(self) -> None:
        self.docs = numpy.zeros(GROUPS, "int64")
        self._measures: dict[str, str] = {}
        self._counts: dict[str, dict[int, list[int]]] = {}

    def count(self, name: str, measure: str, group: int, counts: Any) -> None:
        if any(counts):
            self._measures[name] = measure
            held = self._counts.setdefault(name, {}).setdefault(group, [0, 0, 0])
            held[:] = held[0] + counts[0], held[1] + counts[1], held[2] + counts[2]

    def count_tree(self, group: int, tree: Tree) -> None:
        """Of a table of labels, each label's F."""
        for key, node in tree.items():
            if isinstance(node, dict):
                for label, measures in node.items():
                    self.count(f"{key}{SEPARATOR}{label}", "fscore", group, measures["f"][1:])
            else:
                self.count(key, node[0], group, node[1:])

    def add(self, other: "GroupedCounts") -> None:
        self.docs += other.docs
        for name, groups in other._counts.items():
            for group, counts in groups.items():
                self.count(name, other._measures[name], group, counts)

    def draws(self) -> numpy.ndarray:
        """How often each resample holds each group."""
        filled = numpy.flatnonzero(self.docs)
        drawn = numpy.zeros((RESAMPLES, GROUPS))
        chances = numpy.full(len(filled), 1 / len(filled))
        drawn[:, filled] = numpy.random.default_rng(0).multinomial(len(filled), chances, RESAMPLES)
        return drawn

    def estimates(self) -> dict[str, Estimate]:
        by_group, found = self.draws().T.copy(), {}
        for name in sorted(self._counts):
            groups = sorted(self._counts[name])
            counts = numpy.array([self._counts[name][group] for group in groups])
            measure, (tp, fp, fn) = self._measures[name], counts.sum(axis=0).tolist()
            value = float(numpy.nan_to_num(_score(measure, counts.sum(axis=0))))
            found[name] = Estimate(
                value, _score(measure, counts.T.astype(float).dot(by_group[groups]).T), (tp, fp, fn)
            )
        return found


def _score(measure: str, counts: numpy.ndarray) -> numpy.ndarray:
    tp, fp, fn = counts.T
    errors = {"precision": fp, "recall": fn, "fscore": (fp + fn) / 2}[measure]
    with numpy.errstate(invalid="ignore"):
        return tp / (tp + errors)
