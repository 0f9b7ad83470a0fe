"""Thinc's Adam in one pass. Ranks on one host share the weights, and each steps a part of them."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy
from thinc.api import NumpyOps, Optimizer

from oarlock.accel import Accelerator, Target, TrainingParts
from oarlock.accel.shared.kernels import FLOAT, INTEGER, Array, kernel, reads, writes
from oarlock.collective.interface import Collective, portion
from oarlock.patches.clipping import LANES

_OPS = NumpyOps()
_CACHED = 16384
"""This many floats are summed at a time, so that their sums stay in the cache."""
ALIGNED = 64
"""Each tensor starts on a multiple of this many floats, as libraries expect of their own arrays."""


@dataclass(frozen=True)
class Place:
    """Where one tensor's weights and moments lie in the array that holds those of all tensors."""

    tensor: Any
    number: int
    start: int
    weights: Any
    """The weights are a flat view."""
    moments: dict[str, Any]
    """The moments have the names and the shapes that they have in the optimizer."""
    mine: slice
    """The part of the flat weights that this rank steps."""

    @cached_property
    def own_parts(self) -> list[Any]:
        """That part of the weights, and of each of the moments."""
        return [array.ravel()[self.mine] for array in (self.weights, *self.moments.values())]


class FusedAdam:
    """The steps of Thinc's Adam on the host, with one pass over each tensor."""

    def __init__(self, optimizer: Any, tensors: list[Any]) -> None:
        self.drain: Any = None
        """This kernel sums the shares' gradients where they lie, if the ranks share memory."""
        self._optimizer = optimizer
        self._tensors = tensors
        self._scalers = {tensor.scaler for tensor in tensors} - {None}
        self._names = ["mom1", "mom2"]
        if optimizer.averages is not None:
            self._names.append("averages")
        sizes = (tensor.weights.size for tensor in tensors)
        padded_sizes = (size + -size % ALIGNED for size in sizes)
        self._starts = [0, *accumulate(padded_sizes)]
        self._shape = 1 + len(self._names), self._starts[-1]
        self._places: list[Place] = []
        self._sharing: Collective | None = None

    def start(self, collective: Collective | None = None) -> None:
        """Move the weights, which are equal on all ranks, into one array beside their moments."""
        rows, size = self._shape
        length = rows * size + ALIGNED
        if collective is None or (memory := collective.common(length)) is None:
            memory = numpy.zeros(length, "float32")
            rank, ranks = 0, 1
        else:
            self._sharing = collective
            self.drain = drain
            rank, ranks = collective.rank, collective.size
        first_aligned = -memory.ctypes.data // 4 % ALIGNED
        table = memory[first_aligned : first_aligned + rows * size].reshape(self._shape)
        self._move_into(table, portion(size, rank, ranks), leads=rank == 0)
        if self._sharing:
            self._sharing.barrier()

    def step(self) -> None:
        """Update each tensor that has a gradient, unless that overflowed in mixed precision."""
        due, counts, means = [], self._optimizer.nr_update, self._optimizer.mom1
        for place in self._places:
            tensor, key = place.tensor, place.tensor.key
            gradient = tensor.gradient()
            if gradient is None or not len(gradient):
                continue
            if tensor.scaler and tensor.scaler.found_inf:
                continue
            counts[key] = count = counts[key] + 1
            if means.get(key) is not place.moments["mom1"]:
                self._adopt_moments(place)
            due.append((place, gradient, count))
        self._update(due)
        for scaler in self._scalers:
            scaler.update()
        if self._sharing:
            self._sharing.barrier()

    def _move_into(self, table: Any, part: range, leads: bool) -> None:
        """Keep the weights in the first row of `table`, and their moments in the others.

        `part` is the columns that this rank steps. Only the rank that `leads` copies the values in.
        """
        for number, (tensor, start) in enumerate(zip(self._tensors, self._starts, strict=False)):
            size, shape = tensor.weights.size, tensor.weights.shape
            weights, *moments = table[:, start : start + size]
            if leads:
                weights[:] = tensor.weights.ravel()
            tensor.keep_in(weights.reshape(shape))
            first = min(max(part.start - start, 0), size)
            last = min(max(part.stop - start, 0), size)
            mine = slice(first, last)
            named = dict(zip(self._names, moments, strict=True))
            if "averages" in named:
                named["averages"] = named["averages"].reshape(shape)
            self._places.append(Place(tensor, number, start, weights, named, mine))

    def _adopt_moments(self, place: Place) -> None:
        """Make the optimizer hold this place's moments, with any values that it had.

        It has no moments before the first update, and has its own after a resume.
        """
        for name, ours in place.moments.items():
            table = getattr(self._optimizer, name)
            key = place.tensor.key
            if table.setdefault(key, ours) is not ours:
                ours.ravel()[place.mine] = table[key].ravel()[place.mine]
                table[key] = ours

    def _update(self, due: list[tuple[Place, Any, int]]) -> None:
        settings = self._optimizer
        b1, b2, limit = settings.b1, settings.b2, settings.grad_clip
        decay = settings.learn_rate * settings.L2
        for place, gradient, count in due:
            if place.mine.start == place.mine.stop:
                continue
            weights, mom1, mom2, *averages = place.own_parts
            numbers = limit or 0.0, b1, b2, settings.eps, rate_at(settings, count), decay
            adam(gradient.ravel(), place.mine.start, weights, mom1, mom2, *numbers)
            for average in averages:
                _OPS.update_averages(average, weights, count)


def rate_at(optimizer: Any, count: int) -> float:
    """Return the learning rate of a tensor's update number `count`, with Adam's correction."""
    return optimizer.learn_rate * (1.0 - optimizer.b2**count) ** 0.5 / (1.0 - optimizer.b1**count)


def is_plain_adam(training: TrainingParts) -> bool:
    """Say whether the optimizer is Thinc's plain Adam, and alone steps each weight, once."""
    optimizer = training.optimizer
    nodes = [node for pipe in training.pipes.values() for node in pipe.model.walk()]
    owners = [node.id for node in nodes if node.param_names or node.shims]
    return (
        not training.has_custom_code
        and type(optimizer) is Optimizer
        and not optimizer.use_radam
        and min(optimizer.b1, optimizer.b2) > 0
        and (optimizer.L2_is_weight_decay or not optimizer.L2)
        and len(set(owners)) == len(owners)
    )


def _trainings(target: Target) -> list[TrainingParts]:
    """Return the target's training if it uses plain Adam, and all its tensors are on the host."""
    training = target.training
    if not (training and is_plain_adam(training)):
        return []
    if all(isinstance(tensor.weights, numpy.ndarray) for tensor in training.tensors.values()):
        return [training]
    return []


def _take_over(_: Target, training: TrainingParts) -> None:
    training.stepper = FusedAdam(training.optimizer, list(training.tensors.values()))


ADAM = Accelerator("Adam", _trainings, _take_over)


@kernel(reads(1), exact=True)
def norm(values: Array) -> float:
    """Return what `patches.clipping.norm` does, to the last bit."""
    sums = numpy.zeros(LANES, numpy.float32)
    for first in range(0, len(values), LANES):
        some = values[first : first + LANES]
        for lane in range(len(some)):
            sums[lane] += some[lane] * some[lane]
    total = 0.0
    for lane in range(LANES):
        total += sums[lane]
    return numpy.sqrt(total)


@kernel(reads(1), INTEGER, *[writes(1)] * 3, *[FLOAT] * 6, exact=True)
def adam(
    whole_gradient: Array,
    first: int,
    weights: Array,
    mom1: Array,
    mom2: Array,
    limit: float,
    b1: float,
    b2: float,
    eps: float,
    rate: float,
    decay: float,
) -> None:
    """Step a tensor's weights from `first` on, in place, and round wherever Thinc's Adam does.

    The whole gradient is first clipped to a norm of `limit`, unless that is 0.
    """
    length = numpy.float32(norm(whole_gradient) if limit else 0)
    clipping = limit / length if limit and length >= limit else numpy.float32(1)
    gradient = whole_gradient[first:]
    rest1, rest2 = numpy.float32(1) - b1, numpy.float32(1) - b2
    for at in range(len(weights)):
        value = gradient[at] * clipping
        mean = mom1[at] * b1 + value * rest1
        square = mom2[at] * b2 + rest2 * (value * value)
        moved = weights[at] - mean / (numpy.sqrt(square) + eps) * rate
        # The mean of a rare word's row would decay into denormals, which some processors crawl on.
        mean = numpy.float32(0) if abs(mean) < numpy.float32(1e-30) else mean
        mom1[at], mom2[at], weights[at] = mean, square, moved - moved * decay


@kernel(writes(2), INTEGER, INTEGER, exact=True)
def drain(table: Array, start: int, stop: int) -> None:
    """Sum these columns of two or more rows, in order, into the last row, and zero the others.

    Memory is the limit, and it is fastest when several rows are read at once.
    """
    for first in range(start, stop, _CACHED):
        last = min(first + _CACHED, stop)
        total, one, two = table[-1, first:last], table[0, first:last], table[1, first:last]
        for at in range(len(total)):
            total[at], one[at], two[at] = one[at] + two[at], 0, 0
        for row in range(2, len(table) - 1):
            values = table[row, first:last]
            for at in range(len(total)):
                total[at], values[at] = total[at] + values[at], 0
