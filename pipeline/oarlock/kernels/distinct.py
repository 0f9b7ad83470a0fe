"""The distinct rows of a table of hashes."""

from typing import Any

import numpy

from oarlock.kernels.compiling import kernel, reads, writes

Array = Any


@kernel(reads(2, "uint64"), writes(1, "int32"), writes(1, "int32"))
def number_rows(table: Array, firsts: Array, numbers: Array) -> int:
    """Gives equal rows one number, lists each number's first row, and returns their count."""
    size, count = 2 * len(table) + 1, 0
    slots = numpy.empty(size, numpy.int32)
    for slot in range(size):
        slots[slot] = -1
    for row in range(len(table)):
        mixed = numpy.uint64(0)
        for column in range(table.shape[1]):
            mixed = mixed * numpy.uint64(1_000_003) + table[row, column]
        slot = numpy.int64(mixed % numpy.uint64(size))  # type: ignore[assignment]
        while slots[slot] >= 0:
            is_same = True
            for column in range(table.shape[1]):
                is_same &= table[firsts[slots[slot]], column] == table[row, column]
            if is_same:
                break
            slot = (slot + 1) % size
        if slots[slot] < 0:
            slots[slot], firsts[count] = count, row
            count += 1
        numbers[row] = slots[slot]
    return count
