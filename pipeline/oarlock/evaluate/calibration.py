"""How often predictions of each score are right: counting that, fitting it, and showing it."""

from collections import Counter, defaultdict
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
"""With fewer predictions than this on the dev set, a kind's scores stay raw."""
THRESHOLDS = (0, 0.3, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95)

Histograms = dict[str, numpy.ndarray]
"""Each kind has a row for each score, which counts the wrong and the right predictions.

A last row counts the gold annotations.
"""


def count(
    examples: Iterable["Example"], marks: Iterable[list[Mark]], ignored: Collection[str] = ()
) -> Histograms:
    """Count the wrong and right predictions of each score. `ignored` lists entity labels."""
    golds = Counter[str]()
    scores, are_right = defaultdict[str, list[float]](list), defaultdict[str, list[bool]](list)
    for example, doc_marks in zip(examples, marks, strict=True):
        for kind, gold, predicted in _compared(example, doc_marks, ignored):
            golds[kind] += len(gold)
            scores[kind] += (mark.score or 0 for mark in predicted)
            are_right[kind] += (mark[1:4] in gold for mark in predicted)
    return {kind: histogram_of(scores[kind], are_right[kind], golds[kind]) for kind in golds}


def histogram_of(scores: Any, are_right: Any, gold: int) -> numpy.ndarray:
    """Return the histogram of some predictions, for which there are so many gold annotations."""
    histogram = numpy.zeros((STEPS + 2, 2), "int64")
    histogram[-1, 0] = gold
    steps = numpy.rint(numpy.multiply(scores, STEPS)).clip(0, STEPS).astype(int)
    numpy.add.at(histogram, (steps, numpy.array(are_right, int)), 1)
    return histogram


def _compared(
    example: "Example", marks: list[Mark], ignored: Collection[str]
) -> Iterator[tuple[str, set[Any], list[Mark]]]:
    """Yield each annotated kind, with its gold and the predictions that can be judged."""
    x, y = example.x, example.y
    if x.has_annotation("ENT_IOB") and y.has_annotation("ENT_IOB"):
        judged = [mark for mark in marks if mark.kind == ENTS and mark.label not in ignored]
        if not y.has_annotation("ENT_IOB", require_complete=True):
            known = {ent.start_char for ent in x.ents if is_annotated(example, ent)}
            judged = [mark for mark in judged if mark.start in known]
        yield ENTS, {(ent.start_char, ent.end_char, ent.label_) for ent in y.ents}, judged
    for name in x.spans.keys() & y.spans.keys():
        gold = {(span.start_char, span.end_char, span.label_) for span in y.spans[name]}
        yield SPANS + name, gold, [mark for mark in marks if mark.kind == SPANS + name]
    if x.cats and y.cats:
        gold = {(0, 0, label) for label, value in y.cats.items() if value >= 0.5}
        is_closed = bool(gold) and abs(sum(x.cats.values()) - 1) < 1e-3
        judged = [m for m in marks if m.kind == CATS and (is_closed or m.label in y.cats)]
        yield CATS, gold, judged


def fit(histograms: Histograms, kinds: Collection[str]) -> dict[str, Any]:
    """Fit Platt's logistic curve to each kind's raw scores, and return what `meta.json` stores."""
    usable = {kind: rows[:-1] for kind, rows in histograms.items() if kind in kinds}
    fits = {kind: _logistic(rows) for kind, rows in sorted(usable.items()) if rows.sum() >= FEWEST}
    return {"version": CALIBRATION_VERSION, "fits": fits}


def _logistic(rows: numpy.ndarray) -> list[float]:
    """Return the curve's slope and intercept, by Newton's method with a pull towards no change.

    The slope stays positive, so the order of predictions is kept. scikit-learn would take each rank
    longer to load than this takes in a whole training.
    """
    used = numpy.flatnonzero(rows.any(axis=1))
    inputs = numpy.array([[SOFTENING * logit(s / STEPS), 1] for s in used.clip(0.5, STEPS - 0.5)])
    right = rows[used, 1]
    sizes = rows[used].sum(axis=1)
    unchanged = numpy.array([1.0, 0.0])
    line = numpy.array([0.1, 0.0])
    for _ in range(60):
        probabilities = 1 / (1 + numpy.exp(-inputs @ line))
        gradient = inputs.T @ (sizes * probabilities - right) + line - unchanged
        curvature = (inputs.T * sizes * probabilities * (1 - probabilities)) @ inputs + numpy.eye(2)
        line -= numpy.clip(numpy.linalg.solve(curvature, gradient), -0.3, 0.3)
        line[0] = max(line[0], 0.05)
    return [round(float(value), DIGITS) for value in line]


def summary(histogram: numpy.ndarray, is_calibrated: bool) -> dict[str, Any]:
    """Return what a report shows of how well one kind's scores match its precision.

    `error` is the mean gap between score and precision, over ten bands of equal width.
    """
    wrong, right = histogram[:-1].T
    gold = int(histogram[-1, 0])
    sizes = wrong + right
    steps = numpy.arange(STEPS + 1)
    band_of = numpy.minimum(steps * 10 // STEPS, 9)
    band_sizes = numpy.bincount(band_of, sizes, 10)
    band_scores = numpy.bincount(band_of, sizes * steps / STEPS, 10)
    band_hits = numpy.bincount(band_of, right, 10)
    bands = [
        {"predictions": int(n), "score": float(stated / n), "precision": float(hits / n)}
        for n, stated, hits in zip(band_sizes, band_scores, band_hits, strict=True)
        if n
    ]
    gaps = sum(band["predictions"] * abs(band["score"] - band["precision"]) for band in bands)
    pairs = int(right.sum()) * int(wrong.sum())
    thresholds = []
    for threshold in THRESHOLDS:
        lowest = round(threshold * STEPS)
        kept = int(sizes[lowest:].sum())
        hits = int(right[lowest:].sum())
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
