"""A maxout over windows of three tokens, by Winograd's convolution F(4, 3).

A tile of six input rows gives four output rows from six products, where windows would take twelve.
The rows and the weights are evaluated as polynomials at 0, ±A, ±B and infinity, multiplied there,
and interpolated.
"""

from typing import Any

import numpy

from oarlock.accel.cpu.products import PIECES, new_sums
from oarlock.accel.cpu.vectors import (
    LANES,
    PANEL,
    ROWS,
    aligned,
    load,
    load_apart,
    multiply,
    store,
    store_best,
    zeros,
)
from oarlock.accel.shared.kernels import Array, inlined, kernel, reads, writes

TILE = 4
POINTS = 6
_BLOCK_TILES = 48
"""So many tiles' inputs stay in the cache while each panel of weights passes over them."""
# These round less than the usual points, 1 and 2.
_A, _B = numpy.float32(0.625), numpy.float32(1.5)
_A2, _B2, _A3, _B3 = _A**2, _B**2, _A**3, _B**3
_PRODUCT, _SUM = _A2 * _B2, _A2 + _B2
_AT_0, _AT_A, _AT_B = 1 / _PRODUCT, 1 / (2 * _A2 * (_A2 - _B2)), 1 / (2 * _B2 * (_B2 - _A2))


def panels_of(weights: numpy.ndarray) -> numpy.ndarray:
    """Return a maxout's weights at the six points, in panels that hold some units' pieces."""
    width = len(weights)
    panels = aligned(width // LANES, POINTS, width, PANEL)
    _evaluate_weights(weights, panels)
    return panels


@kernel(reads(3), writes(4))
def _evaluate_weights(weights: Array, panels: Array) -> None:
    width = len(weights)
    unit_step, point_step = PIECES * 3 * width, width * PANEL
    for panel in range(len(panels)):
        for piece in range(PIECES):
            for k in range(width):
                source = panel * LANES * unit_step + piece * 3 * width + k
                left = load_apart(weights, source, unit_step)
                middle = load_apart(weights, source + width, unit_step)
                right = load_apart(weights, source + 2 * width, unit_step)
                even_a, even_b = left + _A2 * right, left + _B2 * right
                at = panel * POINTS * point_step + k * PANEL + piece * LANES
                store(panels, at, _AT_0 * left)
                store(panels, at + point_step, _AT_A * (even_a + _A * middle))
                store(panels, at + 2 * point_step, _AT_A * (even_a - _A * middle))
                store(panels, at + 3 * point_step, _AT_B * (even_b + _B * middle))
                store(panels, at + 4 * point_step, _AT_B * (even_b - _B * middle))
                store(panels, at + 5 * point_step, right)


@inlined
def _evaluate_inputs(inputs: Array, first: int, outputs: int, points: Array, tile: int) -> None:
    """Write a tile's rows at the six points. Rows that its outputs do not read count as zeros."""
    width = inputs.shape[1]
    point_step = _BLOCK_TILES * width
    for column in range(0, width, LANES):
        at = first * width + column
        d0, d1, d2 = load(inputs, at), load(inputs, at + width), load(inputs, at + 2 * width)
        d3 = load(inputs, at + 3 * width) if outputs > 1 else zeros()
        d4 = load(inputs, at + 4 * width) if outputs > 2 else zeros()
        d5 = load(inputs, at + 5 * width) if outputs > 3 else zeros()
        even_a, odd_a = d4 - _B2 * d2, _A * (d3 - _B2 * d1)
        even_b, odd_b = d4 - _A2 * d2, _B * (d3 - _A2 * d1)
        at = tile * width + column
        store(points, at, _PRODUCT * d0 - _SUM * d2 + d4)
        store(points, at + point_step, even_a + odd_a)
        store(points, at + 2 * point_step, even_a - odd_a)
        store(points, at + 3 * point_step, even_b + odd_b)
        store(points, at + 4 * point_step, even_b - odd_b)
        store(points, at + 5 * point_step, _PRODUCT * d1 - _SUM * d3 + d5)


@inlined
def _interpolate(sums: Array, at: int, bias: Any, pieces: Array, piece: int) -> None:
    """Write one piece of a tile's four output rows, from its products at the six points."""
    step = ROWS * PANEL
    plus_a, minus_a = load(sums, at + step), load(sums, at + 2 * step)
    plus_b, minus_b = load(sums, at + 3 * step), load(sums, at + 4 * step)
    even_a, odd_a = plus_a + minus_a, plus_a - minus_a
    even_b, odd_b = plus_b + minus_b, plus_b - minus_b
    first = piece * LANES
    store(pieces, first, load(sums, at) + even_a + even_b + bias)
    store(pieces, first + PANEL, _A * odd_a + _B * odd_b + bias)
    store(pieces, first + 2 * PANEL, _A2 * even_a + _B2 * even_b + bias)
    store(pieces, first + 3 * PANEL, _A3 * odd_a + _B3 * odd_b + load(sums, at + 5 * step) + bias)


@kernel(reads(2), reads(2, "int64"), reads(4), reads(2), writes(2), writes(2, "uint8"))
def best_pieces(
    inputs: Array, tiles: Array, panels: Array, bias: Array, best: Array, which: Array
) -> None:
    """Fill in each unit's highest piece, and which that is. `bias` has a row for each piece.

    A row of `tiles` has a tile's first input row, its first output row and its number of outputs.
    """
    width = inputs.shape[1]
    sums, pieces = new_sums(POINTS), new_sums(1)
    points = new_sums(POINTS * _BLOCK_TILES * width // (ROWS * PANEL) + 1)
    for block in range(0, len(tiles), _BLOCK_TILES):
        count = min(_BLOCK_TILES, len(tiles) - block)
        # The last tile is repeated to make whole groups of rows.
        for tile in range(count + -count % ROWS):
            number = block + min(tile, count - 1)
            _evaluate_inputs(inputs, tiles[number, 0], tiles[number, 2], points, tile)
        for panel in range(len(panels)):
            unit = panel * LANES
            for top in range(0, count, ROWS):
                for point in range(POINTS):
                    rows = (point * _BLOCK_TILES + top) * width
                    columns = (panel * POINTS + point) * width * PANEL
                    at = point * ROWS * PANEL
                    multiply(sums, at, points, rows, width, 1, panels, columns, width)
                for tile in range(top, min(top + ROWS, count)):
                    for piece in range(PIECES):
                        at = (tile - top) * PANEL + piece * LANES
                        _interpolate(sums, at, load(bias, piece * width + unit), pieces, piece)
                    for row in range(tiles[block + tile, 2]):
                        one, two = load(pieces, row * PANEL), load(pieces, row * PANEL + LANES)
                        three = load(pieces, row * PANEL + 2 * LANES)
                        at = (tiles[block + tile, 1] + row) * width + unit
                        store_best(best, which, at, one, two, three)
