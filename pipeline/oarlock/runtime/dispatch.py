"""Runs a task's partitions: inline at first, and on workers once the controller says they pay."""

import math
import queue
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import Any

import cloudpickle
import psutil

from oarlock import log
from oarlock.errors import ClusterError
from oarlock.runtime.cluster import Cluster
from oarlock.runtime.controller import Controller
from oarlock.runtime.executors import DaskExecutor, LocalExecutor, Results, borrowed
from oarlock.runtime.partitions import Chunk, Partition, Task, measured, take, units_of
from oarlock.runtime.workers import WORKER_SECONDS

TRACE_FILE = "_partitions.json"
UNMEASURED_START_SECONDS = 2.0
"""Allowed for the imports of a function that has so far run only in its caller's process."""
MEMORY_BUDGET = 256 << 20
SLOW_SECONDS = 20.0


@dataclass(frozen=True)
class Stage:
    """How a task is shown and begun."""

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


def run_task(
    task: Task,
    work: Iterable[Chunk],
    cluster: Cluster,
    stage: Stage,
    collect: Callable[[Any], None],
) -> Trace:
    """Call `collect` with each partition's value, in the order in which they finish."""
    waiting = deque(work)
    with log.phase(stage.name, units_of(waiting), stage.unit) as shown:
        run = _Run(task, waiting, cluster, stage, collect, shown)
        if waiting and run.gpu:
            run.trace.reason = "GPUs were asked for, so their workers were used"
        elif waiting and (stage.in_process or not (cluster.is_running or cluster.has_children)):
            run.inline()
        elif waiting:
            run.trace.reason = "workers were running already, so they were used"
        if waiting:
            run.on_workers()
    return run.trace


@contextmanager
def preparing_workers(task: Task, cluster: Cluster) -> Iterator[None]:
    """Run a task on each local GPU, or else each core, beside a block that keeps one core busy."""
    gpu, one = cluster.has_gpus, [Chunk(None, 0, 1)]
    executor: DaskExecutor | LocalExecutor = (
        DaskExecutor(task, "preparing", cluster, gpu)
        if gpu
        else LocalExecutor(task, cluster.size())
    )
    with closing(executor):
        started = [executor.submit(one) for _ in range(cluster.size(gpu) - (not gpu))]
        yield
        started += [] if gpu else [executor.submit(one)]
        with log.phase("Starting the workers"):
            for future in started:
                _pass_on(executor.results(future), cluster)
    cluster.has_children = not gpu


def _pass_on(results: Results, cluster: Cluster) -> None:
    for printed in results.printed:
        if printed.line not in cluster.said:
            cluster.said.add(printed.line)
            log.write(printed.level, printed.line)


class _Run:
    def __init__(
        self,
        task: Task,
        waiting: deque[Chunk],
        cluster: Cluster,
        stage: Stage,
        collect: Callable[[Any], None],
        shown: log.Phase,
    ) -> None:
        self.trace = Trace(stage.name)
        self.gpu = stage.predicts and cluster.has_gpus
        self._task = task
        self._waiting = waiting
        self._cluster = cluster
        self._stage = stage
        self._collect = collect
        self._shown = shown
        budget = min(MEMORY_BUDGET, psutil.virtual_memory().total // 16)
        self._controller = Controller(units_of(waiting), stage.first, budget)
        self._setup_seconds = 0.0

    def inline(self) -> None:
        """Work alone until done, or until workers are worth their start."""
        pickled = b"" if self._stage.in_process else cloudpickle.dumps(self._task)
        slots = self._cluster.size()
        wanted = False
        while self._waiting and not wanted:
            partition = self._next(1)
            if self._stage.in_process:
                results = Results([measured(self._task, partition)])
            else:
                with borrowed(self._task.isolation, {}) as process:
                    results = process.run(pickled, partition, lambda: False)
            self._account(partition, results, 1)
            self._deliver(results)
            if self._waiting or len(self.trace.partitions) == 1:
                cost = max(self._setup_seconds, 0.5) + self._stage.handover_seconds
                if self._stage.in_process and not self._cluster.is_running:
                    cost += UNMEASURED_START_SECONDS
                decision = self._controller.decision(slots, cost)
                wanted, self.trace.reason = decision.use_workers, decision.reason

    def on_workers(self) -> None:
        self._stage.handover()
        finished: queue.Queue[Any] = queue.Queue()
        flying: dict[Any, tuple[Partition, float]] = {}
        results = None
        with closing(self._executor()) as executor:
            slots, counted, had_workers = 0, -math.inf, time.monotonic()
            while self._waiting or flying or results:
                if time.monotonic() - counted > 2:
                    slots, counted = executor.count(), time.monotonic()
                    had_workers = counted if slots else had_workers
                    self._explain_waits(slots, had_workers, flying.values())
                # Even with no workers, because an adaptive cluster grows only for a task.
                while self._waiting and len(flying) < max(slots, 1):
                    partition = self._next(max(slots, 1))
                    future = executor.submit(partition)
                    flying[future] = (partition, time.monotonic())
                    future.add_done_callback(finished.put)
                # Only now, so that no worker is idle while a result is being stored.
                if results:
                    self._deliver(results)
                    results = None
                    continue
                try:
                    future = finished.get(timeout=0.5)
                except queue.Empty:
                    continue
                results = executor.results(future)
                self._account(flying.pop(future)[0], results, max(slots, 1))

    def _executor(self) -> DaskExecutor | LocalExecutor:
        if self.gpu or self._cluster.is_running:
            return DaskExecutor(self._task, self._stage.name, self._cluster, self.gpu)
        self._cluster.has_children = True
        return LocalExecutor(self._task, self._cluster.size())

    def _explain_waits(
        self, slots: int, had_workers: float, flying: Iterable[tuple[Partition, float]]
    ) -> None:
        now = time.monotonic()
        if now - had_workers > WORKER_SECONDS:
            raise ClusterError("The cluster has lost all its workers. Start some and run again.")
        oldest, since = min(flying, key=lambda entry: entry[1], default=([], now))
        if not slots:
            self._shown.detail = "waiting for a worker to join"
        elif now - since > SLOW_SECONDS:
            self._shown.detail = f"waiting for {oldest[0].item} for {log.duration(now - since)}"
        else:
            self._shown.detail = ""

    def _next(self, slots: int) -> Partition:
        partition = take(self._waiting, self._controller.next_size(slots))
        self._controller.handed_out(units_of(partition))
        return partition

    def _deliver(self, results: Results) -> None:
        _pass_on(results, self._cluster)
        for outcome in results.outcomes:
            self._collect(outcome.value)
        if results.error:
            raise results.error

    def _account(self, partition: Partition, results: Results, slots: int) -> None:
        units = units_of(partition)
        seconds = sum(outcome.seconds for outcome in results.outcomes)
        cpu_seconds = sum(outcome.cpu_seconds for outcome in results.outcomes)
        setup = sum(outcome.setup_seconds for outcome in results.outcomes)
        memory = max((outcome.memory for outcome in results.outcomes), default=0)
        self._setup_seconds = max(self._setup_seconds, setup)
        self._controller.observe(units, seconds, cpu_seconds, memory, slots)
        self._shown.done += units
        now, draw = time.monotonic(), self._cluster.timeline.add
        if setup > 0.1:
            draw(results.worker, "starting", now - seconds - setup, now - seconds)
        draw(results.worker, self._stage.kind, now - seconds, now)
        self.trace.partitions.append(
            {
                "units": units,
                "ended": round(self._shown.elapsed, 4),
                "seconds": round(seconds, 4),
                "setup_seconds": round(setup, 4),
                "memory": memory,
                "worker": results.worker,
                "crashes": results.crashes,
            }
        )
