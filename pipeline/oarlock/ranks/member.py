"""A rank's own side of its group: reports to the driver, orders from it, and links to peers."""

import pickle
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from typing import Any

from oarlock.cluster.child import Parent
from oarlock.collective.mesh import Membership, Mesh, listen
from oarlock.errors import OarlockError, describe
from oarlock.ranks.activity import Activity
from oarlock.signals import on_stop_signals

STATUS_SECONDS = 0.5
GRACE_SECONDS = 25.0
"""After SIGTERM a rank may outlive its worker by this long, to finish a checkpoint."""
TEAM, LINK = 0, 1
"""A rank can be in two meshes: its team's, and one between the teams' leaders."""


class Member:
    def __init__(self, parent: Parent) -> None:
        self._work, self.rank, host = parent.receive()
        self.activity = Activity(self._send_status)
        self.send = parent.send
        self._parent = parent
        self._servers: list[socket.socket] = [listen(host), listen(host)]
        self._addresses: list[Any] = []
        self._reporting = threading.Lock()
        self._team: Mesh | None = None
        self._stop = False

    def run(
        self, task: Callable[[Any], dict[str, Any]], explain: Callable[[Exception], str] = describe
    ) -> None:
        """Call `task` with the program's work, and report what it returns or raises."""
        on_stop_signals(self._on_signal)
        threading.Thread(target=self._report, daemon=True).start()
        self.send({"kind": "listening", "address": [s.getsockname()[:2] for s in self._servers]})
        try:
            self.send({"kind": "done", **task(pickle.loads(self._work))})
        except Exception as error:
            kinds = [k.__name__ for k in type(error).__mro__ if issubclass(k, OarlockError)]
            self.send({"kind": "failed", "message": explain(error), "types": kinds})

    def join(
        self, which: int, ranks: Sequence[int], generation: int, secret: bytes, deadline: float
    ) -> Mesh:
        """A mesh of some of the group's ranks, in which they are numbered from 0."""
        while not self._addresses:
            if (message := self._parent.receive()) == "stop":
                self._stop = True
            else:
                self._addresses = message
        addresses = [self._addresses[rank][which] for rank in ranks]
        own_secret = secret + f" {which} {ranks[0]}".encode()
        member = Membership(ranks.index(self.rank), addresses, generation, own_secret)
        mesh = Mesh(self._servers[which], member, deadline)
        if which == TEAM:
            self._team = mesh
        return mesh

    def is_asked_to_stop(self) -> bool:
        self._stop |= self._parent.receive(timeout=0) == "stop"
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
            waiting_for = self._team.waiting_for if self._team else []
            status = {**self.activity.status(), "waiting_for": waiting_for, "stack": stack[:12]}
            self.send({"kind": "status", **status})
