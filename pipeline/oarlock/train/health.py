"""Checks that training is learning, and that it is the same training on every rank."""

import math

import orjson

from oarlock.collective.interface import Collective
from oarlock.errors import OarlockError
from oarlock.train.arrays import module_of
from oarlock.train.replica import Replica
from oarlock.train.state import State
from oarlock.train.tensors import checksums, component_of

FEWEST_STEPS = 20
"""Before this many, a component may well have learnt nothing yet."""
MOST_STEPS = 1000
"""A component gets an epoch to show that it learns, or this many steps if that is sooner."""
_KEPT = "The last good checkpoint is kept."


class Health:
    def __init__(self, replica: Replica, group: Collective) -> None:
        """To be made before a checkpoint is restored, while the weights are the initial ones."""
        self._replica = replica
        self._group = group
        self._initial = checksums(replica.tensors)
        self._judged = False

    def check_losses(self, step: int) -> None:
        for name, loss in self._replica.losses.items():
            if not math.isfinite(loss):
                raise OarlockError(
                    f"The loss of {name} is {loss} at step {step}. {_KEPT} "
                    "Lower the learning rate, or look for a bad value in the data or the code."
                )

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
                raise OarlockError(
                    f"The weights of {component_of(name)} are not finite at step {step}. {_KEPT} "
                    "Lower the learning rate, or look for a bad value in the data or the code."
                )
        if self._group.size > 1:
            mine = checksums(self._replica.tensors)
            everyone = [orjson.loads(data) for data in self._group.allgather(orjson.dumps(mine))]
            if apart := [name for name in mine if len({sums.get(name) for sums in everyone}) > 1]:
                raise OarlockError(
                    f"The ranks' weights of {', '.join(apart)} differ at step {step}. {_KEPT} "
                    "Custom code must change weights alike on all ranks; or use --ranks 1."
                )

    def check_learning(self, state: State, ending: bool) -> None:
        due = state.step >= FEWEST_STEPS and (state.epoch > 0 or ending or state.step >= MOST_STEPS)
        if self._judged or not due:
            return
        self._judged = True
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
