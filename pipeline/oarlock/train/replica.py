"""One rank's copy of the model, and the step that keeps all copies the same."""

from collections import Counter
from collections.abc import Callable, Iterable, Sized
from contextlib import nullcontext
from functools import partial
from typing import Any

from spacy.language import Language
from spacy.training import Example
from thinc.api import Optimizer

from oarlock import layers
from oarlock.cluster.roles import has_device
from oarlock.collective.interface import Collective
from oarlock.pipelines import devices
from oarlock.train import parsers
from oarlock.train.bags import Bag, bags_in
from oarlock.train.examples import Examples, TableExamples
from oarlock.train.fitting import Fitting, Part
from oarlock.train.gradients import Gradients
from oarlock.train.plan import deal, pieces_of, seed_arrays
from oarlock.train.recipe import has_custom_components
from oarlock.train.sharded import ShardedAdam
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
        # Custom code may change weights: once for each rank, and where we do not look.
        has_custom = has_custom_components(nlp.config)
        custom = has_custom or settings["before_update"]
        self.tensors = named_tensors(self.pipes)
        self.bags: list[Bag] = []
        if isinstance(examples, TableExamples) and not custom and _keeps_zeros(self.optimizer):
            self.bags += bags_in(self.pipes, lambda: examples.scan(nlp))
            by_key = {bag.key: bag for bag in self.bags}
            self.tensors = {name: by_key.get(t.key, t) for name, t in self.tensors.items()}
        layers.speed_up(nlp)
        self.updater = Updater(nlp, frozen, settings["annotating_components"])
        self.losses: Counter[str] = Counter()
        """Of this rank's shares, since they were last gathered."""
        self._examples = examples
        self._accumulate = settings["accumulate_gradient"]
        self._group = group
        self._shares = shares
        self._seed = seed
        self._forgets_words = is_builtin(nlp)
        # With several shares, custom components have been shown to add up.
        adds_up = shares > 1 or not has_custom
        self._fitting = Fitting(merge=has_device() and adds_up)
        self._running: Part | None = None
        self._may_share_weights = not (custom or has_device())
        self._adam: ShardedAdam | None = None

    def prepare_gradients(self) -> None:
        """For all ranks to call together. One that only evaluates needs no buffer."""
        self.gradients = Gradients(self.tensors, self.parsers, self._group, self._shares)
        if self._may_share_weights:
            tensors = list(self.tensors.values())
            self._adam = ShardedAdam.take_over(self.optimizer, self.pipes, tensors, self._group)
            self.gradients.read_only = self._adam is not None

    def backprop(
        self, batch: list[Sized], step: int, drop: float, tick: Callable[[], None]
    ) -> None:
        """Compute the gradients of this rank's shares of a batch."""
        pieces = pieces_of(batch, self._accumulate)
        dealt = deal(pieces, self._shares)
        for share in self.gradients.shares:
            while not self._fits(
                share, self._fitting.parts(dealt[share], pieces), step, drop, tick
            ):
                devices.free_cached_memory()
                assert self._running
                self._fitting.shrink(self._running)

    def optimize(self) -> None:
        if self._adam:
            self._adam.step()
        else:
            for pipe in self.pipes.values():
                pipe.finish_update(self.optimizer)
            for bag in self.bags:
                if bag.gradient() is not None:
                    bag.keep_in(self.optimizer(bag.key, bag.weights, bag.gradient())[0])
        self.optimizer.step_schedules()

    def _fits(
        self, share: int, parts: list[Part], step: int, drop: float, tick: Callable[[], None]
    ) -> bool:
        """Backprop a share. False, with nothing kept, if the GPU runs out of memory."""
        seed_arrays(self._seed, step, share + 1)
        losses: Counter[str] = Counter()
        try:
            self.gradients.collect(
                share, [partial(self._update, part, step, drop, losses, tick) for part in parts]
            )
        except Exception as error:
            if not (has_device() and devices.is_out_of_memory(error)):
                raise
            return False
        self.losses.update(losses)
        return True

    def _update(
        self, part: Part, step: int, drop: float, losses: Counter[str], tick: Callable[[], None]
    ) -> None:
        self._running = part
        # Words that are first met inside a memory zone are forgotten at its end.
        forget = self._forgets_words and any(map(self._examples.is_built_on_demand, part.items))
        with self.nlp.memory_zone() if forget else nullcontext():
            examples = [self._examples.example(self.nlp, item) for item in part.items]
            draw = self._seed, step, part.number
            losses.update(self.updater.update(examples, drop, draw, part.weight))
        tick()


def _keeps_zeros(optimizer: Any) -> bool:
    """Thinc's leaves a zero without a gradient alone. Its averages must have the layer's shape."""
    return type(optimizer) is Optimizer and optimizer.averages is None
