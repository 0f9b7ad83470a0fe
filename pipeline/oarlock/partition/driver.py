"""Runs a job: inline at first, and as Dask tasks once the controller says that they pay."""

import pickle
import queue
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import cloudpickle
import psutil

from oarlock import progress
from oarlock.cluster import roles
from oarlock.cluster.pool import Pool
from oarlock.cluster.remote import WORKER_SECONDS
from oarlock.errors import ClusterError, describe
from oarlock.partition.controller import Controller
from oarlock.partition.lane import Report, borrowed
from oarlock.partition.measure import measured
from oarlock.partition.work import Job, Partition, Stretch, take, units_of
from oarlock.storage.location import unique_name

TRACE_FILE = "_partitions.json"
CLUSTER_START_SECONDS = 2.0
MEMORY_BUDGET = 256 << 20
SMALL_JOB_BYTES = 64 << 10
SLOW_SECONDS = 20.0


@dataclass(frozen=True)
class Stage:
    """How a job is shown and begun."""

    name: str
    unit: str
    first: int
    """Units in the first partition, which is there to be measured."""
    in_process: bool = False
    """Run inline partitions in this very process, where even a child's start would show."""
    handover_seconds: float = 0.0
    handover: Callable[[], None] = lambda: None
    """Makes the input readable to workers."""
    predicts: bool = False
    """It runs a model, and so goes to GPU workers if the user asked for them."""
    kind: str = "preprocessing"
    """Its name on the timeline."""


@dataclass
class Trace:
    """Every partition that ran, and why workers were or were not used."""

    name: str
    reason: str = "nothing was left to do"
    partitions: list[dict[str, Any]] = field(default_factory=list)


def run_job(
    job: Job, work: Iterable[Stretch], pool: Pool, stage: Stage, collect: Callable[[Any], None]
) -> Trace:
    """Call `collect` with each partition's value, in the order in which they finish."""
    waiting = deque(work)
    with progress.phase(stage.name, units_of(waiting), stage.unit) as shown:
        run = _Run(job, waiting, pool, stage, collect, shown)
        if waiting and run.gpu:
            run.trace.reason = "GPUs were asked for, so their workers were used"
        elif waiting and (stage.in_process or not pool.is_running):
            run.inline()
        elif waiting:
            run.trace.reason = "workers were running already, so they were used"
        if waiting:
            run.on_workers()
    return run.trace


def _on_worker(job: bytes, isolation: str, partition: bytes, gpu: bool) -> Report:
    from distributed import get_worker

    from oarlock.cluster.task import cancellation

    with roles.claimed(gpu) as environment, borrowed(isolation, environment) as lane:
        report = lane.run(job, pickle.loads(partition), cancellation())
    report.worker = get_worker().address
    return report


class _Run:
    def __init__(
        self,
        job: Job,
        waiting: deque[Stretch],
        pool: Pool,
        stage: Stage,
        collect: Callable[[Any], None],
        shown: progress.Phase,
    ) -> None:
        self.trace = Trace(stage.name)
        self.gpu = stage.predicts and pool.has_gpus
        self._job = job
        self._waiting = waiting
        self._pool = pool
        self._stage = stage
        self._collect = collect
        self._shown = shown
        budget = min(MEMORY_BUDGET, psutil.virtual_memory().total // 16)
        self._controller = Controller(units_of(waiting), stage.first, budget)
        self._setup_seconds = 0.0
        self._printed: set[str] = set()

    def inline(self) -> None:
        """Work alone until done, or until workers that are worth their start are ready."""
        pickled = b"" if self._stage.in_process else cloudpickle.dumps(self._job)
        slots = self._pool.size()
        wanted = False
        while self._waiting and not (wanted and self._pool.is_running):
            partition = self._next(1)
            if self._stage.in_process:
                report = Report([measured(self._job, partition)])
            else:
                with borrowed(self._job.isolation, {}) as lane:
                    report = lane.run(pickled, partition, lambda: False)
            self._account(partition, report, 1)
            self._deliver(report)
            if not wanted and (self._waiting or len(self.trace.partitions) == 1):
                cost = max(self._setup_seconds, 0.5) + self._stage.handover_seconds
                cost += 0 if self._pool.is_running else CLUSTER_START_SECONDS
                verdict = self._controller.verdict(slots, cost)
                wanted, self.trace.reason = verdict.use_workers, verdict.reason
                if wanted:
                    self._pool.start()

    def on_workers(self) -> None:
        client = self._pool.client(self.gpu)
        self._stage.handover()
        name = f"oarlock-{self._stage.name.split()[0].lower()}-{unique_name()}"
        job: Any = cloudpickle.dumps(self._job)
        # A large job is sent once. Tasks then start out on the one worker that holds it.
        if len(job) > SMALL_JOB_BYTES:
            job = client.submit(bytes, job, key=f"{name}-job")
        finished: queue.Queue[Any] = queue.Queue()
        flying: dict[Any, tuple[Partition, float]] = {}
        slots, counted, staffed = 0, 0.0, time.monotonic()
        workers: list[str] = []
        mixed = not self.gpu and bool(roles.slots(client, gpu=True))
        report = None
        try:
            while self._waiting or flying or report:
                if time.monotonic() - counted > 2:
                    (slots, workers), counted = self._look_at(client), time.monotonic()
                    staffed = counted if slots else staffed
                    self._explain_waits(slots, staffed, flying.values())
                while self._waiting and len(flying) < slots:
                    partition = self._next(slots)
                    key = f"{name}-{len(self.trace.partitions) + len(flying)}"
                    # As bytes, because Dask would look into each of thousands of small files.
                    work = pickle.dumps(partition)
                    warm = [w for w in workers if w == self._pool.warm_worker and not flying]
                    placed = roles.placement(self.gpu, warm or (workers if mixed else []))
                    future = client.submit(
                        _on_worker, job, self._job.isolation, work, self.gpu, key=key, **placed
                    )
                    flying[future] = (partition, time.monotonic())
                    future.add_done_callback(finished.put)
                # Only now, so that no worker is idle while a result is being stored.
                if report:
                    self._deliver(report)
                    report = None
                    continue
                try:
                    future = finished.get(timeout=0.5)
                except queue.Empty:
                    continue
                report = _result(future)
                self._account(flying.pop(future)[0], report, max(slots, 1))
                future.release()
        finally:
            for future in flying if isinstance(job, bytes) else [*flying, job]:
                future.release()

    def _look_at(self, client: Any) -> tuple[int, list[str]]:
        """How many partitions can run at once, and the workers of their role."""
        mine = roles.slots(client, self.gpu)
        return min(sum(mine.values()), self._pool.limit(self.gpu)), list(mine)

    def _explain_waits(
        self, slots: int, staffed: float, flying: Iterable[tuple[Partition, float]]
    ) -> None:
        now = time.monotonic()
        if now - staffed > WORKER_SECONDS:
            raise ClusterError("The cluster has lost all its workers. Start some and run again.")
        oldest, since = min(flying, key=lambda entry: entry[1], default=([], now))
        if not slots:
            self._shown.detail = "waiting for a worker to join"
        elif now - since > SLOW_SECONDS:
            self._shown.detail = (
                f"waiting for {oldest[0].item} for {progress.duration(now - since)}"
            )
        else:
            self._shown.detail = ""

    def _next(self, slots: int) -> Partition:
        partition = take(self._waiting, self._controller.next_size(slots))
        self._controller.handed_out(units_of(partition))
        return partition

    def _deliver(self, report: Report) -> None:
        for line in report.printed:
            if line not in self._printed:  # Every worker gives the same warnings.
                self._printed.add(line)
                progress.say(line)
        for outcome in report.outcomes:
            self._collect(outcome.value)
        if report.error:
            raise report.error

    def _account(self, partition: Partition, report: Report, slots: int) -> None:
        units = units_of(partition)
        seconds = sum(outcome.seconds for outcome in report.outcomes)
        cpu_seconds = sum(outcome.cpu_seconds for outcome in report.outcomes)
        setup = sum(outcome.setup_seconds for outcome in report.outcomes)
        memory = max((outcome.memory for outcome in report.outcomes), default=0)
        self._setup_seconds = max(self._setup_seconds, setup)
        self._controller.observe(units, seconds, cpu_seconds, memory, slots)
        self._shown.done += units
        self._pool.warm_worker = report.worker
        now = time.monotonic()
        if setup > 0.1:
            self._pool.timeline.add(report.worker, "starting", now - seconds - setup, now - seconds)
        self._pool.timeline.add(report.worker, self._stage.kind, now - seconds, now)
        self.trace.partitions.append(
            {
                "units": units,
                "ended": round(self._shown.elapsed, 4),
                "seconds": round(seconds, 4),
                "setup_seconds": round(setup, 4),
                "memory": memory,
                "worker": report.worker,
                "crashes": report.crashes,
            }
        )


def _result(future: Any) -> Report:
    try:
        return future.result(timeout=WORKER_SECONDS)
    except BaseException as error:
        if isinstance(error, Exception) or future.cancelled():
            raise ClusterError(f"The cluster lost a partition: {describe(error)}") from None
        raise
