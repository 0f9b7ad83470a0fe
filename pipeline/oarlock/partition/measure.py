"""Running one partition, and measuring what it cost."""

import sys
import time
from dataclasses import dataclass
from typing import Any

import psutil

from oarlock.partition.work import Job, Partition


@dataclass(frozen=True)
class Outcome:
    value: Any
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    setup_seconds: float = 0.0
    memory: int = 0
    """Bytes by which the process grew."""


def measured(job: Job, partition: Partition) -> Outcome:
    began = time.perf_counter()
    job.prepare()
    process = psutil.Process()
    size, peak = process.memory_info().rss, _peak()
    start, cpu = time.perf_counter(), time.process_time()
    value = job.run(partition)
    seconds, cpu = time.perf_counter() - start, time.process_time() - cpu
    reached = _peak() if _peak() > peak else process.memory_info().rss
    return Outcome(value, seconds, cpu, start - began, max(reached - size, 0))


def _peak() -> int:
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
