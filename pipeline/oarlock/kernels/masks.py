"""Dropout masks from a hash of each place, which vectorises where a generator's state cannot."""

from typing import Any

import numpy

from oarlock.kernels.compiling import FLOAT, INTEGER, inlined, kernel, writes

_U = numpy.uint32


@inlined
def _mixed(value: Any) -> Any:
    """With the constants of MurmurHash3's finaliser."""
    value = _U(_U(value ^ (value >> _U(16))) * _U(0x85EBCA6B))
    value = _U(_U(value ^ (value >> _U(13))) * _U(0xC2B2AE35))
    return _U(value ^ (value >> _U(16)))


@kernel(writes(1), INTEGER, INTEGER, FLOAT)
def fill(mask: Any, seed: int, threshold: int, kept: float) -> None:
    """Zero with a chance of `threshold` in 2**32."""
    low, high, least = _U(seed), _U(seed >> 32), _U(threshold)
    for place in range(len(mask)):
        lot = _mixed(_U(_mixed(_U(_U(place) + low)) ^ high))
        mask[place] = kept if lot >= least else numpy.float32(0)
