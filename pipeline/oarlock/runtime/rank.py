"""A rank's own side of its group: what it is doing, orders from the client, and its peers."""

import pickle
import socket
import sys
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal

from oarlock.collective.connections import Connections, Membership, Tls, listen
from oarlock.errors import InputError, describe
from oarlock.runtime.child import Parent, for_the_client
from oarlock.runtime.signals import on_stop_signals

Manner = Literal["works", "loads", "waits"]
"""Loading gives no sign of progress. A rank that waits for another is not at fault."""
STATUS_SECONDS = 0.5
GRACE_SECONDS = 25.0
"""After SIGTERM a rank may outlive its worker by this long, to finish a checkpoint."""
PEERS, LINK = 0, 1
"""A rank has connections to its peers, and rank 0 has a link to the first evaluator."""


class Activity:
    """What a rank is doing, how far it has come, and where its time has gone."""

    def __init__(self, changed: Callable[[], None] = lambda: None) -> None:
        """`changed` is told of each new activity at once: a frozen process cannot report later."""
        self._changed = changed
        self.name = "starting"
        self.manner: Manner = "loads"
        self.done = 0
        self.total: int | None = None
        self.unit = ""
        self.ticks = 0
        """Rises whenever anything moves. A rank whose count stands still is stalled."""
        self.step: int | None = None
        self.steps: int | None = None
        self._seconds: dict[str, float] = defaultdict(float)
        self._since = time.monotonic()

    def seconds(self) -> dict[str, float]:
        """Return the time spent on each activity so far, without those nested in it."""
        self._book()
        return dict(self._seconds)

    def _book(self) -> None:
        now = time.monotonic()
        self._seconds[self.name] += now - self._since
        self._since = now

    def status(self) -> dict[str, object]:
        """Return the public attributes, which the client is sent."""
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def tick(self) -> None:
        """Note that one more unit is done."""
        self.ticks += 1
        self.done += 1

    def reach(self, done: int) -> None:
        """Note how many units are done."""
        if done != self.done:
            self.ticks += 1
        self.done = done

    @contextmanager
    def doing(
        self, name: str, total: int | None = None, unit: str = "", manner: Manner = "works"
    ) -> Iterator[None]:
        """Make this the current activity for as long as the block lasts."""
        self._book()
        before = self.name, self.done, self.total, self.unit, self.manner
        self.name, self.done, self.total, self.unit, self.manner = name, 0, total, unit, manner
        self.ticks += 1
        self._changed()
        yield
        # Not after an error, whose report names the activity in which it arose.
        self._book()
        self.name, self.done, self.total, self.unit, self.manner = before
        self.ticks += 1
        self._changed()


class Rank:
    """A rank that nobody supervises, as in a test or a debugger."""

    def __init__(self) -> None:
        self.activity = Activity()

    def send(self, event: dict[str, Any]) -> None:
        """Tell the client of an event. This rank has no client."""

    def is_asked_to_stop(self) -> bool:
        """Say whether the rank is to save and end after its current step."""
        return False


class SupervisedRank(Rank):
    """A rank in a child process of a worker."""

    def __init__(self, parent: Parent) -> None:
        self._work, self.number, host, self._security = parent.receive()
        self._tls: Tls | None = None
        self.activity = Activity(self._send_status)
        self._parent = parent
        self._servers: list[socket.socket] = [listen(host), listen(host)]
        self._addresses: list[Any] = []
        self._reporting = threading.Lock()
        self._peers: Connections | None = None
        self._stop = False

    def run(
        self,
        task: Callable[[Any], dict[str, Any]],
        explain: Callable[[Any, Exception], str] = lambda _, error: describe(error),
    ) -> None:
        """Call `task` with the program's work, and report what it returns or raises."""
        on_stop_signals(self._on_signal)
        threading.Thread(target=self._report, daemon=True).start()
        self.send({"kind": "listening", "address": [s.getsockname()[:2] for s in self._servers]})
        work = pickle.loads(self._work)
        try:
            # Before the task, which may leave the folder that the keys' paths are relative to.
            self._tls = _tls_of(self._security) if self._security else None
            self.send({"kind": "done", **task(work)})
        except Exception as error:
            sent = for_the_client(error, explain(work, error))
            # Once Dask is imported, a pickle holds these too, whose classes the client may lack.
            sent.__cause__ = sent.__context__ = None
            self.send({"kind": "failed", "error": pickle.dumps(sent)})

    def send(self, event: dict[str, Any]) -> None:
        """Tell the client of an event."""
        self._parent.send(event)

    def join(
        self, which: int, ranks: Sequence[int], generation: int, secret: bytes, deadline: float
    ) -> Connections:
        """Return connections between some of the group's ranks, which are numbered from 0 there."""
        while not self._addresses:
            if (message := self._parent.receive()) == "stop":
                self._stop = True
            else:
                self._addresses = message
        addresses = [self._addresses[rank][which] for rank in ranks]
        own_secret = secret + f" {which} {ranks[0]}".encode()
        place = ranks.index(self.number)
        membership = Membership(place, addresses, generation, own_secret, self._tls)
        connections = Connections(self._servers[which], membership, deadline)
        if which == PEERS:
            self._peers = connections
        return connections

    def is_asked_to_stop(self) -> bool:
        """Say whether the client or a signal has asked the rank to save and end."""
        if self._parent.receive(timeout=0) == "stop":
            self._stop = True
        return self._stop

    def _on_signal(self, *_: object) -> None:
        self._stop = True
        self._parent.grace_seconds = GRACE_SECONDS

    def _report(self) -> None:
        while True:
            self._send_status()
            time.sleep(STATUS_SECONDS)

    def _send_status(self) -> None:
        main_thread = threading.main_thread().ident
        assert main_thread
        # Held while the status is read, so that an older one never overtakes a newer.
        with self._reporting:
            frames = traceback.walk_stack(sys._current_frames()[main_thread])
            stack = [f"{f.f_code.co_filename}, line {n}, in {f.f_code.co_name}" for f, n in frames]
            waiting_for = self._peers.waiting_for if self._peers else []
            status = {**self.activity.status(), "waiting_for": waiting_for, "stack": stack[:12]}
            self.send({"kind": "status", **status})


def _tls_of(pickled: bytes) -> Tls:
    """Return the contexts that Dask makes from a worker's `Security`, for two of its workers."""
    security = pickle.loads(pickled)
    remedy = "Give every worker the cluster's certificates, and keep the files while it runs."
    try:
        calling = security.get_connection_args("worker")["ssl_context"]
        admitting = security.get_listen_args("worker")["ssl_context"]
    except OSError as error:
        raise InputError(
            f"A rank cannot load its worker's TLS certificates ({describe(error)}). {remedy}"
        ) from None
    if calling is None:
        raise InputError(f"Some workers use TLS, and others have no certificate. {remedy}")
    return Tls(calling, admitting)
