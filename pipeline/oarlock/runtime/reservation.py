"""The workers that a training holds for its ranks."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Self

from distributed import Client, Lock

from oarlock import log
from oarlock.errors import ClusterError
from oarlock.runtime.group import ChildGroup, ClusterGroup, Group, Program
from oarlock.runtime.workers import slots_of, wait_for_workers

WAIT_SECONDS = 24 * 3600

Slot = tuple[int, str]
"""A thread's number, and its worker's address."""


class _Lease(Lock):
    """Dask's lock renews itself for ever, and prints a traceback each time that fails."""

    async def _refresh_leases(self) -> None:
        with suppress(Exception):  # The group reports a lost scheduler.
            await super()._refresh_leases()

    def abandon(self) -> None:
        self.loop.add_callback(self.refresh_callback.stop)


class Reservation:
    """Leases on workers, so that two trainings never share one or each hold half of their need."""

    def __init__(self, client: Client, wanted: int, gpu: bool, only: str | None = None) -> None:
        """`only` is the address of the one worker that may be leased, if no other will do."""
        self._only = only
        self.wanted = wanted
        self._gpu = gpu
        self._client = client
        self._held: dict[Slot, _Lease] = {}

    @property
    def workers(self) -> list[str]:
        """One address for each rank. Ranks of one host are neighbours."""
        return sorted(address for _, address in self._held)

    def form(self, check: Callable[[], None]) -> None:
        """Hold all that are wanted or, on a smaller cluster, all there are. `check` may raise."""
        present = self._slots()
        self._release([slot for slot in self._held if slot not in present])
        if self._held:
            self.grow()
            return
        wait_for_workers(self._client, self._gpu, check)
        name = f"Waiting up to {WAIT_SECONDS // 3600} hours for workers that another training holds"
        with log.phase(name) as wait:
            while wait.elapsed < WAIT_SECONDS:
                self.grow()
                if self._held and len(self._held) >= min(self.wanted, len(self._slots())):
                    return
                self._release(list(self._held))
                check()
                # Two that collided must not try again at the same moment.
                time.sleep(0.3 + time.monotonic_ns() % 500 / 1000)
        raise ClusterError("No workers came free. Add some, or stop the training that holds them.")

    def grow(self, spare: int = 0) -> bool:
        """Take free workers, up to `spare` more than are wanted. Say whether there were any."""
        before, most = len(self._held), self.wanted + spare
        if before >= most:
            return False
        for slot in self._slots():
            if slot not in self._held and len(self._held) < most:
                lock = _Lease(
                    f"oarlock-{slot[1]}-{slot[0]}",
                    scheduler_rpc=self._client.scheduler,
                    loop=self._client.loop,
                )
                if lock.acquire(blocking=False):
                    self._held[slot] = lock
                else:
                    lock.abandon()
        return len(self._held) > before

    @property
    def is_connected(self) -> bool:
        """Whether the scheduler is still there, so that another group could be formed."""
        return self._client.status == "running"

    def start(self, program: Program, stall_seconds: float) -> Group:
        """Start a rank on each of the workers that are held."""
        return ClusterGroup(self._client, program, self.workers, stall_seconds)

    def _slots(self) -> list[Slot]:
        threads = slots_of(self._client, self._gpu)
        addresses = [address for address in threads if self._only in (None, address)]
        return sorted((number, one) for one in addresses for number in range(threads[one]))

    def _release(self, slots: list[Slot]) -> None:
        for lock in map(self._held.pop, slots):
            with suppress(Exception):  # The lease of a lock that cannot be released runs out.
                lock.abandon()
                if self._client.status == "running":
                    lock.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._release(list(self._held))


class ThisWorker:
    """Stands for a `Reservation` inside a Dask task that trains on one rank, its own child."""

    wanted = 1
    is_connected = True

    def __init__(self, address: str) -> None:
        self.workers = [address]

    def form(self, check: Callable[[], None]) -> None:
        """Call `check`, which may raise. There is nothing to wait for."""
        check()

    def grow(self, spare: int = 0) -> bool:
        """Say that no further worker has been taken."""
        return False

    def start(self, program: Program, stall_seconds: float) -> Group:
        """Start the rank."""
        return ChildGroup(program, self.workers[0], stall_seconds)
