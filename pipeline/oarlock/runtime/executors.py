"""Where partitions run: in child processes, of this process or of Dask workers.

Never in the client or a Dask worker itself, so that a record that crashes takes only a child along,
a cancelled partition can be stopped, and one job's `--code` never meets another's.
"""

import gc
import os
import pickle
import queue
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import cloudpickle

from oarlock.errors import ClusterError, Interrupted, OarlockError, describe, machine_fault
from oarlock.runtime.child import (
    Child,
    Exited,
    Parent,
    Printed,
    environment_for,
    for_the_client,
    without_collections,
)
from oarlock.runtime.cluster import Cluster
from oarlock.runtime.partitions import Measured, Partition, Task, divide, measured, units_of
from oarlock.runtime.workers import WORKER_SECONDS, cancellation, claimed, placement, slots_of
from oarlock.storage.location import unique_name

IDLE_SECONDS = 15.0
DEADLINE_SECONDS = 3600.0
"""For one partition, which is meant to take about a second."""
GRAPH_BYTES = 64 << 10


@dataclass
class Results:
    """What came of a partition: one outcome, or several if it had to be divided."""

    outcomes: list[Measured] = field(default_factory=list)
    printed: list[Printed] = field(default_factory=list)
    crashes: int = 0
    error: OarlockError | None = None
    worker: str = "inline"


class WorkerProcess:
    def __init__(self, isolation: str, environment: dict[str, str]) -> None:
        self.kind = isolation, environment
        self._child: Child | None = None
        self._task: bytes | None = None
        self._uses = 0

    def run(self, task: bytes, partition: Partition, cancelled: Callable[[], bool]) -> Results:
        results = Results()
        try:
            self._narrow(task, partition, cancelled, results)
        except OarlockError as error:
            results.error = error
        except BaseException:
            self.close()
            raise
        return results

    def close(self) -> None:
        if self._child is not None:
            self._child.close()
        self._child = self._task = None

    def _narrow(
        self, task: bytes, partition: Partition, cancelled: Callable[[], bool], results: Results
    ) -> None:
        """Run a partition. If that kills the process, find the record that does it."""
        alone = units_of(partition) <= 1
        # Pre-emption looks like a crash, so a record must fail alone twice.
        for _ in range(2 if alone else 1):
            answer = self._ask(task, ("run", partition), cancelled, results)
            if not isinstance(answer, Exited):
                results.outcomes.append(answer)
                return
            results.crashes += 1
        if not alone:
            for smaller in divide(partition):
                self._narrow(task, smaller, cancelled, results)
            return
        assert isinstance(answer, Exited)
        last = self._ask(task, ("give_up", (partition[0], answer.how)), cancelled, results)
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
    """A process of this process. It is kept for a while afterwards, with what it has imported."""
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


def _retire(process: WorkerProcess, uses: int) -> None:
    with _lock:
        if process not in _idle or process._uses != uses:
            return
        _idle.remove(process)
    process.close()


def main(parent: Parent) -> None:
    # Arrow's own allocator would hold on to 30 MB that Python cannot use.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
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
                parent.send(measured(task, argument))
            else:
                parent.send(Measured(task.give_up(*argument)))
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            where = f"{place.filename}, line {place.lineno}"
            message = machine_fault(error) or f"{describe(error)} (raised in {where})"
            parent.send(for_the_client(error, str(message)))


class LocalExecutor:
    """Local Dask workers would only pass partitions on, at a cost in time and memory."""

    def __init__(self, task: Task, size: int) -> None:
        self._task = cloudpickle.dumps(task)
        self._isolation = task.isolation
        self._size = size
        self._threads = ThreadPoolExecutor(size, thread_name_prefix="local")
        self._closed = threading.Event()

    def count(self) -> int:
        """How many partitions can run at once, as of now."""
        return self._size

    def submit(self, partition: Partition) -> Future[Results]:
        return self._threads.submit(self._run, partition)

    def results(self, future: Future[Results]) -> Results:
        return future.result()

    def close(self) -> None:
        self._closed.set()
        self._threads.shutdown(cancel_futures=True)

    def _run(self, partition: Partition) -> Results:
        with borrowed(self._isolation, {}) as process:
            results = process.run(self._task, partition, self._closed.is_set)
        results.worker = threading.current_thread().name
        return results


class DaskExecutor:
    def __init__(self, task: Task, name: str, cluster: Cluster, gpu: bool) -> None:
        self._client = cluster.client(gpu)
        self._cluster = cluster
        self._gpu = gpu
        self._name = f"oarlock-{name.split()[0].lower()}-{unique_name()}"
        self._isolation = task.isolation
        self._mixed = not gpu and bool(slots_of(self._client, gpu=True))
        self._workers: list[str] = []
        self._flying: set[Any] = set()
        self._submitted = 0
        self._parked: dict[str, Any] = {}
        self._task = self._argument(cloudpickle.dumps(task), f"{self._name}-task")

    def count(self) -> int:
        slots = slots_of(self._client, self._gpu)
        self._workers = list(slots)
        return min(sum(slots.values()), self._cluster.limit(self._gpu))

    def submit(self, partition: Partition) -> Any:
        key = f"{self._name}-{self._submitted}"
        warm = [w for w in self._workers if w == self._cluster.warm_worker and not self._flying]
        future = self._client.submit(
            _on_worker,
            self._task,
            self._isolation,
            # As bytes, because Dask would look into each of thousands of small files.
            self._argument(pickle.dumps(partition), f"{key}-input"),
            self._gpu,
            key=key,
            **placement(self._gpu, warm or (self._workers if self._mixed else [])),
        )
        self._submitted += 1
        self._flying.add(future)
        return future

    def results(self, future: Any) -> Results:
        try:
            results = future.result(timeout=WORKER_SECONDS)
        except BaseException as error:
            if isinstance(error, Exception) or future.cancelled():
                raise ClusterError(f"The cluster lost a partition: {describe(error)}") from None
            raise
        self._flying.remove(future)
        future.release()
        self._unpark(f"{future.key}-input")
        self._cluster.warm_worker = results.worker
        return results

    def close(self) -> None:
        for future in [*self._flying, *([] if isinstance(self._task, bytes) else [self._task])]:
            future.release()
        for name in list(self._parked):
            self._unpark(name)

    def _argument(self, data: bytes, name: str) -> Any:
        """Dask's graphs are for small values. A large one waits at the scheduler to be fetched.

        Unlike scattered data, it can be fetched again if the worker that held it is lost.
        """
        from distributed import Variable

        if len(data) <= GRAPH_BYTES:
            return data
        self._parked[name] = Variable(name, client=self._client)
        self._parked[name].set(data)
        # The name goes as bytes, because Dask would take a string for the key of a task.
        return self._client.submit(_fetch, name.encode(), key=name)

    def _unpark(self, name: str) -> None:
        with suppress(Exception):
            self._parked.pop(name).delete()


def _fetch(name: bytes) -> bytes:
    from distributed import Variable, get_client

    return Variable(name.decode(), client=get_client()).get(timeout=WORKER_SECONDS)


def _on_worker(task: bytes, isolation: str, partition: bytes, gpu: bool) -> Results:
    from distributed import get_worker

    with claimed(gpu) as environment, borrowed(isolation, environment) as process:
        results = process.run(task, pickle.loads(partition), cancellation())
    results.worker = get_worker().address
    return results
