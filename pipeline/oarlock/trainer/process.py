"""The main function of a rank's process, and of an evaluator's."""

import errno
import os
import traceback
from collections import Counter
from contextlib import suppress
from typing import Any

from oarlock.collective.choice import collective_for
from oarlock.collective.connections import Connections
from oarlock.collective.interface import Collective
from oarlock.collective.tcp import TcpCollective
from oarlock.errors import OarlockError, describe
from oarlock.runtime.child import Parent
from oarlock.runtime.rank import LINK, PEERS, Rank
from oarlock.runtime.workers import has_device
from oarlock.trainer.state import Assignment

LAST_RESORT_SECONDS = 7 * 86400.0
"""The driver judges stalls, and ends its ranks. An evaluator may rightly wait for hours."""


def main(parent: Parent) -> None:
    rank = _Rank(Rank(parent))
    rank.member.run(rank.run, rank.explain)


class _Rank:
    def __init__(self, member: Rank) -> None:
        self.member = member
        self._work: Assignment | None = None

    def run(self, work: Assignment) -> dict[str, Any]:
        self._work, member = work, self.member
        with suppress(OSError):
            os.chdir(work.directory)

        # Numba compiles the kernels if this machine has not run them before.
        with member.activity.doing("loading spaCy and the kernels", manner="loads"):
            from oarlock.model import device
            from oarlock.trainer import evaluator

        work.code.load()
        trains = member.rank < work.ranks
        with member.activity.doing("waiting for the other ranks", manner="waits"):
            team = range(work.ranks) if trains else range(work.ranks, work.ranks + work.evaluators)
            connections, link = self._join(PEERS, list(team)), None
            if work.evaluators and connections.rank == 0:
                link = TcpCollective(self._join(LINK, [0, work.ranks]))
            chosen = (work.blas or device.faster_blas()).encode()
            chosen = TcpCollective(connections).broadcast(
                link.broadcast(chosen) if link else chosen
            )
        name = device.use(chosen.decode())
        if trains:
            return self._train(work, collective_for(connections, has_device()), link, name)
        evaluator.serve(work, TcpCollective(connections), link, member.activity)
        return {}

    def _join(self, which: int, ranks: list[int]) -> Connections:
        assert self._work
        work = self._work
        return self.member.join(which, ranks, work.generation, work.secret, LAST_RESORT_SECONDS)

    def _train(
        self, work: Assignment, group: Collective, link: Collective | None, device: str
    ) -> dict[str, Any]:
        from oarlock.trainer.checkpoints import Saver
        from oarlock.trainer.evaluator import Evaluators, dev_set
        from oarlock.trainer.loop import Loop, Surroundings
        from oarlock.trainer.setup import set_up

        member, activity = self.member, self.member.activity
        setup = set_up(work, group, activity)
        dev = None if work.evaluators else dev_set(work, setup.replica.nlp, group, activity)
        devices = Counter(name.decode() for name in group.allgather(device.encode()))
        member.send({"kind": "ready", "devices": dict(devices), "collective": group.name})
        if work.dry_run:
            return {}
        around = Surroundings(
            group,
            activity,
            Saver(work.folder, work.tag, lambda: member.send({"kind": "saved"})),
            dev,
            Evaluators(link) if link else None,
            member.is_asked_to_stop,
            lambda pace: member.send({"kind": "pace", **pace}),
        )
        loop = Loop(work, setup, around)
        try:
            loop.run()
        except Exception:
            with suppress(Exception):
                around.saver.wait()
            raise
        return loop.pace()

    def explain(self, error: Exception) -> str:
        work, activity, message = self._work, self.member.activity, describe(error)
        if work is None or isinstance(error, OarlockError):
            return message
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            return (
                f"The disk was full while {activity.name} in {work.folder}. "
                "The last checkpoint is whole. Free some space and run the same command."
            )
        place, line = traceback.extract_tb(error.__traceback__)[-1], work.code.line_of(error)
        where = (
            f"{work.code.path}, line {line}" if line else f"{place.filename}, line {place.lineno}"
        )
        step = "" if activity.step is None else f" at step {activity.step}"
        return f"Rank {self.member.rank} failed{step} while {activity.name} ({where}): {message}"
