"""Text categories as arrays: spaCy's scores of them, and the uncertainty of their means."""

from collections.abc import Iterator, Sequence
from itertools import chain, repeat
from typing import Any

import numpy
from spacy.pipeline import MultiLabel_TextCategorizer
from spacy.scorer import PRFScore, ROCAUCScore
from spacy.training import Example

from oarlock.evaluate.counts import GROUPS, RESAMPLES, SEPARATOR, Estimate, GroupedCounts

TABLE = "cats_f_per_type"
Block = Sequence[numpy.ndarray]
"""The categories of some documents as three arrays, each with a column for each document.

The first has a row of predicted values for each label. The second has the same shape, and says
whether the gold applies (1), does not (0) or is missing (-1). The third has two rows: the gold
class and the predicted class, or -1 where there is none.
"""


def block_of(pipe: Any, examples: Sequence[Example]) -> Block:
    """Return the examples' predicted and gold values for a categorizer's labels."""
    labels = pipe.labels
    predicted = _by_document([example.x.cats for example in examples], labels)
    gold = _by_document([example.y.cats for example in examples], labels)
    return block(predicted, gold)


def _by_document(cats: list[dict[str, float]], labels: Sequence[str]) -> numpy.ndarray:
    """Return a row for each label and a column for each document, with NaN for a missing value."""
    rows = [list(map(values.get, labels, repeat(numpy.nan))) for values in cats]
    return numpy.array(rows, "float32").reshape(len(cats), len(labels)).T


def block(predicted: numpy.ndarray, gold: numpy.ndarray) -> Block:
    """Return the `Block` of two arrays with a row for each label. NaN is a missing value."""
    classes = [_top_classes(gold), _top_classes(predicted)]
    known = numpy.where(numpy.isnan(gold), -1, gold > 0).astype("int8")
    arrays = numpy.nan_to_num(predicted), known, classes
    return [numpy.ascontiguousarray(array) for array in arrays]


def _top_classes(values: numpy.ndarray) -> numpy.ndarray:
    """Return the row of each document's highest value, or -1 if it has no value."""
    if not len(values):
        return numpy.full(values.shape[1], -1)
    is_missing = numpy.isnan(values).all(axis=0)
    return numpy.where(is_missing, -1, numpy.nan_to_num(values, nan=-1).argmax(axis=0))


def _is_exclusive(pipe: Any) -> bool:
    return not isinstance(pipe, MultiLabel_TextCategorizer)


def outcomes(pipe: Any, arrays: Block) -> Iterator[list[tuple[str, str]]]:
    """Yield each document's (gold, predicted) labels, as spaCy's scorer pairs them.

    Either label of a pair may be empty.
    """
    predicted, gold, classes = arrays
    names = [*pipe.labels, ""]
    if _is_exclusive(pipe):
        yield from ([(names[a], names[b])] for a, b in classes.T.tolist())
        return
    chosen = (predicted >= numpy.float64(pipe.cfg["threshold"])) & (gold >= 0)
    for applies, said in zip((gold > 0).T, chosen.T, strict=True):
        pairs = []
        for at in numpy.flatnonzero(applies | said).tolist():
            gold_label = names[at] if applies[at] else ""
            predicted_label = names[at] if said[at] else ""
            pairs.append((gold_label, predicted_label))
        yield pairs


def _by_label(pipe: Any, blocks: Sequence[Block]) -> Iterator[tuple[numpy.ndarray, ...]]:
    """Yield each label's predicted values, the documents that have it, and those that lack it."""
    for at in range(len(pipe.labels)):
        values = numpy.concatenate([[], *(arrays[0][at] for arrays in blocks)])
        gold = numpy.concatenate([[], *(arrays[1][at] for arrays in blocks)])
        lacks = gold <= 0 if _is_exclusive(pipe) else gold == 0
        yield values, gold > 0, lacks


def scores(pipe: Any, blocks: Sequence[Block]) -> dict[str, Any]:
    """Return the scores that `Scorer.score_cats` would give.

    That keeps Python objects for each label of each document, which this avoids.
    """
    labels = pipe.labels
    areas: dict[str, float | None] = {}
    per_label = {label: PRFScore() for label in labels}
    for label, (values, has, lacks) in zip(labels, _by_label(pipe, blocks), strict=True):
        area: Any = ROCAUCScore()
        area.golds = has[has | lacks].astype(float)
        area.cands = values[has | lacks]
        areas[label] = float(area.score) if has.any() and lacks.any() else None
    by_document = chain.from_iterable(outcomes(pipe, arrays) for arrays in blocks)
    for gold, predicted in chain.from_iterable(by_document):
        if gold and gold == predicted:
            per_label[gold].tp += 1
            continue
        if gold:
            per_label[gold].fn += 1
        if predicted:
            per_label[predicted].fp += 1
    table = {label: counts.to_dict() for label, counts in per_label.items()}
    result: dict[str, Any] = {"score": None, "score_desc": None}
    for measure, value in sum(per_label.values(), PRFScore()).to_dict().items():
        result[f"micro_{measure}"] = value
    for measure in "prf":
        result[f"macro_{measure}"] = sum(row[measure] for row in table.values()) / max(
            len(table), 1
        )
    result["macro_auc"] = sum(filter(None, areas.values())) / max(len(areas), 1)
    if not _is_exclusive(pipe):
        result.update(score=result["macro_auc"], score_desc="macro AUC")
    elif len(labels) == 2 and (positive := pipe.cfg.get("positive_label")):
        result.update(score=table[positive]["f"], score_desc=f"F ({positive})")
    else:
        result.update(score=result["macro_f"], score_desc="macro F")
    result.update(f_per_type=table, auc_per_type=areas)
    return {f"cats_{name}": value for name, value in result.items()}


def count(grouped: GroupedCounts, group: int, gold: str, predicted: str) -> None:
    """Add one pair from `outcomes` to a group's counts, for its labels' F and the micro F."""
    if gold == predicted:
        changes = [(gold, (1, 0, 0))]
    else:
        changes = [(gold, (0, 0, 1)), (predicted, (0, 1, 0))]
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
    """Return estimates of the macro scores and of `cats_score`, which may be one label's F."""
    known = grouped.estimates()
    labels = list(scores[TABLE])
    label_names = [f"{TABLE}{SEPARATOR}{label}" for label in labels]
    each = [known[name] for name in label_names if name in known]
    total = sum((numpy.nan_to_num(estimate.resampled) for estimate in each), numpy.zeros(RESAMPLES))
    drawn = grouped.draws().astype("float32")
    shifts = sum(_auc_shift(label, groups, drawn) for label in _by_label(pipe, blocks))
    estimates = {
        "cats_macro_f": Estimate(scores["cats_macro_f"], total / len(labels)),
        "cats_macro_auc": Estimate(0.0, shifts / len(labels)).at(scores["cats_macro_auc"]),  # type: ignore[arg-type]
    }
    described = scores["cats_score_desc"]
    names = {"macro F": "cats_macro_f", "macro AUC": "cats_macro_auc"}
    name = names.get(described, f"{TABLE}{SEPARATOR}{described[len('F (') : -1]}")
    if headline := {**known, **estimates}.get(name):
        estimates["cats_score"] = headline
    return estimates


def _auc_shift(
    label: tuple[numpy.ndarray, ...], groups: numpy.ndarray, drawn: numpy.ndarray
) -> numpy.ndarray:
    """Return by how much each resample's AUC differs. To first order, this needs one ranking."""
    values, has, lacks = label
    shift = numpy.zeros(RESAMPLES)
    if not (has.any() and lacks.any()):
        return shift
    for mine, others, sign in ((has, lacks, 1), (lacks, has, -1)):
        beaten = _beaten(values[mine], values[others])
        sums = numpy.bincount(groups[mine], beaten - beaten.mean(), GROUPS)
        sizes = numpy.bincount(groups[mine], minlength=GROUPS)
        shift += sign * (drawn @ sums.astype("float32")) / (drawn @ sizes.astype("float32")).clip(1)
    return shift


def _beaten(values: numpy.ndarray, others: numpy.ndarray) -> numpy.ndarray:
    """Return the share of the others that each value is above. A tie counts half."""
    ranked = numpy.sort(others)
    return (ranked.searchsorted(values) + ranked.searchsorted(values, "right")) / (2 * len(ranked))
