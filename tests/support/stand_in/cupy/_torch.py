"""PyTorch's tensors count as being on the device too, and their work is counted with CuPy's."""

import torch
from thinc import util
from torch.utils._python_dispatch import TorchDispatchMode

from cupy._array import counts, ndarray

_from_dlpack = torch.utils.dlpack.from_dlpack


def _copying(make):
    def call(source):
        counts["to device"] += hasattr(source, "__array_interface__")
        assert not isinstance(source, ndarray)
        return make(source)

    return call


def on_device():
    """Thinc's modules have imported these functions by name, so their code is exchanged."""
    if torch.utils.dlpack.from_dlpack is _from_dlpack:
        util.get_torch_default_device.__code__ = (lambda: torch.device("cpu")).__code__
        util.is_torch_cuda_array.__code__ = (lambda obj: isinstance(obj, torch.Tensor)).__code__
        torch.utils.dlpack.from_dlpack = _copying(_from_dlpack)
        torch.from_numpy = _copying(torch.from_numpy)


def values_of(capsule):
    counts["conversions"] += 1
    return _from_dlpack(capsule).numpy()


class Counting(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation is torch.ops.aten._local_scalar_dense.default:
            counts.update(("to host", "waits"))
        elif not operation.is_view:
            counts["launches"] += 1
        return operation(*args, **(kwargs or {}))
