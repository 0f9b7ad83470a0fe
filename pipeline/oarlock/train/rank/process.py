"""The main function of a supervised rank's process, and of an evaluator's."""

import errno
import os
import traceback
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from oarlock.collective.connections import Connections
from oarlock.collective.tcp import TcpCollective
from oarlock.errors import describe, machine_fault
from oarlock.model.device import Device, faster_blas
from oarlock.patches.imports import keep_pandas_unloaded
from oarlock.runtime.child import Parent, name_process, without_collections
from oarlock.runtime.rank import LINK, PEERS, SupervisedRank
from oarlock.train.rank.assignment import Assignment

LAST_RESORT_SECONDS = 7 * 86400.0
"""The client watches for stalls, and ends its ranks. An evaluator may rightly wait for hours."""


def main(parent: Parent) -> None:
    """Run a rank or an evaluator in this process, as its parent assigns."""
    name_process("oarlock-rank")
    rank = SupervisedRank(parent)
    rank.run(partial(_work, rank), partial(_explain, rank))


def _work(rank: SupervisedRank, work: Assignment) -> dict[str, Any]:
    with suppress(OSError):
        os.chdir(work.directory)
    device = Device.current()
    with (
        rank.activity.doing("loading spaCy", manner="loads"),
        without_collections(),
    ):
        from oarlock.train.rank import evaluator, loop

        if not work.options.no_accel and not work.solves:
            from oarlock.accel.shared import kernels

            kernels.load_within(partial(rank.activity.doing, "loading kernels", manner="loads"))
            device.accelerators()
    if not work.code.source:
        keep_pandas_unloaded()
    work.code.load()

    def join(which: int, ranks: Sequence[int]) -> Connections:
        return rank.join(which, ranks, work.generation, work.secret, LAST_RESORT_SECONDS)

    trains = rank.number < work.ranks
    link = None
    with rank.activity.doing("waiting for the other ranks", manner="waits"):
        everyone = range(work.ranks + work.evaluators)
        peers = join(PEERS, everyone[: work.ranks] if trains else everyone[work.ranks :])
        if work.evaluators and peers.rank == 0:
            link = TcpCollective(join(LINK, [0, work.ranks]))
        chosen = (work.blas or faster_blas()).encode()
        if link:
            chosen = link.broadcast(chosen)
        blas = TcpCollective(peers).broadcast(chosen).decode()
    device.activate(blas)
    if trains:
        return loop.train(replace(work, blas=blas), device.collective(peers), rank, link)
    evaluator.serve(work, TcpCollective(peers), link, rank.activity)
    return {}


def _explain(rank: SupervisedRank, work: Assignment, error: Exception) -> str:
    activity = rank.activity
    message = describe(error)
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return (
            f"The disk was full while {activity.name} in {work.folder}. "
            "The last checkpoint is whole. Free some space and run the same command."
        )
    message = str(machine_fault(error) or message)
    place = traceback.extract_tb(error.__traceback__)[-1]
    where = work.code.place_of(error) or f"{place.filename}, line {place.lineno}"
    step = "" if activity.step is None else f" at step {activity.step}"
    return f"Rank {rank.number} failed{step} while {activity.name} ({where}): {message}"
