"""One rank's copy of the model, and the step that keeps all copies the same."""

from collections import Counter
from collections.abc import Callable, Iterable, Sized
from contextlib import nullcontext
from functools import partial
from typing import Any

from spacy.language import Language
from spacy.training import Example

from oarlock.collective.interface import Collective
from oarlock.train import parsers
from oarlock.train.examples import Examples
from oarlock.train.gradients import Gradients
from oarlock.train.plan import deal, pieces_of, seed_arrays
from oarlock.train.tensors import named_tensors, trained_pipes
from oarlock.train.update import Updater, is_builtin


class Replica:
    def __init__(
        self,
        nlp: Language,
        settings: dict[str, Any],
        examples: Examples,
        labelled: Iterable[Example],
        group: Collective,
        shares: int,
        seed: int,
    ) -> None:
        """`settings` is the resolved `[training]`. `labelled` shows parsers all their labels."""
        frozen = settings["frozen_components"]
        parsers.correct(nlp, frozen, labelled)
        self.nlp = nlp
        self.optimizer = settings["optimizer"]
        self.pipes = trained_pipes(nlp, frozen)
        self.parsers = parsers.parsers_of(nlp, frozen)
        self.tensors = named_tensors(self.pipes)
        self.gradients = Gradients(self.tensors, self.parsers, group, shares)
        self.updater = Updater(nlp, frozen, settings["annotating_components"])
        self.losses: Counter[str] = Counter()
        """Of this rank's shares, since they were last gathered."""
        self._examples = examples
        self._accumulate = settings["accumulate_gradient"]
        self._shares = shares
        self._seed = seed
        self._forgets_words = is_builtin(nlp)

    def backprop(
        self, batch: list[Sized], step: int, drop: float, tick: Callable[[], None]
    ) -> None:
        """Compute the gradients of this rank's shares of a batch."""
        pieces = pieces_of(batch, self._accumulate)
        dealt = deal(pieces, self._shares)
        for share in self.gradients.shares:
            seed_arrays(self._seed, step, share + 1)
            backprops: list[Callable[[], None]] = [
                partial(self._update, items, drop, (self._seed, step, number), len(piece), tick)
                for number, (items, piece) in enumerate(zip(dealt[share], pieces, strict=True))
                if items
            ]
            self.gradients.collect(share, backprops)

    def optimize(self) -> None:
        for pipe in self.pipes.values():
            pipe.finish_update(self.optimizer)
        self.optimizer.step_schedules()

    def _update(
        self,
        items: list[Sized],
        drop: float,
        draw: tuple[int, ...],
        among: int,
        tick: Callable[[], None],
    ) -> None:
        # Words that are first met inside a memory zone are forgotten at its end.
        forget = self._forgets_words and any(map(self._examples.is_built_on_demand, items))
        with self.nlp.memory_zone() if forget else nullcontext():
            examples = [self._examples.example(self.nlp, item) for item in items]
            self.losses.update(self.updater.update(examples, drop, draw, len(items) / among))
        tick()
