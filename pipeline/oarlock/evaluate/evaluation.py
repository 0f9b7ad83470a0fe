"""A model's scores on a corpus, with their uncertainty."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy
import orjson

from oarlock import log
from oarlock.evaluate.counts import SEPARATOR, Estimate, weighted
from oarlock.evaluate.mistakes import Mistakes
from oarlock.results import name_of_score

HEADLINES = (
    *("ents_f", "cats_score", "tag_acc", "pos_acc", "morph_acc", "lemma_acc", "dep_uas", "dep_las"),
    *("sents_f", "spans_sc_f", "nel_score"),
)
MACRO_F, MACRO_AUC = "macro F", "macro AUC"
MOST_ROWS = 300
"""The most scores that a Markdown table lists."""


@dataclass(frozen=True)
class Evaluation:
    """Everything that scoring one model on one corpus has found."""

    docs: int
    scores: dict[str, Any]
    weights: dict[str, float]
    """The model's `score_weights`, without those that are zero."""
    estimates: dict[str, Estimate]
    about: dict[str, Any] = field(default_factory=dict)
    mistakes: Mistakes = field(default_factory=Mistakes)
    mistake_counts: numpy.ndarray | None = None
    gold_macro_f: Estimate | None = None
    """A classifier's macro F over the labels of the gold, by which any two can be compared."""
    slices: dict[str, dict[str, "Evaluation"]] = field(default_factory=dict)
    """For each column and value, the scores of its documents alone. The worst come first."""

    @property
    def rank(self) -> float:
        """The weighted score, or infinity if the documents give none."""
        own = weighted(self.estimates, self.weights or dict.fromkeys(self.headlines, 1))
        return own.value if own else math.inf

    @property
    def cats_measure(self) -> str | None:
        """What `cats_score` is for this model, such as "macro F"."""
        return self.scores.get("cats_score_desc")

    @property
    def headlines(self) -> dict[str, Estimate]:
        """The scores to show first: those that the config weighs, and each component's main one."""
        names = dict.fromkeys([*self.weights, *HEADLINES])
        shown = {name: self.estimates[name] for name in names if name in self.estimates}
        # What is predicted for tokens or spans of them can be no better than the tokens are.
        if "token_f" in self.estimates and any(not name.startswith("cats_") for name in shown):
            shown["token_f"] = self.estimates["token_f"]
        return shown

    @property
    def tables(self) -> dict[str, dict[str, Estimate]]:
        """Each label's F, under the name of spaCy's table for it."""
        tables: dict[str, dict[str, Estimate]] = {}
        for name, estimate in self.estimates.items():
            table, separator, label = name.partition(SEPARATOR)
            if separator:
                tables.setdefault(table, {})[label] = estimate
        return tables

    def intervals(self) -> dict[str, Any]:
        """Return the 95% interval of each score, under spaCy's keys."""
        return self._nested(lambda estimate: list(estimate.interval))

    def counts(self) -> dict[str, Any]:
        """Return the true and false positives and the false negatives behind each score."""
        return self._nested(_named_counts)

    def slice_scores(self) -> dict[str, Any]:
        """Return for each column and value its `documents`, its scores and their `intervals`."""
        return {
            column: {
                value: {"documents": one.docs, **one.scores, "intervals": one.intervals()}
                for value, one in slices.items()
            }
            for column, slices in self.slices.items()
        }

    def metrics(self) -> dict[str, Any]:
        """Return the content of `metrics.json`: spaCy's scores, `intervals` and `counts`."""
        ours = {"intervals": self.intervals(), "counts": self.counts()}
        if self.slices:
            ours["slices"] = self.slice_scores()
        options = orjson.OPT_NON_STR_KEYS | orjson.OPT_SERIALIZE_NUMPY
        return orjson.loads(orjson.dumps(self.scores | ours, default=str, option=options))

    def _nested(self, fact: Any) -> dict[str, Any]:
        facts = {}
        for name, estimate in self.estimates.items():
            if SEPARATOR not in name:
                facts[name] = fact(estimate)
        for table, labels in self.tables.items():
            facts[table] = {label: fact(estimate) for label, estimate in labels.items()}
        return {name: value for name, value in facts.items() if value}


def on_equal_terms(*evaluations: Evaluation) -> list[Evaluation]:
    """Return evaluations of the same documents, with each score measured alike for all the models.

    Macro F is taken over the gold's labels. Where the models' `cats_score` is not one measure, as
    for a single-label and a multi-label classifier, it becomes that macro F.
    """
    measures = {one.cats_measure for one in evaluations if one.gold_macro_f}
    names = ["cats_macro_f"]
    if len(measures) > 1 or measures == {MACRO_F}:
        names.append("cats_score")
    return [_with_gold_macro_f(one, names) for one in evaluations]


def _with_gold_macro_f(evaluation: Evaluation, names: list[str]) -> Evaluation:
    if not (macro_f := evaluation.gold_macro_f):
        return evaluation
    scores = evaluation.scores | dict.fromkeys(names, macro_f.value)
    if "cats_score" in names:
        scores["cats_score_desc"] = MACRO_F
    slices = {
        column: {value: _with_gold_macro_f(one, names) for value, one in own.items()}
        for column, own in evaluation.slices.items()
    }
    estimates = evaluation.estimates | dict.fromkeys(names, macro_f)
    return replace(evaluation, scores=scores, estimates=estimates, slices=slices)


def measure_of(weights: Mapping[str, float], scores: Mapping[str, Any]) -> str:
    """Say what a weighted score is made of. `scores` may have spaCy's `cats_score_desc`."""
    described = scores.get("cats_score_desc")
    names = [described if name == "cats_score" and described else name for name in weights]
    return names[0] if len(names) == 1 else f"weighted {', '.join(names)}"


def _named_counts(estimate: Estimate) -> dict[str, int] | None:
    if estimate.counts is None:
        return None
    return dict(zip(("tp", "fp", "fn"), estimate.counts, strict=True))


def headlines(metrics: dict[str, Any]) -> dict[str, float]:
    """Return each component's main score, from the content of a `metrics.json`."""
    return {name: metrics[name] for name in HEADLINES if name in metrics.get("intervals", ())}


def markdown_table(scores: dict[str, Any], intervals: dict[str, Any]) -> str:
    """Return a table of the overall scores and then each label's F, in percent."""
    overall, labels = [], []
    for name, interval in intervals.items():
        if isinstance(interval, dict):
            for label, ends in interval.items():
                labels.append((f"{name}: {label}", scores[name][label]["f"], ends))
        elif name == "token_f" or not name.startswith("token_"):
            named = name_of_score(name, scores.get("cats_score_desc"))
            overall.append((named, scores[name], interval))
    rows = [
        f"| {log.markdown(name)} | {100 * value:.2f} | {100 * low:.2f} to {100 * high:.2f} |"
        for name, value, (low, high) in [*overall, *labels][:MOST_ROWS]
    ]
    return "\n".join(["| Score | Value | 95% interval |", "|---|---|---|", *rows])
