"""Whether two sets of texts differ by more than luck, and by enough to matter. It does no I/O.

Every measure is a ratio of two sums over groups of neighbouring texts. Its luck is found by dealing
the groups of both sets out anew, which assumes nothing of how the measures are distributed.
"""

from dataclasses import dataclass
from typing import Any

import numpy

from oarlock.corpus.marks import CATS
from oarlock.drift.measuring import (
    DOCUMENTS,
    PREDICTIONS,
    SCORES,
    UNSEEN,
    WORDS,
    Label,
    Measured,
)

DEALS = 2000
LEVEL = 0.004
"""The chance of a false alarm from each of five tests: three measures, labels, and their mix."""
LEAST_SHARE = 0.2
"""A rate, or the length, has drifted only if it has changed by this share of the smaller value."""
LEAST_CONFIDENCE, LEAST_UNSEEN, LEAST_MIX = 0.02, 0.01, 0.1
"""These are the smallest differences that count.

Confidence counts only if it falls, because a model is surer than the folds that have scored it.
"""
_MEASURES = {
    "confidence": (SCORES, PREDICTIONS),
    "unseen_words": (UNSEEN, WORDS),
    "length": (WORDS, DOCUMENTS),
}
"""Each measure's numerator and denominator."""


@dataclass(frozen=True)
class Comparison:
    """What `DriftResult` holds of the measures."""

    measures: dict[str, dict[str, Any]]
    labels: dict[str, dict[str, Any]]
    label_mix: dict[str, Any]


class _Groups:
    """The groups of both sets, and the ways to deal them out. The first way is the real one."""

    def __init__(self, baseline: Measured, new: Measured) -> None:
        self._sides = [
            (one.sums, sorted(group for name, group in one.sums if name == DOCUMENTS))
            for one in (baseline, new)
        ]
        is_new = numpy.repeat([0.0, 1.0], [len(groups) for _, groups in self._sides])
        dealt = numpy.random.default_rng(0).permuted(numpy.tile(is_new, (DEALS, 1)), axis=1)
        self.deals = numpy.vstack([is_new, dealt])

    def sums(self, name: str | Label) -> numpy.ndarray:
        """Return a quantity's sum in each group."""
        return numpy.array([sums[name, one] for sums, own in self._sides for one in own], float)

    def ratio(self, above: str | Label, below: str, scale: float = 1) -> tuple[Any, numpy.ndarray]:
        """Return a measure's values and intervals, and Welch's t in each deal."""
        x, y = self.sums(above) * scale, self.sums(below)
        terms = numpy.column_stack([numpy.ones(len(x)), x, y, x * x, x * y, y * y])
        in_new = self.deals @ terms
        (before, a), (now, b) = map(_estimate, (terms.sum(axis=0) - in_new, in_new))
        with numpy.errstate(invalid="ignore", divide="ignore"):
            t = numpy.nan_to_num((now - before) / numpy.sqrt(a + b + 1e-18))
        values = {"baseline": (before, a), "new": (now, b), "difference": (now - before, a + b)}
        if numpy.isnan(now[0] - before[0]):
            return None, t
        found: dict[str, Any] = {name: float(value[0]) for name, (value, _) in values.items()}
        found["intervals"] = {}
        for name, (value, variance) in values.items():
            low, high = value[0] + 1.96 * variance[0] ** 0.5 * numpy.array([-1, 1])
            found["intervals"][name] = [
                float(low if name == "difference" else max(low, 0)),
                float(high),
            ]
        return found, t


def _estimate(terms: numpy.ndarray) -> tuple[numpy.ndarray, numpy.ndarray]:
    """Return a ratio of sums and its variance, from the sums of some groups' terms."""
    count, x, y, xx, xy, yy = terms.T
    with numpy.errstate(invalid="ignore", divide="ignore"):
        ratio = numpy.where(y > 0, x / y, numpy.nan)
        residuals = (xx - 2 * ratio * xy + ratio**2 * yy).clip(0)
        return ratio, residuals / y**2 * count / (count - 1).clip(1)


def _is_beyond_luck(size: float, by_deal: numpy.ndarray, level: float = LEVEL) -> bool:
    return bool((by_deal >= size - 1e-9).mean() <= level)


def _stands_out(t: float, highest: numpy.ndarray, lowest: numpy.ndarray) -> bool:
    """Each direction is tested by itself, because with rare things luck is lopsided."""
    return _is_beyond_luck(t, highest, LEVEL / 2) or _is_beyond_luck(-t, -lowest, LEVEL / 2)


def _has_changed_much(found: dict[str, Any]) -> bool:
    return abs(found["difference"]) >= LEAST_SHARE * min(found["baseline"], found["new"])


def compare(baseline: Measured, new: Measured) -> Comparison:
    """Return each measure of both sets, and whether it has drifted."""
    groups, measures = _Groups(baseline, new), {}
    for name, (above, below) in _MEASURES.items():
        found, t = groups.ratio(above, below, 1e-4 if above == SCORES else 1)
        if found:
            matters = {
                "confidence": -found["difference"] >= LEAST_CONFIDENCE,
                "unseen_words": abs(found["difference"]) >= LEAST_UNSEEN
                and _has_changed_much(found),
                "length": _has_changed_much(found),
            }[name]
            measures[name] = {**found, "drifted": matters and _stands_out(t[0], t, t)}
    known = sorted({name for name, _ in baseline.sums + new.sums if isinstance(name, tuple)})
    return Comparison(measures, *_labels(groups, known))


def _labels(groups: _Groups, known: list[Label]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Compare each label's rate, and all of them together, which shows many small changes."""
    rates: dict[str, dict[str, Any]] = {}
    highest, lowest, squares = numpy.zeros((3, DEALS + 1))
    for kind, label in known:
        found, t = groups.ratio((kind, label), DOCUMENTS if kind == CATS else WORDS)
        if found:
            per = "document" if kind == CATS else "word"
            name = f"{label} (spans)" if label in rates else label
            rates[name] = {**found, "per": per, "t": t[0]}
            highest, lowest = numpy.maximum(highest, t), numpy.minimum(lowest, t)
            squares += t**2
    rates = dict(sorted(rates.items(), key=lambda item: -abs(item[1]["t"])))
    for found in rates.values():
        found["drifted"] = _stands_out(found.pop("t"), highest, lowest) and _has_changed_much(found)
    shares = []
    for per in ("document", "word"):
        own = numpy.array(
            [(one["baseline"], one["new"]) for one in rates.values() if one["per"] == per]
        )
        if len(own) > 1 and own.sum(axis=0).all():
            shares.append(float(abs(numpy.diff(own / own.sum(axis=0))).sum() / 2))
    share = max(shares, default=0.0)
    return rates, {
        "share": share,
        "drifted": share >= LEAST_MIX and _is_beyond_luck(squares[0], squares),
    }
