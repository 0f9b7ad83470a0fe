"""The training loop of one rank. It follows spaCy's, step for step."""

import itertools
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import orjson
from spacy.training.loop import create_before_to_disk_callback, update_meta

from oarlock.collective.interface import Collective
from oarlock.train import checkpoints
from oarlock.train.activity import Activity
from oarlock.train.dev import weighted_score
from oarlock.train.health import Health
from oarlock.train.plan import batches, seed_arrays, seed_python
from oarlock.train.setup import Setup
from oarlock.train.state import Assignment

Log = Callable[[dict[str, Any] | None], None]


class Loop:
    def __init__(
        self,
        work: Assignment,
        setup: Setup,
        group: Collective,
        activity: Activity,
        saver: checkpoints.Saver,
    ) -> None:
        self.state = work.state
        self.evaluation_seconds = 0.0
        self._work = work
        self._setup = setup
        self._replica = setup.replica
        self._settings = setup.settings
        self._group = group
        self._activity = activity
        self._saver = saver
        self._health = Health(setup.replica, group)
        self._leads = group.rank == 0
        self._saved_at = self._counted_at = time.monotonic()

    def run(self, asked_to_stop: Callable[[], bool]) -> None:
        """Train until the config says to end, or until any rank is asked to stop."""
        state, settings, activity = self.state, self._settings, self._activity
        state.finished = False
        plan = self._resumed()
        with ExitStack() as stack, activity.doing("training"):
            log = self._logger(stack)
            signals: set[str] = set()
            while not self._is_over() and (planned := next(plan, None)):
                if "stop" in signals:
                    break
                epoch, batch = planned
                step = activity.step = state.step
                signals = self._step(batch, epoch, asked_to_stop())
                evaluated = step % settings["eval_frequency"] == 0
                if evaluated or signals:
                    self._health.check_weights(step)
                    self._gather_losses()
                self._health.check_learning(state, ending=False)
                log(self._evaluate(step, epoch) if evaluated else None)
                if evaluated or signals:
                    self._checkpoint()
            else:
                self._finish()
            with activity.doing("saving a checkpoint"):
                self._saver.wait()

    def _is_over(self) -> bool:
        limits = self._settings["max_steps"], self._settings["patience"]
        return self.state.is_over(self.state.step - 1, *limits)

    def _step(self, batch: list[Any], epoch: int, stop: bool) -> set[str]:
        state, replica = self.state, self._replica
        self._before_update(state.step, epoch)
        replica.backprop(batch, state.step, self._settings["dropout"], self._activity.tick)
        self._health.check_losses(state.step)
        due = time.monotonic() - self._saved_at > self._work.checkpoint_seconds
        signals = replica.gradients.allreduce({"stop"} if stop else {"save"} if due else set())
        self._health.note_gradients(state)
        replica.optimize()
        self._saver.check()
        state.step, state.epoch = state.step + 1, epoch
        state.words += sum(map(len, batch))
        self._activity.steps = self._expected_steps()
        return signals

    def _before_update(self, step: int, epoch: int) -> None:
        if callback := self._settings["before_update"]:
            seed_python(self._work.seed, "before update", step)
            seed_arrays(self._work.seed, step, 0)
            callback(self._replica.nlp, {"step": step, "epoch": epoch})

    def _resumed(self) -> Iterator[tuple[int, list[Any]]]:
        """The batches, with everything wound forward to the checkpoint."""
        settings, nlp = self._settings, self._replica.nlp
        epochs = settings["max_epochs"]
        plan = batches(
            lambda: self._setup.examples.epoch(nlp, shuffle=epochs >= 0),
            settings["batcher"],
            epochs,
            self._work.seed,
        )
        if self.state.checkpoint:
            with self._activity.doing("going to the checkpoint's place", self.state.step):
                for step, (epoch, _) in enumerate(itertools.islice(plan, self.state.step)):
                    # The callback may have switched something on for good at an earlier step.
                    self._before_update(step, epoch)
                    self._replica.optimizer.step_schedules()
                    self._activity.tick()
                checkpoints.restore(
                    self._replica, self._work.folder / f"{self.state.checkpoint}.npz"
                )
        self._saved_at = self._counted_at = time.monotonic()
        return plan

    def _expected_steps(self) -> int | None:
        ends = [self._settings["max_steps"] + 1] if self._settings["max_steps"] else []
        if self._settings["max_epochs"] > 0 and (corpus := self._work.corpora.get("train")):
            words = self._settings["max_epochs"] * corpus.tokens
            ends.append(max(self.state.step * words // max(self.state.words, 1), self.state.step))
        if not ends and self._settings["patience"] and self.state.best:
            ends.append(self.state.best["step"] + self._settings["patience"] + 1)
        return min(ends, default=None)

    def _logger(self, stack: ExitStack) -> Log:
        if not self._leads:
            return lambda info: None
        nlp = self._replica.nlp
        with nlp.select_pipes(disable=self._settings["frozen_components"]):
            log, finalize = self._settings["logger"](nlp, sys.stdout, sys.stderr)
        stack.callback(finalize)
        return log

    def _gather_losses(self) -> None:
        total = Counter(self.state.losses)
        for data in self._group.allgather(orjson.dumps(self._replica.losses)):
            total.update(orjson.loads(data))
        self.state.losses = dict(total)
        self._replica.losses.clear()
        now = time.monotonic()
        self.state.seconds += now - self._counted_at
        self._counted_at = now

    def _evaluate(self, step: int, epoch: int) -> dict[str, Any]:
        """Score and save the model. Returns what spaCy's loggers are given."""
        state, nlp, began = self.state, self._replica.nlp, time.monotonic()
        with nlp.use_params(self._replica.optimizer.averages):
            scores = self._setup.dev.scores(self._activity)
        scores = {name: value for name, value in scores.items() if value is not None}
        score = weighted_score(scores, self._settings["score_weights"])
        losses, state.losses = {**dict.fromkeys(self._replica.pipes, 0.0), **state.losses}, {}
        plain = {name: value for name, value in scores.items() if isinstance(value, int | float)}
        state.evaluations.append(
            {"step": step, "epoch": epoch, "score": score, "scores": plain, "losses": losses}
        )
        info = {
            "epoch": epoch,
            "step": step,
            "score": score,
            "other_scores": scores,
            "losses": losses,
            "checkpoints": [(earlier["score"], earlier["step"]) for earlier in state.evaluations],
            "seconds": int(state.seconds),
            "words": state.words,
        }
        with nlp.select_pipes(disable=self._settings["frozen_components"]):
            update_meta(self._settings, nlp, info)
        state.performance = nlp.meta["performance"]
        self._save_model(step, score)
        assert state.last
        if score == max(earlier["score"] for earlier in state.evaluations):
            state.best = state.last
        self.evaluation_seconds += time.monotonic() - began
        return {**info, "output_path": str(self._work.folder / state.last["name"])}

    def _save_model(self, step: int, score: float | None) -> None:
        def write(path: Path) -> None:
            nlp = self._replica.nlp
            nlp.meta["performance"] = self.state.performance
            with nlp.use_params(self._replica.optimizer.averages):
                create_before_to_disk_callback(self._settings["before_to_disk"])(nlp).to_disk(path)

        with self._activity.doing("saving the model"):
            mine = self._saver.save_model(write, step, score) if self._leads else {"name": ""}
        self.state.last = {**mine, "step": step}

    def _checkpoint(self) -> None:
        if self._leads:
            with self._activity.doing("saving a checkpoint"):
                self._saver.save_checkpoint(self._replica, self.state)
        self._saved_at = time.monotonic()

    def _finish(self) -> None:
        state = self.state
        self._health.check_weights(state.step - 1)
        self._health.check_learning(state, ending=True)
        self._gather_losses()
        if state.last is None or state.last["step"] != state.step - 1:
            self._save_model(state.step - 1, None)
        state.finished = True
        self._checkpoint()
