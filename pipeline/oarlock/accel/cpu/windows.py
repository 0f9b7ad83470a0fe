"""A layer of spaCy's CNN: each token's window, a maxout, dropout, and the sum with the input.

The windows, which are three times the input, exist only for one block of rows at a time.
"""

from collections.abc import Callable
from typing import Any

import numpy
from thinc.api import Model

from oarlock.accel.cpu import maxout
from oarlock.accel.shared.kernels import INTEGER, Array, kernel, reads, writes
from oarlock.accel.shared.masks import draw_mask
from oarlock.accel.shared.nodes import floats, is_chain_of, is_normed_maxout, kind_of, layer


def fits(node: Model) -> bool:
    """Say whether this is one residual layer of spaCy's `MaxoutWindowEncoder`."""
    if kind_of(node) != "residual" or not is_chain_of(node.layers[0], "expand_window", "chain"):
        return False
    mixer = node.layers[0].layers[1]
    return is_chain_of(mixer, "chain", "dropout") and is_normed_maxout(mixer.layers[0])


def forward(model: Model, inputs: Any, is_train: bool) -> tuple[Any, Callable]:
    """Run one layer of the CNN, a block of rows at a time."""
    expand, mixer = model.layers[0].layers
    dense, dropping = mixer.layers
    inputs = floats(inputs)
    reach = expand.attrs["window_size"]
    rate = dropping.attrs["dropout_rate"] if is_train and dropping.attrs["is_enabled"] else 0
    mask = draw_mask(inputs.shape, rate) if rate else None
    output = numpy.empty_like(inputs)
    backprops = []

    def windows(rows: slice) -> numpy.ndarray:
        block = numpy.empty((rows.stop - rows.start, (2 * reach + 1) * inputs.shape[1]), "float32")
        _gather(inputs, rows.start - reach, block)
        return block

    for rows in maxout.blocks(len(inputs)):
        mixed, block_backprop = maxout.begin(dense, windows(rows))
        if mask is not None:
            mixed *= mask[rows]
        numpy.add(inputs[rows], mixed, out=output[rows])
        if is_train:
            backprops.append((rows, block_backprop))

    def backprop(d_output: Any) -> Any:
        d_inputs = numpy.array(d_output, "float32", order="C")
        for rows, block_backprop in backprops:
            d_mixed = d_output[rows] if mask is None else d_output[rows] * mask[rows]
            _spread(block_backprop(windows(rows), d_mixed), rows.start - reach, d_inputs)
        return d_inputs

    # Outside training nothing is kept, so a long document costs no more than its vectors.
    return output, backprop if is_train else _no_backprop


def _no_backprop(d_output: Any) -> Any:
    raise ValueError("A gradient came back for a prediction. Use --no-accel.")


@kernel(reads(2), INTEGER, writes(2))
def _gather(inputs: Array, first: int, windows: Array) -> None:
    """Fill in windows, of which the first starts at row `first` of the inputs.

    A window is a slice of the flat inputs, with zeros where it reaches beyond them.
    """
    flat, width = inputs.ravel(), windows.shape[1]
    for row in range(len(windows)):
        start = (first + row) * inputs.shape[1]
        low, high = max(-start, 0), min(len(flat) - start, width)
        windows[row, :low], windows[row, high:] = 0, 0
        source, target = flat[start + low : start + high], windows[row, low:high]
        for place in range(len(source)):
            target[place] = source[place]


@kernel(reads(2), INTEGER, writes(2))
def _spread(d_windows: Array, first: int, d_inputs: Array) -> None:
    """Add the windows' gradient to the inputs that `_gather` took them from."""
    flat, width = d_inputs.ravel(), d_windows.shape[1]
    for row in range(len(d_windows)):
        start = (first + row) * d_inputs.shape[1]
        low, high = max(-start, 0), min(len(flat) - start, width)
        source, target = d_windows[row, low:high], flat[start + low : start + high]
        for place in range(len(source)):
            target[place] += source[place]


WINDOWS = layer("windows of the CNN", fits, forward)
