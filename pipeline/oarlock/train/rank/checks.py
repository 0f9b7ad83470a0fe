"""Checks that training is learning, and that it is the same training on every rank."""

import hashlib
import math
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy
import orjson
from thinc.api import set_dropout_rate

from oarlock.collective.interface import Collective
from oarlock.errors import NotAdditive, OarlockError
from oarlock.model.device import beside, module_of, on_host, reduced
from oarlock.patches import internals
from oarlock.patches.tensors import Tensor, component_of, scalers_of
from oarlock.registry.state import TrainingState
from oarlock.train.rank.probes import shaken
from oarlock.train.rank.step import Replica

FEWEST_STEPS = 20
"""Before this many steps, a component may well have learnt nothing yet."""
MOST_STEPS = 1000
"""A component gets an epoch to show that it learns, or this many steps if that is sooner."""
_KEPT = "The last good checkpoint is kept."
_NOT_FINITE = f"{_KEPT} Lower the learning rate, or look for a bad value in the data or the code."


class Health:
    """The checks that stop a training which has diverged, is not learning or differs by rank."""

    def __init__(self, replica: Replica, collective: Collective) -> None:
        """Note the initial weights. This must come before a checkpoint is restored."""
        self._replica = replica
        self._collective = collective
        self._initial = checksums(replica.tensors)
        self._has_checked = False

    def check_losses(self, step: int) -> None:
        """Fail if a component's loss is not finite."""
        for name, loss in self._replica.losses.items():
            if not math.isfinite(loss):
                raise OarlockError(f"The loss of {name} is {loss} at step {step}. {_NOT_FINITE}")

    def note_gradients(self, state: TrainingState) -> None:
        """Add to `state.with_gradient` the components that have their first nonzero gradient."""
        if len(state.with_gradient) < len(self._initial):
            for name, tensor in self._replica.tensors.items():
                if component_of(name) not in state.with_gradient:
                    gradient = tensor.gradient()
                    if gradient is not None and gradient.any():
                        state.with_gradient.append(component_of(name))

    def check_weights(self, step: int) -> None:
        """Fail if weights are not finite or differ between ranks. Call this before any save."""
        tensors = self._replica.tensors
        finite = reduced(
            _weights(tensors), lambda weights: module_of(weights).isfinite(weights).all()
        )
        for name, is_finite in zip(tensors, finite, strict=True):
            if not is_finite:
                cause = f"The weights of {component_of(name)} are not finite at step {step}."
                raise OarlockError(f"{cause} {_NOT_FINITE}")
        if self._collective.size > 1:
            mine = checksums(self._replica.tensors)
            everyone = [
                orjson.loads(data) for data in self._collective.allgather(orjson.dumps(mine))
            ]
            apart = []
            for name in mine:
                if len({sums.get(name) for sums in everyone}) > 1:
                    apart.append(name)
            if apart:
                raise OarlockError(
                    f"The ranks' weights of {', '.join(apart)} differ at step {step}. {_KEPT} "
                    "Custom code must change weights alike on all ranks; or use --ranks 1."
                )

    def check_learning(self, state: TrainingState, ending: bool) -> None:
        """Fail if a component has had no gradient, or its weights have not moved.

        This is checked once, when the components have had enough steps to learn.
        """
        due = state.step >= FEWEST_STEPS and (state.epoch > 0 or ending or state.step >= MOST_STEPS)
        if self._has_checked or not due:
            return
        self._has_checked = True
        now = checksums(self._replica.tensors)
        # A shared layer is starved by its listeners, so they are named first.
        for name in reversed(self._initial):
            if getattr(self._replica.pipes[name], "frozen", False) is True:
                continue  # spacy-curated-transformers has this switch of its own.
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


def check_additive(replica: Replica, is_in_bf16: bool) -> None:
    """Compare the gradient of a batch with the sum over its halves, on this rank alone."""
    examples = replica.sample
    halves = [examples[: len(examples) // 2], examples[len(examples) // 2 :]]
    with shaken(replica.tensors):
        with _keeping_no_state(replica):
            whole = _host_gradients(replica, [examples])
        again = _host_gradients(replica, [examples])
        split = _host_gradients(replica, halves)
    scalers = scalers_of(replica.tensors)
    for scaler in scalers:
        internals.set_overflowed(scaler, False)
    rounding = 5e-2 if scalers or is_in_bf16 else 1e-3
    for name in reversed(replica.tensors):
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
def _keeping_no_state(replica: Replica) -> Iterator[None]:
    """Raise if the block's update changes what a custom component keeps outside its weights."""
    for pipe in replica.pipes.values():
        set_dropout_rate(pipe.model, 0.0)  # The update does that too.
    states = replica.custom_states
    before = {name: state.read() for name, state in states.items()}
    # What differs each time that it is saved, such as a date, says nothing.
    unsteady = {name: _differing(before[name], state.read()) for name, state in states.items()}
    yield
    for name, state in states.items():
        if _differing(before[name], state.read()) - unsteady[name]:
            raise NotAdditive(
                f"An update changes what {name} keeps outside its weights, such as counts or the "
                "running means of batch normalisation. Each of several ranks would see only its "
                "share. Use --ranks 1."
            )


def _differing(one: dict[str, bytes], other: dict[str, bytes]) -> set[str]:
    return {key for key in one | other if one.get(key) != other.get(key)}


def _host_gradients(replica: Replica, parts: list[Any]) -> dict[str, Any]:
    """Return each tensor's gradient on the host. It is 0.0 for a tensor that gets none."""
    gradients = replica.gradients_of(parts)
    return defaultdict(float, {name: on_host(values) for name, values in gradients.items()})


def start_alike(replica: Replica, collective: Collective) -> None:
    """Check that all ranks have built the same model, and give them rank 0's weights.

    Initialisation is seeded, but its rounding differs between kinds of processor.
    """
    if collective.size == 1:
        return
    shapes = str([(name, tensor.weights.shape) for name, tensor in replica.tensors.items()])
    labels = str([getattr(pipe, "labels", None) for pipe in replica.pipes.values()])
    if len(set(collective.allgather(hashlib.sha256((shapes + labels).encode()).digest()))) > 1:
        raise OarlockError(
            "The ranks have built different models from one config. Check that all workers have "
            "the same package versions, and that custom readers and components are repeatable."
        )
    own = [_checksum(on_host(weights)) for weights in _weights(replica.tensors)]
    everyone = zip(*map(orjson.loads, collective.allgather(orjson.dumps(own))), strict=True)
    for weights, sums in zip(_weights(replica.tensors), everyone, strict=True):
        if len(set(sums)) == 1:
            continue
        data = collective.broadcast(on_host(weights).tobytes() if collective.rank == 0 else b"")
        weights[...] = beside(weights, numpy.frombuffer(data, weights.dtype).reshape(weights.shape))


def checksums(tensors: dict[str, Tensor]) -> dict[str, int]:
    """Return a checksum of each component's weights, which stay on their device."""
    sums: dict[str, int] = {}
    for name, own in zip(tensors, reduced(_weights(tensors), _checksum), strict=True):
        component = component_of(name)
        sums[component] = zlib.crc32(int(own).to_bytes(8), sums.get(component, 0))
    return sums


def _checksum(weights: Any) -> Any:
    if isinstance(weights, numpy.ndarray):
        return zlib.crc32(numpy.ascontiguousarray(weights).data)
    return weights.ravel().view("uint32").sum(dtype="uint64")


def _weights(tensors: dict[str, Tensor]) -> Iterator[Any]:
    return (tensor.weights for tensor in tensors.values())
