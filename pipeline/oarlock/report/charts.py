"""The report's learning curves, from a run's folder, and its timeline of the workers."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

from oarlock.registry.history import LearningCurve
from oarlock.report.search import SearchSummary
from oarlock.report.tables import name_of
from oarlock.runtime.cluster import Timeline

LEFT, RIGHT, TOP, BOTTOM = 46, 408, 12, 196
MOST_POINTS = 400
MOST_WORKERS = 32
SLICES = 600


@dataclass(frozen=True)
class Chart:
    title: str
    lines: list[tuple[str, list[tuple[float, float]]]]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    marked: float
    """Where the step of this model is."""
    axis: str = "step"
    box: tuple[int, int, int, int] = (LEFT, RIGHT, TOP, BOTTOM)

    @property
    def names(self) -> list[str]:
        """Lines of one name have one colour."""
        return list(dict.fromkeys(name for name, _ in self.lines))


def learning_curves(learning_curve: LearningCurve, weights: dict[str, float]) -> list[Chart]:
    evaluations = learning_curve.evaluations
    scores = {
        name_of(key): [
            (e["step"], 100 * e["scores"][key]) for e in evaluations if key in e["scores"]
        ]
        for key in weights
    }
    # The first evaluation's loss is that of one step, and each later one's a sum over many.
    losses = {
        name: [(e["step"], e["losses"].get(name, 0.0)) for e in evaluations[1:]]
        for name in evaluations[0]["losses"]
    }
    charts = (("Dev scores", scores), ("Training loss between evaluations", losses))
    return [
        _chart(title, list(lines.items()), learning_curve.step)
        for title, series in charts
        if (lines := {name: points for name, points in series.items() if points})
    ]


def search_curves(search: SearchSummary, learning_curve: LearningCurve | None) -> list[Chart]:
    trials = [(name, [(x, 100 * y) for x, y in curve]) for name, curve in search.curves if curve]
    found = [
        _chart(
            "Every trial's dev score", trials, learning_curve.step if learning_curve else 0, True
        )
    ]
    if sizes := [(docs, 100 * score) for docs, score in search.sizes]:
        title = "The winner on part of the data"
        found.append(
            replace(_chart(title, [("dev score", sizes)], sizes[-1][0], True), axis="documents")
        )
    return found


def _chart(
    title: str, lines: list[tuple[str, list[tuple[int, float]]]], step: int, zoom: bool = False
) -> Chart:
    """With `zoom`, the axis starts below the lines' later points, and not at zero."""
    points = [point for _, line in lines for point in line]
    last = max(step, 1, *(x for x, _ in points))
    top = max(y for _, y in points) or 1
    low = min(y for _, line in lines for _, y in line[len(line) // 4 :]) if zoom else 0
    x_step, y_step = max(_round_step(last), 1), _round_step(max(top - low, top / 100))
    floor = max(math.ceil(low / y_step) - 1, 0) * y_step
    ceiling = math.ceil(top / y_step) * y_step

    def x_of(value: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * value / last, 1)

    def y_of(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * max(value - floor, 0) / (ceiling - floor), 1)

    return Chart(
        title,
        [
            (name, [(x_of(x), y_of(y)) for x, y in line[:: -(-len(line) // MOST_POINTS)]])
            for name, line in lines
        ],
        [(x_of(n * x_step), _brief(n * x_step)) for n in range(int(last / x_step) + 1)],
        [
            (y_of(n * y_step), _brief(n * y_step))
            for n in range(round(floor / y_step), round(ceiling / y_step) + 1)
        ],
        x_of(step),
    )


def _round_step(extent: float) -> float:
    """1, 2 or 5 times a power of ten, which cuts the extent into at most five parts."""
    power = 10 ** math.floor(math.log10(abs(extent) / 5))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power * 5 >= abs(extent))


def _brief(value: float) -> str:
    for size, suffix in ((1e6, "M"), (1e3, "k")):
        if value >= size:
            return f"{value / size:g}{suffix}"
    return f"{value:g}"


def timeline_chart(timeline: Timeline) -> dict[str, Any] | None:
    """Each worker's intervals in percent of the whole, and the seconds of each kind."""
    intervals = [interval for some in timeline.workers.values() for interval in some]
    if not intervals:
        return None
    start = min(interval.start for interval in intervals)
    seconds = max(max(interval.end for interval in intervals) - start, 1e-3)
    totals: dict[str, float] = {}
    for interval in intervals:
        totals[interval.kind] = totals.get(interval.kind, 0) + interval.end - interval.start
    shown = []
    names = sorted(timeline.workers)
    for number, name in enumerate(names[:MOST_WORKERS], 0 if "inline" in names else 1):
        slices: dict[int, Counter[str]] = {}
        for interval in timeline.workers[name]:
            a, b = ((end - start) / seconds * SLICES for end in (interval.start, interval.end))
            for index in range(int(a), min(math.ceil(b), SLICES)):
                overlap = min(b, index + 1) - max(a, index)
                slices.setdefault(index, Counter())[interval.kind] += round(overlap * 1000)
        shown.append(("this process" if name == "inline" else f"worker {number}", _runs(slices)))
    return {
        "seconds": seconds,
        "workers": shown,
        "totals": totals,
        "more": len(names) - MOST_WORKERS,
    }


def _runs(slices: dict[int, Counter[str]]) -> list[tuple[str, float, float]]:
    runs: list[list[Any]] = []
    for index in sorted(slices):
        kind = slices[index].most_common(1)[0][0]
        if runs and runs[-1][0] == kind and runs[-1][2] == index:
            runs[-1][2] += 1
        else:
            runs.append([kind, index, index + 1])
    return [
        (kind, round(100 * a / SLICES, 2), round(100 * (b - a) / SLICES, 2)) for kind, a, b in runs
    ]
