"""What the report's tables and charts are drawn from."""

from collections import Counter

from oarlock.report import charts, tables


def test_confusions_among_pooled_labels_are_not_shown_as_right():
    counts = Counter({(f"often {n}", ""): 100 for n in range(tables.MOST_IN_MATRIX)})
    counts.update({("a", "a"): 7, ("a", "b"): 3})
    cells = dict(tables._matrix("ents", counts).rows)["(other)"]
    assert [(count, is_right) for count, _, is_right in cells if count] == [(7, True), (3, False)]


def test_a_long_curve_keeps_its_last_point():
    curve = [(step, 50.0) for step in range(2 * charts.MOST_POINTS)]
    chart = charts._chart("Score", [("dev", curve)], step=curve[-1][0])
    ((_, points),) = chart.lines
    assert points[-1][0] == chart.marked
