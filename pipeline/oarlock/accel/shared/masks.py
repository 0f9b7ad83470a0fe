"""Dropout masks from a hash of each place, which vectorises where a generator's state cannot."""

from typing import Any

import numpy

from oarlock.accel.shared.kernels import FLOAT, INTEGER, inlined, kernel, writes

_U = numpy.uint32


def draw_mask(shape: tuple[int, ...], rate: float) -> numpy.ndarray:
    """Return a mask that holds 0 with the probability `rate`, and otherwise 1 / (1 - rate)."""
    if not 0 < rate < 1:
        return numpy.full(shape, 1.0 if rate <= 0 else 0.0, "float32")
    mask = numpy.empty(shape, "float32")
    fill_mask(mask.ravel(), *draw_parameters(rate))
    return mask


def draw_parameters(rate: float) -> tuple[int, int, float]:
    """Return a new mask's seed, the hash below which a place is dropped, and the others' value."""
    seed = int(numpy.random.random() * 2**53)
    threshold = int(rate * 2**32)
    return seed, threshold, 1 / (1 - rate)


@inlined
def _mixed(value: Any) -> Any:
    """Hash 32 bits with the constants of MurmurHash3's finaliser."""
    value = _U(_U(value ^ (value >> _U(16))) * _U(0x85EBCA6B))
    value = _U(_U(value ^ (value >> _U(13))) * _U(0xC2B2AE35))
    return _U(value ^ (value >> _U(16)))


@kernel(writes(1), INTEGER, INTEGER, FLOAT)
def fill_mask(mask: Any, seed: int, threshold: int, kept: float) -> None:
    """Set each place to zero with a chance of `threshold` in 2**32, and otherwise to `kept`."""
    low, high, least = _U(seed), _U(seed >> 32), _U(threshold)
    for place in range(len(mask)):
        lot = _mixed(_U(_mixed(_U(_U(place) + low)) ^ high))
        mask[place] = kept if lot >= least else numpy.float32(0)
