"""A group of ranks, as the process that drives them sees it: started and ended together."""

import itertools
import pickle
import queue
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

from distributed import Client, Variable, get_client, get_worker, wait

from oarlock import log
from oarlock.errors import ClusterError, InputError, OarlockError, describe
from oarlock.runtime.child import Child, Exited, Printed, environment_for
from oarlock.runtime.local import LOOPBACK
from oarlock.runtime.stalls import Stalls
from oarlock.runtime.workers import (
    addresses_of,
    cancellation,
    claimed,
    placement,
)
from oarlock.storage.location import unique_name

BEAT_SECONDS = 2.0
CAUSE_SECONDS = 1.5
"""When a rank loses a peer, that peer's own account may still be on its way."""
POLL_SECONDS = 0.5
HEARTBEAT_SECONDS = 60.0
"""A rank is ended when its client has been silent for this long."""
_ENCRYPTED = ("tls://", "wss://")


@dataclass(frozen=True)
class Program:
    """What every rank of a group runs."""

    module: str
    """Its `main` runs in each rank's process."""
    work: bytes
    """It stays pickled until it reaches the rank."""
    gpu: bool
    isolation: str = ""
    stage: str = "train"
    """The first word of its tasks' keys."""


class Group(ABC):
    """Ranks that are running: what they report, and the first fault among them."""

    def __init__(self, workers: list[str], stall_seconds: float) -> None:
        self.workers = workers
        self.done: dict[int, dict[str, Any]] = {}
        self._printers: dict[str, int] = {}
        self._events: queue.Queue[dict[str, Any]] = queue.Queue()
        self._stalls = Stalls(workers, stall_seconds, time.monotonic())
        self._addresses: dict[int, Any] = {}
        self._faults: list[tuple[int, OarlockError]] = []
        self._first_fault = 0.0
        self._orders: dict[str, Any] = {"beat": 0}
        self._changed = threading.Event()

    def stop(self) -> None:
        """Have the ranks save a checkpoint after their current step, and end."""
        self._order(stop=True)

    def events(self, needed: int) -> Iterator[dict[str, Any]]:
        """Yield events, and empty ones in between, until the first `needed` ranks are done.

        A rank's fault is raised.
        """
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
        self._check_supervisors()
        now = time.monotonic()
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

    def _lose_supervisor(self, rank: int, error: BaseException | None, status: str) -> None:
        if isinstance(error, InputError):
            self._fault(0, error)
        self._lose(rank, f"lost its supervisor ({status})")

    @abstractmethod
    def _check_supervisors(self) -> None:
        """Note each rank that can no longer report its own end."""

    def __enter__(self) -> Self:
        return self

    @abstractmethod
    def __exit__(self, *_: object) -> None:
        """End the ranks that are still running."""


class ClusterGroup(Group):
    """Ranks under Dask tasks, one on each of some workers. Orders reach them in a variable."""

    def __init__(
        self, client: Client, program: Program, workers: list[str], stall_seconds: float
    ) -> None:
        super().__init__(workers, stall_seconds)
        self._client = client
        self._channel = f"oarlock-ranks-{unique_name()}"
        self._control = Variable(self._channel, client=client)
        self._control.set(self._orders)
        client.subscribe_topic(self._channel, lambda event: self._events.put(event[1]))
        mark = self._channel[-8:]
        has_tls = len(workers) > 1 and any(one.startswith(_ENCRYPTED) for one in workers)
        work = client.submit(
            bytes, program.work, key=f"{program.stage}-assignment-0-{mark}", workers=workers
        )
        self._futures = [
            client.submit(
                _supervise,
                replace(program, work=b""),
                work,
                rank,
                self._channel,
                has_tls,
                key=f"{program.stage}-rank-{rank}-{mark}",
                # A rank must not move to an idle worker. `_check_supervisors` notices a lost one.
                **{**placement(program.gpu, []), "workers": [worker]},
            )
            for rank, worker in enumerate(workers)
        ]
        self._beater = threading.Thread(target=self._beat, daemon=True)
        self._beater.start()

    def _check_supervisors(self) -> None:
        present = addresses_of(self._client)
        for rank in list(self._stalls.ranks):
            future = self._futures[rank]
            if self.workers[rank] not in present:
                self._lose(rank, "lost its worker")
            elif future.status in ("error", "cancelled"):
                error = future.exception() if future.status == "error" else None
                self._lose_supervisor(rank, error, future.status)

    def _beat(self) -> None:
        """Send the orders, on a thread of its own, as the client may spend long on a copy."""
        for beat in itertools.count(1):
            self._changed.wait(BEAT_SECONDS)
            self._changed.clear()
            orders = self._orders
            with suppress(Exception):
                self._control.set({**orders, "beat": beat}, timeout="10 s")
            if orders.get("over"):
                return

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


class ChildGroup(Group):
    """One rank that is a child of this process."""

    def __init__(self, program: Program, worker: str, stall_seconds: float) -> None:
        super().__init__([worker], stall_seconds)
        self._thread = ThreadPoolExecutor(1)
        self._relay = self._thread.submit(
            _relay, program, 0, LOOPBACK, self._events.put, lambda: self._orders
        )

    def _check_supervisors(self) -> None:
        if self._relay.done() and (error := self._relay.exception()):
            self._lose_supervisor(0, error, describe(error))

    def __exit__(self, *_: object) -> None:
        self._order(over=True)
        self._thread.shutdown()


def _supervise(program: Program, work: bytes, rank: int, channel: str, has_tls: bool) -> None:
    """Be the Dask task of one rank. The rank is ended when its client has gone or is silent."""
    worker, cancelled = get_worker(), cancellation()
    control = Variable(channel, client=get_client())
    orders: dict[str, Any] = {}
    heard, polled = time.monotonic(), 0.0

    def latest_orders() -> dict[str, Any]:
        nonlocal orders, heard, polled
        if time.monotonic() - polled > POLL_SECONDS:
            polled = time.monotonic()
            with suppress(TimeoutError, OSError):
                if (latest := control.get(timeout=10)) != orders:
                    orders, heard = latest, polled
        is_abandoned = cancelled() or time.monotonic() - heard > HEARTBEAT_SECONDS
        return {"over": True} if is_abandoned else orders

    tell = partial(worker.log_event, channel)
    # The key goes only down the pipe to the worker's own child.
    security = pickle.dumps(worker.security) if has_tls else None
    _relay(replace(program, work=work), rank, worker.ip, tell, latest_orders, security)


def _relay(
    program: Program,
    rank: int,
    host: str,
    send: Callable[[dict[str, Any]], None],
    latest_orders: Callable[[], dict[str, Any]],
    security: bytes | None = None,
) -> None:
    """Run one rank as a child process. Send on what it reports, and pass it its orders.

    With `security`, which is the worker's and pickled, the rank's connections use TLS.
    """

    def tell(event: dict[str, Any]) -> None:
        send({**event, "rank": rank})

    passed: dict[str, Any] = {}
    with claimed(program.gpu) as device:
        environment = {"OARLOCK_RANK": str(rank), **environment_for(program.isolation, device)}
        with Child(program.module, environment) as child:
            child.send((program.work, rank, host, security))
            while not (orders := latest_orders()).get("over"):
                if "addresses" in orders and "addresses" not in passed:
                    child.send(orders["addresses"])
                if "stop" in orders and "stop" not in passed:
                    child.send("stop")
                    tell({"kind": "stopping"})
                passed = orders
                try:
                    message = child.messages.get(timeout=0.2)
                except queue.Empty:
                    continue
                if isinstance(message, Exited):
                    tell({"kind": "exited", "how": message.how})
                    return
                if isinstance(message, Printed):
                    tell({"kind": "printed", "line": message.line, "level": message.level})
                else:
                    tell(message)
