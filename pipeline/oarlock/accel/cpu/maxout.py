"""Maxout with layer norm, of which spaCy's tok2vec is built, and its backprop."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy
from thinc.api import Model

from oarlock.accel.cpu import strips
from oarlock.accel.cpu.vectors import aligned
from oarlock.accel.shared.kernels import Array, kernel, reads, writes
from oarlock.accel.shared.masks import draw_mask
from oarlock.accel.shared.nodes import floats, gradient_of, is_normed_maxout, layer, weights_of

BLOCK_ROWS = 640
NO_ROWS = numpy.empty((0, 0), "float32")
"""This stands for a mask, or for rows to add, where there are none."""
_NO_PLACES = numpy.empty(0, "int64")


def forward(model: Model, inputs: Any, is_train: bool) -> tuple[Any, Callable]:
    """Run a maxout with layer norm, and keep its inputs for the backprop."""
    output, backprop = begin(model, inputs)
    return output, partial(backprop, inputs)


def begin(model: Model, inputs: Any) -> tuple[Any, Callable]:
    """Return the output of a layer of any shape, and a backprop that does not hold its inputs.

    The backprop is given the inputs again, and then the output's gradient.
    """
    dense = model.layers[0]
    gemm: Callable = model.ops.gemm
    weights, bias = weights_of(dense, "W"), weights_of(dense, "b")
    matrix = weights.reshape(-1, weights.shape[2])
    best = numpy.empty((len(inputs), len(weights)), "float32")
    which = numpy.empty(best.shape, "uint8")
    for rows in blocks(len(inputs)):
        _take_best(floats(gemm(inputs[rows], matrix, trans2=True)), bias, best[rows], which[rows])
    output, backprop = normalised(model, best, which)
    return output, lambda inputs, d_output: backprop(d_output, floats(inputs))


def blocks(count: int) -> list[slice]:
    """Cut rows into blocks of about equal size, whose products are small enough for the cache."""
    block_count = count // BLOCK_ROWS + 1
    size = (count + block_count - 1) // block_count
    return [slice(start, min(start + size, count)) for start in range(0, count, size or 1)]


def mask_of(dropout: Model, shape: tuple[int, ...], is_train: bool) -> numpy.ndarray:
    """Return a dropout layer's next mask, or `NO_ROWS` if it drops nothing."""
    rate = dropout.attrs["dropout_rate"] if is_train and dropout.attrs["is_enabled"] else 0
    return draw_mask(shape, rate) if rate else NO_ROWS


def normalised(
    model: Model,
    best: Any,
    which: Any,
    mask: Any = NO_ROWS,
    residual: Any = NO_ROWS,
    places: Any = _NO_PLACES,
) -> tuple[Any, Callable]:
    """Finish a layer from its units' `best` pieces, which are overwritten.

    Layer norm is followed by the mask, and the sum with the rows of `residual` at `places`. The
    backprop takes the output's gradient and the maxout's inputs, and returns the inputs' gradient.
    Where those are windows of several rows, it also takes the first row of each.
    """
    dense, norm = model.layers
    gain, output = weights_of(norm, "G"), aligned(*best.shape)
    scales = numpy.empty(len(best), "float32")
    _normalise(best, gain, weights_of(norm, "b"), mask, residual, places, scales, output)

    def backprop(d_output: Any, inputs: Any, firsts: Any = None) -> Any:
        if d_output.shape != best.shape:
            raise ValueError(f"A gradient of {d_output.shape} came back for {best.shape}.")
        d_output = floats(d_output * mask if mask.size else d_output)
        d_best, winners = numpy.empty_like(best), numpy.empty(best.shape, "uint32")
        sums = gradient_of(dense, "b").ravel(), gradient_of(norm, "G"), gradient_of(norm, "b")
        _backprop_best(d_output, gain, which, best, scales, d_best, winners, *sums)
        weights = weights_of(dense, "W")
        matrix = weights.reshape(-1, weights.shape[2])
        starts = (numpy.arange(len(best)) if firsts is None else firsts) * inputs.shape[1]
        d_matrix = gradient_of(dense, "W").reshape(matrix.shape)
        strips.add_to_weights(d_best, winners, inputs, starts, d_matrix)
        return strips.gradient_of_inputs(d_best, winners, matrix, starts, inputs.shape)

    return output, backprop


@kernel(reads(2), reads(2), writes(2), writes(2, "uint8"))
def _take_best(products: Array, bias: Array, best: Array, which: Array) -> None:
    """Write the highest piece of each unit to `best`, and its number to `which`."""
    width, pieces = bias.shape
    for row in range(len(best)):
        for unit in range(width):
            top, chosen = products[row, unit * pieces] + bias[unit, 0], 0
            for piece in range(1, pieces):
                value = products[row, unit * pieces + piece] + bias[unit, piece]
                chosen = piece if value > top else chosen
                top = value if value > top else top
            best[row, unit] = top
            which[row, unit] = chosen


@kernel(writes(2), reads(1), reads(1), reads(2), reads(2), reads(1, "int64"), writes(1), writes(2))
def _normalise(
    best: Array,
    gain: Array,
    shift: Array,
    mask: Array,
    residual: Array,
    places: Array,
    scales: Array,
    output: Array,
) -> None:
    """Normalise the rows of `best` in place, and fill in their `scales` and the `output`."""
    rows, width = output.shape
    for row in range(rows):
        total = numpy.float32(0)
        for unit in range(width):
            total += best[row, unit]
        mean, squares = total / numpy.float32(width), numpy.float32(0)
        for unit in range(width):
            squares += (best[row, unit] - mean) * (best[row, unit] - mean)
        scale = numpy.float32(1) / numpy.sqrt(squares / numpy.float32(width) + numpy.float32(1e-8))
        scales[row] = scale
        for unit in range(width):
            best[row, unit] = (best[row, unit] - mean) * scale
        for unit in range(width):
            output[row, unit] = best[row, unit] * gain[unit] + shift[unit]
        if len(mask):
            for unit in range(width):
                output[row, unit] *= mask[row, unit]
        if len(residual):
            place = numpy.uint64(places[row])
            for unit in range(width):
                output[row, unit] += residual[place, unit]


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
