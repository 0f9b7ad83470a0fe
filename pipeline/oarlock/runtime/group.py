"""A group of ranks, as the client sees it: reserved, started and ended together."""

import itertools
import pickle
import queue
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from distributed import Client, Lock, Variable, get_client, get_worker, wait

from oarlock import log
from oarlock.errors import ClusterError, InputError, OarlockError
from oarlock.runtime.child import Child, Exited, Printed, environment_for
from oarlock.runtime.stalls import Stalls
from oarlock.runtime.workers import (
    addresses_of,
    cancellation,
    claimed,
    placement,
    slots_of,
    wait_for_workers,
)
from oarlock.storage.location import unique_name

BEAT_SECONDS = 2.0
CAUSE_SECONDS = 1.5
"""When a rank loses a peer, that peer's own account may still be on its way."""
WAIT_SECONDS = 24 * 3600

Slot = tuple[int, str]
"""A thread's number, and its worker's address."""
POLL_SECONDS = 0.5
HEARTBEAT_SECONDS = 60.0
"""A rank is ended when its client has been silent for this long."""


@dataclass(frozen=True)
class Program:
    module: str
    """Its `main` runs in each rank's process."""
    work: bytes
    """Pickled. A worker that had to open it would import spaCy."""
    gpu: bool
    isolation: str = ""


class Group:
    def __init__(
        self, client: Client, program: Program, workers: list[str], stall_seconds: float
    ) -> None:
        self._printers: dict[str, int] = {}
        self.workers = workers
        self.done: dict[int, dict[str, Any]] = {}
        self._client = client
        self._channel = f"oarlock-ranks-{unique_name()}"
        self._events: queue.Queue[dict[str, Any]] = queue.Queue()
        self._stalls = Stalls(workers, stall_seconds, time.monotonic())
        self._addresses: dict[int, Any] = {}
        self._faults: list[tuple[int, OarlockError]] = []
        self._first_fault = 0.0
        self._orders: dict[str, Any] = {"beat": 0}
        self._changed = threading.Event()
        self._control = Variable(self._channel, client=client)
        self._control.set(self._orders)
        client.subscribe_topic(self._channel, lambda event: self._events.put(event[1]))
        self._futures = [
            client.submit(
                supervise,
                program,
                rank,
                self._channel,
                key=f"{self._channel}-{rank}",
                # A rank must not move to an idle worker. `_look_around` notices a lost one.
                **{**placement(program.gpu, []), "workers": [worker]},
            )
            for rank, worker in enumerate(workers)
        ]
        self._beater = threading.Thread(target=self._beat, daemon=True)
        self._beater.start()

    def stop(self) -> None:
        """Have the ranks save a checkpoint after their current step, and end."""
        self._order(stop=True)

    def events(self, needed: int) -> Iterator[dict[str, Any]]:
        """Events, and empty ones in between, until the first `needed` are done. Raises a fault."""
        looked = time.monotonic()
        while not all(rank in self.done for rank in range(needed)):
            try:
                event = self._events.get(timeout=0.2)
            except queue.Empty:
                event = {"kind": "nothing", "rank": None}
            self._note(event)
            yield event
            if self._events.empty() and time.monotonic() - looked > 1:
                looked = time.monotonic()
                self._look_around()
            if self._faults:
                urgency, error = min(self._faults, key=lambda fault: fault[0])
                if not urgency or time.monotonic() - self._first_fault > CAUSE_SECONDS:
                    raise error

    def _note(self, event: dict[str, Any]) -> None:
        kind, rank = event["kind"], event["rank"]
        if kind == "status":
            self._stalls.hear(rank, event, time.monotonic())
        elif kind == "listening":
            self._addresses[rank] = event["address"]
            if len(self._addresses) == len(self.workers):
                self._order(addresses=[self._addresses[rank] for rank in sorted(self._addresses)])
        elif kind == "printed":
            self._pass_on(event["line"], event["level"], rank)
        elif kind == "stopping" and rank == 0:
            log.info("Saving after this step.")
        elif kind == "done":
            self.done[rank] = event
            del self._stalls.ranks[rank]
        elif kind == "failed":
            error = pickle.loads(event["error"])
            error.add_note(f"That was rank {rank}, on {self.workers[rank]}.")
            self._fault(2 if isinstance(error, ClusterError) else 0, error)
            del self._stalls.ranks[rank]
        elif kind == "exited" and rank in self._stalls.ranks:
            self._lose(rank, event["how"])

    def _pass_on(self, line: str, level: int, rank: int) -> None:
        """Most warnings come from every rank, and are shown once."""
        if len(self._printers) > 1000:
            self._printers.clear()
        if self._printers.setdefault(line, rank) == rank:
            log.write(level, line if rank == 0 else f"[rank {rank}] {line}")

    def _look_around(self) -> None:
        present, now = addresses_of(self._client), time.monotonic()
        for rank in list(self._stalls.ranks):
            if self.workers[rank] not in present:
                self._lose(rank, "lost its worker")
            elif (future := self._futures[rank]).status in ("error", "cancelled"):
                if future.status == "error" and isinstance(error := future.exception(), InputError):
                    self._fault(0, error)
                self._lose(rank, f"lost its supervisor ({future.status})")
        for warning in self._stalls.warnings(now):
            log.warning(warning)
        if stalled := self._stalls.overdue(now):
            self._fault(0, ClusterError(stalled.describe(now)))

    def _lose(self, rank: int, how: str) -> None:
        self._fault(1, ClusterError(f"Rank {rank} on {self.workers[rank]} {how}."))

    def _fault(self, urgency: int, error: OarlockError) -> None:
        self._first_fault = self._first_fault or time.monotonic()
        self._faults.append((urgency, error))

    def _order(self, **orders: Any) -> None:
        if not orders.items() <= self._orders.items():
            self._orders = {**self._orders, **orders}
            self._changed.set()

    def _beat(self) -> None:
        """On a thread of its own, because the client may spend long on copying a model."""
        for beat in itertools.count(1):
            self._changed.wait(BEAT_SECONDS)
            self._changed.clear()
            orders = self._orders
            with suppress(Exception):
                self._control.set({**orders, "beat": beat}, timeout="10 s")
            if orders.get("over"):
                return

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._order(over=True)
        self._beater.join(2)
        if self._client.status != "running":
            return
        with suppress(Exception):
            present = addresses_of(self._client)
            running = [f for f, w in zip(self._futures, self.workers, strict=True) if w in present]
            with self._client.as_current():
                wait(running, timeout=2)
        with suppress(Exception):
            self._client.cancel(self._futures)
            self._client.unsubscribe_topic(self._channel)
            self._control.delete()


class _Lease(Lock):
    """Dask's lock renews itself for ever, and prints a traceback each time that fails."""

    async def _refresh_leases(self) -> None:
        with suppress(Exception):  # The group reports a lost scheduler.
            await super()._refresh_leases()

    def abandon(self) -> None:
        self.loop.add_callback(self.refresh_callback.stop)


class Reservation:
    """Leases on workers, so that two trainings never share one or each hold half of their need."""

    def __init__(self, client: Client, wanted: int, gpu: bool) -> None:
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
        """Take free workers, up to `spare` more than are wanted. Says whether there were any."""
        before, most = len(self._held), self.wanted + spare
        for slot in self._slots() if before < most else ():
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

    def _slots(self) -> list[Slot]:
        threads = slots_of(self._client, self._gpu)
        return sorted(
            (number, address) for address in threads for number in range(threads[address])
        )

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


def supervise(program: Program, rank: int, channel: str) -> None:
    """The Dask task that runs one rank as a child process, and relays between it and the client."""
    worker = get_worker()

    def tell(event: dict[str, Any]) -> None:
        worker.log_event(channel, {**event, "rank": rank})

    cancelled = cancellation()
    control = Variable(channel, client=get_client())
    orders: dict[str, Any] = {}
    heard, polled = time.monotonic(), 0.0
    with (
        claimed(program.gpu) as device,
        Child(
            program.module,
            {"OARLOCK_RANK": str(rank), **environment_for(program.isolation, device)},
        ) as child,
    ):
        child.send((program.work, rank, worker.ip))
        while not cancelled() and time.monotonic() - heard < HEARTBEAT_SECONDS:
            try:
                message = child.messages.get(timeout=0.2)
            except queue.Empty:
                message = None
            if isinstance(message, Exited):
                tell({"kind": "exited", "how": message.how})
                return
            if isinstance(message, Printed):
                tell({"kind": "printed", "line": message.line, "level": message.level})
            elif message is not None:
                tell(message)
            if time.monotonic() - polled > POLL_SECONDS:
                polled = time.monotonic()
                try:
                    latest = control.get(timeout=10)
                except (TimeoutError, OSError):
                    continue
                if latest.get("over"):
                    return
                if "addresses" in latest and "addresses" not in orders:
                    child.send(latest["addresses"])
                if "stop" in latest and "stop" not in orders:
                    child.send("stop")
                    tell({"kind": "stopping"})
                heard = heard if latest == orders else polled
                orders = latest
