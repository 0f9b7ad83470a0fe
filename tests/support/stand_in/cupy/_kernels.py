"""CUDA C, compiled for the host. Its threads run in turn, so none may wait for another."""

import ctypes
import hashlib
import os
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import numpy

from cupy._array import counts, inside, outside

_BEFORE = """
#include <math.h>
#include <utility>
#define __global__
#define __device__
struct Place { unsigned x; };
static thread_local Place gridDim, blockDim, blockIdx, threadIdx;
template <class A, class B> auto min(A a, B b) { return a < b ? a : b; }
template <class A, class B> auto max(A a, B b) { return a > b ? a : b; }
inline float rsqrtf(float value) { return 1 / sqrtf(value); }
inline void atomicAdd(float* total, float value) { *total += value; }
// As the driver does, this reads each argument as the type that the kernel declares.
template <class... A, size_t... N>
void call(void (*kernel)(A...), void** given, std::index_sequence<N...>) {
    kernel(*(A*)given[N]...);
}
template <class... A>
bool launch(void (*kernel)(A...), unsigned grid, unsigned block, void** given, int count) {
    if (count != sizeof...(A)) return false;
    gridDim.x = grid, blockDim.x = block;
    for (blockIdx.x = grid; blockIdx.x--;)
        for (threadIdx.x = block; threadIdx.x--;)
            call(kernel, given, std::index_sequence_for<A...>());
    return true;
}
"""
_ENTRY = """extern "C" bool run{}(unsigned grid, unsigned block, void** given, int count) {{
    return launch(device::{}, grid, block, given, count); }}
"""


@cache
def _compiled(code, names):
    source = f"{_BEFORE}namespace device {{\n{code}\n}}\n"
    source += "".join(_ENTRY.format(*numbered) for numbered in enumerate(names))
    folder = Path(__file__).parents[4] / ".pytest_cache/cuda"
    library = folder / f"{hashlib.sha256(source.encode()).hexdigest()[:20]}.so"
    if not library.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            command = ["c++", "-xc++", "-std=c++17", "-O1", "-w", "-fPIC", "-shared", "-o"]
            subprocess.run([*command, f"{scratch}/new", "-"], input=source.encode(), check=True)
            os.replace(f"{scratch}/new", library)
    return ctypes.CDLL(str(library))


def _launch(entry, grid, block, args):
    """An array goes as its address, whatever its strides. Python's numbers have eight bytes."""
    ((blocks,), (threads,)) = grid, block
    assert blocks > 0 and 0 < threads <= 1024
    held = numpy.zeros(len(args), "uint64")
    for place, value in enumerate(inside(args)):
        value = numpy.array(value.ctypes.data if isinstance(value, numpy.ndarray) else value)
        held[place:].view(value.dtype)[0] = value
    addresses = held.ctypes.data + 8 * numpy.arange(len(args), dtype="uint64")
    entry.restype = ctypes.c_bool
    counts["launches"] += 1
    assert entry(int(blocks), threads, ctypes.c_void_p(addresses.ctypes.data), len(args))


class RawModule:
    def __init__(self, *, code=None, options=(), name_expressions=None):
        self._code, self._names = code, tuple(name_expressions or ())

    def get_function(self, name):
        names = self._names or (name,)
        entry = _compiled(self._code, names)[f"run{names.index(name)}"]
        return lambda grid, block, args: _launch(entry, grid, block, args)


class RawKernel:
    def __init__(self, code, name):
        self._code, self._name = code, name

    def __call__(self, grid, block, args):
        _launch(_compiled(self._code, (self._name,)).run0, grid, block, args)


class ElementwiseKernel:
    """For flat arrays of one length, and numbers."""

    def __init__(self, in_params, out_params, operation, name="kernel"):
        self._params = [one.split() for one in f"{in_params},{out_params}".split(",")]
        self._operation = operation

    def __call__(self, *args):
        given = inside(args)
        first = next(one for one in given if isinstance(one, numpy.ndarray))
        arrays = [
            one.ravel() if numpy.ndim(one) else numpy.full(first.size, one, first.dtype)
            for one in given
        ]
        typed = {"float32": "float", "int32": "int"}[first.dtype.name]
        listed = "".join(f"{kind}* all_{name}, " for kind, name in self._params)
        each = "".join(f"{kind}& {name} = all_{name}[i]; " for kind, name in self._params)
        loop = f"for (long long i = 0; i < size; i++) {{ {each}{self._operation}; }}"
        code = f"typedef {typed} T; void each({listed}long long size) {{ {loop} }}"
        RawKernel(code, "each")((1,), (1,), (*outside(arrays), first.size))


class ReductionKernel:
    """For the one that Thinc has, which asks whether a condition always holds."""

    def __init__(self, in_params, out_params, map_expr, reduce_expr, post_map_expr, identity, name):
        assert (out_params, reduce_expr) == ("bool r", "a & b")
        self._each = ElementwiseKernel(in_params, out_params, f"r = {map_expr}")

    def __call__(self, *args):
        holds = numpy.empty(args[0].size, bool)
        self._each(*args, outside(holds))
        return outside(holds.all())
