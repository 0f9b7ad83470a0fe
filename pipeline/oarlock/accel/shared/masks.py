"""Dropout masks from a hash of each place, which vectorises where a generator's state cannot."""

from typing import Any

import numpy

from oarlock.accel.shared.kernels import FLOAT, INTEGER, inlined, kernel, writes

_U = numpy.uint32


def draw_mask(shape: tuple[int, ...], rate: float) -> numpy.ndarray:
    if not 0 < rate < 1:
        return numpy.full(shape, rate <= 0, "float32")
    mask = numpy.empty(shape, "float32")
    fill_mask(mask.ravel(), *draw_lot(rate))
    return mask


def draw_lot(rate: float) -> tuple[int, int, float]:
    """A mask's seed, the hash below which a place is dropped, and the value of the others."""
    return int(numpy.random.random() * 2**53), int(rate * 2**32), 1 / (1 - rate)


@inlined
def _mixed(value: Any) -> Any:
    """With the constants of MurmurHash3's finaliser."""
    value = _U(_U(value ^ (value >> _U(16))) * _U(0x85EBCA6B))
    value = _U(_U(value ^ (value >> _U(13))) * _U(0xC2B2AE35))
    return _U(value ^ (value >> _U(16)))


@kernel(writes(1), INTEGER, INTEGER, FLOAT)
def fill_mask(mask: Any, seed: int, threshold: int, kept: float) -> None:
    """Zero with a chance of `threshold` in 2**32."""
    low, high, least = _U(seed), _U(seed >> 32), _U(threshold)
    for place in range(len(mask)):
        lot = _mixed(_U(_mixed(_U(_U(place) + low)) ^ high))
        mask[place] = kept if lot >= least else numpy.float32(0)
