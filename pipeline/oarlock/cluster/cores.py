"""How many cores there are to use, and keeping each process to one of them."""

import os
import sys

ONE_THREAD = {
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "BLIS_NUM_THREADS": "1",
    "VECLIB_MAXIMUM_THREADS": "1",
    "RAYON_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}


def usable_cores() -> int:
    """The count that CPU affinity and cgroup limits allow."""
    from dask.system import cpu_count

    return cpu_count()


def child_environment() -> dict[str, str]:
    """For a process that computes on one core, repeatably, and imports what this one can."""
    environment = {**os.environ, **ONE_THREAD, "PYTHONHASHSEED": "0", "PYTHONIOENCODING": "utf-8"}
    # Dask's nanny sets this, and it makes every large array a fresh mapping from the kernel.
    environment.pop("MALLOC_TRIM_THRESHOLD_", None)
    environment.setdefault("MALLOC_MMAP_THRESHOLD_", str(32 << 20))
    environment.setdefault("MALLOC_TOP_PAD_", str(32 << 20))
    environment["PYTHONPATH"] = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    return environment
