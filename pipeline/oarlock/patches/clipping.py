"""Gradient clipping that gives the same bytes on every processor, so that ranks stay alike.

Thinc takes the norm from the BLAS, whose order of summing depends on the kind of processor.
"""

from typing import Any

import numpy

LANES = 512
"""Value number n is added to sum number n modulo this, and then the sums are added in order."""
_AT_ONCE = 128 * LANES


def norm(values: numpy.ndarray) -> numpy.float32:
    """Return the L2 norm, with the squares summed in an order that no processor changes."""
    flat = values.ravel()
    sums = numpy.zeros(LANES, "float32")
    for first in range(0, len(flat), _AT_ONCE):
        block = flat[first : first + _AT_ONCE]
        padding = numpy.zeros(-len(block) % LANES, "float32")
        squares = numpy.concatenate([sums, block * block, padding])
        sums = squares.reshape(-1, LANES).sum(axis=0)
    return numpy.float32(numpy.sqrt(sums.cumsum(dtype="float64")[-1]))


class Clipping:
    """A wrapper of Thinc's optimizer, which clips the gradients that are on the host for it."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._optimizer, name)

    def __call__(self, key: Any, weights: Any, gradient: Any, **more: Any) -> Any:
        optimizer = self._optimizer
        limit, penalty = optimizer.grad_clip, optimizer.L2
        if not (limit and isinstance(gradient, numpy.ndarray)):
            return optimizer(key, weights, gradient, **more)
        if penalty and not optimizer.L2_is_weight_decay:
            gradient += penalty * weights
            optimizer.L2 = 0.0
        if (length := norm(gradient)) >= limit:
            gradient *= limit / length
        optimizer.grad_clip = 0.0
        try:
            return optimizer(key, weights, gradient, **more)
        finally:
            optimizer.grad_clip, optimizer.L2 = limit, penalty
