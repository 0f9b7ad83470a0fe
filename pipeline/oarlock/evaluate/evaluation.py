"""A model's scores on a corpus, with their uncertainty."""

from dataclasses import dataclass
from typing import Any

import numpy

from oarlock.evaluate.counts import SEPARATOR, Estimate
from oarlock.evaluate.mistakes import Mistakes

HEADLINES = (
    *("ents_f", "cats_score", "tag_acc", "pos_acc", "morph_acc", "lemma_acc", "dep_uas", "dep_las"),
    *("sents_f", "spans_sc_f", "nel_score"),
)


@dataclass(frozen=True)
class Evaluation:
    docs: int
    scores: dict[str, Any]
    weights: dict[str, float]
    """Those of the model's `score_weights` that are not zero."""
    estimates: dict[str, Estimate]
    about: dict[str, Any]
    mistakes: Mistakes
    mistake_counts: numpy.ndarray | None

    @property
    def headlines(self) -> dict[str, Estimate]:
        names = dict.fromkeys([*self.weights, *HEADLINES])
        found = {name: self.estimates[name] for name in names if name in self.estimates}
        # What is predicted for tokens or spans of them can be no better than the tokens are.
        if "token_f" in self.estimates and any(not name.startswith("cats_") for name in found):
            found["token_f"] = self.estimates["token_f"]
        return found

    @property
    def tables(self) -> dict[str, dict[str, Estimate]]:
        """Each label's F, under the name of spaCy's table for it."""
        found: dict[str, dict[str, Estimate]] = {}
        for name, estimate in self.estimates.items():
            table, separator, label = name.partition(SEPARATOR)
            if separator:
                found.setdefault(table, {})[label] = estimate
        return found

    def intervals(self) -> dict[str, Any]:
        return self._nested(lambda estimate: list(estimate.interval))

    def counts(self) -> dict[str, Any]:
        return self._nested(
            lambda one: one.counts and dict(zip(("tp", "fp", "fn"), one.counts, strict=True))
        )

    def _nested(self, fact: Any) -> dict[str, Any]:
        found = {name: fact(one) for name, one in self.estimates.items() if SEPARATOR not in name}
        for table, labels in self.tables.items():
            found[table] = {label: fact(estimate) for label, estimate in labels.items()}
        return {name: value for name, value in found.items() if value}
