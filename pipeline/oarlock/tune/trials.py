"""Trials: ordinary trainings, each on one worker and in a folder of its own."""

import logging
import math
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any

from oarlock import log, spec
from oarlock.corpus.manifest import Corpus
from oarlock.errors import ClusterError, Interrupted, describe, machine_fault
from oarlock.recipe.recipe import Recipe
from oarlock.registry.folder import RunFolder, Training
from oarlock.runtime.cluster import Cluster
from oarlock.runtime.signals import stop_requests
from oarlock.runtime.workers import Gpus, addresses_of, wait_for_workers
from oarlock.storage import commits
from oarlock.storage.fingerprint import fingerprint
from oarlock.storage.location import Location
from oarlock.storage.outages import StorageOut
from oarlock.train import identity
from oarlock.train.rank.state import State
from oarlock.train.stage import run_training
from oarlock.tune.settings import Settings, name_of

BUDGET = "the budget"


@dataclass(eq=False)
class Trial:
    settings: Settings
    seed: int
    fold: int | None
    recipe: Recipe | None = None
    corpora: dict[str, Corpus] = field(default_factory=dict)
    root: Location | None = None
    training: Training | None = None
    """As it stood when the trial last stopped."""
    error: Exception | None = None
    upto: int | None = None
    """The step at which it is judged, or None for its end."""

    def __str__(self) -> str:
        fold = "" if self.fold is None else f", fold {self.fold}"
        return f"{name_of(self.settings)} (seed {self.seed}{fold})"

    def place(self, parent: Location, options: spec.TrainingOptions) -> None:
        """Its folder is named for all that shapes it, so any later search finds it again."""
        assert self.recipe
        used = {role: self.corpora[role] for role in self.recipe.roles_read_by_oarlock}
        shaped = identity.identity(self.recipe, used, options), identity.limits(self.recipe)
        self.root = parent / fingerprint(shaped, options.ranks)[:12]

    def look(self) -> None:
        assert self.root
        for stored in (commits.latest(self.root, commits.RUN) or {}).get("trainings", [])[-1:]:
            self.training = Training(**{**stored, "state": State(**stored["state"])})

    @property
    def curve(self) -> list[tuple[int, float]]:
        every = self.training.state.evaluations if self.training and not self.error else []
        return [
            (e["step"], e["score"]) for e in every if self.upto is None or e["step"] <= self.upto
        ]

    @property
    def score(self) -> float | None:
        return max((score for _, score in self.curve), default=None)

    @property
    def steps(self) -> int:
        taken = max(self.training.state.step - 1, 0) if self.training else 0
        return min(taken, self.upto or taken)

    @property
    def is_finished(self) -> bool:
        """Whether its own config has ended it."""
        if not (self.recipe and self.training and self.training.state.finished):
            return False
        limit = self.training.limits["training.max_steps"]
        return limit == self._most_steps or self.training.state.step - 1 < limit

    @property
    def is_due(self) -> bool:
        """Whether it has steps to take before it can be judged."""
        has_arrived = self.upto and self.training and self.training.state.step > self.upto
        pending = self.training and self.training.state.pending
        return not (self.error or self.is_finished or (has_arrived and not pending))

    @property
    def _most_steps(self) -> int:
        assert self.recipe
        return identity.limits(self.recipe)["training.max_steps"]

    def train(self, options: spec.TrainingOptions, cluster: Cluster) -> None:
        assert self.recipe and self.root
        config = self.recipe.config.copy()
        if self.upto and not self.recipe.solver:
            config["training"]["max_steps"] = min(self._most_steps or self.upto, self.upto)
        try:
            with RunFolder.open(self.root) as folder:
                run_training(
                    replace(self.recipe, config=config), self.corpora, folder, options, cluster
                )
        finally:
            self.look()


class Runner:
    """Runs trials side by side, until a deadline."""

    def __init__(self, options: spec.TrainingOptions, cluster: Cluster, debug: bool) -> None:
        self._options = replace(options, keep=1, restart=False, max_time=None)
        self._max_time = options.max_time
        self._cluster = cluster
        self._debug = debug
        self._running: dict[Trial, tuple[Cluster, log.Reporter]] = {}
        self._halted_by: str | None = None
        self._said: set[str] = set()

    def run(self, trials: Sequence[Trial], name: str, deadline: float = math.inf) -> None:
        """A trial's own failure is noted in it. One of the cluster or the machine is raised."""
        due = [trial for trial in trials if trial.is_due]
        if not due or time.monotonic() > deadline:
            return
        gpu, reporter, self._halted_by = self._cluster.has_gpus, log.reporter(), None
        client = self._cluster.client(gpu)
        wait_for_workers(client, gpu)
        with (
            stop_requests() as signals,
            log.phase(name, len(trials), "trials", len(trials) - len(due)) as shown,
            ThreadPoolExecutor(self._cluster.size(gpu)) as threads,
        ):
            waiting = {threads.submit(self._train, one, client, reporter): one for one in due}
            try:
                while waiting:
                    for future in wait(waiting, 0.2).done:
                        future.result()
                        shown.done += 1
                        self._announce(waiting.pop(future))
                    is_late = (
                        self._max_time and time.monotonic() - self._cluster.began > self._max_time
                    )
                    causes = [
                        *signals,
                        *["--max-time"] * bool(is_late),
                        *[BUDGET] * (time.monotonic() > deadline),
                    ]
                    self._halt(next(iter(causes), None))
                    shown.detail = self._progress()
            finally:
                self._halt(self._halted_by or ("an interruption" if waiting else None))
            if self._halted_by not in (None, BUDGET):
                raise Interrupted(f"Stopped by {self._halted_by}. The same command resumes.")

    def _halt(self, cause: str | None) -> None:
        self._halted_by = cause
        for cluster, _ in list(self._running.values()):
            cluster.halted_by = cause

    def _progress(self) -> str:
        phases = (one for _, own in list(self._running.values()) for one in own.phases[:1])
        steps = [f"{phase.done:,}" if phase.unit == "steps" else "starting" for phase in phases]
        return f"at steps {', '.join(steps[:8])}" if steps else ""

    def _announce(self, trial: Trial) -> None:
        if trial.error:
            log.warning(f"the trial {trial} has failed: {describe(trial.error)}")
        elif trial.score is not None:
            log.info(
                f"  {trial}: dev score {trial.score:.4f} after {log.plural(trial.steps, 'step')}"
            )

    def _train(self, trial: Trial, client: Any, parent: log.Reporter) -> None:
        def pass_on(record: logging.LogRecord) -> None:
            if (message := record.getMessage()) not in self._said:
                self._said.add(message)
                with copy(parent):
                    log.write(record.levelno, message)

        warnings = logging.Handler(logging.WARNING)
        warnings.emit = pass_on  # type: ignore[method-assign]
        warnings.addFilter(lambda record: record.levelno == logging.WARNING)
        gpus = Gpus(min(self._cluster.gpus.count, 1))
        with Cluster(spec.ClusterOptions(workers=1), gpus, client) as cluster:
            cluster.timeline, cluster.halted_by = self._cluster.timeline, self._halted_by
            with log.Reporter(self._debug, is_shown=False) as own, own.handled_by(warnings):
                self._running[trial] = cluster, own
                try:
                    if not self._halted_by:
                        with suppress(Interrupted):
                            trial.train(self._options, cluster)
                except Exception as error:
                    if isinstance(error, ClusterError):
                        addresses_of(client)  # Raises if the scheduler is gone.
                    if isinstance(error, StorageOut) or machine_fault(error):
                        raise
                    trial.error = error
                finally:
                    del self._running[trial]
