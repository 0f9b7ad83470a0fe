"""Matrix products on weights that are laid out for the vector registers, with what follows them.

Unlike BLAS's, a row's result is the same in any batch, so it can be remembered.
"""

import numpy

from oarlock.accel.cpu.vectors import (
    LANES,
    PANEL,
    ROWS,
    aligned,
    load,
    load_apart,
    multiply,
    multiply_a_third,
    multiply_two_thirds,
    store,
    store_best,
)
from oarlock.accel.shared.kernels import INTEGER, Array, inlined, kernel, reads, writes

PIECES = 3
"""The number of a maxout's pieces that a panel has room for, which is spaCy's usual one."""
_BLOCK_ROWS = 64


def room_for_rows(count: int, depth: int) -> numpy.ndarray:
    """Return an empty matrix of inputs, with rows of zeros after them that make whole groups."""
    inputs = aligned(count + -count % ROWS, depth)
    inputs[count:] = 0
    return inputs


def maxout_panels(weights: numpy.ndarray) -> numpy.ndarray:
    """Lay out a maxout's weights, so that each panel has the three pieces of some units."""
    units, _, depth = weights.shape
    panels = aligned(units // LANES, depth, PANEL)
    _lay_out(weights.reshape(-1, depth), PIECES, 1, panels)
    return panels


def linear_panels(weights: numpy.ndarray) -> numpy.ndarray:
    """Lay out a linear layer's weights, with zeros that make whole panels."""
    whole = numpy.pad(weights, [(0, -len(weights) % PANEL), (0, 0)])
    panels = aligned(len(whole) // PANEL, whole.shape[1], PANEL)
    _lay_out(whole, 1, LANES, panels)
    return panels


@kernel(reads(2), INTEGER, INTEGER, writes(3))
def _lay_out(weights: Array, lane_step: int, vector_step: int, panels: Array) -> None:
    """Transpose the weights into panels. The steps are the rows between lanes and vectors."""
    depth = weights.shape[1]
    for panel in range(len(panels)):
        for vector in range(3):
            first = (panel * PANEL + vector * vector_step) * depth
            for k in range(depth):
                column = load_apart(weights, first + k, lane_step * depth)
                store(panels, (panel * depth + k) * PANEL + vector * LANES, column)


@inlined
def new_sums(count: int) -> Array:
    """Return room for so many results of `multiply`."""
    memory = numpy.empty(count * ROWS * PANEL + LANES, numpy.float32)
    return memory[-numpy.int64(memory.ctypes.data) % (4 * LANES) // 4 :]


@inlined
def multiply_columns(
    columns: int,
    sums: Array,
    at: int,
    rows: Array,
    first: int,
    row_step: int,
    step: int,
    panel: Array,
    start: int,
    depth: int,
) -> None:
    """Do what `multiply` does, but only for the vectors that hold the first so many columns."""
    if columns > 2 * LANES:
        multiply(sums, at, rows, first, row_step, step, panel, start, depth)
    elif columns > LANES:
        multiply_two_thirds(sums, at, rows, first, row_step, step, panel, start, depth)
    else:
        multiply_a_third(sums, at, rows, first, row_step, step, panel, start, depth)


@kernel(reads(2), reads(3), writes(2))
def linear(inputs: Array, panels: Array, output: Array) -> None:
    """Fill in the product of inputs from `room_for_rows`. The output may have fewer columns."""
    (rows, width), depth, sums = output.shape, inputs.shape[1], new_sums(1)
    for panel in range(len(panels)):
        for top in range(0, rows, ROWS):
            multiply(sums, 0, inputs, top * depth, depth, 1, panels, panel * depth * PANEL, depth)
            for row in range(top, min(top + ROWS, rows)):
                for column in range(panel * PANEL, min((panel + 1) * PANEL, width), LANES):
                    at = (row - top) * PANEL + column - panel * PANEL
                    store(output, row * width + column, load(sums, at))


@kernel(reads(2), reads(3), reads(2), writes(2), writes(2, "uint8"))
def best_pieces(inputs: Array, panels: Array, bias: Array, best: Array, which: Array) -> None:
    """Fill in each unit's highest piece, and which that is. `bias` has a row for each piece."""
    (rows, width), depth, sums = best.shape, inputs.shape[1], new_sums(1)
    for block in range(0, rows, _BLOCK_ROWS):
        for panel in range(len(panels)):
            unit = panel * LANES
            for top in range(block, min(block + _BLOCK_ROWS, rows), ROWS):
                columns = panel * depth * PANEL
                multiply(sums, 0, inputs, top * depth, depth, 1, panels, columns, depth)
                for row in range(top, min(top + ROWS, rows)):
                    at = (row - top) * PANEL
                    one = load(sums, at) + load(bias, unit)
                    two = load(sums, at + LANES) + load(bias, width + unit)
                    three = load(sums, at + 2 * LANES) + load(bias, 2 * width + unit)
                    store_best(best, which, row * width + unit, one, two, three)
