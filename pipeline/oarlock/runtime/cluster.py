"""The workers that a stage may use: a cluster it was given, or a local one started on demand."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from oarlock import progress
from oarlock.errors import ClusterError, InputError
from oarlock.runtime.child import usable_cores
from oarlock.runtime.workers import Gpus, check_visible, slots_of, wait_for_workers
from oarlock.storage.location import Location

if TYPE_CHECKING:
    from distributed import Client

START_SECONDS = 120.0
JOINED_SECONDS = 0.02
"""Intervals of one kind that are this close are kept as one."""


class Pool:
    def __init__(
        self,
        client: "Client | None" = None,
        workers: int | None = None,
        gpus: Gpus | None = None,
        scale: Callable[[bool], None] | None = None,
    ) -> None:
        """`scale(gpu)` gets a role's workers, on a cluster that has none until it is asked."""
        if workers is not None and workers < 1:
            raise InputError(f"The number of workers must be 1 or more, not {workers}.")
        self.gpus = gpus or Gpus()
        self.timeline = Timeline()
        self.warm_worker: str | None = None
        """The last to finish a partition. Its process has imported and loaded what that needed."""
        self.has_children = False
        """An earlier job has started this process's own children, which now cost nothing."""
        self._given = client
        self._workers = workers
        self._scale = scale
        self._starting: Future[Client] | None = None
        self._stack = ExitStack()
        self._devices = self.gpus.local_devices() if client is None else []
        if client is not None and self.gpus.count and scale is None:
            _check_gpus(client, self.gpus)

    @property
    def has_gpus(self) -> bool:
        """Whether training and prediction go to GPUs."""
        return self.gpus.count > 0

    @property
    def is_given(self) -> bool:
        return self._given is not None

    @property
    def is_running(self) -> bool:
        return self.is_given or (self._starting is not None and self._starting.done())

    def size(self, gpu: bool = False) -> int:
        """How many tasks of a role can run at once."""
        if self._given is None or (self._scale and self._workers):
            return self.limit(gpu)
        return min(sum(slots_of(self.client(gpu), gpu).values()), self.limit(gpu))

    def limit(self, gpu: bool = False) -> int:
        """The most workers of a role to use, even if more join later."""
        if gpu:
            return self.gpus.count
        return self._workers or (1 << 30 if self.is_given else usable_cores())

    def start(self) -> None:
        """Begin to start the workers, without waiting for them."""
        if self._given is None and self._starting is None:
            self._starting = Future()
            threading.Thread(target=self._start, args=(self._starting,), daemon=True).start()

    def client(self, gpu: bool = False) -> "Client":
        if self._given is not None:
            if self._scale:
                self._scale(gpu)
            return self._given
        self.start()
        assert self._starting
        with progress.phase(f"Starting {self.size() + self.gpus.count} local worker(s)"):
            try:
                return self._starting.result(START_SECONDS)
            except (TimeoutError, RuntimeError, OSError) as error:
                raise ClusterError(f"The local Dask workers did not start: {error!r}") from None

    def check_visible(self, locations: list[Location], gpu: bool = False) -> None:
        if self.is_given:
            check_visible(self.client(gpu), locations)

    def _start(self, outcome: "Future[Client]") -> None:
        try:
            from oarlock.runtime.local import local_cluster

            outcome.set_result(self._stack.enter_context(local_cluster(self.size(), self._devices)))
        except BaseException as error:
            outcome.set_exception(error)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._starting is not None:
            self._starting.exception(START_SECONDS)
        self._stack.close()


def _check_gpus(client: "Client", gpus: Gpus) -> None:
    if gpus.first:
        raise InputError("On a cluster, each worker chooses its device. Use --gpus 1.")
    wait_for_workers(client)
    if (found := sum(slots_of(client, gpu=True).values())) < gpus.count:
        raise InputError(
            f"{gpus.count} GPU(s) were asked for, and the cluster's workers offer {found}. Start "
            f"more with `oarlock worker {client.scheduler.address} --gpu`, or ask for fewer."
        )


@dataclass
class Interval:
    kind: str
    start: float
    end: float


class Timeline:
    """Times are the driver's `time.monotonic`, so that no two clocks have to agree."""

    def __init__(self) -> None:
        self.workers: dict[str, list[Interval]] = {}

    def add(self, worker: str, kind: str, start: float, end: float) -> None:
        intervals = self.workers.setdefault(worker, [])
        last = intervals[-1] if intervals else None
        if last and last.kind == kind and start - last.end < JOINED_SECONDS:
            last.end = max(last.end, end)
        else:
            intervals.append(Interval(kind, start, end))
