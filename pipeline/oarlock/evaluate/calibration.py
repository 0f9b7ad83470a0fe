"""How often predictions of each score are right: counting that, fitting it, and showing it."""

from collections.abc import Collection, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy

from oarlock.corpus.marks import CATS, ENTS, SPANS, Mark
from oarlock.evaluate.mistakes import is_annotated
from oarlock.predict.confidence import CALIBRATION_VERSION, DIGITS, SOFTENING, logit

if TYPE_CHECKING:
    from spacy.training import Example

STEPS = 10**DIGITS
FEWEST = 20
"""Predictions on the dev set, under which a kind's scores stay raw."""
THRESHOLDS = (0, 0.3, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95)

Histograms = dict[str, numpy.ndarray]
"""For each kind: a row of wrong and right predictions for each score, and a last one of gold."""


def count(
    examples: Iterable["Example"], marks: Iterable[list[Mark]], ignored: Collection[str] = ()
) -> Histograms:
    found: Histograms = {}
    for example, own in zip(examples, marks, strict=True):
        for kind, gold, predicted in _compared(example, own, ignored):
            if kind not in found:
                found[kind] = numpy.zeros((STEPS + 2, 2), "int64")
            found[kind][-1, 0] += len(gold)
            for mark in predicted:
                step = min(max(round((mark.score or 0) * STEPS), 0), STEPS)
                found[kind][step, int(mark[1:4] in gold)] += 1
    return found


def _compared(
    example: "Example", marks: list[Mark], ignored: Collection[str]
) -> Iterator[tuple[str, set[Any], list[Mark]]]:
    """Each kind that the gold annotates, with its gold and the predictions that can be judged."""
    x, y = example.x, example.y
    if x.has_annotation("ENT_IOB") and y.has_annotation("ENT_IOB"):
        own = [mark for mark in marks if mark.kind == ENTS and mark.label not in ignored]
        if not y.has_annotation("ENT_IOB", require_complete=True):
            known = {ent.start_char for ent in x.ents if is_annotated(example, ent)}
            own = [mark for mark in own if mark.start in known]
        yield ENTS, {(ent.start_char, ent.end_char, ent.label_) for ent in y.ents}, own
    for name in x.spans.keys() & y.spans.keys():
        gold = {(span.start_char, span.end_char, span.label_) for span in y.spans[name]}
        yield SPANS + name, gold, [mark for mark in marks if mark.kind == SPANS + name]
    if x.cats and y.cats:
        gold = {(0, 0, label) for label, value in y.cats.items() if value >= 0.5}
        is_closed = bool(gold) and abs(sum(x.cats.values()) - 1) < 1e-3
        yield CATS, gold, [m for m in marks if m.kind == CATS and (is_closed or m.label in y.cats)]


def fit(histograms: Histograms, kinds: Collection[str]) -> dict[str, Any]:
    """What `meta.json` stores: Platt's logistic curve over each kind's raw scores."""
    usable = {k: rows[:-1] for k, rows in histograms.items() if k in kinds}
    fits = {k: _logistic(rows) for k, rows in sorted(usable.items()) if rows.sum() >= FEWEST}
    return {"version": CALIBRATION_VERSION, "fits": fits}


def _logistic(rows: numpy.ndarray) -> list[float]:
    """Newton's method, drawn towards no change. The slope stays positive, so ranks are kept.

    scikit-learn would take each rank longer to load than this takes in a whole training.
    """
    used = numpy.flatnonzero(rows.any(axis=1))
    inputs = numpy.array([[SOFTENING * logit(s / STEPS), 1] for s in used.clip(0.5, STEPS - 0.5)])
    right, sizes = rows[used, 1], rows[used].sum(axis=1)
    unchanged, line = numpy.array([1.0, 0.0]), numpy.array([0.1, 0.0])
    for _ in range(60):
        chances = 1 / (1 + numpy.exp(-inputs @ line))
        gradient = inputs.T @ (sizes * chances - right) + line - unchanged
        curvature = (inputs.T * sizes * chances * (1 - chances)) @ inputs + numpy.eye(2)
        line -= numpy.clip(numpy.linalg.solve(curvature, gradient), -0.3, 0.3)
        line[0] = max(line[0], 0.05)
    return [round(float(value), DIGITS) for value in line]


def summary(histogram: numpy.ndarray, is_calibrated: bool) -> dict[str, Any]:
    """`error` is the gap between score and precision, over ten bands of equal width."""
    (wrong, right), gold = histogram[:-1].T, int(histogram[-1, 0])
    sizes, steps = wrong + right, numpy.arange(STEPS + 1)
    band = numpy.minimum(steps * 10 // STEPS, 9)
    sums = (numpy.bincount(band, one, 10) for one in (sizes, sizes * steps / STEPS, right))
    bands = [
        {"predictions": int(n), "score": float(stated / n), "precision": float(hits / n)}
        for n, stated, hits in zip(*sums, strict=True)
        if n
    ]
    gaps = sum(one["predictions"] * abs(one["score"] - one["precision"]) for one in bands)
    pairs, thresholds = int(right.sum()) * int(wrong.sum()), []
    for threshold in THRESHOLDS:
        kept, hits = (int(one[round(threshold * STEPS) :].sum()) for one in (sizes, right))
        if kept:
            measures = {"p": hits / kept, "r": hits / max(gold, 1)}
            thresholds.append({"threshold": threshold, "predictions": kept, **measures})
    return {
        "calibrated": is_calibrated,
        "error": gaps / int(sizes.sum()),
        "auroc": float(right @ (wrong.cumsum() - wrong / 2)) / pairs if pairs else None,
        "bands": bands,
        "thresholds": thresholds,
    }
