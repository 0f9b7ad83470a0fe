"""The main function of a rank's process, and of an evaluator's."""

import errno
import os
import traceback
from collections import Counter
from contextlib import suppress
from typing import Any

from oarlock.cluster.child import Parent
from oarlock.cluster.roles import has_device
from oarlock.collective.choice import collective_for
from oarlock.collective.interface import Collective
from oarlock.collective.mesh import Mesh
from oarlock.collective.tcp import TcpCollective
from oarlock.errors import OarlockError, describe
from oarlock.ranks.member import LINK, TEAM, Member
from oarlock.train.state import Assignment

LAST_RESORT_SECONDS = 7 * 86400.0
"""The driver judges stalls, and ends its ranks. An evaluator may rightly wait for hours."""


def main(parent: Parent) -> None:
    rank = _Rank(Member(parent))
    rank.member.run(rank.run, rank.explain)


class _Rank:
    def __init__(self, member: Member) -> None:
        self.member = member
        self._work: Assignment | None = None

    def run(self, work: Assignment) -> dict[str, Any]:
        self._work, member = work, self.member
        with suppress(OSError):
            os.chdir(work.directory)

        # Numba compiles the kernels if this machine has not run them before.
        with member.activity.doing("loading spaCy and the kernels", manner="loads"):
            from oarlock.pipelines import blas, devices
            from oarlock.train import evaluators

        work.code.load()
        trains = member.rank < work.ranks
        with member.activity.doing("waiting for the other ranks", manner="waits"):
            team = range(work.ranks) if trains else range(work.ranks, work.ranks + work.evaluators)
            mesh, link = self._join(TEAM, list(team)), None
            if work.evaluators and mesh.rank == 0:
                link = TcpCollective(self._join(LINK, [0, work.ranks]))
            chosen = (work.blas or blas.faster()).encode()
            chosen = TcpCollective(mesh).broadcast(link.broadcast(chosen) if link else chosen)
        device = devices.use(chosen.decode())
        if trains:
            return self._train(work, collective_for(mesh, has_device()), link, device)
        evaluators.serve(work, TcpCollective(mesh), link, member.activity)
        return {}

    def _join(self, which: int, ranks: list[int]) -> Mesh:
        assert self._work
        work = self._work
        return self.member.join(which, ranks, work.generation, work.secret, LAST_RESORT_SECONDS)

    def _train(
        self, work: Assignment, group: Collective, link: Collective | None, device: str
    ) -> dict[str, Any]:
        from oarlock.train.evaluators import Evaluators
        from oarlock.train.loop import Loop, Surroundings
        from oarlock.train.saver import Saver
        from oarlock.train.setup import dev_set, set_up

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
