"""Where a pass's partitions run side by side: under Dask's workers, or under this process."""

import pickle
import queue
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import cloudpickle

from oarlock.runtime.graph import Graph, Known, Node, teller
from oarlock.runtime.partitions import Partition, Task
from oarlock.runtime.process import Results, borrowed
from oarlock.runtime.workers import cancellation, claimed

RECEIPT_SECONDS = 5.0
"""A task sends its measurements before it ends, so they are all but sure to be here by then."""


class Receipt(NamedTuple):
    """What a partition's task tells the client when it ends: its results without their values."""

    key: str
    results: Results


class LocalExecutor:
    """Runs partitions in children of this process. Local Dask workers would only pass them on."""

    def __init__(self, task: Task, graph: Graph) -> None:
        self._task = cloudpickle.dumps(task)
        self._isolation = task.isolation
        self._graph = graph
        self._size = graph.cluster.size()
        self._threads = ThreadPoolExecutor(self._size, thread_name_prefix="local")
        self._closed = threading.Event()

    def slots(self) -> int:
        """Return how many partitions can run at once."""
        return self._size

    def submit(self, partition: Partition, inputs: Sequence[Node] = ()) -> Future[Results]:
        """Start a partition, which takes the values of `inputs`."""
        values = [value for node in inputs for value in self._graph.values(node)]
        return self._threads.submit(self._run, partition, values)

    def finish(self, future: Future[Results]) -> tuple[Results, Node]:
        """Wait for a partition. Return what it cost and printed, and the node of its values."""
        results = future.result()
        return results, Known(results.values)

    def close(self) -> None:
        """Stop the partitions that are still running."""
        self._closed.set()
        self._threads.shutdown(cancel_futures=True)

    def _run(self, partition: Partition, inputs: list[Any]) -> Results:
        with borrowed(self._isolation, {}) as process:
            results = process.run(self._task, partition, inputs, self._closed.is_set)
        results.worker = threading.current_thread().name
        return results


class DaskExecutor:
    """Runs each partition as a task of the graph. Only its measurements come to the client."""

    def __init__(self, task: Task, name: str, graph: Graph, gpu: bool) -> None:
        graph.client(gpu)
        self._graph = graph
        self._name = name
        self._gpu = gpu
        self._function = partial(_on_worker, graph.topic, task.isolation, gpu)
        self._task = graph.put(f"{name}-task", cloudpickle.dumps(task))
        self._receipts: dict[str, Results] = {}

    def slots(self) -> int:
        """Return how many partitions can run at once, as of now."""
        return self._graph.slots(self._gpu)

    def submit(self, partition: Partition, inputs: Sequence[Node] = ()) -> Any:
        """Submit a partition, which depends on `inputs`."""
        nodes = self._task, Known([pickle.dumps(partition)]), *inputs
        return self._graph.submit(self._name, self._function, *nodes, gpu=self._gpu, is_long=True)

    def finish(self, future: Any) -> tuple[Results, Node]:
        """For a partition that has ended, return what it cost and printed, and its node."""
        patience = 0 if future.status in ("error", "cancelled") else RECEIPT_SECONDS
        try:
            while future.key not in self._receipts:
                receipt = self._graph.told(Receipt).get(timeout=patience)
                self._receipts[receipt.key] = receipt.results
        except queue.Empty:
            self._graph.values(future)  # This raises why there is no receipt.
        results = self._receipts.pop(future.key, Results())
        self._graph.cluster.warm_worker = results.worker
        return results, future

    def close(self) -> None:
        """Do nothing. The graph cancels what is still running when it ends."""


def _on_worker(
    topic: str, isolation: str, gpu: bool, task: bytes, partition: bytes, *inputs: Any
) -> list[Any]:
    from distributed import get_worker

    with claimed(gpu) as environment, borrowed(isolation, environment) as process:
        results = process.run(task, pickle.loads(partition), inputs, cancellation())
    worker = get_worker()
    costs = [replace(outcome, value=None) for outcome in results.outcomes]
    told = replace(results, outcomes=costs, worker=worker.address)
    teller(topic)(Receipt(str(worker.get_current_task()), told))
    if results.error:
        raise results.error
    return results.values
