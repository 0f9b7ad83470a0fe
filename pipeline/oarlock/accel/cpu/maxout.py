"""Maxout with layer norm, of which spaCy's tok2vec is built, in one pass over its product."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy
from thinc.api import Model

from oarlock.accel.cpu import strips
from oarlock.accel.shared.kernels import Array, inlined, kernel, reads, writes
from oarlock.accel.shared.nodes import floats, gradient_of, is_normed_maxout, layer, weights_of

BLOCK_ROWS = 640


def forward(model: Model, inputs: Any, is_train: bool) -> tuple[Any, Callable]:
    """Run a maxout with layer norm, and keep its inputs for the backprop."""
    output, backprop = begin(model, inputs)
    return output, partial(backprop, inputs)


def begin(model: Model, inputs: Any) -> tuple[Any, Callable]:
    """Return the layer's output, and a backprop that does not hold on to the inputs.

    The backprop is given the inputs again, and then the output's gradient.
    """
    dense, norm = model.layers
    gemm: Callable = model.ops.gemm
    weights = weights_of(dense, "W")
    matrix = weights.reshape(-1, weights.shape[2])
    bias = weights_of(dense, "b").ravel()
    gain = weights_of(norm, "G")
    shift = weights_of(norm, "b")
    shape = len(inputs), len(gain)
    normed = numpy.empty(shape, "float32")
    output = numpy.empty(shape, "float32")
    which = numpy.empty(shape, "uint8")
    scales = numpy.empty(len(inputs), "float32")
    for rows in blocks(len(inputs)):
        products = floats(gemm(inputs[rows], matrix, trans2=True))
        results = which[rows], normed[rows], scales[rows], output[rows]
        _normalise_best(products, bias, gain, shift, *results)

    def backprop(inputs: Any, d_output: Any) -> Any:
        if d_output.shape != shape:
            raise ValueError(f"A gradient of {d_output.shape} came back for an output of {shape}.")
        d_best = numpy.empty(shape, "float32")
        winners = numpy.empty(shape, "uint32")
        sums = gradient_of(dense, "b").ravel(), gradient_of(norm, "G"), gradient_of(norm, "b")
        _backprop_best(floats(d_output), gain, which, normed, scales, d_best, winners, *sums)
        d_matrix = gradient_of(dense, "W").reshape(matrix.shape)
        _add_product(strips.add_to_weights, d_best, winners, floats(inputs), d_matrix)
        d_inputs = numpy.zeros(inputs.shape, "float32")
        _add_product(strips.add_to_inputs, d_best, winners, matrix, d_inputs)
        return d_inputs

    return output, backprop


def blocks(count: int) -> list[slice]:
    """Cut rows into blocks of about equal size, whose products are small enough for the cache."""
    block_count = count // BLOCK_ROWS + 1
    size = (count + block_count - 1) // block_count
    return [slice(start, min(start + size, count)) for start in range(0, count, size or 1)]


def _add_product(kernel: Callable, d_best: Any, winners: Any, operand: Any, total: Any) -> None:
    """Have a kernel of `strips` add to `total`, by way of a copy that is whole strips wide.

    No copy is needed if `total` has such a width itself.
    """
    rows, width = total.shape
    if width % strips.STRIP:
        padded = numpy.zeros((rows, width + -width % strips.STRIP), "float32")
        kernel(d_best, winners, operand, padded)
        total += padded[:, :width]
    else:
        kernel(d_best, winners, operand, total)


@inlined
def _take_best(
    products: Array, bias: Array, best: Array, which: Array, row: int, pieces: int
) -> None:
    """Write the highest piece of each unit in a row to `best`, and its number to `which`."""
    for unit in range(best.shape[1]):
        top, chosen = products[row, unit * pieces] + bias[unit * pieces], 0
        for piece in range(1, pieces):
            value = products[row, unit * pieces + piece] + bias[unit * pieces + piece]
            chosen = piece if value > top else chosen
            top = value if value > top else top
        best[row, unit] = top
        which[row, unit] = chosen


@kernel(reads(2), reads(1), reads(1), reads(1), writes(2, "uint8"), writes(2), writes(1), writes(2))
def _normalise_best(
    products: Array,
    bias: Array,
    gain: Array,
    shift: Array,
    which: Array,
    normed: Array,
    scales: Array,
    output: Array,
) -> None:
    """Take each unit's best piece, and apply layer norm. Fill in the last four arrays."""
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
def _backprop_best(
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
    """Fill in each unit's gradient and the number of its best piece. Add to the last three."""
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


MAXOUT = layer("maxout with layer norm", is_normed_maxout, forward)
