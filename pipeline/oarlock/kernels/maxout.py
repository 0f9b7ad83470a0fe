"""Bias, maxout and layer norm in one pass over a matrix product, and their backprop."""

from typing import Any

import numpy

from oarlock.kernels.compiling import inlined, kernel, reads, writes

Array = Any


@inlined
def _take_best(
    products: Array, bias: Array, best: Array, which: Array, row: int, pieces: int
) -> None:
    for unit in range(best.shape[1]):
        top, chosen = products[row, unit * pieces] + bias[unit * pieces], 0
        for piece in range(1, pieces):
            value = products[row, unit * pieces + piece] + bias[unit * pieces + piece]
            chosen = piece if value > top else chosen
            top = value if value > top else top
        best[row, unit] = top
        which[row, unit] = chosen


@kernel(reads(2), reads(1), reads(1), reads(1), writes(2, "uint8"), writes(2), writes(1), writes(2))
def forward(
    products: Array,
    bias: Array,
    gain: Array,
    shift: Array,
    which: Array,
    normed: Array,
    scales: Array,
    output: Array,
) -> None:
    rows, width = output.shape
    pieces = products.shape[1] // width
    for row in range(rows):
        # Only a constant number of pieces is vectorised, and three is spaCy's.
        if pieces == 3:
            _take_best(products, bias, normed, which, row, 3)
        else:
            _take_best(products, bias, normed, which, row, pieces)
        total = numpy.float32(0)
        for unit in range(width):
            total += normed[row, unit]
        mean, squares = total / numpy.float32(width), numpy.float32(0)
        for unit in range(width):
            squares += (normed[row, unit] - mean) * (normed[row, unit] - mean)
        scale = numpy.float32(1) / numpy.sqrt(squares / numpy.float32(width) + numpy.float32(1e-8))
        scales[row] = scale
        for unit in range(width):
            normed[row, unit] = (normed[row, unit] - mean) * scale
        for unit in range(width):
            output[row, unit] = normed[row, unit] * gain[unit] + shift[unit]


@kernel(
    reads(2),
    reads(1),
    reads(2, "uint8"),
    reads(2),
    reads(1),
    writes(2),
    writes(2, "uint32"),
    *[writes(1)] * 3,
)
def backward(
    d_output: Array,
    gain: Array,
    which: Array,
    normed: Array,
    scales: Array,
    d_best: Array,
    winners: Array,
    d_bias: Array,
    d_gain: Array,
    d_shift: Array,
) -> None:
    """Fills in each unit's gradient and the number of its best piece. Adds to the last three."""
    rows, width = d_output.shape
    pieces = len(d_bias) // width
    for row in range(rows):
        total = along = numpy.float32(0)
        for unit in range(width):
            value = d_output[row, unit] * gain[unit]
            total += value
            along += value * normed[row, unit]
        mean, lean, scale = total / numpy.float32(width), along / numpy.float32(width), scales[row]
        for unit in range(width):
            d_shift[unit] += d_output[row, unit]
        for unit in range(width):
            d_gain[unit] += d_output[row, unit] * normed[row, unit]
        for unit in range(width):
            value = d_output[row, unit] * gain[unit]
            d_best[row, unit] = (value - mean - normed[row, unit] * lean) * scale
        for unit in range(width):
            winners[row, unit] = unit * pieces + which[row, unit]
        for unit in range(width):
            d_bias[winners[row, unit]] += d_best[row, unit]
