"""Arrays on the host or on a GPU. One model has both: spaCy keeps a parser's output on the host."""

import sys
from typing import Any

import numpy


def module_of(array: Any) -> Any:
    return numpy if isinstance(array, numpy.ndarray) else sys.modules["cupy"]


def on_host(array: Any) -> numpy.ndarray:
    return array if isinstance(array, numpy.ndarray) else array.get()


def host_copy(array: Any) -> numpy.ndarray:
    return array.copy() if isinstance(array, numpy.ndarray) else array.get()


def beside(other: Any, values: Any) -> Any:
    """`values` where `other` is, without a copy if they are there already."""
    return on_host(values) if isinstance(other, numpy.ndarray) else module_of(other).asarray(values)
