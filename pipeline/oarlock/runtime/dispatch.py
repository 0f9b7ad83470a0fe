"""Runs a task's partitions: inline at first, and on workers once the controller says they pay."""

import queue
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import cloudpickle
import psutil

from oarlock import log
from oarlock.runtime.cluster import Cluster
from oarlock.runtime.controller import Controller
from oarlock.runtime.executors import DaskExecutor, LocalExecutor
from oarlock.runtime.graph import Graph, Known, Node
from oarlock.runtime.partitions import Chunk, Partition, Task, measured, take, units_of
from oarlock.runtime.process import Results, borrowed

TRACE_FILE = "_partitions.json"
UNMEASURED_START_SECONDS = 2.0
"""The time allowed for the imports of a function that has so far run only in its caller."""
MEMORY_BUDGET = 256 << 20
SLOW_SECONDS = 20.0


@dataclass(frozen=True)
class Pass:
    """How one pass of a task over its input is named, shown and begun."""

    key: str
    """Its word in the keys of Dask's tasks."""
    name: str
    unit: str = ""
    first: int = 1
    """The units in the first partition, which is there to be measured."""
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


def run_partitions(
    task: Task,
    work: Iterable[Chunk],
    graph: Graph,
    how: Pass,
    finished: Callable[[Node], None],
    inputs: Callable[[Partition], Sequence[Node]] = lambda partition: (),
) -> Trace:
    """Cut the work into partitions as it goes, and call `finished` with the node of each.

    `inputs` gives the nodes that a partition depends on. The task is called with their values.
    """
    waiting, cluster = deque(work), graph.cluster
    with log.phase(how.name, units_of(waiting) if how.unit else None, how.unit) as shown:
        dispatcher = _Dispatcher(task, waiting, graph, how, finished, inputs, shown)
        trace = dispatcher.trace
        if not waiting:
            return trace
        if cluster.is_one_process:
            dispatcher.inline()
        elif dispatcher.gpu:
            trace.reason = "GPUs were asked for, so their workers were used"
        elif how.in_process or not (cluster.uses_dask or cluster.has_children):
            dispatcher.inline()
        else:
            trace.reason = "workers were running already, so they were used"
        if waiting:
            dispatcher.on_workers()
    return trace


def collect_partitions(
    task: Task, work: Iterable[Chunk], graph: Graph, how: Pass, collect: Callable[[Any], None]
) -> Trace:
    """Run partitions whose results the client itself needs, and call `collect` with each."""

    def fetch(node: Node) -> None:
        for value in graph.values(node):
            collect(value)
        graph.discard(node)

    return run_partitions(task, work, graph, how, fetch)


def run_once(task: Task, graph: Graph, how: Pass, *inputs: Node) -> Node:
    """Run a task that has one partition, on the values of some nodes, and return its node."""
    found: list[Node] = []
    if graph.cluster.uses_dask:
        how = replace(how, in_process=False)
    run_partitions(task, [Chunk(None, 0, 1)], graph, how, found.append, lambda _: inputs)
    return found[0]


@contextmanager
def preparing_workers(task: Task, graph: Graph) -> Iterator[None]:
    """Run a task on each local GPU, or else each core, beside a block that keeps one core busy."""
    cluster, nothing = graph.cluster, [Chunk(None, 0, 1)]
    gpu = cluster.has_gpus
    executor = DaskExecutor(task, "load", graph, gpu) if gpu else LocalExecutor(task, graph)
    with closing(executor):
        at_once = cluster.size(gpu) if gpu else cluster.size() - 1
        started = [executor.submit(nothing) for _ in range(at_once)]
        cluster.is_loading = not gpu
        try:
            yield
        finally:
            cluster.is_loading = False
        if not gpu:
            started.append(executor.submit(nothing))
        with log.phase("Starting the workers"):
            for future in started:
                while not future.done():
                    executor.slots()
                    time.sleep(0.02)
                _pass_on(executor.finish(future)[0], cluster)
    cluster.has_children = not gpu


def _pass_on(results: Results, cluster: Cluster) -> None:
    for printed in results.printed:
        if printed.line not in cluster.said:
            cluster.said.add(printed.line)
            log.write(printed.level, printed.line)


class _Dispatcher:
    def __init__(
        self,
        task: Task,
        waiting: deque[Chunk],
        graph: Graph,
        how: Pass,
        finished: Callable[[Node], None],
        inputs: Callable[[Partition], Sequence[Node]],
        shown: log.Phase,
    ) -> None:
        self.trace = Trace(how.name)
        self.gpu = how.predicts and graph.cluster.has_gpus
        self._task = task
        self._waiting = waiting
        self._graph = graph
        self._cluster = graph.cluster
        self._how = how
        self._finished = finished
        self._inputs = inputs
        self._shown = shown
        budget = min(MEMORY_BUDGET, psutil.virtual_memory().total // 16)
        self._controller = Controller(units_of(waiting), how.first, budget)
        self._setup_seconds = 0.0

    def inline(self) -> None:
        """Work alone until done, or until workers are worth their start."""
        pickled = b"" if self._how.in_process else cloudpickle.dumps(self._task)
        is_alone = self._cluster.is_one_process or self._cluster.is_loading
        slots = 1 if is_alone else self._cluster.size()
        wants_workers = False
        while self._waiting and not wants_workers:
            partition = self._next(1)
            results = self._run_here(pickled, partition)
            self._account(partition, results, 1)
            self._deliver(results, Known(results.values))
            if self._waiting or len(self.trace.partitions) == 1:
                cost = max(self._setup_seconds, 0.5) + self._how.handover_seconds
                if self._how.in_process and not self._cluster.is_running:
                    cost += UNMEASURED_START_SECONDS
                decision = self._controller.decision(slots, cost)
                wants_workers, self.trace.reason = decision.use_workers, decision.reason

    def on_workers(self) -> None:
        """Keep one partition under way for each worker, until all the work is done."""
        self._how.handover()
        ended: queue.Queue[Any] = queue.Queue()
        flying: dict[Any, tuple[Partition, float]] = {}
        undelivered = None
        with closing(self._executor()) as executor:
            while self._waiting or flying or undelivered:
                self._explain_waits(present := executor.slots(), flying.values())
                # An adaptive cluster with no workers grows only for a task, so it is given one.
                slots = max(present, 1)
                while self._waiting and len(flying) < slots:
                    partition = self._next(slots)
                    future = executor.submit(partition, self._inputs(partition))
                    flying[future] = (partition, time.monotonic())
                    future.add_done_callback(ended.put)
                # This comes last, so that no worker is idle while a result is being stored.
                if undelivered:
                    self._deliver(*undelivered)
                    undelivered = None
                    continue
                try:
                    future = ended.get(timeout=0.5)
                except queue.Empty:
                    continue
                undelivered = executor.finish(future)
                self._account(flying.pop(future)[0], undelivered[0], slots)

    def _run_here(self, pickled: bytes, partition: Partition) -> Results:
        inputs = [value for node in self._inputs(partition) for value in self._graph.values(node)]
        if self._how.in_process:
            return Results([measured(self._task, partition, inputs)])
        if self._cluster.is_one_process:
            return Results([measured(cloudpickle.loads(pickled), partition, inputs)])
        with borrowed(self._task.isolation, {}) as process:
            return process.run(pickled, partition, inputs, lambda: False)

    def _executor(self) -> DaskExecutor | LocalExecutor:
        if self.gpu or self._cluster.uses_dask:
            return DaskExecutor(self._task, self._how.key, self._graph, self.gpu)
        self._cluster.has_children = True
        return LocalExecutor(self._task, self._graph)

    def _explain_waits(self, slots: int, flying: Iterable[tuple[Partition, float]]) -> None:
        now = time.monotonic()
        oldest, since = min(flying, key=lambda entry: entry[1], default=([], now))
        if not slots:
            self._shown.detail = "waiting for a worker to join"
        elif now - since > SLOW_SECONDS and oldest[0].item is not None:
            self._shown.detail = f"waiting for {oldest[0].item} for {log.duration(now - since)}"
        else:
            self._shown.detail = ""

    def _next(self, slots: int) -> Partition:
        partition = take(self._waiting, self._controller.next_size(slots))
        self._controller.handed_out(units_of(partition))
        return partition

    def _deliver(self, results: Results, node: Node) -> None:
        _pass_on(results, self._cluster)
        if results.error:
            raise results.error
        self._finished(node)

    def _account(self, partition: Partition, results: Results, slots: int) -> None:
        units = units_of(partition)
        seconds = sum(outcome.seconds for outcome in results.outcomes)
        cpu_seconds = sum(outcome.cpu_seconds for outcome in results.outcomes)
        setup = sum(outcome.setup_seconds for outcome in results.outcomes)
        memory = max((outcome.memory for outcome in results.outcomes), default=0)
        self._setup_seconds = max(self._setup_seconds, setup)
        self._controller.observe(units, seconds, cpu_seconds, memory, slots)
        if self._how.unit:
            self._shown.done += units
        now, draw = time.monotonic(), self._cluster.timeline.add
        if setup > 0.1:
            draw(results.worker, "starting", now - seconds - setup, now - seconds)
        draw(results.worker, self._how.kind, now - seconds, now)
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
