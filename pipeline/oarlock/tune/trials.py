"""A trial: an ordinary training on one worker, in a folder of its own, as one Dask task.

The task holds the folder's lease and supervises the one rank. When Dask repeats it after a lost
worker, it goes on from the last checkpoint. Nothing here needs spaCy.
"""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from oarlock import log
from oarlock.corpus.manifest import Corpus
from oarlock.errors import Interrupted, OarlockError, describe, machine_fault
from oarlock.registry.folder import OutputFolder
from oarlock.registry.layout import FolderLayout
from oarlock.registry.migration import read_state
from oarlock.registry.state import Training
from oarlock.runtime.cluster import Timeline
from oarlock.runtime.graph import teller
from oarlock.runtime.reservation import Reservation, ThisWorker
from oarlock.runtime.workers import cancellation
from oarlock.storage.commits import LeaseHeld
from oarlock.storage.outages import StorageOutage
from oarlock.threads import every
from oarlock.train.driver import Driver
from oarlock.train.plan import MAX_STEPS, TrainingPlan
from oarlock.train.rank.assignment import Assignment
from oarlock.train.resume import Launch, carry_out, select
from oarlock.tune.settings import Settings, name_of

NEWS_SECONDS = 0.5
LEASE_SECONDS = 120.0
"""How long a trial waits for an earlier task of the same trial, which is stopping, to end."""


@dataclass
class Trial:
    """One recipe with one seed on one fold, and how far it has come."""

    recipe_number: int
    settings: Settings
    seed: int
    fold: int | None
    layout: FolderLayout | None = None
    """Its folder. It has none until it is placed, or if its recipe could not be made."""
    most_steps: int = 0
    """The config's own `max_steps`."""
    upto: int | None = None
    """The step at which it is judged, or None for its end."""
    training: Training | None = None
    """Its training, as that stood when the trial last stopped."""
    error: OarlockError | None = None
    quarters: int = 4
    """How much of the training data it learns from. It is less only for the learning curve."""

    def __str__(self) -> str:
        fold = "" if self.fold is None else f", fold {self.fold}"
        part = f" on {25 * self.quarters}% of the data" if self.quarters < 4 else ""
        return f"{name_of(self.settings)}{part} (seed {self.seed}{fold})"

    @property
    def key(self) -> str:
        """Its name in the keys of Dask's tasks."""
        fold = "" if self.fold is None else f"-fold{self.fold}"
        part = f"-percent{25 * self.quarters}" if self.quarters < 4 else ""
        return f"recipe{self.recipe_number}-seed{self.seed}{fold}{part}"

    def check_ended(self) -> None:
        """Raise if it has failed or has been stopped, for a caller that needs its model."""
        if self.error:
            raise self.error
        if self.is_due:
            raise Interrupted("Stopped by a signal to a rank. The same command resumes.")

    def look(self) -> None:
        """Read how far it has come from its folder."""
        if self.layout and (state := read_state(self.layout)):
            self.training = state.training

    @property
    def curve(self) -> list[tuple[int, float]]:
        """Its dev score at each evaluation, up to the step at which it is judged."""
        scored = self.training.state.evaluations if self.training and not self.error else []
        return [
            (e["step"], e["score"]) for e in scored if self.upto is None or e["step"] <= self.upto
        ]

    @property
    def score(self) -> float | None:
        """The best of those scores."""
        return max((score for _, score in self.curve), default=None)

    @property
    def steps(self) -> int:
        """The number of its last step that counts."""
        taken = max(self.training.state.step - 1, 0) if self.training else 0
        return min(taken, self.upto or taken)

    @property
    def is_finished(self) -> bool:
        """Whether its own config has ended it."""
        if not (self.training and self.training.state.finished):
            return False
        limit = self.training.limits[MAX_STEPS]
        return limit == self.most_steps or self.training.state.step - 1 < limit

    @property
    def is_due(self) -> bool:
        """Whether it has steps to take before it can be judged."""
        if self.error or self.is_finished:
            return False
        if not (self.upto and self.training):
            return True
        return self.training.state.step <= self.upto or bool(self.training.state.pending)


@dataclass(frozen=True)
class News:
    """What a trial's task tells the client while it runs."""

    trial: int
    """Its number among the trials that are being run."""
    worker: str
    kind: Literal["started", "progress", "warning"]
    text: str = ""
    """A warning, or else the trial's step or what it is waiting for."""
    activity: str = "starting"
    """What the worker is doing, for the timeline."""


def take_trial(
    trial: Trial, plan: TrainingPlan, launch: Launch, is_stopped: Callable[[], object]
) -> Trial:
    """Train until the trial can be judged or is stopped, and return it as it then stands.

    Its own failure is noted in it. One of the storage or the machine is raised.
    """
    trial = replace(trial)
    trial.look()
    try:
        if trial.is_due and not is_stopped():
            with suppress(Interrupted), _opened(trial, is_stopped) as folder:
                carry_out(plan, select(plan, folder, lambda: 1), folder, launch)
    except Exception as error:
        if isinstance(error, StorageOutage) or machine_fault(error):
            raise
        log.debug(log.traceback_of(error))
        trial.error = error if isinstance(error, OarlockError) else OarlockError(describe(error))
    trial.look()
    return trial


@contextmanager
def _opened(trial: Trial, is_stopped: Callable[[], object]) -> Iterator[OutputFolder]:
    assert trial.layout
    deadline = time.monotonic() + LEASE_SECONDS
    with ExitStack() as stack:
        while True:
            try:
                folder = stack.enter_context(OutputFolder.open(trial.layout))
                break
            except LeaseHeld:
                if is_stopped():
                    raise Interrupted("The trial was stopped before it began.") from None
                if time.monotonic() > deadline:
                    raise
        yield folder


@dataclass(frozen=True)
class TrialTask:
    """The function of a trial's Dask task. It takes the trial's corpora for train and dev."""

    number: int
    trial: Trial
    plan: TrainingPlan
    gpu: bool
    topic: str
    """The name of the graph's messages, and of the variable that says why to stop, if at all."""
    debug: bool

    def __call__(self, train: Corpus, dev: Corpus) -> list[Trial]:
        from distributed import Reschedule, Variable, get_client, get_worker

        address, client, cancelled = get_worker().address, get_client(), cancellation()
        tell, news = teller(self.topic), partial(News, self.number, address)
        orders, timeline = Variable(self.topic, client=client), Timeline()
        stop_cause = None

        def keep_in_touch() -> None:
            nonlocal stop_cause
            phase = reporter.phases[0] if reporter.phases else None
            text = f"{phase.done:,}" if phase and phase.unit == "steps" else "starting"
            activities = timeline.workers.get(address)
            tell(news("progress", text, activities[-1].kind if activities else "starting"))
            with suppress(TimeoutError, OSError):
                stop_cause = stop_cause or orders.get(timeout=2)

        def cause() -> str | None:
            return "the end of its search" if cancelled() else stop_cause

        def launch(work: Assignment, folder: OutputFolder, training: Training) -> None:
            Driver(work, folder, training, ThisWorker(address), self.gpu, cause, timeline).run()

        with Reservation(client, 1, self.gpu, only=address) as reservation:
            # Two trainings never share a worker, and another may hold this one between its groups.
            if not reservation.grow() and not orders.get(timeout=10):
                tell(news("progress", "waiting for a worker", "waiting"))
                time.sleep(1)
                raise Reschedule
            tell(news("started"))
            with passing_on_warnings(
                self.debug, lambda text: tell(news("warning", text))
            ) as reporter:
                keep_in_touch()
                with every(NEWS_SECONDS, keep_in_touch):
                    plan = replace(self.plan, corpora={"train": train, "dev": dev})
                    return [take_trial(self.trial, plan, launch, cause)]


@contextmanager
def passing_on_warnings(debug: bool, send: Callable[[str], None]) -> Iterator[log.Reporter]:
    """Keep what a trial says for its own log, and give only its warnings to `send`."""

    def pass_on(record: logging.LogRecord) -> None:
        if record.levelno == logging.WARNING:
            send(record.getMessage())

    with log.Reporter(debug, is_shown=False) as reporter, reporter.calling(pass_on):
        yield reporter
