"""What a worker says about itself."""

import os
import platform
import shutil
import socket
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from distributed.system import memory_limit

from oarlock.cluster import cuda
from oarlock.cluster.cores import usable_cores
from oarlock.errors import OarlockError, describe
from oarlock.storage.location import Location, unique_name

NEEDED = ("oarlock", "spacy", "thinc", "numpy", "pyarrow", "dask", "distributed", "cloudpickle")
OPTIONAL = ("torch", "transformers", "spacy-transformers", "s3fs")


def versions() -> dict[str, str]:
    found = {"python": ".".join(platform.python_version_tuple()[:2])}
    for name in (*NEEDED, *OPTIONAL):
        with suppress(PackageNotFoundError):
            # PyTorch's builds for CPUs and for CUDA differ only after the plus.
            found[name] = version(name).partition("+")[0]
    return found


def facts(markers: list[str]) -> dict[str, Any]:
    """`markers` are files that the client has just written."""
    has_affinity = hasattr(os, "sched_getaffinity")
    return {
        "host": socket.gethostname(),
        "versions": versions(),
        "cores": usable_cores(),
        "affinity": sorted(os.sched_getaffinity(0)) if has_affinity else [],
        "memory": memory_limit(),
        "shared_memory": shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else None,
        "cuda": cuda.probe(),
        "storage": {str(Location(url).parent): _access(Location(url)) for url in markers},
    }


def _access(marker: Location) -> str | None:
    """What is wrong, if anything."""
    try:
        if not marker.exists():
            return "is not the client's"
        own = marker.parent / f".oarlock-{unique_name()}"
        own.write(b"")
        own.remove()
    except (OSError, OarlockError) as error:
        return f"cannot be written ({describe(error)})"
    return None
