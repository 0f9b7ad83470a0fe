"""Checks that training is learning, and that it is the same training on every rank."""

import hashlib
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy
import orjson
from spacy.training import Example

from oarlock.collective.interface import Collective
from oarlock.compat import internals
from oarlock.compat.corrections import unseen_classes
from oarlock.errors import NotAdditive, OarlockError
from oarlock.model.device import beside, module_of, on_host
from oarlock.model.tensors import checksums, component_of, scalers_of
from oarlock.trainer.state import State
from oarlock.trainer.step import Replica

FEWEST_STEPS = 20
"""Before this many, a component may well have learnt nothing yet."""
MOST_STEPS = 1000
"""A component gets an epoch to show that it learns, or this many steps if that is sooner."""
PROBE_TOKENS = 500
_KEPT = "The last good checkpoint is kept."
_NOT_FINITE = f"{_KEPT} Lower the learning rate, or look for a bad value in the data or the code."


class Health:
    def __init__(self, replica: Replica, collective: Collective) -> None:
        """To be made before a checkpoint is restored, while the weights are the initial ones."""
        self._replica = replica
        self._collective = collective
        self._initial = checksums(replica.tensors)
        self._has_checked = False

    def check_losses(self, step: int) -> None:
        for name, loss in self._replica.losses.items():
            if not math.isfinite(loss):
                raise OarlockError(f"The loss of {name} is {loss} at step {step}. {_NOT_FINITE}")

    def note_gradients(self, state: State) -> None:
        if len(state.with_gradient) < len(self._initial):
            for name, tensor in self._replica.tensors.items():
                if component_of(name) not in state.with_gradient:
                    gradient = tensor.gradient()
                    if gradient is not None and gradient.any():
                        state.with_gradient.append(component_of(name))

    def check_weights(self, step: int) -> None:
        """Before anything is saved."""
        for name, tensor in self._replica.tensors.items():
            if not module_of(tensor.weights).isfinite(tensor.weights).all():
                cause = f"The weights of {component_of(name)} are not finite at step {step}."
                raise OarlockError(f"{cause} {_NOT_FINITE}")
        if self._collective.size > 1:
            mine = checksums(self._replica.tensors)
            everyone = [
                orjson.loads(data) for data in self._collective.allgather(orjson.dumps(mine))
            ]
            if apart := [name for name in mine if len({sums.get(name) for sums in everyone}) > 1]:
                raise OarlockError(
                    f"The ranks' weights of {', '.join(apart)} differ at step {step}. {_KEPT} "
                    "Custom code must change weights alike on all ranks; or use --ranks 1."
                )

    def check_learning(self, state: State, ending: bool) -> None:
        due = state.step >= FEWEST_STEPS and (state.epoch > 0 or ending or state.step >= MOST_STEPS)
        if self._has_checked or not due:
            return
        self._has_checked = True
        now = checksums(self._replica.tensors)
        # A shared layer is starved by its listeners, so they are named first.
        for name in reversed(self._initial):
            if name not in state.with_gradient:
                raise OarlockError(
                    f"{name} has had no gradient in {state.step} steps, so it cannot learn. "
                    f"{_KEPT} Check that the data annotates it, or that a component listens to it; "
                    "or add it to training.frozen_components."
                )
            if now[name] == self._initial[name]:
                raise OarlockError(
                    f"The weights of {name} have not moved in {state.step} steps. {_KEPT} "
                    "Check the optimizer's learning rate."
                )


def check_additive(replica: Replica) -> None:
    """Compare the gradient of a batch with the sum over its halves, on this rank alone."""
    examples = _sample(replica.examples.scan(replica.nlp))
    halves = [examples[: len(examples) // 2], examples[len(examples) // 2 :]]
    with _shaken(replica):
        whole, again = _gradient(replica, [examples]), _gradient(replica, [examples])
        split = _gradient(replica, halves)
    scalers = scalers_of(replica.tensors)
    for scaler in scalers:
        internals.set_overflowed(scaler, False)
    rounding = 5e-2 if scalers else 1e-3
    for name in reversed(whole):
        scale = float(numpy.linalg.norm(whole[name]))
        # Dropout that cannot be turned off shows as a difference between two whole batches.
        noise = float(numpy.linalg.norm(whole[name] - again[name]))
        difference = float(numpy.linalg.norm(whole[name] - split[name]))
        if difference > rounding * scale + 3 * noise + 1e-6:
            raise NotAdditive(
                f"The gradient of {component_of(name)} on a batch differs by "
                f"{difference / max(scale, 1e-12):.0%} from the sum over its halves, as for "
                "a mean loss or batch normalisation. Several ranks would change the recipe. "
                "Sum its loss over the examples, or use --ranks 1."
            )


@contextmanager
def _shaken(replica: Replica) -> Iterator[None]:
    """Output layers start at zero, which would hide every layer beneath them."""
    zeros = [tensor.weights for tensor in replica.tensors.values() if not tensor.weights.any()]
    noise = numpy.random.default_rng(0)
    for weights in zeros:
        weights[...] = beside(weights, noise.normal(0, 0.05, weights.shape).astype("float32"))
    try:
        yield
    finally:
        for weights in zeros:
            weights[...] = 0


def _gradient(replica: Replica, parts: list[list[Example]]) -> dict[str, numpy.ndarray]:
    """Leaves the model as it was."""
    found = {name: numpy.zeros(t.weights.shape, "float32") for name, t in replica.tensors.items()}
    for part in parts:
        unseen = {name: set(unseen_classes(parser)) for name, parser in replica.parsers.items()}
        replica.updater.update(part, 0.0, (0,), 1.0)
        for name, parser in replica.parsers.items():
            unseen_classes(parser).update(unseen[name])
        for name, tensor in replica.tensors.items():
            if (gradient := tensor.gradient()) is not None:
                found[name] += on_host(gradient)
                tensor.clear_gradient()
    return found


def start_alike(replica: Replica, collective: Collective) -> None:
    """Initialisation is seeded, but its rounding differs between kinds of processor."""
    if collective.size == 1:
        return
    shapes = str([(name, tensor.weights.shape) for name, tensor in replica.tensors.items()])
    labels = str([getattr(pipe, "labels", None) for pipe in replica.pipes.values()])
    if len(set(collective.allgather(hashlib.sha256((shapes + labels).encode()).digest()))) > 1:
        raise OarlockError(
            "The ranks have built different models from one config. Check that all workers have "
            "the same package versions, and that custom readers and components are repeatable."
        )
    for tensor in replica.tensors.values():
        weights = tensor.weights
        data = collective.broadcast(on_host(weights).tobytes() if collective.rank == 0 else b"")
        weights[...] = beside(weights, numpy.frombuffer(data, weights.dtype).reshape(weights.shape))


def _sample(examples: Iterable[Example]) -> list[Example]:
    sample: list[Example] = []
    for example in examples:
        sample.append(example)
        if len(sample) >= 4 and sum(map(len, sample)) > PROBE_TOKENS:
            break
    return sample
