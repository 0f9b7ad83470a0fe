"""Partitions: chunks of input, the task that works on them, and measuring what that costs."""

import math
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import psutil


@dataclass(frozen=True)
class Chunk:
    """The records of an item that start at units `start` to `stop`. Units are bytes or rows."""

    item: Any
    start: int
    stop: int
    divisible: bool = True
    """False where a part costs about as much as the whole. A crash still divides it."""

    @property
    def units(self) -> int:
        """The size of the chunk."""
        return self.stop - self.start

    def cut(self, units: int) -> tuple["Chunk", "Chunk"]:
        """Return its first units, and the rest."""
        middle = self.start + units
        return replace(self, stop=middle), replace(self, start=middle)


Partition = list[Chunk]
InputValues = Sequence[Any]
"""The values of the tasks that a partition depends on."""


class Task(Protocol):
    """Work that can be done on any partition. It is pickled once, and sent to each process."""

    @property
    def isolation(self) -> str:
        """Tasks share a process only if this is equal: it names the user's code that they load.

        For a task that needs neither such code nor PyTorch, it is `WITHOUT_TORCH`.
        """

    def prepare(self) -> None:
        """Load what is needed, if anything. Its time is start-up, not cost per unit."""

    @property
    def run(self) -> Callable[..., Any]:
        """Takes a partition and its inputs, writes any bulk to storage, and returns a result."""

    @property
    def give_up(self) -> Callable[..., Any]:
        """Takes a chunk that has killed its process twice, how it died, and its inputs.

        It returns the result for that chunk, or raises if there can be none.
        """


def units_of(partition: Iterable[Chunk]) -> int:
    """Return the size of some chunks together."""
    return sum(chunk.units for chunk in partition)


def take(waiting: deque[Chunk], units: int) -> Partition:
    """Remove about `units` from the front: small items are packed and large ones are cut."""
    taken = []
    while waiting and units > 0:
        chunk = waiting.popleft()
        if chunk.units > units and chunk.divisible:
            chunk, rest = chunk.cut(units)
            waiting.appendleft(rest)
        taken.append(chunk)
        units -= chunk.units
    return taken


def divide(partition: Partition, ways: int = 8) -> list[Partition]:
    """Split a partition into smaller ones. Each death costs a restart, hence more than two."""
    if len(partition) > 1:
        step = math.ceil(len(partition) / ways)
        return [partition[index : index + step] for index in range(0, len(partition), step)]
    (whole,) = partition
    step = math.ceil(whole.units / ways)
    starts = range(whole.start, whole.stop, step)
    return [[replace(whole, start=start, stop=min(start + step, whole.stop))] for start in starts]


@dataclass(frozen=True)
class Measured:
    """A partition's result, and what it cost."""

    value: Any
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    setup_seconds: float = 0.0
    memory: int = 0
    """Bytes by which the process grew."""


def measured(task: Task, partition: Partition, inputs: InputValues = ()) -> Measured:
    """Run a partition in this process, and measure its time and memory."""
    began = time.perf_counter()
    task.prepare()
    process = psutil.Process()
    size, peak = process.memory_info().rss, _peak()
    start, cpu = time.perf_counter(), time.process_time()
    value = task.run(partition, *inputs)
    seconds, cpu = time.perf_counter() - start, time.process_time() - cpu
    reached = _peak() if _peak() > peak else process.memory_info().rss
    return Measured(value, seconds, cpu, start - began, max(reached - size, 0))


def _peak() -> int:
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
