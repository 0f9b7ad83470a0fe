"""Whole-process wall time and peak memory of a command."""

import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import psutil

SPACY = [sys.executable, "-m", "spacy"]
OARLOCK = [sys.executable, "-m", "oarlock_flows"]


@dataclass
class Measurement:
    seconds: float = 0.0
    total_memory: int = 0
    """The peak of the resident memory summed over all processes."""
    private_memory: dict[str, int] = field(default_factory=dict)
    """The peak for each process, under the last word of its command line."""
    output: str = ""


def measure(*command: Any, memory: bool = False) -> Measurement:
    found, start = Measurement(), time.perf_counter()
    with tempfile.TemporaryFile("w+") as log:
        process = psutil.Popen(list(map(str, command)), stdout=log, stderr=subprocess.STDOUT)
        while memory and process.poll() is None:
            with suppress(psutil.Error, IndexError):
                _sample(process, found)
            time.sleep(0.25)
        process.wait()
        found.seconds = time.perf_counter() - start
        log.seek(0)
        found.output = log.read()
    if process.returncode:
        sys.exit(f"{command} failed:\n{found.output}")
    return found


def _sample(process: psutil.Process, found: Measurement) -> None:
    total = 0
    for member in [process, *process.children(recursive=True)]:
        info = member.memory_info()
        total += info.rss
        name = "main" if member is process else member.cmdline()[-1]
        private = info.rss - getattr(info, "shared", 0)
        found.private_memory[name] = max(found.private_memory.get(name, 0), private)
    found.total_memory = max(found.total_memory, total)


def machine() -> str:
    import numpy  # noqa: F401  (loads the BLAS that is asked about)
    from threadpoolctl import threadpool_info

    kernels = [f"{one['internal_api']} {one.get('architecture')}" for one in threadpool_info()]
    return f"{psutil.cpu_count()} cores, Python {sys.version.split()[0]}, {', '.join(kernels)}"
