"""A transformer's linear layers, each by the library that is fastest for it.

PyTorch's own products on a CPU are Intel MKL's, which lose up to a third on other makers' cores.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_ONEDNN: Any = torch.ops.mkldnn
_HAS_ONEDNN = torch.backends.cpu.get_cpu_capability() == "AVX512" and all(
    hasattr(_ONEDNN, name) for name in ("_linear_pointwise", "_reorder_linear_weight")
)
"""With AVX-512, oneDNN is faster than the BLAS on weights that it has arranged ahead."""


class Products:
    """A function that applies linear layers by PyTorch, oneDNN or Thinc's BLAS."""

    def __init__(self, gemm: Callable | None) -> None:
        """`gemm` is Thinc's on a CPU, and None on a GPU."""
        self._gemm = gemm
        self._arranged: dict[Any, tuple[Tensor, Tensor]] = {}

    def forget_weights(self) -> None:
        """Drop the copies of the weights that were arranged for oneDNN, which training outdates."""
        self._arranged.clear()

    def __call__(self, rows: Tensor, layers: Sequence[Any], activation: Any = None) -> Tensor:
        """Return the outputs of several `torch.nn.Linear`, side by side."""
        if self._gemm is None or torch.is_autocast_enabled("cpu"):
            output = functional.linear(rows, *_joined(layers))
        elif torch.is_grad_enabled() or not _HAS_ONEDNN:
            output = _Product.apply(rows, *_joined(layers), self._gemm)
        else:
            if layers[0] not in self._arranged:
                weights, bias = _joined(layers)
                self._arranged[layers[0]] = _ONEDNN._reorder_linear_weight(weights, 1024), bias
            given = rows, *self._arranged[layers[0]]
            if getattr(activation, "act", None) is functional.gelu:
                return _ONEDNN._linear_pointwise(*given, "gelu", [], "none")
            output = _ONEDNN._linear_pointwise(*given, "none", [], "")
        return activation(output) if activation else output


def _joined(layers: Sequence[Any]) -> tuple[Tensor, Tensor]:
    """Return the weights and the bias of one layer that does the work of all these."""
    if len(layers) == 1:
        return layers[0].weight, layers[0].bias
    weights = torch.cat([layer.weight for layer in layers])
    bias = torch.cat([layer.bias for layer in layers])
    return weights, bias


class _Product(torch.autograd.Function):
    """A linear layer for PyTorch's autograd, whose matrix products are Thinc's."""

    @staticmethod
    def forward(saved: Any, rows: Tensor, weights: Tensor, bias: Tensor, gemm: Callable) -> Tensor:
        saved.gemm = gemm
        saved.save_for_backward(rows, weights)
        return _product(gemm, rows, weights, trans2=True).add_(bias)

    @staticmethod
    def backward(saved: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        (d_output,) = gradients
        rows, weights = saved.saved_tensors
        d_weights = _product(saved.gemm, d_output, rows, trans1=True)
        return _product(saved.gemm, d_output, weights), d_weights, d_output.sum(0), None


def _product(
    gemm: Callable, left: Tensor, right: Tensor, trans1: bool = False, trans2: bool = False
) -> Tensor:
    """Return a matrix product that `gemm` writes into PyTorch's memory.

    That memory is always aligned alike, and MKL's rounding may depend on the alignment.
    """
    height = left.shape[1] if trans1 else left.shape[0]
    width = right.shape[0] if trans2 else right.shape[1]
    output = torch.empty(height, width)
    arrays = (matrix.detach().contiguous().numpy() for matrix in (left, right))
    gemm(*arrays, out=output.numpy(), trans1=trans1, trans2=trans2)
    return output
