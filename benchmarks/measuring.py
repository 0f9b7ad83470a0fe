"""Whole-process wall time and peak memory of a command."""

import os
import re
import shutil
import subprocess
import sys
import threading
import time
import timeit
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any

import numpy
import psutil
from threadpoolctl import threadpool_info, threadpool_limits

from profiles import under_profiler

SPACY = [sys.executable, "-m", "spacy"]
OARLOCK = [sys.executable, "-m", "oarlock_flows"]
PROGRAMS = {"": OARLOCK}
"""The versions of Oarlock that a row runs, each under what it adds to the name of a side."""
SAMPLES: list[Path] = []
"""While this holds a file, the command that a side is about runs under the profiler."""


def of_checkout(folder: Path) -> list[str]:
    """The `oarlock` command of another checkout, with this environment's libraries."""
    roots = ":".join(str(folder.resolve() / root) for root in ("pipeline", "flows"))
    return ["env", f"PYTHONPATH={roots}", *OARLOCK]


@dataclass
class Measurement:
    seconds: float = 0.0
    total_memory: int = 0
    """The peak of the sum over all processes. On Linux, a page that several share counts once."""
    private_memory: dict[str, int] = field(default_factory=dict)
    """The peak for each process, under its name."""
    lines: list[tuple[float, str]] = field(default_factory=list)
    """What it printed, with the seconds since its start."""
    remark: str = ""
    """What is printed beside the time, such as the accuracy."""

    @property
    def output(self) -> str:
        return "".join(line for _, line in self.lines)


@dataclass(frozen=True)
class Row:
    """One comparison. Each side is given a new, empty folder, and the first are the peers."""

    title: str
    sides: dict[str, Callable[[Path], Measurement]]
    peers: int = 1
    """Ratios are to the fastest of them, or to the first side if there are none."""

    def matching(self, pattern: str) -> "Row":
        """The same comparison, with only the sides whose names match."""
        sides = {name: side for name, side in self.sides.items() if re.search(pattern, name)}
        return Row(self.title, sides, sum(name in sides for name in list(self.sides)[: self.peers]))


def measure(*command: Any, memory: bool = False) -> Measurement:
    """Run a command. Its `memory` is asked for if it is the one that a side is about."""
    if memory and SAMPLES:
        command = tuple(under_profiler(list(map(str, command)), SAMPLES[0]))
    found, start = Measurement(), time.perf_counter()
    piped = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    unbuffered = {**os.environ, "PYTHONUNBUFFERED": "1"}
    with subprocess.Popen(list(map(str, command)), **piped, env=unbuffered) as process:

        def read() -> None:
            found.lines.extend((time.perf_counter() - start, line) for line in process.stdout)

        (reader := threading.Thread(target=read, daemon=True)).start()
        ended = threading.Event()
        if memory:
            threading.Thread(target=_watch, args=(process.pid, found, ended), daemon=True).start()
        process.wait()
        found.seconds = time.perf_counter() - start
        ended.set()
        reader.join()
    if process.returncode:
        sys.exit(f"{command} failed:\n{found.output}")
    return found


def _watch(pid: int, found: Measurement, ended: threading.Event) -> None:
    while not ended.wait(1):
        with suppress(psutil.Error, IndexError):
            _sample(psutil.Process(pid), found)


def _sample(process: psutil.Process, found: Measurement) -> None:
    total = 0
    for member in [process, *process.children(recursive=True)]:
        info = member.memory_full_info()
        total += getattr(info, "pss", info.rss)
        name = "main" if member is process else member.name()
        private = info.rss - getattr(info, "shared", 0)
        found.private_memory[name] = max(found.private_memory.get(name, 0), private)
    found.total_memory = max(found.total_memory, total)


def prepared(folder: Path, make: Callable[[Path], object]) -> Path:
    """Have `make` fill the folder, unless it has done so before."""
    if not (folder / "ready").exists():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        make(folder)
        (folder / "ready").touch()
    return folder


def matrix_rate() -> float:
    """One core's GFLOP/s at this moment, on a layer of spaCy's efficiency config."""
    tokens, weights = numpy.ones((2000, 288), "float32"), numpy.ones((288, 288), "float32")
    with threadpool_limits(1):
        seconds = median(timeit.repeat(lambda: tokens @ weights.T, number=1, repeat=50))
    return 2 * len(tokens) * weights.size / seconds / 1e9


def machine() -> str:
    kernels = [f"{one['internal_api']} {one.get('architecture')}" for one in threadpool_info()]
    return f"{psutil.cpu_count()} cores, Python {sys.version.split()[0]}, {', '.join(kernels)}"
