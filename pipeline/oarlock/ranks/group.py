"""One generation of ranks, as the driver sees it: started together, and ended together."""

import itertools
import queue
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, Self

from distributed import Client, Variable, wait

from oarlock import progress
from oarlock.cluster import roles
from oarlock.errors import ClusterError, InputError, OarlockError
from oarlock.ranks.stalls import Stalls
from oarlock.ranks.supervisor import Program, supervise
from oarlock.storage.location import unique_name

BEAT_SECONDS = 2.0
CAUSE_SECONDS = 1.5
"""When a rank loses a peer, that peer's own account may still be on its way."""
_ERRORS = (InputError, ClusterError, OarlockError)


class Group:
    def __init__(
        self,
        client: Client,
        program: Program,
        workers: list[str],
        stall_seconds: float,
        errors: Sequence[type[OarlockError]] = (),
    ) -> None:
        """`errors` are kinds, besides the usual ones, that are to keep their type."""
        self._errors = (*errors, *_ERRORS)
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
                worker,
                self._channel,
                key=f"{self._channel}-{rank}",
                **roles.placement(program.gpu, [worker]),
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
            self._pass_on(event["line"], rank)
        elif kind == "done":
            self.done[rank] = event
            del self._stalls.pulses[rank]
        elif kind == "failed":
            error = next((e for e in self._errors if e.__name__ in event["types"]), OarlockError)
            self._fault(2 if error is ClusterError else 0, error(event["message"]))
            del self._stalls.pulses[rank]
        elif kind == "exited" and rank in self._stalls.pulses:
            self._lose(rank, event["how"])

    def _pass_on(self, line: str, rank: int) -> None:
        """Most warnings come from every rank, and are shown once."""
        if len(self._printers) > 1000:
            self._printers.clear()
        if self._printers.setdefault(line, rank) == rank:
            progress.say(line if rank == 0 else f"[rank {rank}] {line}")

    def _look_around(self) -> None:
        present, now = roles.addresses(self._client), time.monotonic()
        for rank in list(self._stalls.pulses):
            if self.workers[rank] not in present:
                self._lose(rank, "lost its worker")
            elif (future := self._futures[rank]).status in ("error", "cancelled"):
                if future.status == "error" and isinstance(error := future.exception(), InputError):
                    self._fault(0, error)
                self._lose(rank, f"lost its supervisor ({future.status})")
        for warning in self._stalls.warnings(now):
            progress.say(f"Warning: {warning}")
        if pulse := self._stalls.overdue(now):
            self._fault(0, ClusterError(pulse.describe(now)))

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
        """On a thread of its own, because the driver may spend long on copying a model."""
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
            present = roles.addresses(self._client)
            running = [f for f, w in zip(self._futures, self.workers, strict=True) if w in present]
            with self._client.as_current():
                wait(running, timeout=2)
        with suppress(Exception):
            self._client.cancel(self._futures)
            self._client.unsubscribe_topic(self._channel)
            self._control.delete()
