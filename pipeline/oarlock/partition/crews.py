"""Where partitions run side by side: in this process's own children, or as Dask tasks."""

import pickle
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Protocol

import cloudpickle

from oarlock.cluster import roles
from oarlock.cluster.pool import Pool
from oarlock.cluster.remote import WORKER_SECONDS
from oarlock.errors import ClusterError, describe
from oarlock.partition.lane import Report, borrowed
from oarlock.partition.work import Job, Partition
from oarlock.storage.location import unique_name

SMALL_JOB_BYTES = 64 << 10


class Crew(Protocol):
    def count(self) -> int:
        """How many partitions can run at once, as of now."""

    def submit(self, partition: Partition) -> Any:
        """A future, which has `add_done_callback`."""

    def report(self, future: Any) -> Report:
        """What came of a future that is done."""

    def close(self) -> None:
        """Stop whatever still runs."""


class LocalCrew:
    """Local Dask workers would only pass partitions on to lanes, at a cost in time and memory."""

    def __init__(self, job: Job, size: int) -> None:
        self._job = cloudpickle.dumps(job)
        self._isolation = job.isolation
        self._size = size
        self._threads = ThreadPoolExecutor(size, thread_name_prefix="local")
        self._closed = threading.Event()

    def count(self) -> int:
        return self._size

    def submit(self, partition: Partition) -> Future[Report]:
        return self._threads.submit(self._run, partition)

    def report(self, future: Future[Report]) -> Report:
        return future.result()

    def close(self) -> None:
        self._closed.set()
        self._threads.shutdown(cancel_futures=True)

    def _run(self, partition: Partition) -> Report:
        with borrowed(self._isolation, {}) as lane:
            report = lane.run(self._job, partition, self._closed.is_set)
        report.worker = threading.current_thread().name
        return report


class DaskCrew:
    def __init__(self, job: Job, name: str, pool: Pool, gpu: bool) -> None:
        self._client = pool.client(gpu)
        self._pool = pool
        self._gpu = gpu
        self._name = f"oarlock-{name.split()[0].lower()}-{unique_name()}"
        self._isolation = job.isolation
        self._mixed = not gpu and bool(roles.slots(self._client, gpu=True))
        self._workers: list[str] = []
        self._flying: set[Any] = set()
        self._submitted = 0
        self._job: Any = cloudpickle.dumps(job)
        # A large job is sent once. Tasks then start out on the one worker that holds it.
        if len(self._job) > SMALL_JOB_BYTES:
            self._job = self._client.submit(bytes, self._job, key=f"{self._name}-job")

    def count(self) -> int:
        slots = roles.slots(self._client, self._gpu)
        self._workers = list(slots)
        return min(sum(slots.values()), self._pool.limit(self._gpu))

    def submit(self, partition: Partition) -> Any:
        warm = [w for w in self._workers if w == self._pool.warm_worker and not self._flying]
        future = self._client.submit(
            _on_worker,
            self._job,
            self._isolation,
            # As bytes, because Dask would look into each of thousands of small files.
            pickle.dumps(partition),
            self._gpu,
            key=f"{self._name}-{self._submitted}",
            **roles.placement(self._gpu, warm or (self._workers if self._mixed else [])),
        )
        self._submitted += 1
        self._flying.add(future)
        return future

    def report(self, future: Any) -> Report:
        try:
            report = future.result(timeout=WORKER_SECONDS)
        except BaseException as error:
            if isinstance(error, Exception) or future.cancelled():
                raise ClusterError(f"The cluster lost a partition: {describe(error)}") from None
            raise
        self._flying.remove(future)
        future.release()
        self._pool.warm_worker = report.worker
        return report

    def close(self) -> None:
        for future in self._flying if isinstance(self._job, bytes) else [*self._flying, self._job]:
            future.release()


def _on_worker(job: bytes, isolation: str, partition: bytes, gpu: bool) -> Report:
    from distributed import get_worker

    from oarlock.cluster.task import cancellation

    with roles.claimed(gpu) as environment, borrowed(isolation, environment) as lane:
        report = lane.run(job, pickle.loads(partition), cancellation())
    report.worker = get_worker().address
    return report
