"""The dev set, prepared once and divided between the ranks."""

import time
from collections.abc import Iterable, Mapping
from typing import Any

import srsly
from spacy.language import Language
from spacy.training import Example

from oarlock.collective.interface import Collective
from oarlock.corpus.settled import Settled
from oarlock.errors import InputError
from oarlock.pipelines.batches import batches_by_tokens, predict_batch
from oarlock.ranks.activity import Activity
from oarlock.scoring.scorers import Scoring
from oarlock.scoring.tally import Tally

BLOCK_TOKENS = 50_000
"""Documents are sorted into batches this many tokens at a time, so that no rank holds them all."""


class DevSet:
    """Batches do not depend on the number of ranks, so neither do the scores."""

    def __init__(
        self, nlp: Language, examples: Iterable[Example], group: Collective, unscored: Iterable[str]
    ) -> None:
        self._nlp = nlp
        self._group = group
        self._batches: list[list[tuple[int, Settled]]] = []
        self._loads = [0] * group.size
        block: list[tuple[int, Example]] = []
        tokens, all_parsed, any_parsed = 0, True, False
        for position, example in enumerate(examples):
            block.append((position, example))
            tokens += len(example)
            all_parsed &= example.y.has_annotation("DEP", require_complete=True)
            any_parsed |= example.y.has_annotation("DEP")
            if tokens > BLOCK_TOKENS:
                self._deal(block)
                block, tokens = [], 0
        self._deal(block)
        if not any(self._loads):
            raise InputError("The dev corpus gives no examples. Check its path and max_length.")
        self._scoring = Scoring(nlp, all_parsed or not any_parsed, unscored)

    def _deal(self, block: list[tuple[int, Example]]) -> None:
        for indices in batches_by_tokens([len(example) for _, example in block]):
            batch = [block[index] for index in indices]
            lightest = self._loads.index(min(self._loads))
            self._loads[lightest] += sum(len(example) for _, example in batch)
            if lightest == self._group.rank:
                self._batches.append([(at, Settled(eg.x, eg.y)) for at, eg in batch])

    def scores(self, activity: Activity) -> dict[str, Any]:
        """The same on every rank."""
        total = Tally()
        with activity.doing("predicting the dev set", len(self._batches), "batches"):
            for batch in self._batches:
                total.add(self._tally(batch))
                activity.tick()
        with activity.doing("scoring the dev set"):
            tallies, data = self._group.gather(total.to_bytes()), b""
            if tallies:
                for other in tallies[1:]:
                    total.add(Tally.from_bytes(other))
                data = srsly.msgpack_dumps(self._scoring.scores(total))
            return srsly.msgpack_loads(self._group.broadcast(data))

    def _tally(self, batch: list[tuple[int, Settled]]) -> Tally:
        positions, examples = zip(*batch, strict=True)
        began = time.perf_counter()
        docs = predict_batch(self._nlp, [example.x.copy() for example in examples])
        seconds = time.perf_counter() - began
        scored = [example.predicted_as(doc) for example, doc in zip(examples, docs, strict=True)]
        return self._scoring.tally(scored, positions, seconds)


def weighted_score(scores: Mapping[str, Any], weights: Mapping[str, float | None]) -> float:
    total = 0.0
    for name, weight in weights.items():
        if weight is not None and scores.get(name) is not None:
            if not isinstance(scores[name], int | float):
                raise InputError(
                    f"{name} is not a number. Set training.score_weights.{name} to null."
                )
            total += weight * scores[name]
    return total
