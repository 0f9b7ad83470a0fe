"""How a kernel is declared."""

from collections.abc import Callable
from typing import Any

import numba


def reads(dimensions: int, dtype: str = "float32") -> Any:
    """A contiguous array. Weights from disk are read-only, and a writeable array also fits."""
    return numba.types.Array(getattr(numba, dtype), dimensions, "C", readonly=True)


def writes(dimensions: int, dtype: str = "float32") -> Any:
    return numba.types.Array(getattr(numba, dtype), dimensions, "C")


FLOAT, INTEGER = numba.float32, numba.int64
inlined = numba.njit(inline="always")


def kernel(*arguments: Any, exact: bool = False) -> Callable[[Callable], Callable]:
    """Compiled on import for these arguments, or read from the cache of an earlier process.

    Unless it is `exact`, its sums may be reordered to fill the vector units. NaN stays NaN.
    """
    options: dict[str, Any] = {
        "fastmath": False if exact else {"reassoc", "contract", "nsz"},
        "error_model": "numpy",
        "nogil": True,
    }

    def compiled(function: Callable) -> Callable:
        try:
            return numba.njit(arguments, cache=True, **options)(function)
        except (RuntimeError, OSError):  # No folder takes the cache.
            return numba.njit(arguments, **options)(function)

    return compiled
