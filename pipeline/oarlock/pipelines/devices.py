"""Where a process's models compute: on the GPU that it was given, or else on its core."""

import gc
import socket
import sys
from contextlib import suppress

import thinc.api

from oarlock.cluster.roles import has_device
from oarlock.errors import InputError, describe
from oarlock.pipelines import blas


def use(blas_name: str | None = None) -> str:
    """Choose for the models that are built from now on. Returns the name of the BLAS or GPU."""
    if not has_device():
        return blas.use(blas_name)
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
