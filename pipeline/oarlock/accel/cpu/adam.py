"""Thinc's Adam in one pass. Ranks on one host share the weights, and each steps a part of them."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy
from thinc.api import NumpyOps, Optimizer

from oarlock.accel import Accelerator, Target, Training
from oarlock.accel.cpu.kernels import FLOAT, INTEGER, Array, kernel, reads, writes
from oarlock.collective.interface import Collective, portion

_OPS = NumpyOps()
_CACHED = 2048
"""Floats that are summed and zeroed while they are in the cache."""


@dataclass(frozen=True)
class _Place:
    tensor: Any
    weights: numpy.ndarray
    moments: dict[str, numpy.ndarray]
    """Flat, under their names in the optimizer."""
    mine: slice


class FusedAdam:
    def __init__(self, optimizer: Any, tensors: list[Any]) -> None:
        self.drain: Any = None
        """Sums the shares' gradients where they lie, if the ranks have memory in common."""
        self._optimizer = optimizer
        self._tensors = tensors
        self._places: list[_Place] = []
        self._sharing: Collective | None = None

    def start(self, collective: Collective) -> None:
        """Move the weights, which are equal on all ranks, into one array beside their moments."""
        names = ["mom1", "mom2", *["averages"] * (self._optimizer.averages is not None)]
        starts = [0, *accumulate(tensor.weights.size for tensor in self._tensors)]
        if (memory := collective.common(starts[-1] * (1 + len(names)))) is None:
            memory, rank, ranks = numpy.zeros(starts[-1] * (1 + len(names)), "float32"), 0, 1
        else:
            self._sharing, self.drain = collective, drain
            rank, ranks = collective.rank, collective.size
        part = portion(starts[-1], rank, ranks)
        for tensor, start in zip(self._tensors, starts, strict=False):
            size = tensor.weights.size
            weights, *moments = memory.reshape(1 + len(names), -1)[:, start : start + size]
            if rank == 0:
                weights[:] = tensor.weights.ravel()
            tensor.keep_in(weights.reshape(tensor.weights.shape))
            mine = slice(*(min(max(at - start, 0), size) for at in (part.start, part.stop)))
            named = dict(zip(names, moments, strict=True))
            self._places.append(_Place(tensor, weights, named, mine))
        collective.barrier()

    def step(self) -> None:
        for place in self._places:
            if (gradient := place.tensor.gradient()) is not None and len(gradient):
                self._optimizer.nr_update[place.tensor.key] += 1
                self._adopt_moments(place)
                if place.mine.start < place.mine.stop:
                    self._update(place, gradient.ravel())
        if self._sharing:
            self._sharing.barrier()

    def _adopt_moments(self, place: _Place) -> None:
        """The optimizer has none before the first update, and after a resume has its own."""
        for name, ours in place.moments.items():
            table, key = getattr(self._optimizer, name), place.tensor.key
            if key in table and numpy.may_share_memory(table[key], ours):
                continue
            if key in table:
                ours[place.mine] = table[key].ravel()[place.mine]
            table[key] = ours.reshape(place.tensor.weights.shape) if name == "averages" else ours

    def _update(self, place: _Place, gradient: numpy.ndarray) -> None:
        settings, count = self._optimizer, self._optimizer.nr_update[place.tensor.key]
        b1, b2, limit = settings.b1, settings.b2, settings.grad_clip
        norm = numpy.linalg.norm(gradient) if limit else 0
        clipping = limit / norm if limit and norm >= limit else 1
        rate = settings.learn_rate * (1.0 - b2**count) ** 0.5 / (1.0 - b1**count)
        decay = settings.learn_rate * settings.L2
        arrays: list[Any] = [gradient, place.weights, *place.moments.values()]
        gradient, weights, mom1, mom2, *averages = (array[place.mine] for array in arrays)
        adam(gradient, weights, mom1, mom2, clipping, b1, b2, settings.eps, rate, decay)
        for average in averages:
            _OPS.update_averages(average, weights, count)


def _trainings(target: Target) -> list[Training]:
    """The target's, if its optimizer is plain Adam and all its weights are Thinc's, used once."""
    if (training := target.training) is None or training.has_custom_code:
        return []
    optimizer = training.optimizer
    nodes = [node for pipe in training.pipes.values() for node in pipe.model.walk()]
    owners = [node.id for node in nodes if node.param_names]
    fits = (
        type(optimizer) is Optimizer
        and not optimizer.use_radam
        and min(optimizer.b1, optimizer.b2) > 0
        and (optimizer.L2_is_weight_decay or not optimizer.L2)
        and not any(node.shims for node in nodes)
        and len(set(owners)) == len(owners)
    )
    return [training] * fits


def _take_over(_: Target, training: Training) -> None:
    training.stepper = FusedAdam(training.optimizer, list(training.tensors.values()))


ADAM = Accelerator("Adam", _trainings, _take_over, on_gpus=False)


@kernel(reads(1), *[writes(1)] * 3, *[FLOAT] * 6, exact=True)
def adam(
    gradient: Array,
    weights: Array,
    mom1: Array,
    mom2: Array,
    clipping: float,
    b1: float,
    b2: float,
    eps: float,
    rate: float,
    decay: float,
) -> None:
    """Rounds where Thinc's does."""
    rest1, rest2 = numpy.float32(1) - b1, numpy.float32(1) - b2
    for at in range(len(weights)):
        value = gradient[at] * clipping
        mean = mom1[at] * b1 + value * rest1
        square = mom2[at] * b2 + rest2 * (value * value)
        moved = weights[at] - mean / (numpy.sqrt(square) + eps) * rate
        mom1[at], mom2[at], weights[at] = mean, square, moved - moved * decay


@kernel(writes(2), INTEGER, INTEGER, exact=True)
def drain(table: Array, start: int, stop: int) -> None:
    """In these columns, sums the rows in order into the last, and leaves the others at zero."""
    for first in range(start, stop, _CACHED):
        last = min(first + _CACHED, stop)
        total = table[-1, first:last]
        for row in range(len(table) - 1):
            values = table[row, first:last]
            for at in range(len(total)):
                total[at] = total[at] + values[at] if row else values[at]
            for at in range(len(total)):
                values[at] = 0
