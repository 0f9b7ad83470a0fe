"""The main function of a rank's process."""

import errno
import os
import signal
import sys
import threading
import time
import traceback
import warnings
from contextlib import suppress
from typing import Any

from oarlock.cluster.child import Parent
from oarlock.collective.mesh import Membership, Mesh, listen
from oarlock.collective.shared import SharedCollective
from oarlock.errors import OarlockError, describe
from oarlock.train.activity import Activity
from oarlock.train.state import Assignment

STATUS_SECONDS = 0.5
GRACE_SECONDS = 25.0
"""After SIGTERM a rank may outlive its worker by this long, to finish a checkpoint."""


def main(parent: Parent) -> None:
    work, rank, host = parent.receive()
    _Rank(parent, work, rank).run(host)


class _Rank:
    def __init__(self, parent: Parent, work: Assignment, rank: int) -> None:
        self._parent = parent
        self._work = work
        self._rank = rank
        self._reporting = threading.Lock()
        self._activity = Activity(self._send_status)
        self._mesh: Mesh | None = None
        self._stop = False

    def run(self, host: str) -> None:
        for name in ("SIGTERM", "SIGUSR1"):
            if hasattr(signal, name):
                signal.signal(getattr(signal, name), self._on_signal)
        threading.Thread(target=self._report, daemon=True).start()
        try:
            self._parent.send({"kind": "done", **self._train(host)})
        except Exception as error:
            self._parent.send({"kind": "failed", **self._explain(error)})

    def _train(self, host: str) -> dict[str, Any]:
        work, activity = self._work, self._activity
        server = listen(host)
        self._parent.send(
            {"kind": "listening", "address": server.getsockname()[:2], "pid": os.getpid()}
        )
        with suppress(OSError):
            os.chdir(work.directory)
        if self._rank:
            warnings.simplefilter("ignore")  # Rank 0 gives the same ones.

        from oarlock.pipelines import blas
        from oarlock.train.checkpoints import Saver
        from oarlock.train.loop import Loop
        from oarlock.train.setup import set_up

        work.code.load()
        with activity.doing("waiting for the other ranks"):
            member = Membership(self._rank, self._addresses(), work.generation, work.secret)
            # The driver judges stalls. This deadline is for when it cannot.
            self._mesh = Mesh(server, member, max(work.stall_seconds * 10, 3600))
            group = SharedCollective(self._mesh)
            chosen = blas.use(group.broadcast((work.blas or blas.faster()).encode()).decode())
        setup = set_up(work, group, activity)
        self._parent.send({"kind": "ready", "blas": chosen, "collective": group.name})
        if work.dry_run:
            group.barrier()
            return {}
        saver = Saver(work.folder, work.tag, lambda: self._parent.send({"kind": "saved"}))
        loop = Loop(work, setup, group, activity, saver)
        began, waited = time.monotonic(), self._mesh.waited_seconds
        try:
            loop.run(self._asked_to_stop)
        except Exception:
            with suppress(Exception):
                saver.wait()
            raise
        return {
            "seconds": time.monotonic() - began,
            "waited": self._mesh.waited_seconds - waited,
            "evaluating": loop.evaluation_seconds,
        }

    def _addresses(self) -> list[Any]:
        while (message := self._parent.receive()) == "stop":
            self._stop = True
        return message

    def _asked_to_stop(self) -> bool:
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
            waiting_for = self._mesh.waiting_for if self._mesh else []
            status = {**self._activity.status(), "waiting_for": waiting_for, "stack": stack[:12]}
            self._parent.send({"kind": "status", **status})

    def _explain(self, error: Exception) -> dict[str, Any]:
        message = describe(error)
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            message = (
                f"The disk was full while {self._activity.name} in {self._work.folder}. "
                "The last checkpoint is whole. Free some space and run the same command."
            )
        elif not isinstance(error, OarlockError):
            place = traceback.extract_tb(error.__traceback__)[-1]
            line = self._work.code.line_of(error)
            where = (
                f"{self._work.code.path}, line {line}"
                if line
                else f"{place.filename}, line {place.lineno}"
            )
            step = "" if self._activity.step is None else f" at step {self._activity.step}"
            message = (
                f"Rank {self._rank} failed{step} while {self._activity.name} ({where}): {message}"
            )
        kinds = (kind.__name__ for kind in type(error).__mro__ if issubclass(kind, OarlockError))
        return {"message": message, "types": list(kinds)}
