"""The decorator and the argument types with which a Numba kernel is declared."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numba
import numba.extending
import platformdirs
from numba.core import event

from oarlock import log
from oarlock.storage.fingerprint import fingerprint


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
BOOLEAN, FLOAT, INTEGER = numba.boolean, numba.float32, numba.int64
inlined = numba.njit(inline="always")
intrinsic: Any = numba.extending.intrinsic


@cache
def _edition() -> str:
    """Return a name for this version of the kernels.

    Numba notices a change in a kernel's own file, but not in the files of what the kernel calls.
    """
    package = Path(__file__).parents[1]
    files = sorted([*package.glob("cpu/*.py"), *package.glob("shared/*.py")])
    return f"kernels-{fingerprint(*map(Path.read_bytes, files))}"


@contextmanager
def _cache_outside_the_package() -> Iterator[None]:
    """Have Numba keep its cache in the user's cache folder, unless it has been given another.

    Files that pip does not know would outlast an uninstall, as an empty package `oarlock`.
    """
    settings: Any = numba.config
    before = settings.CACHE_DIR
    settings.CACHE_DIR = os.path.join(before or platformdirs.user_cache_dir("oarlock"), _edition())
    try:
        yield
    finally:
        settings.CACHE_DIR = before


class Kernel:
    """A function that Numba compiles when it is first used, or reads from the cache then."""

    def __init__(self, function: Callable, arguments: tuple[Any, ...], is_exact: bool) -> None:
        self._function = function
        self._arguments = arguments
        self._options: dict[str, Any] = {
            "fastmath": False if is_exact else {"reassoc", "contract", "nsz"},
            "error_model": "numpy",
            "nogil": True,
        }

    def __call__(self, *arguments: Any) -> Any:
        return self.compiled(*arguments)

    @cached_property
    def compiled(self) -> Any:
        """Numba's function, which takes only the declared types."""
        with _loading(), event.install_listener("numba:compile", _FirstCompilation()):
            try:
                with _cache_outside_the_package():
                    return numba.njit(self._arguments, cache=True, **self._options)(self._function)
            except (RuntimeError, OSError):  # No folder takes the cache.
                return numba.njit(self._arguments, **self._options)(self._function)

    @property
    def _numba_type_(self) -> Any:
        """Numba asks for this when another kernel calls this one."""
        return numba.typeof(self.compiled)


class _FirstCompilation(event.Listener):
    has_begun = False

    def on_start(self, _: Any) -> None:
        if not _FirstCompilation.has_begun:
            _FirstCompilation.has_begun = True
            log.info("Compiling the faster code for this machine. Later runs start sooner.")

    def on_end(self, _: Any) -> None:
        pass


_loading: Callable[[], AbstractContextManager[Any]] = nullcontext


def load_within(block: Callable[[], AbstractContextManager[Any]]) -> None:
    """Have this process load each kernel within such a block, which can show that it is busy."""
    global _loading
    _loading = block


def kernel(*arguments: Any, exact: bool = False) -> Callable[[Callable], Kernel]:
    """Return a decorator that makes a function a kernel for arguments of these types.

    Unless the kernel is `exact`, its sums may be reordered to fill the vector units. NaN stays NaN.
    """
    return lambda function: Kernel(function, arguments, exact)
