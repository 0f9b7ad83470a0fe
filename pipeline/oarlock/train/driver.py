"""Keeps a training going: forms groups of ranks, commits what they save, and replaces them."""

import os
import pickle
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any, Self

from oarlock import progress
from oarlock.api import CHECKPOINT_SECONDS, KEPT_TRAININGS, STALL_SECONDS
from oarlock.errors import ClusterError, InputError, Interrupted, NotAdditive
from oarlock.runtime.cluster import Pool
from oarlock.runtime.group import Group, Program, Reservation
from oarlock.runtime.signals import stop_requests
from oarlock.train.display import Display, say_pace
from oarlock.train.folder import RunFolder, Training
from oarlock.trainer.state import Assignment

MOST_FAILURES = 5
"""Groups in a row that may fail without reaching a new checkpoint."""
REGROUP_SECONDS = 3.0


@dataclass(frozen=True)
class Options:
    ranks: int | None = None
    restart: bool = False
    dry_run: bool = False
    max_time: float | None = None
    checkpoint_every: float = CHECKPOINT_SECONDS
    stall_timeout: float = STALL_SECONDS
    keep: int = KEPT_TRAININGS
    began: float = field(default_factory=time.monotonic)

    def __post_init__(self) -> None:
        for name in ("ranks", "max_time", "checkpoint_every", "stall_timeout", "keep"):
            if (value := getattr(self, name)) is not None and not value > 0:
                raise InputError(f"--{name.replace('_', '-')} must be more than 0, not {value}.")

    @property
    def time_is_up(self) -> bool:
        return self.max_time is not None and time.monotonic() - self.began > self.max_time


class Driver:
    def __init__(
        self,
        pool: Pool,
        work: Assignment,
        folder: RunFolder,
        training: Training,
        options: Options,
    ) -> None:
        self._pool = pool
        self._gpu = pool.has_gpus
        self._client = pool.client(self._gpu)
        self._work = work
        self._folder = folder
        self._training = training
        self._options = options
        self._signals: list[str] = []
        self._size = 0

    def run(self) -> None:
        """Until the training is finished. Raises `Interrupted` if it is stopped before that."""
        training = self._training
        failures = generation = 0
        workers = self._pool.limit(self._gpu)
        ranks = min(training.shares, workers)
        spare = 0 if self._work.dry_run else min(workers - ranks, ranks)
        with (
            stop_requests() as self._signals,
            Reservation(self._client, ranks, self._gpu) as reservation,
        ):
            while True:
                self._pool.client(self._gpu)  # Waits, if the cluster has to replace its workers.
                reservation.form(self._check_not_stopped)
                reservation.grow(spare)
                generation += 1
                reached = training.state.step
                try:
                    self._generation(reservation, generation)
                except ClusterError as error:
                    self._check_not_stopped()
                    failures = 1 if training.state.step > reached else failures + 1
                    if failures >= MOST_FAILURES or self._client.status != "running":
                        raise ClusterError(
                            f"{error}\nGiving up after {failures} failure(s), with step "
                            f"{training.state.step} saved."
                        ) from None
                    progress.say(f"Warning: {error}\nGoing on from step {training.state.step}.")
                    continue
                if training.state.finished or self._work.dry_run:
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
        return "--max-time" if self._options.time_is_up else next(iter(self._signals), None)

    def _generation(self, reservation: Reservation, generation: int) -> None:
        training, folder = self._training, self._folder
        if not self._work.dry_run:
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
        program = Program("oarlock.trainer.process", pickle.dumps(work), self._gpu)
        try:
            with (
                Group(self._client, program, workers, work.stall_seconds, [NotAdditive]) as group,
                Display(training.state.step, workers, ranks, self._pool.timeline) as display,
            ):
                self._watch(work, group, reservation, display)
        finally:
            if not work.dry_run:
                folder.catch_up(training)
        say_pace(group.done[0], ranks, self._gpu, final=True)

    def _watch(
        self, work: Assignment, group: Group, reservation: Reservation, display: Display
    ) -> None:
        looked, training = time.monotonic(), False
        # Copying a model to slow storage must not hold up the progress that is shown.
        with Committer(self._folder, self._training) as committer:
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
                    committer.catch_up()
                committer.check()
                if self._stop_cause():
                    if not training:
                        self._check_not_stopped()
                    group.stop()
                if training and time.monotonic() - looked > REGROUP_SECONDS:
                    looked = time.monotonic()
                    self._folder.check_lease()
                    if reservation.grow():
                        progress.say("A worker has joined. Saving, to go on with it in the group.")
                        group.stop()

    def _announce(self, event: dict[str, Any], work: Assignment) -> None:
        training, devices = self._training, event["devices"]
        if self._gpu:
            where = "GPUs: " + ", ".join(f"{count} x {name}" for name, count in devices.items())
        else:
            (blas,) = devices
            where = f"BLAS: {blas}"
            if training.blas is None and not work.dry_run:
                training.blas = blas
                self._folder.commit()
        how = f", summed over {event['collective']}" if work.ranks > 1 else ""
        spare = f" {work.evaluators} spare worker(s) evaluate." if work.evaluators else ""
        progress.say(
            f"{work.ranks} rank(s) take {work.shares} share(s) of each batch{how}.{spare} {where}."
        )


class Committer:
    def __init__(self, folder: RunFolder, training: Training) -> None:
        self._folder = folder
        self._training = training
        self._thread = ThreadPoolExecutor(1)
        self._running: Future[None] | None = None
        self._behind = False

    def catch_up(self) -> None:
        self._behind = True

    def check(self) -> None:
        """To be called often. Raises what the last commit raised."""
        if self._running is not None and self._running.done():
            self._running.result()
            self._running = None
        if self._behind and self._running is None:
            self._behind = False
            self._running = self._thread.submit(self._folder.catch_up, self._training)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._thread.shutdown()
