"""Recognising Thinc's layers and reaching their weights, for the faster layers.

Only the function that runs a layer is exchanged.
"""

from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Any

import numpy
from spacy.language import Language
from thinc.api import Model, NumpyOps

from oarlock.accel import Accelerator, Target
from oarlock.patches import internals
from oarlock.patches.internals import Forward


def layer(
    name: str,
    fits: Callable[[Model], bool],
    forward: Forward,
    on_gpu: bool = False,
    check: Callable[[], None] | None = None,
) -> Accelerator:
    """Return an accelerator that gives `forward` to each layer that fits, on one kind of device."""

    def find(target: Target) -> list[Model]:
        nodes = nodes_of(target.nlp)
        replaced = {id(inner) for node in filter(on_arrays, nodes) for inner in node.walk()}
        return [
            node
            for node in nodes
            if id(node) not in replaced
            and fits(node)
            and all(is_on_gpu(inner) == on_gpu for inner in node.walk())
        ]

    def apply(_: Target, node: Model) -> None:
        internals.set_forward(node, forward)

    return Accelerator(name, find, apply, on_gpu, check)


def layer_on_arrays(
    name: str, fits: Callable[[Model], bool], make: Callable[[Target, Model], Forward]
) -> Accelerator:
    """Return an accelerator that gives each layer that fits on the host a function of its own.

    That takes the place of all the layers inside, and has a method `on_arrays` for a whole batch.
    """

    def apply(target: Target, node: Model) -> None:
        internals.set_forward(node, make(target, node))

    return Accelerator(name, layer(name, fits, make).find, apply)  # type: ignore[arg-type]


def on_arrays(node: Model) -> Any:
    """Return the function that runs a layer if it can take a batch as arrays, and else None."""
    forward = internals.forward_of(node)
    return forward if hasattr(forward, "on_arrays") else None


def nodes_of(nlp: Language) -> list[Model]:
    """Return every layer of the pipeline's models. A layer that is shared is listed once."""
    nodes: dict[int, Model] = {}
    for _, pipe in nlp.pipeline:
        model = getattr(pipe, "model", None)
        if isinstance(model, Model):
            for node in model.walk():
                nodes[id(node)] = node
    return list(nodes.values())


def is_on_gpu(node: Model) -> bool:
    """Say whether this layer computes on a GPU."""
    return not isinstance(node.ops, NumpyOps)


def kind_of(node: Model) -> str | None:
    """Return the module of Thinc or spaCy whose own code runs this layer, or else None.

    A layer's name would not tell, because it can be anything.
    """
    package, _, module = getattr(internals.forward_of(node), "__module__", "").rpartition(".")
    return module if package in ("thinc.layers", "spacy.ml") else None


def is_chain_of(node: Model, *kinds: str) -> bool:
    """Say whether this is a chain of exactly these kinds of layer, in this order."""
    return kind_of(node) == "chain" and tuple(map(kind_of, node.layers)) == kinds


def is_dropout(node: Model) -> bool:
    """Say whether this is Thinc's dropout layer."""
    return kind_of(node) == "dropout"


def is_normed_maxout(node: Model) -> bool:
    """Say whether this is a maxout with layer norm, whose best piece can be kept in a byte."""
    return is_chain_of(node, "maxout", "layernorm") and node.layers[0].get_dim("nP") < 256


def is_word_embedding(node: Model) -> bool:
    """Say whether this is `MultiHashEmbed` without static vectors, which embeds a word alike."""
    wrapped = "with_array", "with_array"
    if not is_chain_of(node, "featureextractor", "list2ragged", *wrapped, "ragged2list"):
        return False
    tables, mixer = (inner.layers[0] for inner in node.layers[2:4])
    return (
        kind_of(tables) == "concatenate"
        and all(is_chain_of(table, "array_getitem", "hashembed") for table in tables.layers)
        and is_chain_of(mixer, "chain", "dropout")
        and is_chain_of(mixer.layers[0], "maxout", "layernorm")
    )


def weights_of(node: Model, name: str) -> Any:
    """Return a parameter of a layer on the host as a contiguous array of float32."""
    return floats(node.get_param(name))


def gradient_of(node: Model, name: str) -> Any:
    """Return a parameter's live gradient, to add to. If it has none yet, that starts at zero."""
    if not node.has_grad(name):
        node.set_grad(name, node.ops.alloc_f(node.get_param(name).shape))
    return node.get_grad(name)


def floats(array: Any) -> Any:
    """Return an array as contiguous float32, without a copy if it is that already."""
    return numpy.ascontiguousarray(array, "float32")


def split_rows(array: Any, lengths: list[int]) -> list[Any]:
    """Cut an array into consecutive views with these numbers of rows."""
    return [array[start:stop] for start, stop in pairwise([0, *accumulate(lengths)])]
