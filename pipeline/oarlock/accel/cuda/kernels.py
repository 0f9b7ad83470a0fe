"""How a kernel is launched. No kernel's threads wait for each other or share memory."""

from functools import cache
from importlib.resources import files
from typing import Any

import numpy

THREADS = 256


def source() -> str:
    """Return the CUDA C source of all the kernels."""
    return files(__package__).joinpath("kernels.cu").read_text("utf-8")


@cache
def _kernel(name: str) -> Any:
    import cupy

    return cupy.RawKernel(source(), name)


def launch(name: str, threads: int, *arguments: Any) -> None:
    """Launch a kernel on at least this many threads.

    A Python int is passed as a `long long`, and a Python float as a `float`.
    """
    if not threads:
        return
    typed = (numpy.float32(value) if isinstance(value, float) else value for value in arguments)
    blocks = (threads + THREADS - 1) // THREADS
    _kernel(name)((blocks,), (THREADS,), tuple(typed))
