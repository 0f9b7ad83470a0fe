"""The layers of spaCy's tok2vec, each in a few launches and with no wait for the device."""

from collections.abc import Callable
from typing import Any

import numpy
from spacy.tokens import Doc
from thinc.api import Model, NumpyOps
from thinc.layers import dropout
from thinc.layers.chain import forward as run_chain
from thinc.layers.with_array import forward as with_array

from oarlock.accel.cuda.kernels import launch
from oarlock.accel.shared import masks
from oarlock.accel.shared.nodes import (
    gradient_of,
    is_dropout,
    is_normed_maxout,
    is_word_embedding,
    kind_of,
    layer,
    split_rows,
)
from oarlock.patches.hiding import hidden

_HOST = NumpyOps()
ROWS_PER_THREAD = 32


def _floats(model: Model, array: Any) -> Any:
    return model.ops.xp.ascontiguousarray(array, "float32")


def _dropping(xp: Any, rate: float) -> Callable[[Any], Any]:
    """Return a function that drops the same places of each array that it is given."""
    parameters = masks.draw_parameters(rate)

    def drop(values: Any) -> Any:
        output = xp.empty(values.shape, "float32")
        values = xp.ascontiguousarray(values, "float32")
        launch("drop", output.size, values, output.size, *parameters, output)
        return output

    return drop


def _dropout(model: Model, inputs: Any, is_train: bool) -> tuple[Any, Callable]:
    xp = model.ops.xp
    rate = model.attrs["dropout_rate"]
    is_active = is_train and model.attrs["is_enabled"]
    if not (is_active and isinstance(inputs, xp.ndarray) and 0 < rate < 1):
        return dropout.forward(model, inputs, is_train)
    drop = _dropping(xp, rate)
    return drop(inputs), drop


def _check_dropout() -> None:
    import cupy

    numpy.random.seed(0)
    mask = _dropping(cupy, 0.25)(cupy.ones(1000, "float32")).get()
    numpy.random.seed(0)
    if not numpy.array_equal(mask, masks.draw_mask(mask.shape, 0.25)):
        raise ArithmeticError("its mask is not the host's")


def _embed(model: Model, docs: Any, is_train: bool) -> tuple[Any, Callable]:
    """Run `MultiHashEmbed`. Words are hashed on the host, and a batch's rows go in one copy."""
    if not any(map(len, docs)) or not all(isinstance(doc, Doc) for doc in docs):
        return run_chain(model, docs, is_train)
    xp = model.ops.xp
    columns = model.layers[0].attrs["columns"]
    chains = model.layers[2].layers[0].layers
    mixer = model.layers[3].layers[0]
    tables = [chain.layers[1] for chain in chains]
    words = numpy.concatenate([doc.to_array(columns).reshape(-1, len(columns)) for doc in docs])
    words = hidden(model.layers[0], words, is_train)
    keys = []
    for chain, table in zip(chains, tables, strict=True):
        ids = words[chain.layers[0].attrs["index"]].copy()
        keys.append(_HOST.hash(ids, table.attrs["seed"]) % len(table.get_param("E")))
    rows = xp.asarray(numpy.array(keys, "int32"))
    widths = [table.get_dim("nO") for table in tables]

    def for_each_table(kernel: str, array_of: Callable[[Model, str], Any], vectors: Any) -> None:
        for number, (table, width) in enumerate(zip(tables, widths, strict=True)):
            shape = len(words), width, sum(widths[:number]), sum(widths)
            launch(kernel, len(words) * width, array_of(table, "E"), rows[number], *shape, vectors)

    vectors = xp.empty((len(words), sum(widths)), "float32")
    for_each_table("look_up", Model.get_param, vectors)
    rates = [table.attrs.get("dropout_rate") or 0 for table in tables]
    mask = None
    if is_train and any(rates):
        drawn = map(_HOST.get_dropout_mask, [(width,) for width in widths], rates)
        mask = xp.asarray(numpy.concatenate(list(drawn)))
        vectors *= mask
    output, backprop_mixer = mixer(vectors, is_train)

    def backprop(d_docs: Any) -> list:
        d_vectors = backprop_mixer(xp.concatenate(d_docs))
        d_vectors = _floats(model, d_vectors if mask is None else d_vectors * mask)
        for_each_table("backprop_look_up", gradient_of, d_vectors)
        return []

    return split_rows(output, list(map(len, docs))), backprop


def _is_padded(node: Model) -> bool:
    return kind_of(node) == "with_array" and node.attrs["pad"] > 0


def _padded(model: Model, docs: Any, is_train: bool) -> tuple[Any, Callable]:
    """Run `with_array`, with the rows of zeros around all the documents made at once.

    Thinc makes the rows before each document in a launch of their own.
    """
    if not (isinstance(docs, list) and any(map(len, docs))):
        return with_array(model, docs, is_train)
    ops: Any = model.ops
    lengths = numpy.array([len(doc) for doc in docs])
    gaps = (model.attrs["pad"] * (lengths > 0).cumsum()).repeat(lengths)
    rows = ops.asarray1i(numpy.arange(len(gaps)) + gaps)

    def spread(arrays: list[Any]) -> Any:
        flat = ops.flatten(arrays)
        shape = len(gaps) + int(gaps[-1]) + model.attrs["pad"], *flat.shape[1:]
        padded = ops.xp.zeros(shape, flat.dtype)
        padded[rows] = flat
        return padded

    def gathered(padded: Any) -> list[Any]:
        return split_rows(padded[rows], lengths.tolist())

    output, backprop = model.layers[0](spread(docs), is_train)
    return gathered(output), lambda d_docs: gathered(backprop(spread(d_docs)))


def _maxout(model: Model, inputs: Any, is_train: bool) -> tuple[Any, Callable]:
    """Run a maxout with layer norm, with one launch for all that follows the matrix product."""
    dense, norm = model.layers
    xp = model.ops.xp
    gemm: Callable = model.ops.gemm
    weights: Any = dense.get_param("W")
    gain = norm.get_param("G")
    rows = len(inputs)
    width, pieces, _ = weights.shape
    sizes = rows, width, pieces
    matrix = weights.reshape(width * pieces, -1)
    products = _floats(model, gemm(inputs, matrix, trans2=True))
    shape = rows, width
    normed = xp.empty(shape, "float32")
    output = xp.empty(shape, "float32")
    which = xp.empty(shape, "uint8")
    scales = xp.empty(rows, "float32")
    kept = which, normed, scales
    vectors = dense.get_param("b"), gain, norm.get_param("b")
    launch("normalise_best", rows, products, *vectors, *sizes, *kept, output)

    def backprop(d_output: Any) -> Any:
        if d_output.shape != shape:
            raise ValueError(f"A gradient of {d_output.shape} came back for an output of {shape}.")
        d_output = _floats(model, d_output)
        d_products = xp.empty((rows, len(matrix)), "float32")
        launch("backprop_best", rows, d_output, gain, *sizes, *kept, d_products)
        bands = (rows + ROWS_PER_THREAD - 1) // ROWS_PER_THREAD
        sums = gradient_of(dense, "b"), gradient_of(norm, "G"), gradient_of(norm, "b")
        launch("add_to_vectors", bands * width, d_output, normed, d_products, *sizes, bands, *sums)
        dense.inc_grad("W", gemm(d_products, inputs, trans1=True).reshape(weights.shape))
        return gemm(d_products, matrix)

    return output, backprop


EMBEDDING = layer("hash embeddings", is_word_embedding, _embed, on_gpu=True)
PADDING = layer("gaps between documents", _is_padded, _padded, on_gpu=True)
MAXOUT = layer("maxout with layer norm", is_normed_maxout, _maxout, on_gpu=True)
DROPOUT = layer("dropout", is_dropout, _dropout, on_gpu=True, check=_check_dropout)
