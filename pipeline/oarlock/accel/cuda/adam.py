"""Thinc's Adam for all the tensors on a GPU, in four launches and with no wait for the device."""

from typing import Any

import numpy
from thinc.api import Adam, Linear

from oarlock.accel import Accelerator, Target, TrainingParts
from oarlock.accel.cuda.kernels import THREADS, launch
from oarlock.accel.shared.adam import FusedAdam, Place, is_plain_adam, rate_at
from oarlock.collective.interface import Collective

CHUNK = 16_384
_STEP = numpy.dtype([("gradient", "uint64"), ("rate", "float64"), ("averaging", "float64")])
"""This is the layout of `Step` in `kernels.cu`."""


class GpuAdam(FusedAdam):
    """The steps of Thinc's Adam on a GPU. Tensors that are on the host are stepped there."""

    def __init__(self, optimizer: Any, tensors: list[Any]) -> None:
        super().__init__(optimizer, [tensor for tensor in tensors if not _is_on_host(tensor)])
        # spaCy keeps a parser's output layer on the host, and also a bag of words.
        self._host = FusedAdam(optimizer, list(filter(_is_on_host, tensors)))

    def start(self, collective: Collective | None = None) -> None:
        """Move the weights into one array beside their moments, and cut them into chunks.

        Ranks share no memory here, so `collective` is not used.
        """
        import cupy

        self._host.start()
        self._buffer = cupy.zeros(self._shape, "float32")
        self._move_into(self._buffer, range(self._shape[1]), leads=True)
        # Each is a `Chunk` of `kernels.cu`.
        chunks = [
            (number, at, place.start + at, min(CHUNK, len(place.weights) - at))
            for number, place in enumerate(self._places)
            for at in range(0, len(place.weights), CHUNK)
        ]
        firsts = numpy.searchsorted([chunk[0] for chunk in chunks], range(len(self._places) + 1))
        self._chunks = cupy.array(chunks, "int64")
        self._firsts = cupy.array(firsts, "int64")

    def step(self) -> None:
        """Update the tensors on the host, and then those on the GPU."""
        self._host.step()
        super().step()

    def _update(self, due: list[tuple[Place, Any, int]]) -> None:
        import cupy

        settings = self._optimizer
        tensors = len(self._places)
        table = numpy.zeros(tensors, _STEP)
        for place, gradient, count in due:
            assert gradient.flags.c_contiguous
            averaging = 0.0
            if "averages" in place.moments:
                averaging = 1 - min((1 + count) / (10 + count), 0.9999)
            table[place.number] = gradient.data.ptr, rate_at(settings, count), averaging
        steps = cupy.asarray(table.view("uint64"))
        threads = len(self._chunks) * THREADS
        sums = cupy.empty((len(self._chunks), THREADS), "float32")
        launch("sum_squares", threads, self._chunks, steps, sums)
        clipping = cupy.empty(tensors, "float32")
        limit = float(settings.grad_clip)
        launch("find_clipping", tensors, sums.sum(axis=1), self._firsts, tensors, limit, clipping)
        rates = 1 - settings.b1, 1 - settings.b2, settings.eps, settings.learn_rate * settings.L2
        arrays = self._chunks, steps, clipping, self._buffer
        launch("adam", threads, *arrays, self._shape[1], *map(float, rates))


def _is_on_host(tensor: Any) -> bool:
    return isinstance(tensor.weights, numpy.ndarray)


def _trainings(target: Target) -> list[TrainingParts]:
    """Return the target's training if it uses plain Adam, and any of its tensors is on a GPU."""
    training = target.training
    if not (training and is_plain_adam(training)):
        return []
    if all(map(_is_on_host, training.tensors.values())):
        return []
    return [training]


def _take_over(_: Target, training: TrainingParts) -> None:
    training.stepper = GpuAdam(training.optimizer, list(training.tensors.values()))


def _check() -> None:
    """Raise unless two steps of a layer of several chunks are the same as Thinc's.

    One of the layer's gradients is clipped, and the other is not.
    """
    import cupy

    from oarlock.patches.tensors import layer_tensors

    layer: Any = Linear(3, CHUNK).initialize()
    ours, theirs = (Adam(0.01, L2=0.1, use_averages=True) for _ in range(2))
    tensors = [tensor for _, tensor in layer_tensors("", layer)]
    expected = [tensor.weights.copy() for tensor in tensors]
    stepper = GpuAdam(ours, tensors)
    stepper.start()
    for _ in range(2):
        for tensor, weights in zip(tensors, expected, strict=True):
            tensor.bind_gradient(cupy.random.normal(0, 0.1, weights.shape).astype("float32"))
            theirs(tensor.key, weights, tensor.gradient().copy())
        stepper.step()
    for tensor, weights in zip(tensors, expected, strict=True):
        pairs = [(tensor.weights, weights)]
        for name in ("mom1", "mom2", "averages"):
            pairs.append((getattr(ours, name)[tensor.key], getattr(theirs, name)[tensor.key]))
        for found, wanted in pairs:
            if not cupy.abs(found - wanted).max() <= 1e-4 * cupy.abs(wanted).max():
                raise ArithmeticError("its step is not Thinc's")


ADAM = Accelerator("Adam", _trainings, _take_over, on_device=True, check=_check)
