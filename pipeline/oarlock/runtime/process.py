"""The child process in which partitions run, under this process or under a Dask worker.

A record that crashes then takes only the child along, a cancelled partition can be stopped, and
one job's `--code` never meets another's.
"""

import gc
import pickle
import queue
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from oarlock.errors import ClusterError, Interrupted, OarlockError, describe, machine_fault
from oarlock.runtime.child import (
    Child,
    Exited,
    Parent,
    Printed,
    environment_for,
    for_the_client,
    name_process,
    without_collections,
)
from oarlock.runtime.partitions import (
    InputValues,
    Measured,
    Partition,
    Task,
    divide,
    measured,
    units_of,
)

IDLE_SECONDS = 15.0
DEADLINE_SECONDS = 3600.0
"""The longest that one partition may take. Most are meant to take about a second."""


@dataclass
class Results:
    """What came of a partition: one outcome, or several if it had to be divided."""

    outcomes: list[Measured] = field(default_factory=list)
    printed: list[Printed] = field(default_factory=list)
    crashes: int = 0
    error: OarlockError | None = None
    worker: str = "inline"

    @property
    def values(self) -> list[Any]:
        """What the task has returned, for each outcome."""
        return [outcome.value for outcome in self.outcomes]


class WorkerProcess:
    """A child that keeps a task loaded between partitions, and is replaced when it dies."""

    def __init__(self, isolation: str, environment: dict[str, str]) -> None:
        self.kind = isolation, environment
        self._child: Child | None = None
        self._task: bytes | None = None
        self._uses = 0

    def run(
        self, task: bytes, partition: Partition, inputs: InputValues, cancelled: Callable[[], bool]
    ) -> Results:
        """Run one partition of a pickled task. An error of Oarlock's is part of the results."""
        results = Results()
        try:
            self._narrow(task, partition, inputs, cancelled, results)
        except OarlockError as error:
            results.error = error
        except BaseException:
            self.close()
            raise
        return results

    def close(self) -> None:
        """Kill the child. The next partition starts another."""
        if self._child is not None:
            self._child.close()
        self._child = self._task = None

    def _narrow(
        self,
        task: bytes,
        partition: Partition,
        inputs: InputValues,
        cancelled: Callable[[], bool],
        results: Results,
    ) -> None:
        """Run a partition. If that kills the process, find the record that does it."""
        alone = units_of(partition) <= 1
        # Pre-emption looks like a crash, so a record must fail alone twice.
        for _ in range(2 if alone else 1):
            answer = self._ask(task, ("run", (partition, inputs)), cancelled, results)
            if not isinstance(answer, Exited):
                results.outcomes.append(answer)
                return
            results.crashes += 1
        if not alone:
            for smaller in divide(partition):
                self._narrow(task, smaller, inputs, cancelled, results)
            return
        assert isinstance(answer, Exited)
        last = self._ask(task, ("give_up", (partition[0], answer.how, *inputs)), cancelled, results)
        if isinstance(last, Exited):
            raise OarlockError(f"A worker's process {last}")
        results.outcomes.append(last)

    def _ask(
        self, task: bytes, request: tuple[str, Any], cancelled: Callable[[], bool], results: Results
    ) -> Measured | Exited:
        start = time.monotonic()
        if self._child is not None and not self._child.is_alive:
            self.close()
        if self._task != task:
            self._child = self._child or Child(__name__, environment_for(*self.kind))
            self._child.send(("load", task))
            if isinstance(loaded := self._answer(cancelled, results), Exited):
                raise OarlockError(f"Before it had read anything, a worker's process {loaded}")
            self._task = task
        setup = time.monotonic() - start
        assert self._child
        self._child.send(request)
        answer = self._answer(cancelled, results)
        if isinstance(answer, Exited):
            return answer
        return replace(answer, setup_seconds=answer.setup_seconds + setup)

    def _answer(self, cancelled: Callable[[], bool], results: Results) -> Measured | Exited:
        assert self._child
        deadline = time.monotonic() + DEADLINE_SECONDS
        while not cancelled() and time.monotonic() < deadline:
            try:
                message = self._child.messages.get(timeout=0.2)
            except queue.Empty:
                continue
            if isinstance(message, Printed):
                results.printed.append(message)
            elif isinstance(message, OarlockError):
                raise message
            else:
                if isinstance(message, Exited):
                    self.close()
                return message
        self.close()
        if cancelled():
            raise Interrupted("The job was cancelled.")
        raise ClusterError(f"A partition did not finish within {DEADLINE_SECONDS:.0f} s.")


_idle: list[WorkerProcess] = []
_lock = threading.Lock()


@contextmanager
def borrowed(isolation: str, environment: dict[str, str]) -> Iterator[WorkerProcess]:
    """Lend a child of this process. It is kept for a while afterwards, with what it has loaded."""
    with _lock:
        alike = [one for one in _idle if one.kind == (isolation, environment)]
        if alike:
            _idle.remove(alike[0])
    process = alike[0] if alike else WorkerProcess(isolation, environment)
    try:
        yield process
    finally:
        with _lock:
            process._uses += 1
            _idle.append(process)
        timer = threading.Timer(IDLE_SECONDS, _retire, (process, process._uses))
        timer.daemon = True
        timer.start()


def has_idle_child(isolation: str) -> bool:
    """Say whether `borrowed` would lend a child for a CPU that is running already."""
    with _lock:
        return any(one.kind == (isolation, {}) for one in _idle)


def _retire(process: WorkerProcess, uses: int) -> None:
    with _lock:
        if process not in _idle or process._uses != uses:
            return
        _idle.remove(process)
    process.close()


def main(parent: Parent) -> None:
    """In the child, load tasks and run their partitions until the parent goes."""
    name_process("oarlock-task")
    task: Task
    while True:
        verb, argument = parent.receive()
        try:
            if verb == "load":
                gc.unfreeze()
                with without_collections():
                    task = pickle.loads(argument)
                    task.prepare()
                parent.send(Measured(None))
            elif verb == "run":
                parent.send(measured(task, *argument))
            else:
                parent.send(Measured(task.give_up(*argument)))
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            where = f"{place.filename}, line {place.lineno}"
            message = machine_fault(error) or f"{describe(error)} (raised in {where})"
            parent.send(for_the_client(error, str(message)))
