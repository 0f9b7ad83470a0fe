"""The workers that a call may use: those of a given cluster, or of one that is started for it."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Self, TypeVar

from oarlock import log, spec
from oarlock.errors import ClusterError, InputError
from oarlock.patches.imports import WITHOUT_TORCH
from oarlock.runtime import dashboard, forks
from oarlock.runtime.child import child_environment, usable_cores, variables_of_kind
from oarlock.runtime.process import has_idle_child
from oarlock.runtime.workers import (
    WORKER_SECONDS,
    Gpus,
    asking_for,
    check_visible,
    connect,
    slots_of,
)
from oarlock.storage.location import Location
from oarlock.storage.outages import forget_outage

if TYPE_CHECKING:
    from distributed import Client

T = TypeVar("T")

START_SECONDS = 120.0
RETRY_SECONDS = 5.0
JOINED_SECONDS = 0.02
"""Intervals of one kind that are this close are kept as one."""


_is_one_process = ContextVar("is_one_process", default=False)


@contextmanager
def in_one_process() -> Iterator[None]:
    """Have the calls in this block do all their work in this process, for a test or a debugger.

    Partitions and trials run one after another, and the trainer takes every share of a batch.
    No worker or child is started, so nothing is supervised.
    """
    token = _is_one_process.set(True)
    try:
        yield
    finally:
        _is_one_process.reset(token)


def has_local_workers(options: spec.Workers) -> bool:
    """Say whether a call with these options does its work in children of this machine."""
    return options.client is None and options.cluster.is_local and not _is_one_process.get()


class Cluster:
    """The workers of one call. Local ones are started only when something needs them."""

    def __init__(
        self,
        settings: spec.ClusterOptions,
        gpus: Gpus | None = None,
        client: "Client | None" = None,
        shared: Path | None = None,
        has_dashboard: bool = False,
    ) -> None:
        """A `client` wins over the settings' address or kind. Workers see the folder `shared`."""
        self.gpus = gpus or Gpus()
        self.is_one_process = _is_one_process.get()
        self.timeline = Timeline()
        self.began = time.monotonic()
        """When the call began, from which `--max-time` counts."""
        self.warm_worker: str | None = None
        """The last to finish a partition. Its process has imported and loaded what that needed."""
        self.has_children = False
        """Earlier partitions have started this process's own children, which now cost nothing."""
        self.is_loading = False
        """All cores but one are loading a model, so further children would only get in the way."""
        self.said: set[str] = set()
        """What partitions and trials have said. They say the same, and it is passed on once."""
        self._settings = settings
        self._has_dashboard = has_dashboard
        self._shared = shared or Path.cwd()
        self._theirs = self._given = client
        self._scale: Callable[[bool], None] | None = None
        self._starting: Future[Client] | None = None
        self._devices: list[str] = []
        self._is_connected = False
        self._stack = ExitStack()

    @classmethod
    def of(cls, options: spec.Command) -> "Cluster":
        """Return the cluster that a command's options ask for. It is not connected yet."""
        where = options.part(spec.Workers)
        output = Location.of(getattr(options, "output", "") or ".")
        shared = output.parent.path if output.is_local and output.path != Path.cwd() else None
        return cls(where.cluster, Gpus.of(options), where.client, shared, where.dashboard)

    def connect(self, again: bool = False) -> None:
        """Reach the cluster. If this is done `again`, its address is not to blame for a failure."""
        self._close()
        settings, enter = self._settings, self._stack.enter_context
        if self._has_dashboard:
            if self._theirs or settings.address:
                raise InputError(
                    "A scheduler that is running already serves its own dashboard, if it has "
                    "one. Leave out --dashboard."
                )
            dashboard.check_installed()
        if self._theirs is None and settings.kind != "local":
            from oarlock.runtime.managed import managed_cluster

            managed = managed_cluster(settings, self.gpus, self._shared, self._has_dashboard)
            self._given, self._scale = enter(managed)
        elif self._theirs is None and settings.address:
            self._given = enter(connect(settings.address, again))
        if self._given is None:
            self._devices = self.gpus.local_devices()
        elif self.gpus.count and not self._scale:
            _wait_for_gpus(self._given, self.gpus, min(settings.wait, WORKER_SECONDS))
        self._is_connected = True
        if self._has_dashboard:
            dashboard.announce(self._given or self.client())

    def retrying(self, attempt: Callable[[], T], retries: int) -> T:
        """Connect if need be, and try again after a fault of the cluster or the storage."""
        number = 0
        while True:
            forget_outage()
            try:
                if number or not self._is_connected:
                    self.connect(again=number > 0)
                return attempt()
            except ClusterError as error:
                if number == retries:
                    raise
                pause = min(RETRY_SECONDS * 4**number, 300)
                log.debug(log.traceback_of(error))
                log.warning(f"{error}\nRetry {number + 1} of {retries} in {pause:.0f} s.")
                with log.phase("Waiting to retry") as wait:
                    while wait.elapsed < pause:
                        time.sleep(0.1)
                number += 1

    @property
    def has_gpus(self) -> bool:
        """Whether training and prediction go to GPUs."""
        return self.gpus.count > 0

    @property
    def is_given(self) -> bool:
        """Whether the workers are not local ones that this call starts for itself."""
        return self._given is not None

    @property
    def is_running(self) -> bool:
        """Whether Dask's workers can be used without a wait for their start."""
        return self.is_given or (self._starting is not None and self._starting.done())

    @property
    def uses_dask(self) -> bool:
        """Whether partitions go to Dask's workers, and not to children of this process."""
        return self.is_running and not self.is_one_process

    def size(self, gpu: bool = False) -> int:
        """Return how many tasks of a role can run at once."""
        if self._given is None or self._scale:
            return self.limit(gpu)
        present = sum(slots_of(self.client(gpu), gpu).values())
        return min(present or 1, self.limit(gpu))  # One that has none may grow.

    def limit(self, gpu: bool = False) -> int:
        """Return the most workers of a role to use, even if more join later."""
        if gpu:
            return self.gpus.count
        return self._settings.workers or (1 << 30 if self.is_given else usable_cores())

    def start(self) -> None:
        """Begin to start the workers, without waiting for them."""
        if self._given is None and self._starting is None and not self.is_one_process:
            self._starting = Future()
            threading.Thread(target=self._start, args=(self._starting,), daemon=True).start()

    def keep(self, context: AbstractContextManager[None]) -> None:
        """Enter a context that lasts until the workers that start from now on have ended."""
        self._stack.enter_context(context)

    def fork_children(self, isolation: str) -> None:
        """Have one process import spaCy for this process's children, if they need no PyTorch.

        PyTorch takes so long to import that reading would have to wait for it.
        """
        is_local = not (self.is_given or self.is_one_process or self.has_gpus)
        if is_local and isolation == WITHOUT_TORCH and not has_idle_child(isolation):
            self.keep(forks.fork_server(child_environment() | variables_of_kind(has_torch=False)))

    def client(self, gpu: bool = False) -> "Client":
        """Return Dask's client, once the cluster has started or been asked for a role's workers."""
        if self._given is not None:
            if self._scale:
                self._scale(gpu)
            return self._given
        self.start()
        assert self._starting
        with log.phase(f"Starting {log.plural(self.size() + self.gpus.count, 'local worker')}"):
            try:
                return self._starting.result(START_SECONDS)
            except (TimeoutError, RuntimeError, OSError) as error:
                raise ClusterError(f"The local Dask workers did not start: {error!r}") from None

    def check_visible(self, locations: list[Location], gpu: bool = False) -> None:
        """Refuse places that the workers of a role cannot see."""
        if self.is_given:
            check_visible(self.client(gpu), locations)

    def _start(self, outcome: "Future[Client]") -> None:
        try:
            from oarlock.runtime.local import local_cluster

            local = local_cluster(self.size(), self._devices, has_dashboard=self._has_dashboard)
            outcome.set_result(self._stack.enter_context(local))
        except BaseException as error:
            outcome.set_exception(error)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._close()

    def _close(self) -> None:
        if self._starting is not None:
            self._starting.exception(START_SECONDS)
        self._starting = None
        self._stack.close()


def _wait_for_gpus(client: "Client", gpus: Gpus, seconds: float) -> None:
    """A GPU's worker often joins well after the others, or is just being replaced."""
    if gpus.first:
        raise InputError("On a cluster, each worker chooses its device. Use --gpus 1.")
    remedy = f"Start more with `oarlock worker {client.scheduler.address} --gpu`, or ask for fewer."
    name = f"Waiting up to {seconds:.0f} s for {log.plural(gpus.count, 'GPU worker')}"
    with asking_for(client, gpu=True), log.phase(name) as wait:
        while (found := sum(slots_of(client, gpu=True).values())) < gpus.count:
            lack = f"--gpus is {gpus.count}, and the cluster's workers offer {found}."
            if wait.elapsed > seconds:
                raise ClusterError(f"{lack} {remedy}")
            wait.detail = f"{lack} {remedy}"
            time.sleep(0.2)


@dataclass
class Interval:
    """A time that one worker has spent on one kind of work."""

    kind: str
    start: float
    end: float


class Timeline:
    """What each worker did when, by the client's clock, so that no two clocks have to agree."""

    def __init__(self) -> None:
        self.workers: dict[str, list[Interval]] = {}

    def add(self, worker: str, kind: str, start: float, end: float) -> None:
        """Note that a worker has done one kind of work between two times."""
        intervals = self.workers.setdefault(worker, [])
        last = intervals[-1] if intervals else None
        if last and last.kind == kind and start - last.end < JOINED_SECONDS:
            last.end = max(last.end, end)
        else:
            intervals.append(Interval(kind, start, end))
