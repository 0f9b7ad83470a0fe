"""What a process computes on: its core, or the GPU that it was given. Nothing else asks which."""

import ctypes
import gc
import math
import os
import platform
import re
import socket
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy
import platformdirs

from oarlock.accel import Accelerator
from oarlock.collective.connections import Connections
from oarlock.collective.interface import Collective
from oarlock.collective.shared import SharedCollective
from oarlock.errors import InputError, describe
from oarlock.runtime.workers import has_device
from oarlock.storage.fingerprint import fingerprint
from oarlock.storage.location import Location

BLAS_CHOICES = ("numpy", "blis")
_NO_MEMORY = re.compile("CUDA error: out of memory|cudaErrorMemoryAllocation|_STATUS_ALLOC")


class Device(ABC):
    """What a process computes on, and everything that differs between a CPU and a GPU."""

    gpu_id: int
    """The device's number as spaCy counts, which is -1 for a CPU."""
    batch_tokens: int
    """How many tokens to predict at once."""
    update_tokens: float
    """The most tokens that go through the model together, where sub-batches are merged."""
    most_copied_bytes: float
    """Weights up to this size are copied on the host, and saved while the training goes on."""
    prefers_large_batches: bool
    has_mixed_precision: bool
    checks_accelerators: bool

    @staticmethod
    def current() -> "Device":
        """Return the device that this process was given."""
        return Gpu() if has_device() else Cpu()

    @abstractmethod
    def activate(self, blas: str | None = None) -> str:
        """Have the models that are built from now on compute here. Return a name for the log."""

    @abstractmethod
    def accelerators(self) -> list[Accelerator]:
        """Load this device's accelerators, and return them in the order in which they apply."""

    @abstractmethod
    def collective(self, connections: Connections) -> Collective:
        """Return the collective that sums gradients between ranks on such devices."""

    @abstractmethod
    def seed_rank(self, seed: int, rank: int, step: int) -> None:
        """Seed, once, any generator that is too slow to seed for each step."""

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for queued work, so that its time is not booked to what follows."""

    @abstractmethod
    def is_out_of_memory(self, error: Exception) -> bool:
        """Say whether a smaller batch may help, after `free_memory`."""

    @abstractmethod
    def free_memory(self) -> None:
        """Give back the memory that earlier batches have used."""

    def seed(self, seed: int, *parts: int) -> None:
        """Seed every generator that layers draw from. Whether PyTorch is there changes no other."""
        entropy = [seed % 2**32, *parts]
        numpy.random.seed(entropy)
        if torch := sys.modules.get("torch"):
            torch_seed = int(numpy.random.SeedSequence(entropy).generate_state(1)[0])
            torch.default_generator.manual_seed(torch_seed)
            if torch.cuda.is_initialized():
                torch.cuda.manual_seed(torch_seed)


class Cpu(Device):
    """One core of a CPU. Its batches are as large as fit the processor's cache."""

    gpu_id = -1
    batch_tokens = 2000
    update_tokens = 400
    most_copied_bytes = 64e6
    prefers_large_batches = False
    has_mixed_precision = False
    checks_accelerators = False

    def activate(self, blas: str | None = None) -> str:
        """Have Thinc use this BLAS, or else the faster one, and return its name."""
        from thinc.api import NumpyOps, set_current_ops

        blas = blas or faster_blas()
        set_current_ops(NumpyOps(use_blis=blas == "blis"))
        return blas

    def accelerators(self) -> list[Accelerator]:
        """Return a CPU's accelerators."""
        from oarlock.accel.cpu.accelerators import ACCELERATORS

        return ACCELERATORS

    def collective(self, connections: Connections) -> Collective:
        """Return a collective that sums in shared memory where ranks are on one host."""
        return SharedCollective(connections)

    def seed_rank(self, seed: int, rank: int, step: int) -> None:
        """Do nothing, because every generator of a CPU is seeded for each step."""

    def synchronize(self) -> None:
        """Do nothing, because a CPU queues no work."""

    def is_out_of_memory(self, error: Exception) -> bool:
        """Return False, because a batch is never tried again in smaller parts on a CPU."""
        return False

    def free_memory(self) -> None:
        """Collect Python's garbage, and have glibc give back what lies unused in its heap."""
        gc.collect()
        if platform.libc_ver()[0] == "glibc":
            ctypes.CDLL(None).malloc_trim(0)


class Gpu(Device):
    """One NVIDIA GPU, which is the only one that the process can see."""

    gpu_id = 0
    batch_tokens = 64_000
    update_tokens = most_copied_bytes = math.inf
    prefers_large_batches = True
    has_mixed_precision = True
    checks_accelerators = True

    def activate(self, blas: str | None = None) -> str:
        """Have Thinc use the GPU and return its name, or raise if it cannot be used."""
        import thinc.api

        try:
            import cupy

            thinc.api.require_gpu(0)
            return cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
        except Exception as error:
            raise InputError(
                f"A worker on {socket.gethostname()} carries the GPU resource, but cannot use a "
                f"GPU ({describe(error)}). `oarlock doctor` names the remedy."
            ) from None

    def accelerators(self) -> list[Accelerator]:
        """Return a GPU's accelerators."""
        from oarlock.accel.cuda.accelerators import ACCELERATORS

        return ACCELERATORS

    def collective(self, connections: Connections) -> Collective:
        """Return a collective that sums with NCCL."""
        from oarlock.collective.nccl import NcclCollective

        return NcclCollective(connections)

    def seed_rank(self, seed: int, rank: int, step: int) -> None:
        """Seed CuPy. That is too slow for each step, as it builds a new cuRAND generator."""
        import cupy

        self.seed(seed, step, rank)
        cupy.random.seed(int(numpy.random.randint(2**31)))

    def synchronize(self) -> None:
        """Wait for the work on the current CUDA stream."""
        import cupy

        cupy.cuda.get_current_stream().synchronize()

    def is_out_of_memory(self, error: Exception) -> bool:
        """Say whether an error means that the GPU has run out of memory.

        CuPy and PyTorch each have a class for that, of the same name. CUDA's libraries say it in
        words.
        """
        return type(error).__name__ == "OutOfMemoryError" or bool(_NO_MEMORY.search(str(error)))

    def free_memory(self) -> None:
        """Collect garbage, and give back the unused memory of CuPy's and PyTorch's pools."""
        import cupy

        from oarlock.patches import internals

        gc.collect()
        # Thinc's pools hold PyTorch's memory, so they go first.
        for pool in [*internals.memory_pools(), cupy.get_default_memory_pool()]:
            pool.free_all_blocks()
        with suppress(KeyError):
            sys.modules["torch"].cuda.empty_cache()


def faster_blas() -> str:
    """Return "blis" or "numpy", whichever BLAS is faster, unless `OARLOCK_BLAS` names one.

    Thinc's BLIS and NumPy's BLAS are timed once for each kind of machine.
    """
    if forced := os.environ.get("OARLOCK_BLAS"):
        if forced not in BLAS_CHOICES:
            raise InputError(f"OARLOCK_BLAS is {forced!r}. Set it to numpy or blis.")
        return forced
    cache_file = Location.of(platformdirs.user_cache_dir("oarlock")) / f"blas-{_machine_kind()}"
    with suppress(OSError):
        if (known := cache_file.read().decode()) in BLAS_CHOICES:
            return known
    # BLIS must win clearly, so that timing noise does not decide between near equals.
    choice = "numpy"
    if find_spec("blis") and _seconds(use_blis=True) * 1.2 < _seconds(use_blis=False):
        choice = "blis"
    with suppress(OSError):
        cache_file.write(choice.encode())
    return choice


def _machine_kind() -> str:
    """Return a fingerprint of the processor, and of the libraries that multiply matrices on it."""
    import thinc

    model = platform.processor()
    with suppress(OSError):
        first = Path("/proc/cpuinfo").read_text().split("\n\n")[0].splitlines()
        model = str([line for line in first if line.startswith(("model", "flags", "CPU part"))])
    forced = os.environ.get("OPENBLAS_CORETYPE")
    return fingerprint(platform.machine(), model, forced, numpy.__version__, thinc.__version__)


def _seconds(use_blis: bool) -> float:
    """Return the best time of a typical matrix product."""
    from thinc.api import NumpyOps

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
    """Return NumPy or CuPy, whichever an array belongs to.

    One model has arrays of both, because spaCy keeps a parser's output layer on the host.
    """
    return numpy if isinstance(array, numpy.ndarray) else sys.modules["cupy"]


def on_host(array: Any) -> numpy.ndarray:
    """Return an array as NumPy's, without a copy if it is on the host already."""
    return array if isinstance(array, numpy.ndarray) else array.get()


def host_copy(array: Any) -> numpy.ndarray:
    """Return a new NumPy array with the values of an array on either device."""
    return array.copy() if isinstance(array, numpy.ndarray) else array.get()


def beside(other: Any, values: Any) -> Any:
    """Return `values` on the device of `other`, without a copy if they are there already."""
    if isinstance(other, numpy.ndarray):
        return on_host(values)
    return module_of(other).asarray(values)


def reduced(arrays: Iterable[Any], reduce: Callable[[Any], Any]) -> list[Any]:
    """Reduce each array to a number on the host. A GPU's numbers are fetched in one copy."""
    numbers = list(map(reduce, arrays))
    on_gpu = [at for at, number in enumerate(numbers) if not numpy.isscalar(number)]
    if on_gpu:
        xp = module_of(numbers[on_gpu[0]])
        fetched = on_host(xp.stack([numbers[at] for at in on_gpu]))
        for at, number in zip(on_gpu, fetched, strict=True):
            numbers[at] = number
    return numbers
