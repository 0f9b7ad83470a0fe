"""Text categories as arrays: spaCy's scores of them, and the uncertainty of their means."""

from collections.abc import Iterator, Sequence
from itertools import repeat
from typing import Any

import numpy
from spacy.pipeline import MultiLabel_TextCategorizer
from spacy.scorer import PRFScore, ROCAUCScore
from spacy.training import Example

from oarlock.evaluate.counts import GROUPS, RESAMPLES, SEPARATOR, Estimate, GroupedCounts

TABLE = "cats_f_per_type"
Block = Sequence[numpy.ndarray]
"""Predicted values, and whether the gold applies (1), does not (0) or is missing (-1), with a row
for each label and a column for each document; and each document's gold and predicted class."""


def block_of(pipe: Any, examples: Sequence[Example]) -> Block:
    labels = pipe.labels
    predicted, gold = (
        numpy.array([list(map(cats.get, labels, repeat(numpy.nan))) for cats in side], "float32")
        .reshape(len(examples), len(labels))
        .T
        for side in ([eg.x.cats for eg in examples], [eg.y.cats for eg in examples])
    )
    return block(predicted, gold)


def block(predicted: numpy.ndarray, gold: numpy.ndarray) -> Block:
    """NaN stands for a missing value."""
    classes = [
        numpy.where(numpy.isnan(one).all(axis=0), -1, numpy.nan_to_num(one, nan=-1).argmax(axis=0))
        if len(one)
        else numpy.full(one.shape[1], -1)
        for one in (gold, predicted)
    ]
    known = numpy.where(numpy.isnan(gold), -1, gold > 0).astype("int8")
    return [numpy.ascontiguousarray(one) for one in (numpy.nan_to_num(predicted), known, classes)]


def _is_exclusive(pipe: Any) -> bool:
    return not isinstance(pipe, MultiLabel_TextCategorizer)


def outcomes(pipe: Any, found: Block) -> Iterator[list[tuple[str, str]]]:
    """For each document, (gold, predicted) as spaCy's scorer pairs them. Either may be empty."""
    predicted, gold, classes = found
    names = [*pipe.labels, ""]
    if _is_exclusive(pipe):
        yield from ([(names[a], names[b])] for a, b in classes.T.tolist())
        return
    chosen = (predicted >= numpy.float64(pipe.cfg["threshold"])) & (gold >= 0)
    for applies, said in zip((gold > 0).T, chosen.T, strict=True):
        some = numpy.flatnonzero(applies | said).tolist()
        yield [(names[at] * int(applies[at]), names[at] * int(said[at])) for at in some]


def _by_label(pipe: Any, blocks: Sequence[Block]) -> Iterator[tuple[numpy.ndarray, ...]]:
    """Its values, and whether each document is known to have it, and known not to."""
    for at in range(len(pipe.labels)):
        values, gold = (
            numpy.concatenate([[], *(one[side][at] for one in blocks)]) for side in (0, 1)
        )
        yield values, gold > 0, gold <= 0 if _is_exclusive(pipe) else gold == 0


def scores(pipe: Any, blocks: Sequence[Block]) -> dict[str, Any]:
    """As `Scorer.score_cats`, which keeps Python objects for each label of each document."""
    labels, areas = pipe.labels, dict[str, float | None]()
    each = {label: PRFScore() for label in labels}
    for label, (values, has, lacks) in zip(labels, _by_label(pipe, blocks), strict=True):
        area: Any = ROCAUCScore()
        area.golds, area.cands = has[has | lacks].astype(float), values[has | lacks]
        areas[label] = float(area.score) if has.any() and lacks.any() else None
    for gold, predicted in (p for one in blocks for pairs in outcomes(pipe, one) for p in pairs):
        if gold:
            each[gold].tp += gold == predicted
            each[gold].fn += gold != predicted
        if predicted:
            each[predicted].fp += gold != predicted
    table = {label: one.to_dict() for label, one in each.items()}
    found: dict[str, Any] = {"score": None, "score_desc": None}
    found |= {f"micro_{n}": v for n, v in sum(each.values(), PRFScore()).to_dict().items()}
    found |= {
        f"macro_{n}": sum(row[n] for row in table.values()) / max(len(table), 1) for n in "prf"
    }
    found["macro_auc"] = sum(filter(None, areas.values())) / max(len(areas), 1)
    if not _is_exclusive(pipe):
        found.update(score=found["macro_auc"], score_desc="macro AUC")
    elif len(labels) == 2 and (positive := pipe.cfg.get("positive_label")):
        found.update(score=table[positive]["f"], score_desc=f"F ({positive})")
    else:
        found.update(score=found["macro_f"], score_desc="macro F")
    found.update(f_per_type=table, auc_per_type=areas)
    return {f"cats_{name}": value for name, value in found.items()}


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
    pipe: Any,
    blocks: Sequence[Block],
    groups: numpy.ndarray,
) -> dict[str, Estimate]:
    """The macro scores, and `cats_score`, which is one of them or one label's F."""
    known, labels = grouped.estimates(), list(scores[TABLE])
    each = [known[name] for label in labels if (name := f"{TABLE}{SEPARATOR}{label}") in known]
    total = sum((numpy.nan_to_num(estimate.resampled) for estimate in each), numpy.zeros(RESAMPLES))
    drawn = grouped.draws().astype("float32")
    shifts = sum(_auc_shift(label, groups, drawn) for label in _by_label(pipe, blocks))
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
    label: tuple[numpy.ndarray, ...], groups: numpy.ndarray, drawn: numpy.ndarray
) -> numpy.ndarray:
    """By how much each resample's AUC differs, to first order, which needs only one ranking."""
    (values, has, lacks), shift = label, numpy.zeros(RESAMPLES)
    for mine, others, sign in (
        ((has, lacks, 1), (lacks, has, -1)) if has.any() and lacks.any() else ()
    ):
        beaten = _beaten(values[mine], values[others])
        sums = numpy.bincount(groups[mine], beaten - beaten.mean(), GROUPS)
        sizes = numpy.bincount(groups[mine], minlength=GROUPS)
        shift += sign * (drawn @ sums.astype("float32")) / (drawn @ sizes.astype("float32")).clip(1)
    return shift


def _beaten(values: numpy.ndarray, others: numpy.ndarray) -> numpy.ndarray:
    """The share of the others that each value is above. A tie counts half."""
    ranked = numpy.sort(others)
    return (ranked.searchsorted(values) + ranked.searchsorted(values, "right")) / (2 * len(ranked))
