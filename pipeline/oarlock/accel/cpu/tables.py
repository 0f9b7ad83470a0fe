"""A table of hash embeddings, wherever `embedding.py` does not take over the whole layer."""

from collections.abc import Callable
from typing import Any

import numpy
from thinc.api import Model

from oarlock.accel.shared.nodes import floats, gradient_of, kind_of, layer, weights_of


def is_table(node: Model) -> bool:
    """Say whether this is Thinc's `HashEmbed`."""
    return kind_of(node) == "hashembed"


def look_up(model: Model, ids: Any, is_train: bool) -> tuple[Any, Callable]:
    """Run `HashEmbed`, with a backprop that adds only to the rows that were used.

    Thinc's backprop fills a new table, and then adds all of that to the gradient.
    """
    ops: Any = model.ops
    table = weights_of(model, "E")
    if not len(ids):
        return table[:0].copy(), lambda _: ops.alloc1i(0)
    rows = ops.hash(numpy.ascontiguousarray(ids, "uint64"), model.attrs["seed"]) % len(table)
    rate = model.attrs.get("dropout_rate") if is_train else None
    mask = ops.get_dropout_mask(table.shape[1:], rate) if rate else None
    output = ops.gather_add(table, rows)

    def backprop(d_output: Any) -> Any:
        d_output = floats(d_output if mask is None else d_output * mask)
        for column in numpy.ascontiguousarray(rows.T, "int32"):
            ops.scatter_add(gradient_of(model, "E"), column, d_output)
        return ops.alloc1i(len(ids))

    if mask is not None:
        output = output * mask
    return output, backprop


TABLES = layer("hash embeddings", is_table, look_up)
