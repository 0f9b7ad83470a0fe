"""How a kernel is declared."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numba
import numba.extending
import platformdirs


def reads(dimensions: int, dtype: str = "float32") -> Any:
    """A contiguous array. Weights from disk are read-only, and a writeable array also fits."""
    return numba.types.Array(getattr(numba, dtype), dimensions, "C", readonly=True)


def writes(dimensions: int, dtype: str = "float32") -> Any:
    return numba.types.Array(getattr(numba, dtype), dimensions, "C")


def several(*arguments: Any) -> Any:
    return numba.core.types.Tuple(arguments)


Array = Any
FLOAT, INTEGER = numba.float32, numba.int64
inlined = numba.njit(inline="always")
intrinsic: Any = numba.extending.intrinsic


@contextmanager
def _cache_outside_the_package() -> Iterator[None]:
    """Files that pip does not know would outlast an uninstall, as an empty package `oarlock`."""
    settings: Any = numba.config
    before = settings.CACHE_DIR
    settings.CACHE_DIR = before or platformdirs.user_cache_dir("oarlock")
    try:
        yield
    finally:
        settings.CACHE_DIR = before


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
            with _cache_outside_the_package():
                return numba.njit(arguments, cache=True, **options)(function)
        except (RuntimeError, OSError):  # No folder takes the cache.
            return numba.njit(arguments, **options)(function)

    return compiled
