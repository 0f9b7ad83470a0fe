"""Keeps a training going: forms groups of ranks, commits what they save, and replaces them."""

import math
import os
import pickle
import time
from dataclasses import replace
from typing import Any

from oarlock import log
from oarlock.errors import ClusterError, Interrupted
from oarlock.registry.folder import RunFolder, Training
from oarlock.runtime.cluster import Cluster
from oarlock.runtime.group import Group, Program, Reservation
from oarlock.runtime.signals import stop_requests
from oarlock.storage.outages import StorageOut
from oarlock.threads import Background
from oarlock.train.display import Display, say_pace
from oarlock.train.rank.state import Assignment

MOST_FAILURES = 5
"""Groups in a row that may fail without reaching a new checkpoint."""
REGROUP_SECONDS = 3.0


class Driver:
    def __init__(
        self, cluster: Cluster, work: Assignment, folder: RunFolder, training: Training
    ) -> None:
        self._cluster = cluster
        self._gpu = cluster.has_gpus
        self._client = cluster.client(self._gpu)
        self._work = work
        self._options = work.options
        self._folder = folder
        self._training = training
        self._signals: list[str] = []
        self._size = 0

    def run(self) -> None:
        """Until the training is finished. Raises `Interrupted` if it is stopped before that."""
        training = self._training
        failures = generation = 0
        workers = self._cluster.limit(self._gpu)
        ranks = min(training.shares, workers)
        spare = 0 if self._options.dry_run or self._work.solves else min(workers - ranks, ranks)
        with (
            stop_requests() as self._signals,
            Reservation(self._client, ranks, self._gpu) as reservation,
        ):
            while True:
                self._cluster.client(self._gpu)  # Waits, if the cluster has to replace its workers.
                reservation.form(self._check_not_stopped)
                reservation.grow(spare)
                generation += 1
                reached = training.state.step
                try:
                    self._generation(reservation, generation)
                except StorageOut:
                    raise
                except ClusterError as error:
                    self._check_not_stopped()
                    failures = 1 if training.state.step > reached else failures + 1
                    if failures >= MOST_FAILURES or self._client.status != "running":
                        raise ClusterError(
                            f"{error}\nGiving up after {log.plural(failures, 'failure')}, "
                            f"with step {training.state.step} saved."
                        ) from None
                    log.debug(log.traceback_of(error))
                    log.warning(f"{error}\nGoing on from step {training.state.step}.")
                    continue
                if training.state.finished or self._options.dry_run:
                    return
                self._check_not_stopped(rank_asked=len(reservation.workers) == self._size)

    def _check_not_stopped(self, rank_asked: bool = False) -> None:
        cause = self._stop_cause() or ("a signal to a rank" if rank_asked else None)
        if cause:
            raise Interrupted(
                f"Stopped by {cause}, with step {self._training.state.step} saved. "
                "The same command resumes."
            )

    def _stop_cause(self) -> str | None:
        is_late = time.monotonic() - self._cluster.began > (self._options.max_time or math.inf)
        return "--max-time" if is_late else next(iter(self._signals), self._cluster.halted_by)

    def _generation(self, reservation: Reservation, generation: int) -> None:
        training, folder = self._training, self._folder
        if not self._options.dry_run:
            folder.admit_group(training)
        workers = reservation.workers
        self._size = len(workers)
        ranks = min(len(workers), reservation.wanted)
        work = replace(
            self._work,
            state=training.state,
            shares=training.shares,
            blas=training.blas,
            tag=training.tag,
            generation=generation,
            ranks=ranks,
            evaluators=len(workers) - ranks,
            secret=os.urandom(32),
        )
        isolation = work.code.isolation(work.config)
        program = Program("oarlock.train.rank.process", pickle.dumps(work), self._gpu, isolation)
        try:
            with (
                Group(self._client, program, workers, work.options.stall_timeout) as group,
                Display(training.state.step, workers, ranks, self._cluster.timeline) as display,
            ):
                self._watch(work, group, reservation, display)
        finally:
            if not self._options.dry_run:
                folder.catch_up(training)
        say_pace(group.done[0], ranks, self._gpu, final=True)

    def _watch(
        self, work: Assignment, group: Group, reservation: Reservation, display: Display
    ) -> None:
        looked, training = time.monotonic(), False
        # Copying a model to slow storage must not hold up the progress that is shown.
        with Background() as committer:
            for event in group.events(work.ranks):
                kind, leads = event["kind"], event["rank"] == 0
                if kind == "status":
                    display.show(event)
                elif kind == "ready" and leads:
                    self._announce(event, work)
                    display.begin_training()
                    training = True
                elif kind == "pace" and leads and (self._gpu or work.ranks > 1):
                    say_pace(event, work.ranks, self._gpu, final=False)
                elif kind == "saved":
                    committer.add(self._folder.catch_up, self._training)
                committer.check()
                if self._stop_cause():
                    if not training:
                        self._check_not_stopped()
                    group.stop()
                if training and time.monotonic() - looked > REGROUP_SECONDS:
                    looked = time.monotonic()
                    self._folder.check_lease()
                    if reservation.grow():
                        log.info("A worker has joined. Training will go on with it.")
                        group.stop()

    def _announce(self, event: dict[str, Any], work: Assignment) -> None:
        training, devices = self._training, event["devices"]
        if self._gpu:
            where = "GPUs: " + ", ".join(f"{count} x {name}" for name, count in devices.items())
        else:
            (blas,) = devices
            where = f"BLAS: {blas}"
            if training.blas is None and not self._options.dry_run:
                training.blas = blas
                self._folder.commit()
        line = f"Training on {log.plural(work.ranks, 'worker')}"
        if work.shares > work.ranks:
            line += f", with each batch split into {work.shares} parts"
        if work.ranks > 1 and not work.solves:
            line += f". Gradients are summed over {event['collective']}"
        if work.evaluators:
            line += f". {log.plural(work.evaluators, 'spare worker', 'evaluate')}"
        log.info(f"{line}. {where}.")
