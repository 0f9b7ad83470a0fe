"""Stands in for the CuPy calls that Oarlock makes. Like CuPy's, its arrays refuse NumPy's."""

from types import SimpleNamespace

import numpy as _numpy

from cupy import cuda, random  # noqa: F401

__version__ = "14.0.0"


def _inside(value):
    if isinstance(value, _numpy.ndarray | list):
        raise TypeError("a host array was mixed with a device array")
    return value._values if isinstance(value, ndarray) else value


class ndarray:
    __array_ufunc__ = None

    def __init__(self, values):
        self._values = values

    def __array__(self, *_, **__):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")

    shape = property(lambda self: self._values.shape)
    size = property(lambda self: self._values.size)
    dtype = property(lambda self: self._values.dtype)
    data = property(lambda self: SimpleNamespace(ptr=self._values.ctypes.data))

    def __getitem__(self, where):
        return ndarray(self._values[where])

    def __setitem__(self, where, value):
        self._values[where] = _inside(value)

    def __iadd__(self, other):
        self._values += _inside(other)
        return self

    def __imul__(self, other):
        self._values *= _inside(other)
        return self

    def __eq__(self, other):
        return ndarray(self._values == _inside(other))

    def all(self):
        return self._values.all()

    def any(self):
        return self._values.any()

    def fill(self, value):
        self._values.fill(value)

    def reshape(self, *shape):
        return ndarray(self._values.reshape(*shape))

    def get(self, stream=None, order="C", out=None):
        if out is None:
            return self._values.copy()
        assert (out.shape, out.dtype, out.flags.c_contiguous) == (self.shape, self.dtype, True)
        out[...] = self._values
        return out

    def set(self, arr):
        assert (arr.shape, arr.dtype) == (self.shape, self.dtype)
        self._values[...] = arr


def zeros(shape, dtype):
    return ndarray(_numpy.zeros(shape, dtype))


def asarray(a):
    return a if isinstance(a, ndarray) else ndarray(_numpy.array(a))


def may_share_memory(a, b):
    return _numpy.may_share_memory(_inside(a), _inside(b))


def get_default_memory_pool():
    return cuda.MemoryPool()
