"""How a kernel is launched. No kernel's threads wait for each other or share memory."""

from functools import cache
from importlib.resources import files
from typing import Any

import numpy

THREADS = 256


def source() -> str:
    return files(__package__).joinpath("kernels.cu").read_text("utf-8")


@cache
def _kernel(name: str) -> Any:
    import cupy

    return cupy.RawKernel(source(), name)


def launch(name: str, threads: int, *arguments: Any) -> None:
    """At least this many threads. A Python int goes as `long long`, and a float as `float`."""
    if threads:
        typed = (numpy.float32(one) if isinstance(one, float) else one for one in arguments)
        _kernel(name)((-(-threads // THREADS),), (THREADS,), tuple(typed))
