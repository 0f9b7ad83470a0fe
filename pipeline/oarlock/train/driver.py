"""Keeps a training going: forms groups of ranks, commits what they save, and replaces them."""

import itertools
import os
import pickle
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from oarlock import log
from oarlock.errors import ClusterError, Interrupted
from oarlock.registry.folder import OutputFolder
from oarlock.registry.state import Training
from oarlock.runtime.cluster import Timeline
from oarlock.runtime.group import Group, Program
from oarlock.runtime.reservation import Reservation, ThisWorker
from oarlock.storage.outages import StorageOutage
from oarlock.threads import Background
from oarlock.train.display import Display, log_pace
from oarlock.train.rank.assignment import Assignment

MOST_FAILURES = 5
"""How many groups in a row may fail without reaching a new checkpoint."""
REGROUP_SECONDS = 3.0


class Driver:
    """Drives one training's ranks, on the workers that are held for it."""

    def __init__(
        self,
        work: Assignment,
        folder: OutputFolder,
        training: Training,
        workers: Reservation | ThisWorker,
        gpu: bool,
        stop_cause: Callable[[], str | None],
        timeline: Timeline,
    ) -> None:
        """`stop_cause` names why the training is to save and stop, once it is."""
        self._work = work
        self._options = work.options
        self._folder = folder
        self._training = training
        self._workers = workers
        self._gpu = gpu
        self._stop_cause = stop_cause
        self._timeline = timeline

    def run(self, spare: int = 0, wait_for_workers: Callable[[], object] = lambda: None) -> None:
        """Finish the training, with up to `spare` further workers as evaluators.

        It raises `Interrupted` if it is stopped before that.
        """
        training, failures = self._training, 0
        for generation in itertools.count(1):
            wait_for_workers()
            self._workers.form(self._check_not_stopped)
            self._workers.grow(spare)
            size, reached = len(self._workers.workers), training.state.step
            try:
                self._generation(generation)
            except StorageOutage:
                raise
            except ClusterError as error:
                self._check_not_stopped()
                failures = 1 if training.state.step > reached else failures + 1
                if failures >= MOST_FAILURES or not self._workers.is_connected:
                    raise ClusterError(
                        f"{error}\nGiving up after {log.plural(failures, 'failure')}, "
                        f"with step {training.state.step} saved."
                    ) from None
                log.debug(log.traceback_of(error))
                log.warning(f"{error}\nGoing on from step {training.state.step}.")
                continue
            if training.state.finished or self._options.dry_run:
                return
            # The ranks stop early to take in a new worker, or because one of them was signalled.
            self._check_not_stopped(rank_asked=len(self._workers.workers) == size)

    def _check_not_stopped(self, rank_asked: bool = False) -> None:
        cause = self._stop_cause() or ("a signal to a rank" if rank_asked else None)
        if cause and self._work.solves:
            raise Interrupted(
                f"Stopped by {cause}. A solver saves no checkpoint, so the same command fits anew."
            )
        if cause:
            raise Interrupted(
                f"Stopped by {cause}, with step {self._training.state.step} saved. "
                "The same command resumes."
            )

    def _generation(self, generation: int) -> None:
        training, folder = self._training, self._folder
        if not self._options.dry_run:
            folder.admit_group(training)
        workers = self._workers.workers
        ranks = min(len(workers), self._workers.wanted)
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
                self._workers.start(program, work.options.stall_timeout) as group,
                Display(training.state.step, workers, ranks, self._timeline) as display,
            ):
                self._watch(work, group, display)
        finally:
            if not self._options.dry_run:
                folder.catch_up(training)
        log_pace(group.done[0], ranks, self._gpu, final=True)

    def _watch(self, work: Assignment, group: Group, display: Display) -> None:
        looked, has_begun = time.monotonic(), False
        # Copying a model to slow storage must not hold up the progress that is shown.
        with Background() as committer:
            for event in group.events(work.ranks):
                kind, leads = event["kind"], event["rank"] == 0
                if kind == "status":
                    display.show(event)
                elif kind == "ready" and leads:
                    self._announce(event, work)
                    display.begin_training()
                    has_begun = True
                elif kind == "pace" and leads and (self._gpu or work.ranks > 1):
                    log_pace(event, work.ranks, self._gpu, final=False)
                elif kind == "saved":
                    committer.add(self._folder.catch_up, self._training)
                committer.check()
                if self._stop_cause():
                    # A solver has no step to finish, and nothing to save before its end.
                    if not has_begun or work.solves:
                        self._check_not_stopped()
                    group.stop()
                if has_begun and time.monotonic() - looked > REGROUP_SECONDS:
                    looked = time.monotonic()
                    self._folder.check_lease()
                    if self._workers.grow():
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
