"""One rank's copy of the model, and the step that keeps all copies the same."""

from collections import Counter
from collections.abc import Callable, Iterable, Sized
from contextlib import nullcontext
from functools import partial
from typing import Any

from spacy.language import Language
from spacy.pipeline import EntityLinker, TextCategorizer
from spacy.training import Example
from thinc.api import Optimizer

from oarlock.accel.cpu import speed
from oarlock.accel.cpu.adam import ShardedAdam
from oarlock.accel.cpu.bag_of_words import BagOfWords, bags_in
from oarlock.collective.interface import Collective
from oarlock.compat import gradients, internals
from oarlock.model import device
from oarlock.model.recipe import has_custom_components
from oarlock.model.tensors import named_tensors, trained_pipes
from oarlock.runtime.workers import has_device
from oarlock.trainer.batches import Fitting, Part, deal, pieces_of, seed_arrays, seed_python
from oarlock.trainer.examples import Examples, TableExamples
from oarlock.trainer.gradients import Gradients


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
        gradients.correct(nlp, frozen, labelled)
        self.nlp = nlp
        self.optimizer = settings["optimizer"]
        self.pipes = trained_pipes(nlp, frozen)
        self.parsers = gradients.parsers_of(nlp, frozen)
        # Custom code may change weights: once for each rank, and where we do not look.
        has_custom = has_custom_components(nlp.config)
        custom = has_custom or settings["before_update"]
        self.tensors = named_tensors(self.pipes)
        self.bags: list[BagOfWords] = []
        if isinstance(examples, TableExamples) and not custom and _keeps_zeros(self.optimizer):
            self.bags += bags_in(self.pipes, lambda: examples.scan(nlp))
            by_key = {bag.key: bag for bag in self.bags}
            self.tensors = {name: by_key.get(t.key, t) for name, t in self.tensors.items()}
        speed.speed_up(nlp)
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
                device.free_cached_memory()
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
            if not (has_device() and device.is_out_of_memory(error)):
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


def is_builtin(nlp: Language) -> bool:
    """Whether all components are spaCy's own, which are known to leave their examples alone."""
    modules = (
        getattr(pipe, "__module__", None) or type(pipe).__module__ for _, pipe in nlp.pipeline
    )
    return all(module.startswith(("spacy.", "spacy_transformers.")) for module in modules)


class Updater:
    def __init__(self, nlp: Language, frozen: Iterable[str], annotating: Iterable[str]) -> None:
        self._nlp = nlp
        self._pipeline = list(nlp.pipeline)
        self._annotating = set(annotating)
        self._updated = {name for name, p in self._pipeline if hasattr(p, "update")} - set(frozen)
        self._copy = bool(self._annotating) or not is_builtin(nlp)
        for _, pipe in self._pipeline:
            if isinstance(pipe, EntityLinker):
                # It skips a batch without candidates, which must not depend on how that is split.
                pipe.batch_has_learnable_example = _has_entities  # type: ignore[method-assign]

    def update(
        self, examples: list[Example], drop: float, draw: tuple[int, ...], weight: float
    ) -> dict[str, float]:
        """Add the examples' gradients and return their losses.

        `draw` seeds Python's `random` alike in all shares, for the parser's cut size. `weight` is
        these examples' part of their batch, for the losses that are means.
        """
        if self._copy:
            examples = [Example(example.x.copy(), example.y) for example in examples]
        losses: dict[str, float] = {}
        pending = []
        for name, pipe in self._pipeline:
            if name in self._updated:
                seed_python(name, *draw)
                pipe.update(examples, drop=drop, sgd=None, losses=losses)  # type: ignore[attr-defined]
                if isinstance(pipe, TextCategorizer | EntityLinker):
                    losses[name] *= weight
                if listeners := getattr(pipe, "listeners", None):
                    pending.append(_Backprop(listeners[-1]))
            if name in self._annotating:
                docs = [example.x for example in examples]
                docs = internals.run_pipe(self._nlp, name, pipe, docs, self._nlp.batch_size)
                for example, doc in zip(examples, docs, strict=False):
                    example.predicted = doc
        for backprop in pending:
            backprop.finish()
        return {name: float(loss) for name, loss in losses.items()}


def _has_entities(examples: Iterable[Example]) -> bool:
    return any(example.predicted.ents for example in examples)


class _Backprop:
    """A shared layer learns only when its last listener calls back, which that may never do.

    The parser does not on a share with no gold, and the other listeners' gradients would be lost.
    """

    def __init__(self, listener: Any) -> None:
        self._outputs, self._backprop = internals.sent_to_listener(listener)
        self._called = False
        if self._backprop is not None:
            internals.set_listener_backprop(listener, self)

    def __call__(self, gradient: Any) -> Any:
        assert self._backprop
        self._called = True
        return self._backprop(gradient)

    def finish(self) -> None:
        if self._backprop is not None and not self._called:
            self._backprop([_zeros_like(output) for output in self._outputs])


def _zeros_like(output: Any) -> Any:
    if not hasattr(output, "model_output"):
        return output * 0
    # A transformer's output, of which listeners send back the last hidden state's gradient.
    zeros: Callable = type(output.model_output)
    hidden = {"last_hidden_state": output.tensors[0] * 0} if output.tensors else {}
    return type(output)(output.wordpieces, zeros(**hidden), output.align)
