"""A parser's scores for a batch of states, and the gradient of its tokens' features."""

from typing import Any

import numpy

from oarlock.kernels.compiling import kernel, reads, writes

Array = Any


@kernel(
    reads(3),
    reads(1),
    reads(2),
    reads(1),
    reads(1, "boolean"),
    reads(2, "int32"),
    reads(2),
    writes(2),
    writes(2, "uint8"),
    writes(2),
)
def score(
    features: Array,
    bias: Array,
    weights: Array,
    class_bias: Array,
    seen: Array,
    ids: Array,
    mask: Array,
    hidden: Array,
    which: Array,
    scores: Array,
) -> None:
    """Row 0 of `features` stands for a missing token, whose id is -1."""
    width = hidden.shape[1]
    pieces = len(bias) // width
    summed = numpy.empty(len(bias), numpy.float32)
    for state in range(len(ids)):
        for place in range(len(bias)):
            summed[place] = bias[place]
        for slot in range(ids.shape[1]):
            token = max(ids[state, slot], -1) + 1
            for place in range(len(bias)):
                summed[place] += features[token, slot, place]
        for unit in range(width):
            top, chosen = summed[unit * pieces], 0
            for piece in range(1, pieces):
                value = summed[unit * pieces + piece]
                chosen = piece if value > top else chosen
                top = value if value > top else top
            hidden[state, unit] = top * mask[state, unit]
            which[state, unit] = chosen
        lowest = numpy.float32(numpy.inf)
        for move in range(len(seen)):
            total = numpy.float32(0)
            for unit in range(width):
                total += hidden[state, unit] * weights[move, unit]
            scores[state, move] = total + class_bias[move]
            if seen[move]:
                lowest = min(lowest, scores[state, move])
        for move in range(len(seen)):
            if not seen[move]:
                scores[state, move] = lowest - numpy.float32(1)


@kernel(reads(2), reads(2, "uint8"), reads(2, "int32"), writes(3), writes(1))
def scatter(d_hidden: Array, which: Array, ids: Array, d_features: Array, d_bias: Array) -> None:
    """Adds to the last two."""
    width = d_hidden.shape[1]
    pieces = len(d_bias) // width
    d_summed = numpy.empty(len(d_bias), numpy.float32)
    for state in range(len(ids)):
        for place in range(len(d_bias)):
            d_summed[place] = 0
        for unit in range(width):
            d_summed[unit * pieces + which[state, unit]] = d_hidden[state, unit]
        for place in range(len(d_bias)):
            d_bias[place] += d_summed[place]
        for slot in range(ids.shape[1]):
            token = max(ids[state, slot], -1) + 1
            for place in range(len(d_bias)):
                d_features[token, slot, place] += d_summed[place]
