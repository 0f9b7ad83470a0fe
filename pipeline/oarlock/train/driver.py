"""Keeps a training going: forms groups of ranks, commits what they save, and replaces them."""

import os
import time
from dataclasses import replace
from typing import Any

from distributed import Client

from oarlock import progress
from oarlock.errors import ClusterError, Interrupted
from oarlock.train.display import Display
from oarlock.train.folder import RunFolder, Training
from oarlock.train.gang import Gang
from oarlock.train.group import Group
from oarlock.train.options import Options
from oarlock.train.signals import stop_requests
from oarlock.train.state import Assignment

MOST_FAILURES = 5
"""Groups in a row that may fail without reaching a new checkpoint."""
REGROUP_SECONDS = 3.0
SLOW_EVALUATION = 0.2


class Driver:
    def __init__(
        self,
        client: Client,
        work: Assignment,
        folder: RunFolder,
        training: Training,
        options: Options,
    ) -> None:
        self._client = client
        self._work = work
        self._folder = folder
        self._training = training
        self._options = options
        self._signals: list[str] = []
        self._size = 0

    def run(self, workers: int) -> None:
        """Until the training is finished. Raises `Interrupted` if it is stopped before that."""
        training = self._training
        failures = generation = 0
        with (
            stop_requests() as self._signals,
            Gang(self._client, min(training.shares, workers)) as gang,
        ):
            while True:
                gang.form(self._check_not_stopped)
                generation += 1
                reached = training.state.step
                try:
                    self._generation(gang, generation)
                except ClusterError as error:
                    self._check_not_stopped()
                    failures = 1 if training.state.step > reached else failures + 1
                    if failures >= MOST_FAILURES or self._client.status != "running":
                        raise ClusterError(
                            f"{error}\nGiving up after {failures} failure(s) at step {reached}."
                        ) from None
                    progress.say(f"Warning: {error}\nGoing on from step {training.state.step}.")
                    continue
                if training.state.finished or self._work.dry_run:
                    return
                self._check_not_stopped(rank_asked=len(gang.workers) == self._size)

    def _check_not_stopped(self, rank_asked: bool = False) -> None:
        cause = self._stop_cause() or ("a signal to a rank" if rank_asked else None)
        if cause:
            raise Interrupted(
                f"Stopped by {cause}, with step {self._training.state.step} saved. "
                "The same command resumes."
            )

    def _stop_cause(self) -> str | None:
        return "--max-time" if self._options.time_is_up else next(iter(self._signals), None)

    def _generation(self, gang: Gang, generation: int) -> None:
        training, folder = self._training, self._folder
        if not self._work.dry_run:
            folder.admit_group(training)
        work = replace(
            self._work,
            state=training.state,
            shares=training.shares,
            blas=training.blas,
            tag=training.tag,
            generation=generation,
            secret=os.urandom(32),
        )
        self._size = len(gang.workers)
        try:
            with (
                Group(self._client, work, gang.workers) as group,
                Display(training.state.step) as display,
            ):
                self._watch(group, gang, display)
        finally:
            if not work.dry_run:
                folder.catch_up(training)
        _advise(group.done[0])

    def _watch(self, group: Group, gang: Gang, display: Display) -> None:
        looked, training = time.monotonic(), False
        for event in group.events():
            kind, leads = event["kind"], event["rank"] == 0
            if kind == "status" and leads:
                display.show(event)
            elif kind == "ready" and leads:
                self._announce(event, len(group.workers))
                display.begin_training()
                training = True
            elif kind == "saved":
                self._folder.catch_up(self._training)
            if self._stop_cause():
                if not training:
                    self._check_not_stopped()
                group.stop()
            if training and time.monotonic() - looked > REGROUP_SECONDS:
                looked = time.monotonic()
                self._folder.check_lease()
                if gang.grow():
                    progress.say("A worker has joined. Saving, to go on with it in the group.")
                    group.stop()

    def _announce(self, event: dict[str, Any], size: int) -> None:
        training = self._training
        if training.blas is None and not self._work.dry_run:
            training.blas = event["blas"]
            self._folder.commit()
        how = f", summed over {event['collective']}" if size > 1 else ""
        progress.say(
            f"{size} rank(s) take {training.shares} share(s) of each batch{how}. "
            f"BLAS: {event['blas']}."
        )


def _advise(times: dict[str, Any]) -> None:
    if times.get("seconds", 0) > 10 and times["evaluating"] > SLOW_EVALUATION * times["seconds"]:
        progress.say(
            f"Evaluating and saving took {times['evaluating'] / times['seconds']:.0%} of the "
            "training. A higher training.eval_frequency, or a corpora.dev.limit, shortens that."
        )
