"""spaCy's own scorers, made to give counts that add up over shards.

Every precision, recall and F in spaCy comes from a `PRFScore`. While a shard is scored, that
class is swapped for one whose results carry their counts.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import spacy.scorer
from spacy.scorer import PRFScore
from spacy.training import Example

from oarlock.scoring.tally import Counts, Tree

_lock = threading.Lock()


class _Counting(PRFScore):
    def __len__(self) -> int:
        return 1  # Whether anything was counted is decided for the whole, in `resolve`.

    @property
    def precision(self) -> Any:
        return ["precision", self.tp, self.fp, self.fn]

    @property
    def recall(self) -> Any:
        return ["recall", self.tp, self.fp, self.fn]

    @property
    def fscore(self) -> Any:
        return ["fscore", self.tp, self.fp, self.fn]


def counted(score: Callable[[Sequence[Example]], Any], examples: Sequence[Example]) -> Tree:
    with _lock:
        spacy.scorer.PRFScore = _Counting  # type: ignore[misc]
        try:
            return dict(score(examples))
        finally:
            spacy.scorer.PRFScore = PRFScore  # type: ignore[misc]


def resolve(tree: Tree) -> dict[str, Any]:
    """The scores. As in spaCy, one for which nothing was counted is None."""
    return {key: _value(node) if _is_filled(node) else None for key, node in tree.items()}


def _is_filled(node: Tree | Counts) -> bool:
    return any(map(_is_filled, node.values())) if isinstance(node, dict) else any(node[1:])


def _value(node: Tree | Counts) -> Any:
    if isinstance(node, dict):
        return {key: _value(inner) for key, inner in node.items()}
    measure, tp, fp, fn = node
    return getattr(PRFScore(tp=tp, fp=fp, fn=fn), measure)
