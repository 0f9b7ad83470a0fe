"""spaCy's hash embeddings."""

from collections.abc import Callable
from typing import Any

import numpy
from thinc.api import Model
from thinc.layers.chain import forward as run_chain

from oarlock.accel.shared.kernels import Array, kernel, reads, writes
from oarlock.accel.shared.nodes import (
    floats,
    gradient_of,
    is_word_embedding,
    kind_of,
    layer,
    split_rows,
    weights_of,
)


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


def embed_each_type_once(model: Model, docs: Any, is_train: bool) -> tuple[Any, Callable]:
    """Run `MultiHashEmbed` on a batch's distinct words, and give each token its word's vector."""
    if not any(map(len, docs)):
        return run_chain(model, docs, is_train)
    tables = model.layers[2].layers[0]
    mixer, dropout = model.layers[3].layers[0].layers
    by_doc, _ = model.layers[0](docs, is_train)
    features = numpy.ascontiguousarray(numpy.concatenate(by_doc))
    firsts, types = numpy.empty((2, len(features)), "int32")
    count = number_rows(features, firsts, types)
    looked_up, backprop_tables = tables(features[firsts[:count]], is_train)
    vectors, backprop_mixer = mixer(looked_up, is_train)
    output, backprop_dropout = dropout(vectors.take(types, axis=0), is_train)

    def backprop(d_docs: Any) -> list:
        d_vectors = numpy.zeros_like(vectors)
        ops: Any = model.ops
        ops.scatter_add(d_vectors, types, floats(backprop_dropout(numpy.concatenate(d_docs))))
        backprop_tables(backprop_mixer(d_vectors))
        return []

    return split_rows(output, list(map(len, by_doc))), backprop


@kernel(reads(2, "uint64"), writes(1, "int32"), writes(1, "int32"))
def number_rows(table: Array, firsts: Array, numbers: Array) -> int:
    """Give equal rows one number, list each number's first row, and return how many there are."""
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


DISTINCT_WORDS = layer("embedding each word once", is_word_embedding, embed_each_type_once)
TABLES = layer("hash embeddings", is_table, look_up)
