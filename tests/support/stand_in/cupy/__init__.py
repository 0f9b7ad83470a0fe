"""Stands in for the part of CuPy that Oarlock, Thinc and spaCy use. Their GPU code runs on it."""

import numpy as _numpy
from numpy import float32, int32, newaxis  # noqa: F401

from cupy import _array, cuda, linalg, random  # noqa: F401
from cupy._array import ndarray
from cupy._kernels import ElementwiseKernel, RawKernel, RawModule, ReductionKernel  # noqa: F401

__version__ = "14.0.0"

for _name in (
    *("abs", "clip", "exp", "isfinite", "isnan", "log", "maximum", "minimum", "sqrt", "square"),
    *("tanh", "where"),
):
    globals()[_name] = _array.elementwise(getattr(_numpy, _name))
for _name in (
    *("all", "any", "arange", "argmax", "argsort", "concatenate", "copyto", "cumsum", "dot"),
    *("fill_diagonal", "full", "hstack", "max", "mean", "nonzero", "ones", "ones_like", "prod"),
    *("outer", "stack", "sum", "tile", "unique", "var", "vstack", "zeros", "zeros_like"),
):
    globals()[_name] = _array.calling(getattr(_numpy, _name))
for _name in ("expand_dims", "may_share_memory", "squeeze"):
    globals()[_name] = _array.calling(getattr(_numpy, _name), launches=0)


def empty(shape, dtype=float):
    return ndarray(shape, dtype)


def empty_like(prototype):
    return ndarray(prototype.shape, prototype.dtype)


def array(obj, dtype=None, copy=True):
    if isinstance(obj, ndarray):
        return obj.astype(dtype or obj.dtype, copy=copy)
    if isinstance(obj, list | tuple) and obj and isinstance(obj[0], ndarray):
        return _array.calling(_numpy.array)(obj, dtype)
    _array.counts["to device"] += 1
    return _array.outside(_numpy.array(obj, dtype))


def asarray(a, dtype=None):
    return a if isinstance(a, ndarray) and dtype in (None, a.dtype) else array(a, dtype)


def ascontiguousarray(a, dtype=None):
    is_done = a.flags.c_contiguous and dtype in (None, a.dtype)
    return _array.calling(_numpy.ascontiguousarray, launches=not is_done)(a, dtype)


def split(ary, indices_or_sections, axis=0):
    ends = _numpy.array([int(end) for end in indices_or_sections], int)
    return _array.outside(_numpy.split(_array.inside(ary), ends, axis))


def from_dlpack(array):
    from cupy import _torch

    return _array.outside(_torch.values_of(array))


def get_default_memory_pool():
    return cuda.MemoryPool()


def get_array_module(*args):
    import cupy

    return cupy if ndarray in map(type, args) else _numpy


def save(file, arr, allow_pickle=None):
    _numpy.save(file, arr.get() if isinstance(arr, ndarray) else arr, allow_pickle=False)


def load(file):
    return array(_numpy.load(file))
