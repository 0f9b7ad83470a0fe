"""The training loop of one rank. It follows spaCy's, step for step."""

import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import orjson
import srsly

from oarlock.collective.interface import Collective
from oarlock.model import device
from oarlock.runtime.rank import Activity
from oarlock.storage.location import Location, on_local_disk
from oarlock.trainer import checkpoints
from oarlock.trainer.checkpoints import Saver
from oarlock.trainer.checks import Health
from oarlock.trainer.evaluator import DevSet, Evaluators, Judge
from oarlock.trainer.setup import Course, Setup
from oarlock.trainer.state import Assignment, State

MOST_PENDING = 2
PACE_STEPS = 200
"""The driver is told how the time is spent after this many steps."""


@dataclass(frozen=True)
class Surroundings:
    group: Collective
    activity: Activity
    saver: Saver
    dev: DevSet | None
    """None if spare workers evaluate."""
    evaluators: Evaluators | None
    """Those workers, on rank 0."""
    asked_to_stop: Callable[[], bool]
    tell_pace: Callable[[dict[str, Any]], None]


class Loop:
    def __init__(self, work: Assignment, setup: Setup, around: Surroundings) -> None:
        self._state = work.state
        self._work = work
        self._setup = setup
        self._replica = setup.replica
        self._settings = setup.settings
        self._around = around
        self._group = around.group
        self._activity = around.activity
        self._leads = around.group.rank == 0
        self._health = Health(setup.replica, around.group)
        self._course = Course(setup, work.seed)
        self._judge = Judge(work, setup, around.activity, self._leads)
        self._saved_at = self._counted_at = time.monotonic()
        self._steps = self._words = 0
        self._communicating = 0.0

    def run(self) -> None:
        """Train until the config says to end, or until any rank is asked to stop."""
        state, activity = self._state, self._activity
        state.finished = False
        with ExitStack() as stack, activity.doing("training"):
            self._logger = Logger(self._setup, self._leads, stack)
            if state.checkpoint:
                self._resume()
            signals: set[str] = set()
            while "stop" not in signals:
                if self._is_over() or (planned := self._course.next_batch()) is None:
                    self._finish()
                    break
                signals = self._step(*planned)
                self._after_step(signals)
            with activity.doing("saving a checkpoint"):
                self._around.saver.wait()

    def pace(self) -> dict[str, Any]:
        """Of this process's steps."""
        seconds = self._activity.seconds()
        seconds["training"] -= self._communicating
        seconds["communicating"] = self._communicating
        return {"steps": self._steps, "words": self._words, "seconds": seconds}

    def _is_over(self) -> bool:
        """Waits for as many pending evaluations as it takes to know."""
        state, limits = self._state, (self._settings["max_steps"], self._settings["patience"])
        while (over := state.is_over(state.step - 1, *limits)) and state.pending:
            self._settle(len(state.pending) - 1)
        return over

    def _step(self, epoch: int, batch: list[Any]) -> set[str]:
        state, replica, around = self._state, self._replica, self._around
        self._activity.step = state.step
        raised = {"stop": around.asked_to_stop()}
        self._course.before_update(state.step, epoch)
        replica.backprop(batch, state.step, self._settings["dropout"], self._activity.tick)
        self._health.check_losses(state.step)
        raised["save"] = time.monotonic() - self._saved_at > self._work.checkpoint_seconds
        raised["scored"] = bool(around.evaluators and around.evaluators.has_result)
        device.synchronize()
        began = time.perf_counter()
        signals = replica.gradients.allreduce({name for name in raised if raised[name]})
        self._communicating += time.perf_counter() - began
        self._health.note_gradients(state)
        replica.optimize()
        around.saver.check()
        words = sum(map(len, batch))
        state.step, state.epoch, state.words = state.step + 1, epoch, state.words + words
        self._steps, self._words = self._steps + 1, self._words + words
        self._activity.steps = self._expected_steps()
        return signals

    def _after_step(self, signals: set[str]) -> None:
        state, step = self._state, self._state.step - 1
        evaluated = step % self._settings["eval_frequency"] == 0
        saved = evaluated or bool(signals & {"save", "stop"})
        if saved:
            self._health.check_weights(step)
            self._gather_losses()
        self._health.check_learning(state, ending=False)
        if "scored" in signals or (evaluated and len(state.pending) >= MOST_PENDING):
            self._settle(MOST_PENDING - 1 if evaluated else MOST_PENDING)
        if evaluated:
            state.pending.append(self._due(step))
            if self._around.dev:
                self._record(self._judge.evaluate(self._around.dev, state.pending[0]))
        else:
            self._logger.step()
        if saved:
            self._checkpoint(ask=state.pending[-1:] if evaluated else [])
        if self._steps == PACE_STEPS:
            self._around.tell_pace(self.pace())

    def _due(self, step: int) -> dict[str, Any]:
        state = self._state
        losses, state.losses = {**dict.fromkeys(self._replica.pipes, 0.0), **state.losses}, {}
        facts = {name: getattr(state, name) for name in ("epoch", "words", "seconds")}
        checkpoint = self._around.saver.name_of(state)
        return {"step": step, "losses": losses, "checkpoint": checkpoint, **facts}

    def _record(self, result: dict[str, Any]) -> None:
        info = record(self._state, result)
        self._logger.evaluation(info, self._work.folder / result["model"]["name"])

    def _settle(self, most: int) -> None:
        """Take the evaluators' results: all that are in, and more until `most` are pending."""
        results: list[dict[str, Any]] = []
        evaluators, needed = self._around.evaluators, len(self._state.pending) - most
        with self._activity.doing("waiting for the evaluators", manner="waits"):
            while evaluators and (evaluators.has_result or len(results) < needed):
                results.append(evaluators.take())
            results = srsly.msgpack_loads(self._group.broadcast(srsly.msgpack_dumps(results)))
        for result in results:
            self._record(result)
        if self._leads:
            self._around.saver.amend(self._state)

    def _resume(self) -> None:
        state, dev = self._state, self._around.dev
        had_pending = bool(state.pending)
        while dev and state.pending:
            due = state.pending[0]
            self._course.wind_to(due["step"] + 1, self._activity)
            self._restore(due["checkpoint"], to_train=False)
            self._record(self._judge.evaluate(dev, due))
        self._course.wind_to(state.step, self._activity)
        self._restore(state.checkpoint, to_train=True)
        self._saved_at = self._counted_at = time.monotonic()
        if had_pending:
            self._checkpoint(ask=state.pending)

    def _restore(self, name: str | None, to_train: bool) -> None:
        with self._activity.doing("reading the checkpoint"):
            self._group.barrier()  # Another rank may still be reading weights that they share.
            checkpoints.restore(self._replica, self._work.folder / f"{name}.npz", to_train)

    def _expected_steps(self) -> int | None:
        state, settings = self._state, self._settings
        ends = [settings["max_steps"] + 1] if settings["max_steps"] else []
        if settings["max_epochs"] > 0 and (corpus := self._work.corpora.get("train")):
            words = settings["max_epochs"] * corpus.tokens
            ends.append(max(state.step * words // max(state.words, 1), state.step))
        if not ends and settings["patience"] and state.best:
            ends.append(state.best["step"] + settings["patience"] + 1)
        return min(ends, default=None)

    def _gather_losses(self) -> None:
        total = Counter(self._state.losses)
        for data in self._group.allgather(orjson.dumps(self._replica.losses)):
            total.update(orjson.loads(data))
        self._state.losses = dict(total)
        self._replica.losses.clear()
        now = time.monotonic()
        self._state.seconds += now - self._counted_at
        self._counted_at = now

    def _checkpoint(self, ask: list[dict[str, Any]]) -> None:
        """`ask` lists the evaluations to ask the evaluators for, once it is written."""
        if self._leads:
            with self._activity.doing("saving a checkpoint"):
                written = self._around.saver.save(self._replica, self._state)
            if evaluators := self._around.evaluators:
                for due in ask:
                    evaluators.ask(due, written)
        self._saved_at = time.monotonic()

    def _finish(self) -> None:
        state = self._state
        self._health.check_weights(state.step - 1)
        self._health.check_learning(state, ending=True)
        self._gather_losses()
        if state.pending:
            self._settle(0)
        if state.last is None or state.last["step"] != state.step - 1:
            state.last = self._judge.save(state.step - 1, None, state.performance)
        state.finished = True
        self._checkpoint(ask=[])


def record(state: State, result: dict[str, Any]) -> dict[str, Any]:
    """Settle the oldest pending evaluation. Returns what spaCy's loggers are given."""
    due, score, scores = state.pending.pop(0), result["score"], result["scores"]
    shared = {"step": due["step"], "epoch": due["epoch"], "score": score, "losses": due["losses"]}
    plain = {name: value for name, value in scores.items() if isinstance(value, int | float)}
    state.evaluations.append({**shared, "scores": plain})
    state.performance, state.last = result["performance"], result["model"]
    if score == max(earlier["score"] for earlier in state.evaluations):
        state.best = state.last
    return {
        **shared,
        "other_scores": scores,
        "checkpoints": [(earlier["score"], earlier["step"]) for earlier in state.evaluations],
        "seconds": int(due["seconds"]),
        "words": due["words"],
    }


class Logger:
    """The config's, on the one rank that `leads`."""

    def __init__(self, setup: Setup, leads: bool, stack: ExitStack) -> None:
        nlp = setup.replica.nlp
        self._log: Callable[[dict[str, Any] | None], None] = lambda info: None
        name = nlp.config["training"]["logger"].get("@loggers", "")
        self._opens_models = leads and "ConsoleLogger" not in name
        if leads:
            with nlp.select_pipes(disable=setup.settings["frozen_components"]):
                self._log, finalize = setup.settings["logger"](nlp, sys.stdout, sys.stderr)
            stack.callback(finalize)

    def step(self) -> None:
        self._log(None)

    def evaluation(self, info: dict[str, Any], model: Location) -> None:
        if not self._opens_models:
            self._log({**info, "output_path": str(model)})
            return
        with on_local_disk(model) as path:
            self._log({**info, "output_path": str(path)})
