"""Maxout with layer norm, of which spaCy's tok2vec is built."""

from collections.abc import Callable
from typing import Any

import numpy
from thinc.api import Model

from oarlock.kernels import maxout, strips
from oarlock.layers.nodes import floats, gradient_of, is_chain_of, weights_of


def fits(node: Model) -> bool:
    return is_chain_of(node, "maxout", "layernorm") and node.layers[0].get_dim("nP") < 256


def forward(model: Model, inputs: Any, is_train: bool) -> tuple[Any, Callable]:
    dense, norm = model.layers
    gemm: Callable = model.ops.gemm
    weights, gain = weights_of(dense, "W"), weights_of(norm, "G")
    matrix, shape = weights.reshape(-1, weights.shape[2]), (len(inputs), len(gain))
    products = floats(gemm(inputs, matrix, trans2=True))
    normed, output = numpy.empty(shape, "float32"), numpy.empty(shape, "float32")
    kept = numpy.empty(shape, "uint8"), normed, numpy.empty(len(inputs), "float32")
    bias = weights_of(dense, "b").ravel()
    maxout.forward(products, bias, gain, weights_of(norm, "b"), *kept, output)

    def backprop(d_output: Any) -> Any:
        if d_output.shape != shape:
            raise ValueError(f"A gradient of {d_output.shape} came back for an output of {shape}.")
        d_best, winners = numpy.empty(shape, "float32"), numpy.empty(shape, "uint32")
        sums = gradient_of(dense, "b").ravel(), gradient_of(norm, "G"), gradient_of(norm, "b")
        maxout.backward(floats(d_output), gain, *kept, d_best, winners, *sums)
        d_matrix = gradient_of(dense, "W").reshape(matrix.shape)
        _add_product(strips.add_to_weights, d_best, winners, floats(inputs), d_matrix)
        d_inputs = numpy.zeros(inputs.shape, "float32")
        _add_product(strips.add_to_inputs, d_best, winners, matrix, d_inputs)
        return d_inputs

    return output, backprop


def _add_product(kernel: Callable, d_best: Any, winners: Any, operand: Any, total: Any) -> None:
    rows, width = total.shape
    if width % strips.STRIP:
        padded = numpy.zeros((rows, width + -width % strips.STRIP), "float32")
        kernel(d_best, winners, operand, padded)
        total += padded[:, :width]
    else:
        kernel(d_best, winners, operand, total)
