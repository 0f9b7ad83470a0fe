"""Thinc's dropout layer, with a mask that is faster to draw."""

from collections.abc import Callable
from typing import Any

import numpy
from thinc.api import Model
from thinc.layers import dropout

from oarlock.accel.shared.masks import draw_mask
from oarlock.accel.shared.nodes import is_dropout, layer


def forward(model: Model, inputs: Any, is_train: bool) -> tuple[Any, Callable]:
    """Run a dropout layer. Whatever is not a NumPy array in training is left to Thinc."""
    rate = model.attrs["dropout_rate"]
    if not (is_train and rate and model.attrs["is_enabled"] and isinstance(inputs, numpy.ndarray)):
        return dropout.forward(model, inputs, is_train)
    mask = draw_mask(inputs.shape, rate)
    return inputs * mask, lambda d_output: d_output * mask


DROPOUT = layer("dropout", is_dropout, forward)
