"""Maxout with layer norm, of which spaCy's tok2vec is built."""

from collections.abc import Callable
from typing import Any

import numpy
from thinc.api import Model

from oarlock.kernels import maxout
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
        d_products = numpy.empty((len(inputs), len(matrix)), "float32")
        sums = gradient_of(dense, "b").ravel(), gradient_of(norm, "G"), gradient_of(norm, "b")
        maxout.backward(floats(d_output), gain, *kept, d_products, *sums)
        dense.inc_grad("W", gemm(d_products, inputs, trans1=True).reshape(weights.shape))
        return gemm(d_products, matrix)

    return output, backprop
