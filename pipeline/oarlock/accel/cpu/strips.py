"""The two matrix products of a maxout's backprop, over the winning pieces alone.

Of a unit's three pieces one has a gradient, so BLAS would spend two thirds of its work on zeros.
Here a product is sums of scaled rows, on strips of columns that stay in the first-level cache.
"""

from typing import Any

import numba
import numpy
from llvmlite import ir
from numba.core import cgutils

from oarlock.accel.cpu.vectors import aligned
from oarlock.accel.shared.kernels import INTEGER, Array, inlined, intrinsic, kernel, reads, writes

STRIP = 96
"""The sums of this many columns fit the registers of AVX2, AVX-512 and NEON."""
_LANES = 16
_ROWS = 67
"""This many rows of a strip fit the cache.

The number is odd, so that lists of this length do not collide there.
"""


@intrinsic
def _add_rows(
    _: Any, total: Any, at: Any, strip: Any, rows: Any, factors: Any, start: Any, stop: Any
) -> Any:
    """Do `total.flat[at : at + STRIP] += strip[rows.flat[k]] * factors.flat[k]` for each k.

    k runs from `start` to `stop`. This is written for LLVM, because a loop of Numba's would store
    the sums after each row.
    """
    vector, number = ir.VectorType(ir.FloatType(), _LANES), ir.IntType(32)

    def write(context: Any, code: Any, signature: Any, given: Any) -> None:
        def address(argument: int, offset: Any) -> Any:
            array = context.make_array(signature.args[argument])(context, code, given[argument])
            return code.gep(array.data, [offset])

        def vectors_from(first: Any) -> list[Any]:
            first = code.bitcast(first, vector.as_pointer())
            return [code.gep(first, [number(index)]) for index in range(STRIP // _LANES)]

        places = vectors_from(address(0, given[1]))
        sums = [cgutils.alloca_once_value(code, code.load(place, align=4)) for place in places]
        with cgutils.for_range(code, given[6], start=given[5]) as loop:
            row = code.zext(code.load(address(3, loop.index)), ir.IntType(64))
            factor = code.insert_element(vector(None), code.load(address(4, loop.index)), number(0))
            factor = code.shuffle_vector(factor, factor, ir.VectorType(number, _LANES)(None))
            parts = vectors_from(address(2, code.mul(row, row.type(STRIP))))
            for held, part in zip(sums, parts, strict=True):
                scaled = code.fmul(code.load(part, align=4), factor, flags=["contract"])
                code.store(code.fadd(code.load(held), scaled, flags=["contract"]), held)
        for held, place in zip(sums, places, strict=True):
            code.store(code.load(held), place, align=4)

    index = numba.int64
    return numba.void(total, index, strip, rows, factors, index, index), write


@inlined
def _new_strip(rows: int) -> Array:
    """Return flat memory for a strip whose rows start on cache lines."""
    memory = numpy.empty(rows * STRIP + _LANES, numpy.float32)
    return memory[-numpy.int64(memory.ctypes.data) % 64 // 4 :]


@inlined
def _copy_row(source: Array, start: int, count: int, strip: Array, row: int) -> None:
    """Copy so many floats of a flat array into a row of `strip`, and fill that with zeros."""
    first, target = numpy.uint64(start), numpy.uint64(row * STRIP)
    if count >= STRIP:  # A constant length is copied without a loop.
        for column in range(numpy.uint64(STRIP)):
            strip[target + column] = source[first + column]
    else:
        for column in range(numpy.uint64(STRIP)):
            strip[target + column] = source[first + column] if column < count else 0


def gradient_of_inputs(
    d_best: Any, winners: Any, weights: Any, starts: Any, shape: tuple[int, int]
) -> numpy.ndarray:
    """Return the gradient of inputs of this shape, whose windows begin at the flat `starts`.

    `winners` are the numbers of rows of `weights`.
    """
    size = shape[0] * shape[1]
    d_inputs = aligned(size + STRIP)  # A last strip may reach beyond the inputs, and adds zeros.
    d_inputs.fill(0)
    _add_to_inputs(d_best, winners, weights, starts, d_inputs)
    return d_inputs[:size].reshape(shape)


def add_to_weights(d_best: Any, winners: Any, inputs: Any, starts: Any, d_weights: Any) -> None:
    """Add the weights' gradient to `d_weights`. The inputs' windows begin at the flat `starts`."""
    rows, width = d_weights.shape
    if width % STRIP == 0:
        _add_to_weights(d_best, winners, inputs.ravel(), starts, width, d_weights)
        return
    whole_strips = numpy.zeros((rows, width + -width % STRIP), "float32")
    _add_to_weights(d_best, winners, inputs.ravel(), starts, width, whole_strips)
    d_weights += whole_strips[:, :width]


@kernel(reads(2), reads(2, "uint32"), reads(2), reads(1, "int64"), writes(1))
def _add_to_inputs(
    d_best: Array, winners: Array, weights: Array, starts: Array, d_inputs: Array
) -> None:
    (rows, units), width, flat = d_best.shape, weights.shape[1], weights.ravel()
    strip, together = _new_strip(len(weights)), _ROWS * units // len(weights) + 2
    for left in range(0, width, STRIP):
        for piece in range(len(weights)):
            _copy_row(flat, piece * width + left, width - left, strip, piece)
        for top in range(0, rows, 2 * _ROWS):
            for first in range(0, units, together):
                count = min(together, units - first)
                for row in range(top, min(top + 2 * _ROWS, rows)):
                    at, start = starts[row] + left, row * units + first
                    _add_rows(d_inputs, at, strip, winners, d_best, start, start + count)


@kernel(reads(2), reads(2, "uint32"), reads(1), reads(1, "int64"), INTEGER, writes(2))
def _add_to_weights(
    d_best: Array, winners: Array, inputs: Array, starts: Array, width: int, d_weights: Array
) -> None:
    pieces, strip = len(d_weights), _new_strip(_ROWS)
    # Each piece has a list of the rows in which it won, and their gradients.
    won = numpy.empty(pieces * _ROWS, numpy.uint32)
    factors, ends = numpy.empty(len(won), numpy.float32), numpy.empty(pieces, numpy.uint32)
    for top in range(0, len(starts), _ROWS):
        rows = min(_ROWS, len(starts) - top)
        for piece in range(pieces):
            ends[piece] = piece * _ROWS
        for row in range(rows):
            chosen, values = winners[top + row], d_best[top + row]
            for unit in range(len(chosen)):
                end = ends[chosen[unit]]
                won[end], factors[end], ends[chosen[unit]] = row, values[unit], end + 1
        for left in range(0, width, STRIP):
            for row in range(rows):
                _copy_row(inputs, starts[top + row] + left, width - left, strip, row)
            for piece in range(pieces):
                at = piece * d_weights.shape[1] + left
                _add_rows(d_weights, at, strip, won, factors, piece * _ROWS, ends[piece])
