"""The main function of a rank that times real allreduces."""

import statistics
import time
from dataclasses import dataclass, field
from typing import Any

from oarlock.cluster.child import Parent
from oarlock.cluster.roles import has_device
from oarlock.collective.choice import collective_for
from oarlock.collective.interface import Collective
from oarlock.errors import OarlockError
from oarlock.ranks.member import TEAM, Member

DEADLINE_SECONDS = 60.0


@dataclass(frozen=True)
class Trial:
    ranks: int
    sizes: tuple[int, ...]
    """In bytes."""
    secret: bytes = field(repr=False)


def main(parent: Parent) -> None:
    member = Member(parent)

    def run(trial: Trial) -> dict[str, Any]:
        mesh = member.join(TEAM, range(trial.ranks), 0, trial.secret, DEADLINE_SECONDS)
        group = collective_for(mesh, has_device())
        with member.activity.doing("timing allreduces"):
            seconds = [allreduce_seconds(group, size, turns=7) for size in trial.sizes]
        group.barrier()
        return {"collective": group.name, "seconds": seconds}

    member.run(run)


def allreduce_seconds(group: Collective, size: int, turns: int) -> float:
    """The median. Raises if a sum is wrong."""
    reducer, times = group.reducer(size // 4, group.size), []
    for _ in range(turns):
        reducer.rows[group.rank].fill(group.rank + 1)
        group.barrier()
        began = time.perf_counter()
        total = reducer.allreduce()
        times.append(time.perf_counter() - began)
        if not (total == group.size * (group.size + 1) / 2).all():
            raise OarlockError(f"An allreduce over {group.name} gave a wrong sum.")
    return statistics.median(times)
