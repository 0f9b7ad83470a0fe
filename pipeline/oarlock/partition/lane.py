"""A child process that runs partitions one after another.

Partitions run here and not in the driver or a Dask worker, so that a record that crashes takes
only this process along, a cancelled one can be stopped, and one job's `--code` never meets
another's.
"""

import os
import pickle
import queue
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from oarlock.cluster.child import Child, Exited, Parent, Printed
from oarlock.errors import ClusterError, Interrupted, OarlockError, describe
from oarlock.partition.measure import Outcome, measured
from oarlock.partition.work import Job, Partition, divide, units_of

IDLE_SECONDS = 15.0
DEADLINE_SECONDS = 3600.0
"""For one partition, which is meant to take about a second."""


@dataclass
class Report:
    """What came of a partition: one outcome, or several if it had to be divided."""

    outcomes: list[Outcome] = field(default_factory=list)
    printed: list[str] = field(default_factory=list)
    crashes: int = 0
    error: OarlockError | None = None
    worker: str = "inline"


class Lane:
    def __init__(self, isolation: str, environment: dict[str, str]) -> None:
        self.isolation = isolation
        self.environment = environment
        self._child: Child | None = None
        self._job: bytes | None = None
        self._uses = 0

    def run(self, job: bytes, partition: Partition, cancelled: Callable[[], bool]) -> Report:
        report = Report()
        try:
            self._narrow(job, partition, cancelled, report)
        except OarlockError as error:
            report.error = error
        except BaseException:
            self.close()
            raise
        return report

    def close(self) -> None:
        if self._child is not None:
            self._child.close()
        self._child = self._job = None

    def _narrow(
        self, job: bytes, partition: Partition, cancelled: Callable[[], bool], report: Report
    ) -> None:
        """Run a partition. If that kills the process, find the record that does it."""
        alone = units_of(partition) <= 1
        # Pre-emption looks like a crash, so a record must fail alone twice.
        for _ in range(2 if alone else 1):
            answer = self._ask(job, ("run", partition), cancelled, report)
            if not isinstance(answer, Exited):
                report.outcomes.append(answer)
                return
            report.crashes += 1
        if not alone:
            for smaller in divide(partition):
                self._narrow(job, smaller, cancelled, report)
            return
        assert isinstance(answer, Exited)
        last = self._ask(job, ("give_up", (partition[0], answer.how)), cancelled, report)
        if isinstance(last, Exited):
            raise OarlockError(f"A worker's process {last}")
        report.outcomes.append(last)

    def _ask(
        self, job: bytes, request: tuple[str, Any], cancelled: Callable[[], bool], report: Report
    ) -> Outcome | Exited:
        start = time.monotonic()
        if self._child is not None and not self._child.is_alive:
            self.close()
        if self._job != job:
            self._child = self._child or Child(__name__, self.environment)
            self._child.send(("load", job))
            if isinstance(loaded := self._answer(cancelled, report), Exited):
                raise OarlockError(f"Before it had read anything, a worker's process {loaded}")
            self._job = job
        setup = time.monotonic() - start
        assert self._child
        self._child.send(request)
        answer = self._answer(cancelled, report)
        if isinstance(answer, Exited):
            return answer
        return replace(answer, setup_seconds=answer.setup_seconds + setup)

    def _answer(self, cancelled: Callable[[], bool], report: Report) -> Outcome | Exited:
        assert self._child
        deadline = time.monotonic() + DEADLINE_SECONDS
        while not cancelled() and time.monotonic() < deadline:
            try:
                message = self._child.messages.get(timeout=0.2)
            except queue.Empty:
                continue
            if isinstance(message, Printed):
                report.printed.append(message.line)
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


_idle: list[Lane] = []
_lock = threading.Lock()


@contextmanager
def borrowed(isolation: str, environment: dict[str, str]) -> Iterator[Lane]:
    """A lane of this process. It is kept for a while afterwards, with what it has imported."""
    with _lock:
        wanted = isolation, environment
        lane = next((lane for lane in _idle if (lane.isolation, lane.environment) == wanted), None)
        if lane is not None:
            _idle.remove(lane)
    lane = lane or Lane(isolation, environment)
    try:
        yield lane
    finally:
        with _lock:
            lane._uses += 1
            _idle.append(lane)
        timer = threading.Timer(IDLE_SECONDS, _retire, (lane, lane._uses))
        timer.daemon = True
        timer.start()


def _retire(lane: Lane, uses: int) -> None:
    with _lock:
        if lane not in _idle or lane._uses != uses:
            return
        _idle.remove(lane)
    lane.close()


def main(parent: Parent) -> None:
    # Arrow's own allocator would hold on to 30 MB that Python cannot use.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    job: Job
    while True:
        verb, argument = parent.receive()
        try:
            if verb == "load":
                job = pickle.loads(argument)
                job.prepare()
                parent.send(Outcome(None))
            elif verb == "run":
                parent.send(measured(job, argument))
            else:
                parent.send(Outcome(job.give_up(*argument)))
        except OarlockError as error:
            parent.send(error)
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            where = f"{place.filename}, line {place.lineno}"
            parent.send(OarlockError(f"{describe(error)} (raised in {where})"))
