"""Text categories: what each document adds to the counts, and the uncertainty of their means."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy
from spacy.pipeline import MultiLabel_TextCategorizer
from spacy.training import Example

from oarlock.evaluate.counts import GROUPS, RESAMPLES, SEPARATOR, Estimate, GroupedCounts

TABLE = "cats_f_per_type"


def outcomes(pipe: Any, example: Example) -> Iterator[tuple[str, str]]:
    """(gold, predicted) as spaCy's scorer pairs them. Either may be empty."""
    gold, predicted = (
        {label: value for label, value in doc.cats.items() if label in pipe.labels}
        for doc in (example.y, example.x)
    )
    if not isinstance(pipe, MultiLabel_TextCategorizer):
        yield tuple(max(cats, key=cats.__getitem__, default="") for cats in (gold, predicted))  # type: ignore[misc]
        return
    for label, value in gold.items():
        chosen = predicted.get(label, 0.0) >= pipe.cfg["threshold"]
        if value > 0 or chosen:
            yield label * (value > 0), label * chosen


def count(grouped: GroupedCounts, group: int, gold: str, predicted: str) -> None:
    changes = (
        [(gold, (1, 0, 0))] if gold == predicted else [(gold, (0, 0, 1)), (predicted, (0, 1, 0))]
    )
    for label, counts in changes:
        if label:
            grouped.count(f"{TABLE}{SEPARATOR}{label}", "fscore", group, counts)
            grouped.count("cats_micro_f", "fscore", group, counts)


def means(
    scores: dict[str, Any],
    grouped: GroupedCounts,
    examples: Sequence[Example],
    groups: numpy.ndarray,
    exclusive: bool,
) -> dict[str, Estimate]:
    """The macro scores, and `cats_score`, which is one of them or one label's F."""
    known, labels = grouped.estimates(), list(scores[TABLE])
    each = [known[name] for label in labels if (name := f"{TABLE}{SEPARATOR}{label}") in known]
    total = sum((numpy.nan_to_num(estimate.resampled) for estimate in each), numpy.zeros(RESAMPLES))
    drawn = grouped.draws()
    shifts = sum(_auc_shift(label, examples, groups, drawn, exclusive) for label in labels)
    found = {
        "cats_macro_f": Estimate(scores["cats_macro_f"], total / len(labels)),
        "cats_macro_auc": Estimate(0.0, shifts / len(labels)).at(scores["cats_macro_auc"]),  # type: ignore[arg-type]
    }
    described = scores["cats_score_desc"]
    names = {"macro F": "cats_macro_f", "macro AUC": "cats_macro_auc"}
    name = names.get(described, f"{TABLE}{SEPARATOR}{described[len('F (') : -1]}")
    if headline := {**known, **found}.get(name):
        found["cats_score"] = headline
    return found


def _auc_shift(
    label: str,
    examples: Sequence[Example],
    groups: numpy.ndarray,
    drawn: numpy.ndarray,
    exclusive: bool,
) -> numpy.ndarray:
    """By how much each resample's AUC differs, to first order, which needs only one ranking."""
    missing = 0.0 if exclusive else numpy.nan
    gold = numpy.array([example.y.cats.get(label, missing) for example in examples])
    predicted = numpy.array([example.x.cats.get(label, 0.0) for example in examples])
    shift = numpy.zeros(RESAMPLES)
    for mine, others, sign in ((gold > 0, gold == 0, 1), (gold == 0, gold > 0, -1)):
        if mine.any() and others.any():
            ranked = numpy.sort(predicted[others])
            below = ranked.searchsorted(predicted[mine]) + ranked.searchsorted(
                predicted[mine], "right"
            )
            beaten = below / (2 * len(ranked))
            sums = numpy.bincount(groups[mine], beaten - beaten.mean(), GROUPS)
            sizes = numpy.bincount(groups[mine], minlength=GROUPS)
            shift += sign * (drawn @ sums) / numpy.maximum(drawn @ sizes, 1)
    return shift
