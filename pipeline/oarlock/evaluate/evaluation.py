"""A model's scores on a corpus, with their uncertainty."""

from dataclasses import dataclass
from typing import Any

import numpy
import orjson

from oarlock import log
from oarlock.evaluate.counts import SEPARATOR, Estimate
from oarlock.evaluate.mistakes import Mistakes

HEADLINES = (
    *("ents_f", "cats_score", "tag_acc", "pos_acc", "morph_acc", "lemma_acc", "dep_uas", "dep_las"),
    *("sents_f", "spans_sc_f", "nel_score"),
)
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
    about: dict[str, Any]
    mistakes: Mistakes
    mistake_counts: numpy.ndarray | None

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

    def metrics(self) -> dict[str, Any]:
        """Return the content of `metrics.json`: spaCy's scores, `intervals` and `counts`."""
        ours = {"intervals": self.intervals(), "counts": self.counts()}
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
            overall.append((name, scores[name], interval))
    rows = [
        f"| {log.markdown(name)} | {100 * value:.2f} | {100 * low:.2f} to {100 * high:.2f} |"
        for name, value, (low, high) in [*overall, *labels][:MOST_ROWS]
    ]
    return "\n".join(["| Score | Value | 95% interval |", "|---|---|---|", *rows])
