"""Text categories as arrays: their scores, and the uncertainty of their means.

Means are over the labels that occur in the gold or the predictions, as in scikit-learn. spaCy takes
them over the model's labels, which hides a class that the model lacks.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import Any

import numpy
from spacy.language import Language
from spacy.pipeline import MultiLabel_TextCategorizer, TextCategorizer
from spacy.scorer import PRFScore, ROCAUCScore
from spacy.training import Example

from oarlock.evaluate.counts import RESAMPLES, SEPARATOR, Estimate, GroupedCounts
from oarlock.evaluate.evaluation import MACRO_AUC, MACRO_F

TABLE = "cats_f_per_type"
Block = Sequence[numpy.ndarray]
"""The categories of some documents as three arrays, with a row for each label and a column for each
document: the predicted values, whether the gold applies (1), does not (0) or is missing (-1), and
whether the label counts as predicted.
"""


@dataclass(frozen=True)
class GoldCategories:
    """What is known of a corpus's categories before any of it is predicted."""

    labels: tuple[str, ...] = ()
    """The labels that apply to some document."""
    are_complete: bool = False
    """Whether the files list the labels that apply, so that any other label does not."""

    @classmethod
    def of(cls, manifest: dict[str, Any]) -> "GoldCategories":
        """Return those of the corpus with this manifest."""
        counts = manifest["labels"].get("cats", {})
        labels = tuple(label for label, count in counts.items() if count)
        return cls(labels, manifest.get("complete_cats", False))


@dataclass(frozen=True)
class _Label:
    """One label's row of all blocks."""

    values: numpy.ndarray
    has: numpy.ndarray
    lacks: numpy.ndarray
    is_said: numpy.ndarray

    def counts(self) -> list[numpy.ndarray]:
        """Return which documents are its true positives, false positives and false negatives."""
        return [self.has & self.is_said, ~self.has & self.is_said, self.has & ~self.is_said]


class CategoryScoring:
    """Scores one text categorizer over its own labels, and the gold labels that it lacks."""

    def __init__(self, nlp: Language, pipe: Any, gold: GoldCategories) -> None:
        """A gold label that another of the pipeline's categorizers knows is left to that one."""
        pipes = [one for _, one in nlp.components if isinstance(one, TextCategorizer)]
        known = {label for one in (pipe, *pipes) for label in one.labels}
        self.labels = [*pipe.labels, *sorted(set(gold.labels) - known)]
        self._pipe = pipe
        self._gold = gold
        self._is_exclusive = not isinstance(pipe, MultiLabel_TextCategorizer)

    def block_of(self, examples: Sequence[Example]) -> Block:
        """Return the examples' predicted and gold values."""
        predicted = self._by_label([example.x.cats for example in examples])
        gold = self._by_label([example.y.cats for example in examples])
        is_annotated = ~numpy.isnan(gold).all(axis=0)
        if self._gold.are_complete or self._is_exclusive:
            gold[numpy.isnan(gold) & is_annotated] = 0
        applies = gold > 0
        if self._is_exclusive:
            applies &= gold == numpy.nan_to_num(gold).max(axis=0, initial=0)
            is_said = _is_top(predicted)
        else:
            is_said = predicted >= numpy.float64(self._pipe.cfg["threshold"])
            is_said &= ~numpy.isnan(gold)
        known = numpy.where(numpy.isnan(gold), -1, applies).astype("int8")
        return list(map(numpy.ascontiguousarray, (numpy.nan_to_num(predicted), known, is_said)))

    def outcomes(self, block: Block) -> Iterator[list[tuple[str, str]]]:
        """Yield each document's (gold, predicted) labels. Either label of a pair may be empty."""
        _, gold, is_said = block
        for applies, said in zip((gold > 0).T, is_said.T, strict=True):
            found, missed, spurious = (
                [self.labels[at] for at in numpy.flatnonzero(rows).tolist()]
                for rows in (applies & said, applies & ~said, ~applies & said)
            )
            pairs = [(label, label) for label in found]
            if self._is_exclusive and missed and spurious:
                pairs.append((missed.pop(0), spurious.pop()))
            pairs += [(label, "") for label in missed]
            pairs += [("", label) for label in spurious]
            yield pairs

    def scores(self, blocks: Sequence[Block]) -> dict[str, Any]:
        """Return the scores under the keys of `Scorer.score_cats`."""
        per_label: dict[str, PRFScore] = {}
        areas: dict[str, float | None] = {}
        for name, label in zip(self.labels, self._rows(blocks), strict=True):
            tp, fp, fn = (int(documents.sum()) for documents in label.counts())
            if tp + fn or name in self._pipe.labels:
                per_label[name] = PRFScore(tp=tp, fp=fp, fn=fn)
                areas[name] = _area(label)
        table = {name: counts.to_dict() for name, counts in per_label.items()}
        occurring = [name for name, counts in per_label.items() if len(counts)]
        in_gold = [name for name, counts in per_label.items() if counts.tp + counts.fn]
        result: dict[str, Any] = {"score": None, "score_desc": None}
        for measure, value in sum(per_label.values(), PRFScore()).to_dict().items():
            result[f"micro_{measure}"] = value
        for measure in "prf":
            result[f"macro_{measure}"] = _mean([table[name][measure] for name in occurring])
        result["macro_auc"] = _mean([areas[name] or 0.0 for name in in_gold])
        if not self._is_exclusive:
            result.update(score=result["macro_auc"], score_desc=MACRO_AUC)
        elif positive := self._positive_label:
            result.update(score=table[positive]["f"], score_desc=f"F ({positive})")
        else:
            result.update(score=result["macro_f"], score_desc=MACRO_F)
        result.update(f_per_type=table, auc_per_type=areas)
        return {f"cats_{name}": value for name, value in result.items()}

    def means(
        self,
        scores: dict[str, Any],
        grouped: GroupedCounts,
        blocks: Sequence[Block],
        groups: numpy.ndarray,
    ) -> dict[str, Estimate]:
        """Return estimates of the macro scores and of `cats_score`, which may be one label's F."""
        drawn = grouped.draws().astype("float32")
        in_gold = (label for label in self._rows(blocks) if label.has.any())
        shifts = [_auc_shift(label, groups, drawn) for label in in_gold]
        shift = numpy.mean(shifts or [numpy.zeros(RESAMPLES)], axis=0)
        area = Estimate(0.0, shift, docs=len(groups))
        counts = (label.counts() for label in self._rows(blocks))
        estimates = {
            "cats_macro_f": _macro_f(counts, groups, grouped, only_gold=False),
            "cats_macro_auc": area.at(scores["cats_macro_auc"]),
        }
        described = scores["cats_score_desc"]
        names = {"macro F": "cats_macro_f", "macro AUC": "cats_macro_auc"}
        name = names.get(described, f"{TABLE}{SEPARATOR}{described[len('F (') : -1]}")
        if headline := estimates.get(name) or grouped.estimates().get(name):
            estimates["cats_score"] = headline
        return estimates

    def gold_macro_f(
        self, grouped: GroupedCounts, blocks: Sequence[Block], groups: numpy.ndarray
    ) -> Estimate:
        """Return the macro F over the gold labels, on the documents that have categories.

        Neither the model's kind nor its labels enter, so any two models can be compared by it.
        """
        is_annotated = numpy.concatenate([(gold >= 0).any(axis=0) for _, gold, _ in blocks])
        counts = (
            [documents & is_annotated for documents in label.counts()]
            for label in self._rows(blocks)
        )
        return _macro_f(counts, groups, grouped, only_gold=True)

    def of_slice(
        self, grouped: GroupedCounts, block: Block, groups: numpy.ndarray
    ) -> dict[str, Estimate]:
        """Return the estimates of some documents' micro F, macro F and `cats_score`."""
        if not (block[1] >= 0).any():
            return {}
        counts = [label.counts() for label in self._rows([block])]
        own = GroupedCounts(len(grouped.docs))
        own.docs = grouped.docs
        own.count_all("cats_micro_f", "fscore", groups, numpy.sum(counts, axis=0).T)
        if positive := self._positive_label:
            of_label = numpy.array(counts[self.labels.index(positive)], int)
            own.count_all("cats_score", "fscore", groups, of_label.T)
        estimates = own.estimates()
        estimates["cats_macro_f"] = _macro_f(counts, groups, grouped, only_gold=False)
        if not self._is_exclusive:
            estimates |= self.means(self.scores([block]), grouped, [block], groups)
        elif not positive:
            estimates["cats_score"] = estimates["cats_macro_f"]
        return estimates

    @property
    def _positive_label(self) -> str | None:
        is_binary = self._is_exclusive and len(self._pipe.labels) == 2
        return self._pipe.cfg.get("positive_label") if is_binary else None

    def _by_label(self, cats: list[dict[str, float]]) -> numpy.ndarray:
        """Return a row for each label and a column for each document. NaN is a missing value."""
        rows = [list(map(values.get, self.labels, repeat(numpy.nan))) for values in cats]
        return numpy.array(rows, "float32").reshape(len(cats), len(self.labels)).T

    def _rows(self, blocks: Sequence[Block]) -> Iterator[_Label]:
        for at in range(len(self.labels)):
            values, gold, is_said = (
                numpy.concatenate([[], *(block[array][at] for block in blocks)])
                for array in range(3)
            )
            lacks = gold <= 0 if self._is_exclusive else gold == 0
            yield _Label(values, gold > 0, lacks, is_said > 0)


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


def _is_top(values: numpy.ndarray) -> numpy.ndarray:
    """Mark each document's highest value, if it has any. Of equals, the first is marked."""
    is_top = numpy.zeros(values.shape, bool)
    if len(values):
        rows = numpy.nan_to_num(values, nan=-numpy.inf).argmax(axis=0)
        is_top[rows, numpy.arange(values.shape[1])] = True
    return is_top & ~numpy.isnan(values)


def _mean(values: list[float]) -> float:
    return sum(values) / max(len(values), 1)


def _area(label: _Label) -> float | None:
    """Return the label's ROC AUC, or None unless some documents have it and some lack it."""
    if not (label.has.any() and label.lacks.any()):
        return None
    area: Any = ROCAUCScore()
    area.golds = label.has[label.has | label.lacks].astype(float)
    area.cands = label.values[label.has | label.lacks]
    return float(area.score)


def _macro_f(
    labels: Iterable[list[numpy.ndarray]],
    groups: numpy.ndarray,
    grouped: GroupedCounts,
    only_gold: bool,
) -> Estimate:
    """Return the mean F of the labels that occur, or with `only_gold` of those in the gold.

    A resample lacks a third of the rarest labels, which shifts the mean. So each resample's value
    is made up of the groups' effects on the mean, which are found by leaving out one at a time.
    """
    # Entry g is without group g, and the last entry is of all groups.
    sums, numbers = numpy.zeros((2, size := len(grouped.docs) + 1))
    for counts in labels:
        by_group = (numpy.bincount(groups[documents], minlength=size) for documents in counts)
        tp, fp, fn = (one.sum() - one for one in by_group)
        occurs = tp + fn > 0 if only_gold else tp + fp + fn > 0
        sums += 2 * tp / (2 * tp + fp + fn).clip(1)
        numbers[occurs] += 1
    means = sums / numbers.clip(1)
    effects = means[-1] - means[:-1]
    effects -= effects[grouped.docs > 0].mean()
    resampled = (means[-1] + grouped.draws() @ effects).clip(0, 1)
    return Estimate(float(means[-1]), resampled, docs=len(groups))


def _auc_shift(label: _Label, groups: numpy.ndarray, drawn: numpy.ndarray) -> numpy.ndarray:
    """Return by how much each resample's AUC differs. To first order, this needs one ranking."""
    shift = numpy.zeros(RESAMPLES)
    if not label.lacks.any():
        return shift
    for mine, others, sign in ((label.has, label.lacks, 1), (label.lacks, label.has, -1)):
        beaten = _beaten(label.values[mine], label.values[others])
        sums = numpy.bincount(groups[mine], beaten - beaten.mean(), drawn.shape[1])
        sizes = numpy.bincount(groups[mine], minlength=drawn.shape[1])
        shift += sign * (drawn @ sums.astype("float32")) / (drawn @ sizes.astype("float32")).clip(1)
    return shift


def _beaten(values: numpy.ndarray, others: numpy.ndarray) -> numpy.ndarray:
    """Return the share of the others that each value is above. A tie counts half."""
    ranked = numpy.sort(others)
    return (ranked.searchsorted(values) + ranked.searchsorted(values, "right")) / (2 * len(ranked))
