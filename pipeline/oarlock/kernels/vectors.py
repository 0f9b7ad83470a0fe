"""Passes over a whole model's weights, which skip the cache lines that hold only zeros.

A bag of words has millions of weights that no word ever reaches.
"""

from typing import Any

import numpy

from oarlock.kernels import LINE
from oarlock.kernels.compiling import FLOAT, INTEGER, inlined, kernel, reads, writes

Array = Any
_WORDS = LINE // 2
_CACHED_LINES = 128


@inlined
def _bits(words: Array, line: int) -> int:
    found = words[line * _WORDS]
    for word in range(1, _WORDS):
        found |= words[line * _WORDS + word]
    return found


@kernel(reads(1, "uint64"), writes(1, "boolean"))
def mark_used(words: Array, used: Array) -> None:
    """Marks the lines in which a bit is set. `words` is a view of whole lines of floats."""
    for line in range(len(words) // _WORDS):
        if not used[line]:
            used[line] = _bits(words, line) != 0


@inlined
def _run_from(used: Array, line: int) -> tuple[int, int]:
    """The next stretch of used lines, which is empty at the end."""
    while line < len(used) and not used[line]:
        line += 1
    stop = line
    while stop < len(used) and used[stop]:
        stop += 1
    return line, stop


@kernel(reads(1, "boolean"), reads(1), *[writes(1)] * 3, *[FLOAT] * 6, exact=True)
def adam(
    used: Array,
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
    first, last = _run_from(used, 0)
    while first < last:
        for at in range(numpy.uint64(first * LINE), numpy.uint64(min(last * LINE, len(weights)))):
            value = gradient[at] * clipping
            mean = mom1[at] * b1 + value * rest1
            square = mom2[at] * b2 + rest2 * (value * value)
            moved = weights[at] - mean / (numpy.sqrt(square) + eps) * rate
            mom1[at], mom2[at], weights[at] = mean, square, moved - moved * decay
        first, last = _run_from(used, last)


@kernel(writes(2), reads(2, "uint64"), INTEGER, INTEGER, exact=True)
def drain(table: Array, words: Array, start: int, stop: int) -> None:
    """For these lines, sums the rows in order into the last, and leaves the others at zero."""
    used = numpy.empty(_CACHED_LINES, numpy.bool_)
    last_row = len(table) - 1
    for base in range(start, stop, _CACHED_LINES):
        for line in range(_CACHED_LINES):
            found = False
            for row in range(len(table) if base + line < stop else 0):
                found = found or _bits(words[row], base + line) != 0
            used[line] = found
        first, last = _run_from(used, 0)
        while first < last:
            places = range(numpy.uint64((base + first) * LINE), numpy.uint64((base + last) * LINE))
            for at in places:
                table[last_row, at] = 0
            for row in range(last_row):
                for at in places:
                    table[last_row, at] += table[row, at]
                for at in places:
                    table[row, at] = 0
            first, last = _run_from(used, last)
