"""A transformer's attention in prediction, on spans that lie end to end without padding.

Each lane of a vector belongs to one query, so a softmax never has to add or compare across lanes.
"""

import math

import numpy

from oarlock.accel.cpu.products import multiply_columns, new_sums
from oarlock.accel.cpu.vectors import (
    LANES,
    PANEL,
    ROWS,
    WIDTHS,
    higher,
    load,
    power_of_two,
    store,
    zeros,
)
from oarlock.accel.shared.kernels import INTEGER, Array, inlined, kernel, reads, writes


def fits(wordpieces: int, head_width: int) -> bool:
    """Say whether there is a whole group of rows, and each head is whole groups too."""
    return wordpieces >= ROWS and head_width % (WIDTHS // 2) == 0


@inlined
def _exponentiate(scores: Array, keys: int, queries: int, totals: Array) -> None:
    """Turn a panel of scores into a softmax's numerators, and fill in its denominators."""
    for lane in range(0, queries, LANES):
        top, total = load(scores, lane), zeros()
        for key in range(keys):
            top = higher(top, load(scores, key * PANEL + lane))
        for key in range(keys):
            weight = power_of_two(load(scores, key * PANEL + lane) - top)
            store(scores, key * PANEL + lane, weight)
            total = total + weight
        store(totals, lane, total)


@kernel(reads(2), reads(1, "int64"), INTEGER, writes(2))
def attend(projected: Array, lengths: Array, heads: int, output: Array) -> None:
    """Fill in each wordpiece's mean of its span's values.

    A row of `projected` has the queries of all heads, then their keys, and then their values.
    """
    (count, width), stride = output.shape, projected.shape[1]
    depth, start = width // heads, 0
    scale = numpy.float32(math.log2(math.e) / math.sqrt(depth))
    panel, sums, totals = new_sums(depth // ROWS), new_sums(1), new_sums(1)
    for length in lengths:
        # The last span's last group of keys is moved up, and may then begin before the span.
        room = new_sums(length // ROWS + 2)
        scores = room[ROWS * PANEL :]
        for first in range(start, start + length, PANEL):
            queries = min(PANEL, start + length - first)
            panel[:] = 0
            for left in range(0, width, depth):
                for query in range(queries):
                    source = projected[first + query, left:]
                    for k in range(depth):
                        panel[k * PANEL + query] = source[k] * scale
                for top in range(start, start + length, ROWS):
                    row = min(top, count - ROWS)
                    at, keys = (ROWS + row - start) * PANEL, row * stride + width + left
                    multiply_columns(queries, room, at, projected, keys, stride, 1, panel, 0, depth)
                _exponentiate(scores, length, queries, totals)
                for column in range(left, left + depth, ROWS):
                    at = start * stride + 2 * width + column
                    multiply_columns(queries, sums, 0, projected, at, 1, stride, scores, 0, length)
                    for query in range(queries):
                        target, share = output[first + query, column:], 1 / totals[query]
                        for k in range(ROWS):
                            target[k] = sums[k * PANEL + query] * numpy.float32(share)
        start += length
