"""spaCy's usual CNN, the `MaxoutWindowEncoder`, on the tokens of a whole batch.

spaCy puts rows of zeros between documents, which then go through the layers like tokens. Here each
document has a margin of such rows on both sides. The margin shrinks by one row in each layer,
because no more of it can still reach a token. So a document's result is the same in any batch.
"""

from collections.abc import Callable
from typing import Any

import numpy
from thinc.api import Model
from thinc.layers.with_array import forward as run_with_array

from oarlock.accel import Target
from oarlock.accel.cpu import maxout, products, windows, winograd
from oarlock.accel.cpu.vectors import WIDTHS, aligned
from oarlock.accel.shared.kernels import INTEGER, Array, kernel, reads, writes
from oarlock.accel.shared.nodes import floats, kind_of, layer_on_arrays, split_rows, weights_of


def _layers_of(node: Model) -> list[Model]:
    inner = node.layers[0]
    return inner.layers if kind_of(inner) == "chain" else [inner]


def fits(node: Model) -> bool:
    """Say whether this is such an encoder, with windows of three tokens and three pieces."""
    if kind_of(node) != "with_array" or not all(map(windows.fits, layers := _layers_of(node))):
        return False
    for residual in layers:
        dense = residual.layers[0].layers[1].layers[0].layers[0]
        width = dense.get_dim("nO")
        if (dense.get_dim("nP"), dense.get_dim("nI")) != (products.PIECES, 3 * width):
            return False
    return width % WIDTHS == 0 and node.attrs["pad"] >= len(layers)


class Encoder:
    """The function that runs such an encoder, on spaCy's list of arrays or on one array."""

    def __init__(self, target: Target, model: Model) -> None:
        self._target = target
        self._mixers = [residual.layers[0].layers[1].layers for residual in _layers_of(model)]

    def __call__(self, model: Model, docs: Any, is_train: bool) -> tuple[Any, Callable]:
        lengths = list(map(len, docs)) if isinstance(docs, list) else []
        if not any(lengths):
            return run_with_array(model, docs, is_train)
        ends = numpy.cumsum(lengths, dtype="int64")
        output, backprop = self.on_arrays(numpy.concatenate(docs), ends, is_train)

        def backprop_docs(d_docs: list[Any]) -> list[Any]:
            return split_rows(backprop(numpy.concatenate(d_docs)), lengths)

        return split_rows(output, lengths), backprop_docs

    def on_arrays(self, tokens: Any, ends: Any, is_train: bool) -> tuple[Any, Callable]:
        """Encode the tokens of documents that stop at `ends`. Only training has a backprop."""
        depth, (count, width) = len(self._mixers), tokens.shape
        doc_of_token = numpy.repeat(numpy.arange(len(ends)), numpy.diff(ends, prepend=0))
        places = numpy.arange(count) + depth * (2 * doc_of_token + 1)
        rows = aligned(count + 2 * depth * len(ends), width)
        rows.fill(0)
        rows[places] = tokens
        backprops = []
        for number, (normed, dropout) in enumerate(self._mixers):
            margin = depth - number - 1
            # Winograd's rounding would give layer norm some noise to blow up in place of zeros.
            blank = max(margin - 1, 0) if number == 0 else 0
            rows, backprop = self._layer(normed, dropout, rows, ends, margin, blank, is_train)
            if is_train:
                backprops.append(backprop)

        def backprop_all(d_rows: Any) -> Any:
            if not backprops:
                raise ValueError("A gradient came back for a prediction. Use --no-accel.")
            for backprop in reversed(backprops):
                d_rows = backprop(floats(d_rows))
            return d_rows[places]

        return rows, backprop_all

    def _layer(
        self,
        normed: Model,
        dropout: Model,
        inputs: Any,
        ends: Any,
        margin: int,
        blank: int,
        is_train: bool,
    ) -> tuple[Any, Callable]:
        """Run one layer, whose output has `margin` rows at each end of a document.

        The outermost `blank` of those have windows of zeros.
        """
        dense, width = normed.layers[0], inputs.shape[1]
        panels = self._target.from_weights(
            dense, lambda: winograd.panels_of(weights_of(dense, "W"))
        )
        bias = floats(weights_of(dense, "b").T)
        firsts = numpy.empty(len(inputs) - 2 * len(ends), "int64")
        tiles = numpy.empty((len(firsts) // winograd.TILE + len(ends), 3), "int64")
        blanks = numpy.empty(2 * blank * len(ends), "int64")
        count = _lay_out(ends, margin, blank, firsts, tiles, blanks)
        best, which = aligned(len(firsts), width), numpy.empty((len(firsts), width), "uint8")
        winograd.best_pieces(inputs, tiles[:count], panels, bias, best, which)
        if blank:
            best[blanks], which[blanks] = bias.max(axis=0), bias.argmax(axis=0)
        mask = maxout.mask_of(dropout, best.shape, is_train)
        output, backprop = maxout.normalised(normed, best, which, mask, inputs, firsts + 1)

        def backprop_layer(d_output: Any) -> Any:
            d_inputs = backprop(d_output, inputs, firsts)
            _add_rows(d_output, firsts + 1, d_inputs)
            return d_inputs

        return output, backprop_layer


@kernel(
    reads(1, "int64"), INTEGER, INTEGER, writes(1, "int64"), writes(2, "int64"), writes(1, "int64")
)
def _lay_out(
    ends: Array, margin: int, blank: int, firsts: Array, tiles: Array, blanks: Array
) -> int:
    """Fill in the first input row of each output row, the tiles, and the blank output rows.

    Return the number of tiles.
    """
    count = start = 0
    for doc in range(len(ends)):
        stop = ends[doc] + 2 * margin * (doc + 1)
        for row in range(start, stop):
            firsts[row] = row + 2 * doc
        for row in range(blank):
            blanks[2 * (blank * doc + row)] = start + row
            blanks[2 * (blank * doc + row) + 1] = stop - 1 - row
        for row in range(start + blank, stop - blank, winograd.TILE):
            tiles[count, 0], tiles[count, 1] = row + 2 * doc, row
            tiles[count, 2] = min(winograd.TILE, stop - blank - row)
            count += 1
        start = stop
    return count


@kernel(reads(2), reads(1, "int64"), writes(2))
def _add_rows(rows: Array, places: Array, total: Array) -> None:
    for row in range(len(rows)):
        source, target = rows[row], total[places[row]]
        for column in range(len(source)):
            target[column] += source[column]


ENCODER = layer_on_arrays("Winograd's convolution", fits, Encoder)
