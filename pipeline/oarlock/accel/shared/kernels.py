"""The decorator and the argument types with which a Numba kernel is declared."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numba
import numba.extending
import platformdirs


def reads(dimensions: int, dtype: str = "float32") -> Any:
    """Return the type of a contiguous array that a kernel only reads.

    Weights from disk are read-only, and a writeable array also fits this type.
    """
    return numba.types.Array(getattr(numba, dtype), dimensions, "C", readonly=True)


def writes(dimensions: int, dtype: str = "float32") -> Any:
    """Return the type of a contiguous array that a kernel writes to."""
    return numba.types.Array(getattr(numba, dtype), dimensions, "C")


def tuple_of(*arguments: Any) -> Any:
    """Return the type of a tuple whose items have these types."""
    return numba.core.types.Tuple(arguments)


Array = Any
FLOAT, INTEGER = numba.float32, numba.int64
inlined = numba.njit(inline="always")
intrinsic: Any = numba.extending.intrinsic


@contextmanager
def _cache_outside_the_package() -> Iterator[None]:
    """Have Numba keep its cache in the user's cache folder, unless it has been given another.

    Files that pip does not know would outlast an uninstall, as an empty package `oarlock`.
    """
    settings: Any = numba.config
    before = settings.CACHE_DIR
    settings.CACHE_DIR = before or platformdirs.user_cache_dir("oarlock")
    try:
        yield
    finally:
        settings.CACHE_DIR = before


def kernel(*arguments: Any, exact: bool = False) -> Callable[[Callable], Callable]:
    """Return a decorator that compiles a function, on import, for arguments of these types.

    The code is read from the cache if an earlier process has compiled it. Unless the kernel is
    `exact`, its sums may be reordered to fill the vector units. NaN stays NaN.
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
