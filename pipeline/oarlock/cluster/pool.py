"""The workers that a stage may use: a client it was given, or a LocalCluster started on demand."""

import threading
from concurrent.futures import Future
from contextlib import ExitStack
from typing import TYPE_CHECKING, Self

from oarlock import progress
from oarlock.cluster.cores import usable_cores
from oarlock.errors import ClusterError, InputError

if TYPE_CHECKING:
    from distributed import Client

START_SECONDS = 120.0


class Pool:
    def __init__(self, client: "Client | None" = None, workers: int | None = None) -> None:
        if workers is not None and workers < 1:
            raise InputError(f"The number of workers must be 1 or more, not {workers}.")
        self._given = client
        self._workers = workers
        self._starting: Future[Client] | None = None
        self._stack = ExitStack()

    @property
    def is_given(self) -> bool:
        return self._given is not None

    @property
    def is_running(self) -> bool:
        return self.is_given or (self._starting is not None and self._starting.done())

    @property
    def size(self) -> int:
        """How many tasks can run at once."""
        if self._given is None:
            return self._workers or usable_cores()
        threads = sum(self._given.nthreads().values())
        return min(threads, self._workers or threads)

    @property
    def limit(self) -> int:
        """The most workers to use, even if more join later."""
        return self._workers or (1 << 30 if self.is_given else self.size)

    def start(self) -> None:
        """Begin to start the workers, without waiting for them."""
        if self._given is None and self._starting is None:
            self._starting = Future()
            threading.Thread(target=self._start, args=(self._starting,), daemon=True).start()

    def client(self) -> "Client":
        if self._given is not None:
            return self._given
        self.start()
        assert self._starting
        with progress.phase(f"Starting {self.size} local worker(s)"):
            try:
                return self._starting.result(START_SECONDS)
            except (TimeoutError, RuntimeError, OSError) as error:
                raise ClusterError(f"The local Dask workers did not start: {error!r}") from None

    def _start(self, outcome: "Future[Client]") -> None:
        try:
            from oarlock.cluster.local import local_cluster

            outcome.set_result(self._stack.enter_context(local_cluster(self.size)))
        except BaseException as error:
            outcome.set_exception(error)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._starting is not None:
            self._starting.exception(START_SECONDS)
        self._stack.close()
