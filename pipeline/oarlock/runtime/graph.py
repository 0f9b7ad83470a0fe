"""A stage's Dask graph, which grows as its tasks are submitted.

A task takes the futures of those that it depends on. Its result stays on its worker, so that the
scheduler moves it, computes it again after a loss, and frees it. Where a command runs without
Dask, the same calls work on values that this process holds.
"""

import math
import pickle
import queue
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self, TypeAlias, TypeVar

from oarlock import log
from oarlock.errors import ClusterError, OarlockError, describe, machine_fault
from oarlock.runtime.cluster import Cluster
from oarlock.runtime.workers import WORKER_SECONDS, placement, slots_of
from oarlock.storage.location import unique_name

if TYPE_CHECKING:
    from distributed import Client, Future, Variable

T = TypeVar("T")

ARGUMENT_BYTES = 64 << 10
"""Dask's graphs are for small values. A larger one waits at the scheduler to be fetched."""
RECOUNT_SECONDS = 2.0
BRANCHES = 8
"""How many results one task of a tree adds up."""


@dataclass(frozen=True)
class Known:
    """Stands in a graph for values that this process holds."""

    values: list[Any]


Node: TypeAlias = "Known | Future"
"""A list of values. A partition gives several if a crash has made it divide itself."""


class Graph:
    """The tasks of one stage. Leaving its `with` frees them, and cancels any that still run."""

    def __init__(self, cluster: Cluster, stage: str, subject: str = "") -> None:
        """Keys begin with the `stage`, and name the `subject`, such as a corpus's role."""
        self.cluster = cluster
        self.topic = f"oarlock-{unique_name()}"
        """The name under which a task can `tell` the client something while it runs."""
        self._told: dict[type, queue.Queue[Any]] = {}
        self._stage = stage
        self._subject = subject
        self._client: Client | None = None
        self._numbers: Counter[str] = Counter()
        self._futures: dict[str, Future] = {}
        self._parked: dict[str, list[Any]] = defaultdict(list)
        self._sent_to: dict[Future, str] = {}
        self._slots: dict[bool, tuple[float, dict[str, int]]] = {}
        self._had_workers = time.monotonic()

    def client(self, gpu: bool = False) -> "Client":
        """Return the cluster's client, once it has been asked for workers of this role."""
        client = self.cluster.client(gpu)
        if self._client is None:
            self._client, self._had_workers = client, time.monotonic()
            client.subscribe_topic(self.topic, self._hear)
        return client

    def told(self, kind: type[T]) -> "queue.Queue[T]":
        """Return the queue of the messages of one type that tasks have sent."""
        return self._told.setdefault(kind, queue.Queue())

    def slots(self, gpu: bool) -> int:
        """Return how many tasks of a role can run at once. Raise if there has long been no room."""
        count = min(sum(self._workers(gpu).values()), self.cluster.limit(gpu))
        if count:
            self._had_workers = time.monotonic()
        elif time.monotonic() - self._had_workers > WORKER_SECONDS:
            raise ClusterError("The cluster has lost all its workers. Start some and run again.")
        return count

    def submit(
        self,
        name: str,
        function: Callable[..., list[Any]],
        *nodes: Node,
        gpu: bool = False,
        is_long: bool = False,
    ) -> "Future":
        """Have a worker call `function` with the values of the nodes. It returns a list of its own.

        A task that `is_long` is offered to a worker that has no other such task of this graph.
        """
        client, key = self._client or self.client(gpu), self._key(name)
        arguments = [self._argument(node, key) for node in nodes]
        worker = self._free_worker() if is_long and not gpu else None
        # Without a preference, CPU work could go to a GPU's worker.
        is_mixed = not gpu and bool(self._workers(gpu=True))
        others = list(self._workers(gpu=False)) if is_mixed else []
        where = placement(gpu, [worker] if worker else others)
        future = self._futures[key] = client.submit(_apply, function, *arguments, key=key, **where)
        if worker:
            self._sent_to[future] = worker
        return future

    def call(self, name: str, function: Callable[..., Any], *nodes: Node) -> Node:
        """Call a quick function, which needs no spaCy, on the nodes' values where those are."""
        if all(isinstance(node, Known) for node in nodes):
            return Known([function(*(value for node in nodes for value in self.values(node)))])
        return self.submit(name, _Single(function), *nodes)

    def put(self, name: str, value: Any) -> Node:
        """Return a node for a value that many tasks take, so that a large one is sent only once."""
        if self._client is None and not self.cluster.uses_dask:
            return Known([value])
        key = self._key(name)
        sent = self._argument(Known([value]), key)
        if isinstance(sent, bytes):
            return Known([value])
        self._futures[key] = sent
        return sent

    def variable(self, name: str, value: Any, owner: str = "") -> "Variable":
        """Keep a value at the scheduler, until the graph ends or its `owner` task is discarded."""
        from distributed import Variable

        variable = Variable(name, client=self._client or self.client())
        variable.set(value)
        self._parked[owner].append(variable)
        return variable

    def values(self, node: Node) -> list[Any]:
        """Wait for a node, which a lost worker may have left to be computed again."""
        if isinstance(node, Known):
            return node.values
        while True:
            try:
                return pickle.loads(node.result(timeout=RECOUNT_SECONDS))
            except BaseException as error:
                if isinstance(error, TimeoutError) and node.status != "error":
                    self.slots(gpu=False)
                    continue
                is_explained = isinstance(error, OarlockError) or not isinstance(error, Exception)
                if is_explained and not node.cancelled():
                    raise
                log.debug(log.traceback_of(error))
                lost = ClusterError(f"The cluster lost the task {node.key}: {describe(error)}")
                raise machine_fault(error) or lost from None

    def result(self, node: Node, name: str) -> Any:
        """Return the one value of a node, and show the wait for it as a phase of this name."""
        with log.phase(name):
            (value,) = self.values(node)
        return value

    def release(self, node: Node) -> None:
        """Let the scheduler free a node's result, once the tasks that take it have run."""
        if not isinstance(node, Known):
            self._futures.pop(str(node.key), node).release()

    def discard(self, node: Node) -> None:
        """Release a node that no task takes, together with its large arguments."""
        self.release(node)
        if not isinstance(node, Known):
            self._unpark(str(node.key))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for future in list(self._futures.values()):
            self.release(future)
        if self._client is not None and self._client.status == "running":
            for key in list(self._parked):
                self._unpark(key)
            with suppress(Exception):
                self._client.unsubscribe_topic(self.topic)

    def _hear(self, event: tuple[float, bytes]) -> None:
        message = pickle.loads(event[1])
        self.told(type(message)).put(message)

    def _key(self, name: str) -> str:
        """Dask's dashboard groups keys by their words up to the first that has a digit."""
        number = self._numbers[name]
        self._numbers[name] += 1
        words = self._stage, name, self._subject, str(number), self.topic[-8:]
        return "-".join(filter(None, words))

    def _workers(self, gpu: bool) -> dict[str, int]:
        counted, workers = self._slots.get(gpu, (-math.inf, {}))
        if time.monotonic() - counted > RECOUNT_SECONDS:
            workers = slots_of(self._client or self.client(gpu), gpu)
            self._slots[gpu] = time.monotonic(), workers
        return workers

    def _free_worker(self) -> str | None:
        """Left to itself, Dask would queue tasks on the one worker that holds their input."""
        self._sent_to = {future: to for future, to in self._sent_to.items() if not future.done()}
        busy, workers = Counter(self._sent_to.values()), self._workers(gpu=False)
        free = [address for address, threads in workers.items() if busy[address] < threads]
        return (
            self.cluster.warm_worker
            if self.cluster.warm_worker in free
            else min(free, default=None)
        )

    def _argument(self, node: Node, key: str) -> Any:
        """Values travel pickled, because Dask would look into each of thousands of small files.

        Unlike scattered data, a parked value can be fetched again if its worker is lost.
        """
        if not isinstance(node, Known):
            return node
        data = pickle.dumps(node.values)
        if len(data) <= ARGUMENT_BYTES:
            return data
        client, name = self._client or self.client(), self._key("input")
        self.variable(name, data, key)
        # The name goes as bytes, because Dask would take a string for the key of a task.
        return client.submit(_fetch, name.encode(), key=name)

    def _unpark(self, key: str) -> None:
        for variable in self._parked.pop(key, ()):
            with suppress(Exception):
                variable.delete()


class Tree:
    """Adds up nodes as they come, a few at a time, so that no process holds many of them."""

    def __init__(self, graph: Graph, name: str, add_up: Callable[..., Any]) -> None:
        """`add_up` takes any number of values, in any order, and returns one like them."""
        self._graph = graph
        self._name = name
        self._add_up = add_up
        self._levels: dict[int, list[Node]] = defaultdict(list)

    def add(self, node: Node, level: int = 0) -> None:
        """Take a node, which is released once it has been added up."""
        self._levels[level].append(node)
        if len(self._levels[level]) == BRANCHES:
            self.add(self._summed(self._levels.pop(level)), level + 1)

    def total(self) -> Node:
        """Return the node of the whole sum. Nothing can be added afterwards."""
        return self._summed([node for level in self._levels.values() for node in level])

    def _summed(self, nodes: Sequence[Node]) -> Node:
        summed = self._graph.call(self._name, self._add_up, *nodes)
        for node in nodes:
            self._graph.release(node)
        return summed


def teller(topic: str) -> Callable[[Any], None]:
    """In a task, return a function that puts a message into its graph's `told`, from any thread."""
    from distributed import get_worker

    worker = get_worker()
    return lambda message: worker.log_event(topic, pickle.dumps(message))


@dataclass(frozen=True)
class _Single:
    """Makes a function of one result into one that returns a node's list."""

    function: Callable[..., Any]

    def __call__(self, *values: Any) -> list[Any]:
        return [self.function(*values)]


def _apply(function: Callable[..., list[Any]], *nodes: bytes) -> bytes:
    return pickle.dumps(function(*(value for node in nodes for value in pickle.loads(node))))


def _fetch(name: bytes) -> bytes:
    from distributed import Variable, get_client

    return Variable(name.decode(), client=get_client()).get(timeout=WORKER_SECONDS)
