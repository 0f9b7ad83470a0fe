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
    """A line chart, with its lines and ticks in the coordinates of its SVG."""

    title: str
    lines: list[tuple[str, list[tuple[float, float]]]]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    marked: float
    """The x coordinate that is marked, which is usually that of this model's step."""
    axis: str = "step"
    box: tuple[int, int, int, int] = (LEFT, RIGHT, TOP, BOTTOM)

    @property
    def names(self) -> list[str]:
        """The lines' distinct names. Lines of one name have one colour."""
        return list(dict.fromkeys(name for name, _ in self.lines))


def learning_curves(learning_curve: LearningCurve, weights: dict[str, float]) -> list[Chart]:
    """Return a chart of the weighted dev scores and one of the losses, if each has any points."""
    evaluations = learning_curve.evaluations
    scores = {}
    for key in weights:
        scored = [entry for entry in evaluations if key in entry["scores"]]
        scores[name_of(key)] = [(entry["step"], 100 * entry["scores"][key]) for entry in scored]
    # The first evaluation's loss is that of one step, and each later one's a sum over many.
    losses = {}
    for name in evaluations[0]["losses"]:
        losses[name] = [
            (entry["step"], entry["losses"].get(name, 0.0)) for entry in evaluations[1:]
        ]
    charts = []
    for title, series in (("Dev scores", scores), ("Training loss between evaluations", losses)):
        lines = [(name, points) for name, points in series.items() if points]
        if lines:
            charts.append(_chart(title, lines, learning_curve.step))
    return charts


def search_curves(search: SearchSummary, learning_curve: LearningCurve | None) -> list[Chart]:
    """Return a chart of every trial's dev score, and any of the winner's by the amount of data."""
    trials = [(name, _in_percent(curve)) for name, curve in search.curves if curve]
    step = learning_curve.step if learning_curve else 0
    charts = [_chart("Every trial's dev score", trials, step, zoom=True)]
    if sizes := _in_percent(search.sizes):
        all_docs, _ = sizes[-1]
        chart = _chart(
            "The winner on part of the data", [("dev score", sizes)], all_docs, zoom=True
        )
        charts.append(replace(chart, axis="documents"))
    return charts


def _in_percent(curve: list[tuple[int, float]]) -> list[tuple[int, float]]:
    return [(x, 100 * score) for x, score in curve]


def _chart(
    title: str, lines: list[tuple[str, list[tuple[int, float]]]], step: int, zoom: bool = False
) -> Chart:
    """Scale lines into a chart that marks `step`.

    With `zoom`, the y axis starts below the lines' later points, and not at zero.
    """
    points = [point for _, line in lines for point in line]
    last = max(step, 1, *(x for x, _ in points))
    top = max(y for _, y in points) or 1
    low: float = 0
    if zoom:
        later_points = [point for _, line in lines for point in line[len(line) // 4 :]]
        low = min(y for _, y in later_points)
    x_step = max(_round_step(last), 1)
    y_step = _round_step(max(top - low, top / 100))
    floor = max(math.ceil(low / y_step) - 1, 0) * y_step
    ceiling = math.ceil(top / y_step) * y_step

    def x_of(value: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * value / last, 1)

    def y_of(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * max(value - floor, 0) / (ceiling - floor), 1)

    scaled = []
    for name, line in lines:
        stride = math.ceil(len(line) / MOST_POINTS)
        thinned = [*line[:-1:stride], line[-1]]
        scaled.append((name, [(x_of(x), y_of(y)) for x, y in thinned]))
    x_values = [n * x_step for n in range(int(last / x_step) + 1)]
    y_values = [n * y_step for n in range(round(floor / y_step), round(ceiling / y_step) + 1)]
    x_ticks = [(x_of(value), _brief(value)) for value in x_values]
    y_ticks = [(y_of(value), _brief(value)) for value in y_values]
    return Chart(title, scaled, x_ticks, y_ticks, marked=x_of(step))


def _round_step(extent: float) -> float:
    """Return 1, 2 or 5 times a power of ten, which cuts the extent into at most five parts."""
    power = 10 ** math.floor(math.log10(abs(extent) / 5))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power * 5 >= abs(extent))


def _brief(value: float) -> str:
    for size, suffix in ((1e6, "M"), (1e3, "k")):
        if value >= size:
            return f"{value / size:g}{suffix}"
    return f"{value:g}"


def timeline_chart(timeline: Timeline) -> dict[str, Any] | None:
    """Return each worker's intervals in percent of the whole, and the seconds of each kind.

    If no worker has done anything, there is no chart.
    """
    intervals = [interval for own in timeline.workers.values() for interval in own]
    if not intervals:
        return None
    start = min(interval.start for interval in intervals)
    seconds = max(max(interval.end for interval in intervals) - start, 1e-3)
    totals: dict[str, float] = {}
    for interval in intervals:
        totals[interval.kind] = totals.get(interval.kind, 0) + interval.end - interval.start
    shown = []
    names = sorted(timeline.workers)
    first_number = 0 if "inline" in names else 1
    for number, name in enumerate(names[:MOST_WORKERS], first_number):
        slices: dict[int, Counter[str]] = {}
        for interval in timeline.workers[name]:
            left = (interval.start - start) / seconds * SLICES
            right = (interval.end - start) / seconds * SLICES
            for index in range(int(left), min(math.ceil(right), SLICES)):
                overlap = min(right, index + 1) - max(left, index)
                slices.setdefault(index, Counter())[interval.kind] += round(overlap * 1000)
        label = "this process" if name == "inline" else f"worker {number}"
        shown.append((label, _runs(slices)))
    return {
        "seconds": seconds,
        "workers": shown,
        "totals": totals,
        "more": len(names) - MOST_WORKERS,
    }


def _runs(slices: dict[int, Counter[str]]) -> list[tuple[str, float, float]]:
    """Join adjacent slices of one main kind. Return each run's kind, start and width in percent."""
    runs: list[tuple[str, int, int]] = []
    for index in sorted(slices):
        kind, _ = slices[index].most_common(1)[0]
        if runs:
            last_kind, start, end = runs[-1]
            if last_kind == kind and end == index:
                runs[-1] = kind, start, end + 1
                continue
        runs.append((kind, index, index + 1))
    return [
        (kind, round(100 * start / SLICES, 2), round(100 * (end - start) / SLICES, 2))
        for kind, start, end in runs
    ]
