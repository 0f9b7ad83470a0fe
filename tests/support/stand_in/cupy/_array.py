"""The device's arrays. They refuse what CuPy's refuse, and count what would cost time on a GPU."""

from collections import Counter
from types import SimpleNamespace

import numpy

counts = Counter()
"""Under "to device", "to host", "waits", "launches", "conversions" and "seeds"."""


def outside(result):
    if isinstance(result, tuple | list):
        return type(result)(map(outside, result))
    if not isinstance(result, numpy.ndarray | numpy.generic):
        return result
    array = object.__new__(ndarray)
    array._values = numpy.asarray(result)
    return array


def inside(value):
    """Of an argument of a kernel."""
    if isinstance(value, numpy.ndarray):
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    if isinstance(value, tuple | list):
        return type(value)(map(inside, value))
    return value._values if isinstance(value, ndarray) else value


def calling(function, launches=1):
    def call(*args, **kwargs):
        counts["launches"] += launches
        result = function(*inside(args), **{name: inside(one) for name, one in kwargs.items()})
        return kwargs["out"] if kwargs.get("out") is not None else outside(result)

    return call


def elementwise(function):
    def call(*args, **kwargs):
        if any(isinstance(one, tuple | list) for one in args):
            raise TypeError("Unsupported type <class 'list'>")
        return calling(function)(*args, **kwargs)

    return call


def _index(where):
    """Arrays of indices may be on the host. The size of a mask's result must be waited for."""
    parts = []
    for part in where if isinstance(where, tuple) else (where,):
        if isinstance(part, slice):
            ends = part.start, part.stop, part.step
            part = slice(*(None if end is None else int(end) for end in ends))
        elif isinstance(part, ndarray | numpy.ndarray | list):
            counts.update(["launches", *["to device"] * (not isinstance(part, ndarray))])
            part = part._values if isinstance(part, ndarray) else numpy.asarray(part)
            part = part if part.size else part.astype(int)
            counts["waits"] += part.dtype == bool
        parts.append(part)
    return tuple(parts)


class _Flags:
    def __init__(self, flags):
        self.c_contiguous, self.f_contiguous = flags.c_contiguous, flags.f_contiguous

    def __getitem__(self, name):
        return getattr(self, name.lower())


class ndarray:
    __hash__ = None

    def __init__(self, shape, dtype=float, memptr=None, strides=None, order="C"):
        self._values = numpy.empty(shape, dtype, order)
        if self._values.dtype.kind == "f":
            self._values.fill(numpy.nan)

    def __array__(self, *_, **__):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")

    def __array_ufunc__(self, ufunc, method, *args, out=(None,), **kwargs):
        return elementwise(getattr(ufunc, method))(*args, out=out[0], **kwargs)

    def __array_function__(self, function, types, args, kwargs):
        import cupy

        if not all(issubclass(kind, ndarray) for kind in types):
            return NotImplemented
        return getattr(cupy, function.__name__)(*args, **kwargs)

    shape = property(lambda self: self._values.shape)
    size = property(lambda self: self._values.size)
    ndim = property(lambda self: self._values.ndim)
    nbytes = property(lambda self: self._values.nbytes)
    dtype = property(lambda self: self._values.dtype)
    flags = property(lambda self: _Flags(self._values.flags))
    data = property(lambda self: SimpleNamespace(ptr=self._values.ctypes.data))
    T = property(lambda self: outside(self._values.T))

    def __len__(self):
        return len(self._values)

    def __iter__(self):
        return (self[index] for index in range(len(self)))

    def __getitem__(self, where):
        return outside(self._values[_index(where)])

    def __setitem__(self, where, value):
        counts["launches"] += 1
        self._values[_index(where)] = inside(numpy.asarray(value) if type(value) is list else value)

    def __deepcopy__(self, _):
        return self.copy()

    def __reduce__(self):
        import cupy

        return cupy.array, (self.get(),)

    def get(self, stream=None, order="C", out=None):
        counts.update(("to host", "waits"))
        if out is None:
            return self._values.copy()
        assert (out.shape, out.dtype, out.flags.c_contiguous) == (self.shape, self.dtype, True)
        out[...] = self._values
        return out

    def set(self, arr, stream=None):
        assert (arr.shape, arr.dtype) == (self.shape, self.dtype) and self.flags.c_contiguous
        counts["to device"] += 1
        self._values[...] = arr

    def astype(self, dtype, order="K", casting=None, subok=None, copy=True):
        counts["launches"] += copy or self.dtype != dtype
        return outside(self._values.astype(dtype, order, copy=copy))

    def toDlpack(self):
        counts["conversions"] += 1
        return self._values.__dlpack__()


def _in_place(name):
    def call(self, other):
        elementwise(getattr(numpy.ndarray, name))(self, other)
        return self

    return call


def _on_host(name):
    return lambda self, *args: getattr(self.get(), name)(*args)


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "matmul"):
    for _method in (f"__{_name}__", f"__r{_name}__"):
        setattr(ndarray, _method, elementwise(getattr(numpy.ndarray, _method)))
    setattr(ndarray, f"__i{_name}__", _in_place(f"__i{_name}__"))
for _name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "abs", "invert"):
    setattr(ndarray, f"__{_name}__", elementwise(getattr(numpy.ndarray, f"__{_name}__")))
for _name in (
    *("all", "any", "argmax", "clip", "copy", "cumsum", "dot", "fill", "flatten", "max", "mean"),
    *("min", "sum", "take", "var"),
):
    setattr(ndarray, _name, calling(getattr(numpy.ndarray, _name)))
for _name in ("ravel", "reshape", "squeeze", "transpose", "view"):
    setattr(ndarray, _name, calling(getattr(numpy.ndarray, _name), launches=0))
for _name in ("__bool__", "__int__", "__float__", "__format__", "item", "tolist"):
    setattr(ndarray, _name, _on_host(_name))
