"""Where a process's models compute: on the GPU that it was given, or else on its core."""

import gc
import os
import platform
import socket
import sys
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy
import platformdirs
import thinc
import thinc.api
from thinc.api import NumpyOps, set_current_ops

from oarlock.errors import InputError, describe
from oarlock.runtime.workers import has_device
from oarlock.storage.fingerprint import fingerprint
from oarlock.storage.location import Location

BLAS_CHOICES = ("numpy", "blis")


def use(blas_name: str | None = None) -> str:
    """Choose for the models that are built from now on. Returns the name of the BLAS or GPU."""
    if not has_device():
        return use_blas(blas_name)
    try:
        import cupy

        thinc.api.require_gpu(0)
        return cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
    except Exception as error:
        raise InputError(
            f"A worker on {socket.gethostname()} carries the GPU resource, but cannot use a GPU "
            f"({describe(error)}). `oarlock doctor` names the remedy."
        ) from None


def synchronize() -> None:
    """Wait for the device's queued work, so that its time is not booked to what follows."""
    if has_device():
        import cupy

        cupy.cuda.get_current_stream().synchronize()


def is_out_of_memory(error: BaseException) -> bool:
    """CuPy and PyTorch each have a class of this name."""
    return type(error).__name__ == "OutOfMemoryError"


def free_cached_memory() -> None:
    import cupy

    gc.collect()
    cupy.get_default_memory_pool().free_all_blocks()
    with suppress(KeyError):
        sys.modules["torch"].cuda.empty_cache()


def use_blas(name: str | None = None) -> str:
    """Make models that are built from now on use a BLAS, by default the faster one."""
    name = name or faster_blas()
    set_current_ops(NumpyOps(use_blis=name == "blis"))
    return name


def faster_blas() -> str:
    if forced := os.environ.get("OARLOCK_BLAS"):
        if forced not in BLAS_CHOICES:
            raise InputError(f"OARLOCK_BLAS is {forced!r}. Set it to numpy or blis.")
        return forced
    memory = Location.of(platformdirs.user_cache_dir("oarlock")) / f"blas-{_machine_kind()}"
    with suppress(OSError):
        if (known := memory.read().decode()) in BLAS_CHOICES:
            return known
    # BLIS must win clearly, so that timing noise does not decide between near equals.
    choice = "blis" if find_spec("blis") and _seconds(True) * 1.2 < _seconds(False) else "numpy"
    with suppress(OSError):
        memory.write(choice.encode())
    return choice


def _machine_kind() -> str:
    model = platform.processor()
    with suppress(OSError):
        first = Path("/proc/cpuinfo").read_text().split("\n\n")[0].splitlines()
        model = str([line for line in first if line.startswith(("model", "flags", "CPU part"))])
    forced = os.environ.get("OPENBLAS_CORETYPE")
    return fingerprint(platform.machine(), model, forced, numpy.__version__, thinc.__version__)


def _seconds(use_blis: bool) -> float:
    ops = NumpyOps(use_blis=use_blis)
    left = numpy.ones((256, 288), dtype="float32")
    right = numpy.ones((288, 288), dtype="float32")
    times = []
    for _ in range(15):
        start = time.perf_counter()
        ops.gemm(left, right, trans2=True)
        times.append(time.perf_counter() - start)
    return min(times)


def module_of(array: Any) -> Any:
    return numpy if isinstance(array, numpy.ndarray) else sys.modules["cupy"]


def on_host(array: Any) -> numpy.ndarray:
    return array if isinstance(array, numpy.ndarray) else array.get()


def host_copy(array: Any) -> numpy.ndarray:
    return array.copy() if isinstance(array, numpy.ndarray) else array.get()


def beside(other: Any, values: Any) -> Any:
    """`values` where `other` is, without a copy if they are there already."""
    return on_host(values) if isinstance(other, numpy.ndarray) else module_of(other).asarray(values)
