"""A bag of words that trains all its millions of weights. Its backprop should touch few."""

from collections.abc import Callable
from typing import Any

from thinc.api import Model
from thinc.layers import sparselinear

from oarlock import internals
from oarlock.layers.nodes import kind_of


def fits(node: Model) -> bool:
    return kind_of(node) == "sparselinear"


def forward(model: Model, features: Any, is_train: bool) -> tuple[Any, Callable]:
    """Thinc adds into a new array of the full size, and then adds that to the gradient."""
    scores, backprop = sparselinear.forward(model, features, is_train)
    if is_train and model.has_grad("W"):
        internals.set_sparse_layer(backprop, _OwnGradient(model))
    return scores, backprop


class _OwnGradient:
    """Stands for the layer and its ops, and hands out the gradient itself as that new array."""

    def __init__(self, model: Model) -> None:
        self.ops = self
        self.attrs = model.attrs
        self.get_dim = model.get_dim
        self._model = model

    def alloc(self, shape: tuple[int]) -> Any:
        gradient = self._model.get_grad("W")
        is_weights = shape == gradient.shape and self.get_dim("length") > 1
        return gradient if is_weights else self._model.ops.alloc(shape)

    def inc_grad(self, name: str, values: Any) -> None:
        if values is not self._model.get_grad("W"):
            self._model.inc_grad(name, values)
