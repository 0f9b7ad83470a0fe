"""The faster of Thinc's BLIS and NumPy's BLAS, chosen once for each kind of machine."""

import os
import platform
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import numpy
import platformdirs
import thinc
from thinc.api import NumpyOps, set_current_ops

from oarlock.errors import InputError
from oarlock.storage.fingerprint import fingerprint
from oarlock.storage.location import Location

CHOICES = ("numpy", "blis")


def use(name: str | None = None) -> str:
    """Make models that are built from now on use a BLAS, by default the faster one."""
    name = name or faster()
    set_current_ops(NumpyOps(use_blis=name == "blis"))
    return name


def faster() -> str:
    if forced := os.environ.get("OARLOCK_BLAS"):
        if forced not in CHOICES:
            raise InputError(f"OARLOCK_BLAS is {forced!r}. Set it to numpy or blis.")
        return forced
    memory = Location.of(platformdirs.user_cache_dir("oarlock")) / f"blas-{_machine_kind()}"
    with suppress(OSError):
        if (known := memory.read().decode()) in CHOICES:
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
