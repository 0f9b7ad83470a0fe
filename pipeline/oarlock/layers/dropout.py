"""Dropout, with one draw from NumPy's global generator for a whole mask."""

from collections.abc import Callable
from typing import Any

import numpy
from thinc.api import Model
from thinc.layers import dropout

from oarlock.kernels import masks
from oarlock.layers.nodes import kind_of


def fits(node: Model) -> bool:
    return kind_of(node) == "dropout"


def draw_mask(shape: tuple[int, ...], rate: float) -> numpy.ndarray:
    if not 0 < rate < 1:
        return numpy.full(shape, rate <= 0, "float32")
    mask = numpy.empty(shape, "float32")
    masks.fill(mask.ravel(), int(numpy.random.random() * 2**53), int(rate * 2**32), 1 / (1 - rate))
    return mask


def forward(model: Model, inputs: Any, is_train: bool) -> tuple[Any, Callable]:
    rate = model.attrs["dropout_rate"]
    if not (is_train and rate and model.attrs["is_enabled"] and isinstance(inputs, numpy.ndarray)):
        return dropout.forward(model, inputs, is_train)
    mask = draw_mask(inputs.shape, rate)
    return inputs * mask, lambda d_output: d_output * mask
