"""Single passes over a whole model's weights or gradients."""

from typing import Any

import numpy

from oarlock.kernels.compiling import FLOAT, INTEGER, kernel, reads, writes

Array = Any
_CACHED = 2048
"""Floats that are summed and zeroed while they are in the cache."""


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
