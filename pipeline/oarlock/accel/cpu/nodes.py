"""What the faster layers ask of Thinc's. Only the function that runs a layer is exchanged."""

from collections.abc import Callable
from typing import Any

import numpy
from thinc.api import Model, NumpyOps

from oarlock.accel import Accelerator, Target
from oarlock.compat import internals
from oarlock.compat.internals import Forward


def layer(name: str, fits: Callable[[Model], bool], forward: Forward) -> Accelerator:
    """An accelerator that gives another forward function to each layer on the host that fits."""

    def find(target: Target) -> list[Model]:
        models = [getattr(pipe, "model", None) for _, pipe in target.nlp.pipeline]
        nodes = {node.id: node for one in models if isinstance(one, Model) for node in one.walk()}
        return [
            node
            for node in nodes.values()
            if fits(node) and all(isinstance(inner.ops, NumpyOps) for inner in node.walk())
        ]

    return Accelerator(name, find, lambda _, node: internals.set_forward(node, forward))


def kind_of(node: Model) -> str | None:
    """The module of Thinc or spaCy whose own code runs this layer. Names can be anything."""
    package, _, module = getattr(internals.forward_of(node), "__module__", "").rpartition(".")
    return module if package in ("thinc.layers", "spacy.ml") else None


def is_chain_of(node: Model, *kinds: str) -> bool:
    return kind_of(node) == "chain" and tuple(map(kind_of, node.layers)) == kinds


def weights_of(node: Model, name: str) -> Any:
    return floats(node.get_param(name))


def gradient_of(node: Model, name: str) -> Any:
    """The array itself, to add to."""
    if not node.has_grad(name):
        node.set_grad(name, node.ops.alloc_f(node.get_param(name).shape))
    return node.get_grad(name)


def floats(array: Any) -> Any:
    return numpy.ascontiguousarray(array, "float32")
