"""Any product of two matrices by the innermost loop in `vectors.py`, in place of the BLAS.

It is for processors with AVX-512, which a BLAS often runs at half their rate: Thinc's BLIS and many
builds of OpenBLAS use only AVX2 on them.
"""

from typing import Any

import numpy
from thinc.api import Model, NumpyOps

from oarlock.accel import Accelerator, Target
from oarlock.accel.cpu.products import multiply_columns, new_sums
from oarlock.accel.cpu.vectors import HAS_AVX512, LANES, PANEL, ROWS, load, load_apart, store
from oarlock.accel.shared.kernels import BOOLEAN, INTEGER, Array, inlined, kernel, reads, writes
from oarlock.accel.shared.nodes import nodes_of

NARROWEST = 32
"""The BLAS is faster for a matrix with fewer rows or columns than this."""
_DEPTH, _PANELS = 384, 6
"""So much of the right matrix is laid out at a time, and stays in the second-level cache."""


class Matrices(NumpyOps):
    """Thinc's operations, with Oarlock's product for contiguous matrices of float32."""

    def gemm(
        self, x: Any, y: Any, out: Any = None, trans1: bool = False, trans2: bool = False
    ) -> Any:
        """Return the product of `x` and `y`, each of which may be transposed first."""
        if _is_plain(x) and _is_plain(y):
            rows, depth = x.shape[::-1] if trans1 else x.shape
            other_depth, columns = y.shape[::-1] if trans2 else y.shape
            product = numpy.empty((rows, columns), "float32") if out is None else out
            if depth == other_depth and _is_plain(product) and product.shape == (rows, columns):
                _product(x, y, product, bool(trans1), bool(trans2))
                return product
        return super().gemm(x, y, out=out, trans1=trans1, trans2=trans2)


def _is_plain(matrix: Any) -> bool:
    return (
        type(matrix) is numpy.ndarray
        and matrix.ndim == 2
        and matrix.dtype == numpy.float32
        and matrix.flags.c_contiguous
        and matrix.flags.aligned
        and min(matrix.shape) >= NARROWEST
    )


def _layers(target: Target) -> list[Model]:
    nodes = nodes_of(target.nlp) if HAS_AVX512 else []
    return [node for node in nodes if type(node.ops) is NumpyOps]


def _take_over(_: Target, node: Any) -> None:
    node.ops = Matrices(use_blis=node.ops.use_blis)


PRODUCTS = Accelerator("matrix products", _layers, _take_over)


@kernel(reads(2), BOOLEAN, *[INTEGER] * 3, writes(1))
def _lay_out_right(
    right: Array, is_transposed: bool, first: int, depth: int, left: int, panel: Array
) -> None:
    """Fill a panel with the columns from `left` on, and with zeros up to a whole vector."""
    stride, flat = right.shape[1], right.ravel()
    columns = len(right) if is_transposed else stride
    for lane in range(0, min(PANEL, columns - left), LANES):
        column = left + lane
        if column + LANES > columns:
            along, across = (1, stride) if is_transposed else (stride, 1)
            for k in range(depth):
                for at in range(LANES):
                    place = (first + k) * along + (column + at) * across
                    panel[k * PANEL + lane + at] = flat[place] if column + at < columns else 0
        elif is_transposed:
            for k in range(depth):
                store(
                    panel, k * PANEL + lane, load_apart(flat, column * stride + first + k, stride)
                )
        else:
            for k in range(depth):
                store(panel, k * PANEL + lane, load(flat, (first + k) * stride + column))


@inlined
def _lay_out_left(
    left: Array, is_transposed: bool, first: int, depth: int, top: int, count: int, group: Array
) -> None:
    """Copy `count` rows from `top` on, in the order in which they lie, to a whole group."""
    if not is_transposed:
        for row in range(ROWS):
            source, target = left[top + min(row, count - 1), first:], group[row * depth :]
            for k in range(depth):
                target[k] = source[k]
    elif top + LANES <= left.shape[1]:
        for k in range(depth):  # What is beyond the group's rows is overwritten, or never read.
            store(group, k * ROWS, load(left, (first + k) * left.shape[1] + top))
    else:
        for k in range(depth):
            for row in range(ROWS):
                group[k * ROWS + row] = left[first + k, top + min(row, count - 1)]


@inlined
def _write(sums: Array, adds: bool, top: int, count: int, left: int, product: Array) -> None:
    """Write the first `count` rows of `sums` to the product, or add them to what is there."""
    width = product.shape[1]
    columns = min(PANEL, width - left)
    in_vectors = columns - columns % LANES
    for row in range(count):
        for lane in range(0, in_vectors, LANES):
            at, vector = (top + row) * width + left + lane, load(sums, row * PANEL + lane)
            store(product, at, load(product, at) + vector if adds else vector)
        for lane in range(in_vectors, columns):
            before = product[top + row, left + lane] if adds else numpy.float32(0)
            product[top + row, left + lane] = before + sums[row * PANEL + lane]


@kernel(reads(2), reads(2), writes(2), BOOLEAN, BOOLEAN)
def _product(
    left: Array, right: Array, product: Array, left_is_transposed: bool, right_is_transposed: bool
) -> None:
    (rows, columns), whole_depth = product.shape, left.shape[0 if left_is_transposed else 1]
    sums, group = new_sums(1), new_sums(_DEPTH // PANEL + 1)
    panels = new_sums(_PANELS * _DEPTH // ROWS)
    for first in range(0, whole_depth, _DEPTH):
        depth = min(_DEPTH, whole_depth - first)
        row_step, step = (1, ROWS) if left_is_transposed else (depth, 1)
        for start in range(0, columns, _PANELS * PANEL):
            stop = min(start + _PANELS * PANEL, columns)
            for column in range(start, stop, PANEL):
                panel = panels[(column - start) * depth :]
                _lay_out_right(right, right_is_transposed, first, depth, column, panel)
            for top in range(0, rows, ROWS):
                count = min(ROWS, rows - top)
                _lay_out_left(left, left_is_transposed, first, depth, top, count, group)
                for column in range(start, stop, PANEL):
                    at = (column - start) * depth
                    wanted = stop - column
                    multiply_columns(wanted, sums, 0, group, 0, row_step, step, panels, at, depth)
                    _write(sums, first > 0, top, count, column, product)
