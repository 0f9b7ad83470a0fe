"""One rank's copy of the model, and the step that keeps all copies the same."""

from collections import Counter
from collections.abc import Callable, Iterable, Sized
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial
from itertools import islice
from typing import Any

from spacy.language import Language
from spacy.training import Example

from oarlock.accel import Target, TrainingParts
from oarlock.collective.interface import Collective
from oarlock.model.config import has_custom_components, training_settings
from oarlock.model.device import Device
from oarlock.patches import corrections
from oarlock.patches.clipping import Clipping
from oarlock.patches.hiding import HeldOutVectors, RareWords
from oarlock.patches.tensors import named_tensors, trained_pipes
from oarlock.predict.predictor import Predictor
from oarlock.runtime.rank import Activity
from oarlock.train.rank import probes
from oarlock.train.rank.assignment import Assignment
from oarlock.train.rank.custom_state import custom_states
from oarlock.train.rank.data import (
    LeftOut,
    MicroBatch,
    MicroBatcher,
    batches,
    deal,
    seed_python,
    sub_batches_of,
)
from oarlock.train.rank.examples import Examples, TableExamples
from oarlock.train.rank.gradients import Gradients

STREAM_SAMPLE = 100
"""As in spaCy, initialisation sees this many examples of a corpus that may never end."""


class Replica:
    """One rank's copy of the pipeline, with its optimizer and its stream of batches."""

    def __init__(
        self,
        nlp: Language,
        examples: Examples,
        work: Assignment,
        device: Device,
        collective: Collective,
        labelled: Callable[[Language], Iterable[Example]],
    ) -> None:
        """Correct and accelerate `nlp`, which has been initialised on the `labelled` examples."""
        self.nlp = nlp
        self.examples = examples
        self.device = device
        self.settings = settings = training_settings(nlp)
        self.optimizer = settings["optimizer"]
        frozen = settings["frozen_components"]
        epochs = settings["max_epochs"]
        self.parsers = corrections.parsers_of(nlp, frozen)
        endless = epochs < 0 and "train" not in work.corpora
        corrections.add_labels(
            nlp, self.parsers, islice(labelled(nlp), STREAM_SAMPLE if endless else None)
        )
        self.pipes = trained_pipes(nlp, frozen)
        self.tensors = named_tensors(self.pipes)
        self.custom_states = custom_states(nlp, frozen)

        is_custom = has_custom_components(nlp.config)
        scan = partial(examples.scan, nlp) if isinstance(examples, TableExamples) else None
        has_custom_code = is_custom or bool(settings["before_update"])
        parts = TrainingParts(
            self.pipes, self.tensors, self.optimizer, dict(self.parsers), scan, has_custom_code
        )
        size = sum(tensor.weights.nbytes for tensor in self.tensors.values())
        self.is_too_large_to_copy = parts.is_too_large_to_copy = size > device.most_copied_bytes
        self._target = Target(nlp, parts)
        self.updater = corrections.Updater(
            nlp, frozen, settings["annotating_components"], parts.updates
        )
        self.predictor = Predictor(self._target, device)
        self.predictor.accelerate(work.options, self._probe, collective.allgather)
        self._arrays = None
        if parts.array_updater and isinstance(examples, TableExamples):
            examples.use_arrays(nlp, parts.array_updater)
            self._arrays = examples.arrays
        self.detached = parts.detached
        self.saved_later = parts.saved_later
        self._stepper = parts.stepper
        for parser in parts.parsers.values():
            corrections.correct_parser(parser)

        self._hiding: Callable[[], AbstractContextManager[None]] = nullcontext
        self.losses: Counter[str] = Counter()
        """The losses of this rank's shares since they were last gathered."""
        self.left_out = LeftOut(nlp.config.interpolate()["training"]["batcher"])
        epoch = partial(examples.epoch, nlp, shuffle=epochs >= 0)
        self.batches = batches(epoch, settings["batcher"], epochs, work.seed, self.left_out)
        self._passed = 0
        self._shares = work.shares
        self._seed = work.seed
        self._forgets_words = corrections.is_builtin(nlp)
        # With several shares, custom components have been shown to add up.
        adds_up = work.shares > 1 or not is_custom
        merges = device.prefers_large_batches or parts.merges_sub_batches
        self._micro_batcher = MicroBatcher(device.update_tokens if merges and adds_up else None)
        self._running: MicroBatch | None = None

    def join(self, collective: Collective) -> None:
        """Set up the summing of gradients.

        All ranks call this together, before their first step. An evaluator never does.
        """
        self.gradients = Gradients(self.tensors, self.parsers, collective, self._shares)
        if self._stepper:
            self._stepper.start(collective)
            # A lone share is its own sum, and is cleared faster than it would be moved.
            self.gradients.drain = self._stepper.drain if self._shares > 1 else None

    def hide_rare_words(
        self, texts: Iterable[str], strength: float, held_out: HeldOutVectors | None
    ) -> None:
        """Have the updates hide the words that are rare in these texts."""
        rare = RareWords(self.nlp, texts, strength, held_out)
        rare.take_over(pipe.model for pipe in self.pipes.values())
        self._hiding = rare.hiding

    def before_update(self, step: int, epoch: int) -> None:
        """Call the config's `before_update`, if it has one, with the same seeds on all ranks."""
        if callback := self.settings["before_update"]:
            seed_python(self._seed, "before update", step)
            self.device.seed(self._seed, step, 0)
            callback(self.nlp, {"step": step, "epoch": epoch})

    def skip_to(self, step: int, activity: Activity) -> None:
        """Pass over the steps before this one without taking them."""
        with activity.doing("going to the checkpoint's place", step - self._passed, "steps"):
            for epoch, _ in islice(self.batches, step - self._passed):
                # The callback may have switched something on for good at an earlier step.
                self.before_update(self._passed, epoch)
                self.optimizer.step_schedules()
                self._passed += 1
                activity.tick()

    def backprop(
        self, batch: list[Sized], step: int, drop: float, tick: Callable[[], None]
    ) -> None:
        """Compute the gradients of this rank's shares of a batch."""
        sub_batches = sub_batches_of(batch, self.settings["accumulate_gradient"])
        dealt = deal(sub_batches, self._shares)

        def update(part: MicroBatch, losses: Counter[str]) -> None:
            self._running = part
            with self._hiding():
                losses.update(self.update(part, drop, (self._seed, step, part.number)))
            tick()

        for share in self.gradients.shares:
            while not self._fits(share, step, update, dealt[share], sub_batches):
                self.device.free_memory()
                assert self._running
                self._micro_batcher.shrink(self._running)
        self._micro_batcher.note_step()

    def update(self, part: MicroBatch, drop: float, draw: tuple[int, ...]) -> dict[str, float]:
        """Add a micro-batch's gradients and return its losses. It is arrays if it can be."""
        if self._arrays and (arrays := self._arrays.of(part.items)):
            return self._arrays.updater.update(arrays, drop, draw)
        # Words that are first met inside a memory zone are forgotten at its end.
        forget = self._forgets_words and any(map(self.examples.is_built_on_demand, part.items))
        with self.nlp.memory_zone() if forget else nullcontext():
            examples = [self.examples.example(self.nlp, item) for item in part.items]
            return self.updater.update(examples, drop, draw, part.weight)

    def optimize(self) -> None:
        """Update the weights with the summed gradients, and advance the schedules."""
        if self._stepper:
            self._stepper.step()
        else:
            optimizer = Clipping(self.optimizer)
            for pipe in self.pipes.values():
                pipe.finish_update(optimizer)
            for tensor in self.detached:
                if tensor.gradient() is not None:
                    tensor.keep_in(optimizer(tensor.key, tensor.weights, tensor.gradient())[0])
        self.optimizer.step_schedules()

    @cached_property
    def sample(self) -> list[Example]:
        """A few training examples, on which gradients are checked."""
        return probes.sample_of(self.examples.scan(self.nlp))

    def gradients_of(self, parts: list[list[Example]]) -> dict[str, Any]:
        """Return each tensor's gradient summed over the parts, and leave the model as it was."""
        return probes.gradients_of(parts, self.tensors, self.parsers.values(), self.updater)

    def _probe(self) -> dict[str, Any]:
        parsers = self.parsers.values()
        with probes.shaken(self.tensors), probes.comparable_parsers(self._target, parsers):
            by_tensor = self.gradients_of([self.sample])
            gradients = {f"the gradient of {name}": values for name, values in by_tensor.items()}
            return {**gradients, **self.predictor.probe([example.x for example in self.sample])}

    def _fits(self, share: int, step: int, update: Callable, mine: Any, sub_batches: Any) -> bool:
        """Backprop a share. Return False, with nothing kept, if the device runs out of memory."""
        self.device.seed(self._seed, step, share + 1)
        losses: Counter[str] = Counter()
        parts = self._micro_batcher.parts(mine, sub_batches)
        try:
            self.gradients.collect(share, [partial(update, part, losses) for part in parts])
        except Exception as error:
            if not self.device.is_out_of_memory(error):
                raise
            return False
        self.losses.update(losses)
        return True
