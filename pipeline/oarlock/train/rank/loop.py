"""The training loop of one rank. It follows spaCy's, step for step, in the calling process."""

import io
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import orjson
import srsly

from oarlock import log
from oarlock.collective.connections import Connections
from oarlock.collective.interface import Collective
from oarlock.collective.shared import SharedCollective
from oarlock.model.device import Device
from oarlock.runtime.rank import Rank
from oarlock.storage.location import Location, on_local_disk
from oarlock.threads import Background
from oarlock.train.rank import checkpoints
from oarlock.train.rank.assignment import Assignment
from oarlock.train.rank.checks import Health
from oarlock.train.rank.evaluator import DevSet, Evaluator, ask_evaluators
from oarlock.train.rank.linear import fitting
from oarlock.train.rank.setup import set_up
from oarlock.train.rank.step import Replica

MOST_PENDING = 2
PACE_STEPS = 200
"""The client is told how the time is spent after this many steps."""


def train(
    work: Assignment,
    collective: Collective | None = None,
    rank: Rank | None = None,
    link: Collective | None = None,
) -> dict[str, Any]:
    """Train from `work.state`, which is kept up to date, and say how the time was spent.

    Without a `collective`, this process takes all the shares. Rank 0 has a `link` to the
    evaluators, if there are any.
    """
    collective = collective or SharedCollective(Connections.alone())
    rank = rank or Rank()
    work.code.load()
    device = Device.current().activate(work.blas)
    if work.solves:
        return fitting.train(work, collective, rank, device)
    replica = set_up(work, collective, rank.activity)
    dev = None if work.evaluators else DevSet(work, replica, collective, rank.activity)
    devices = Counter(name.decode() for name in collective.allgather(device.encode()))
    rank.send({"kind": "ready", "devices": dict(devices), "collective": collective.name})
    if collective.rank == 0:
        log.info(
            f"Accelerated in training: {', '.join(replica.predictor.accelerated) or 'nothing'}."
        )
        if work.options.precision == "bf16":
            log.info("Training in bfloat16. That is a change of recipe.")
    if work.options.dry_run:
        return {}
    return Trainer(work, replica, dev, collective, rank, link).run()


class Trainer:
    """One rank's training loop: its steps, and the evaluations and checkpoints between them."""

    def __init__(
        self,
        work: Assignment,
        replica: Replica,
        dev: DevSet | None,
        collective: Collective,
        rank: Rank,
        link: Collective | None,
    ) -> None:
        """`dev` is None if spare workers evaluate."""
        self._state = work.state
        self._work = work
        self._replica = replica
        self._settings = replica.settings
        self._dev = dev
        self._collective = collective
        self._rank = rank
        self._activity = rank.activity
        self._leads = collective.rank == 0
        self._link = link
        self._asked = Background()
        self._health = Health(replica, collective)
        self._saver = checkpoints.Saver(work.folder, work.tag, lambda: rank.send({"kind": "saved"}))
        self._evaluator = Evaluator(work, replica, rank.activity, self._leads, self._saver)
        self._saved_at = self._counted_at = time.monotonic()
        self._steps = self._words = 0
        self._communicating = 0.0

    def run(self) -> dict[str, Any]:
        """Train until the config says to end, or until any rank is asked to stop."""
        state = self._state
        activity = self._activity
        state.finished = False
        with self._saver, ExitStack() as stack, activity.doing("training"):
            self._logger = _Logger(self._replica, self._leads, stack)
            if state.checkpoint:
                self._resume()
            signals: set[str] = set()
            while "stop" not in signals:
                if self._is_over() or (planned := next(self._replica.batches, None)) is None:
                    self._finish()
                    break
                signals = self._step(*planned)
                self._after_step(signals)
            with activity.doing("saving a checkpoint"):
                self._saver.check(wait=True)
        return self._pace()

    def _pace(self) -> dict[str, Any]:
        """Return the steps that this process has taken, their words, and where the time went."""
        seconds = self._activity.seconds()
        seconds["training"] -= self._communicating
        seconds["communicating"] = self._communicating
        return {"steps": self._steps, "words": self._words, "seconds": seconds}

    def _is_over(self) -> bool:
        """Say whether the training is over, after as many pending evaluations as that takes."""
        state = self._state
        limits = self._settings["max_steps"], self._settings["patience"]
        while (over := state.is_over(state.step - 1, *limits)) and state.pending:
            self._settle(len(state.pending) - 1)
        return over

    def _step(self, epoch: int, batch: list[Any]) -> set[str]:
        state = self._state
        replica = self._replica
        self._activity.step = state.step
        raised = {"stop": self._rank.is_asked_to_stop()}
        replica.before_update(state.step, epoch)
        replica.backprop(batch, state.step, self._settings["dropout"], self._activity.tick)
        self._health.check_losses(state.step)
        raised["save"] = time.monotonic() - self._saved_at > self._work.options.checkpoint_every
        raised["scored"] = self._asked.has_result
        if self._collective.size > 1:
            replica.device.synchronize()
        began = time.perf_counter()
        signals = replica.gradients.allreduce({name for name in raised if raised[name]})
        self._communicating += time.perf_counter() - began
        self._health.note_gradients(state)
        replica.optimize()
        words = sum(map(len, batch))
        state.step += 1
        state.epoch = epoch
        state.words += words
        self._steps += 1
        self._words += words
        self._activity.steps = self._expected_steps()
        return signals

    def _after_step(self, signals: set[str]) -> None:
        state = self._state
        step = state.step - 1
        self._saver.check()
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
            if self._dev:
                self._record(self._evaluator.evaluate(self._dev, state.pending[0]))
        else:
            self._logger.step()
        if saved:
            self._checkpoint(ask=state.pending[-1:] if evaluated else [])
        if self._steps == PACE_STEPS:
            self._rank.send({"kind": "pace", **self._pace()})

    def _due(self, step: int) -> dict[str, Any]:
        """Return the entry of `TrainingState.pending` for a step, and move the losses into it."""
        state = self._state
        losses = {**dict.fromkeys(self._replica.pipes, 0.0), **state.losses}
        state.losses = {}
        facts = {name: getattr(state, name) for name in ("epoch", "words", "seconds")}
        checkpoint = self._saver.name_of(state)
        return {"step": step, "losses": losses, "checkpoint": checkpoint, **facts}

    def _record(self, result: dict[str, Any]) -> None:
        info = self._state.record(result)
        if self._logger.opens_models:
            with self._activity.doing("saving the model"):
                self._saver.check(wait=True)
        self._logger.evaluation(info, self._work.folder / result["model"]["name"])

    def _settle(self, most: int) -> None:
        """Take the evaluators' results: all that are in, and more until `most` are pending."""
        results: list[dict[str, Any]] = []
        needed = len(self._state.pending) - most
        with self._activity.doing("waiting for the evaluators", manner="waits"):
            while self._link and (self._asked.has_result or len(results) < needed):
                results.append(self._asked.take())
            results = srsly.msgpack_loads(self._collective.broadcast(srsly.msgpack_dumps(results)))
        for result in results:
            self._record(result)
        if self._leads:
            self._saver.amend(self._state)

    def _resume(self) -> None:
        state = self._state
        dev = self._dev
        had_pending = bool(state.pending)
        while dev and state.pending:
            due = state.pending[0]
            self._replica.skip_to(due["step"] + 1, self._activity)
            self._restore(due["checkpoint"], to_train=False)
            self._record(self._evaluator.evaluate(dev, due))
        self._replica.skip_to(state.step, self._activity)
        self._restore(state.checkpoint, to_train=True)
        self._saved_at = self._counted_at = time.monotonic()
        if had_pending:
            self._checkpoint(ask=state.pending)

    def _restore(self, name: str | None, to_train: bool) -> None:
        with self._activity.doing("reading the checkpoint"):
            self._collective.barrier()  # Another rank may still be reading weights that they share.
            checkpoints.restore(self._replica, self._work.folder / f"{name}.npz", to_train)

    def _expected_steps(self) -> int | None:
        """Return the likely number of the last step. As in spaCy, steps count from 0."""
        state = self._state
        settings = self._settings
        ends = [settings["max_steps"]] if settings["max_steps"] else []
        if settings["max_epochs"] > 0 and (corpus := self._work.corpora.get("train")):
            words = settings["max_epochs"] * corpus.tokens
            ends.append(max(state.step * words // max(state.words, 1), state.step) - 1)
        if not ends and settings["patience"] and state.best:
            ends.append(state.best["step"] + settings["patience"])
        return min(ends, default=None)

    def _gather_losses(self) -> None:
        total = Counter(self._state.losses)
        for data in self._collective.allgather(orjson.dumps(self._replica.losses)):
            total.update(orjson.loads(data))
        self._state.losses = dict(total)
        self._replica.losses.clear()
        now = time.monotonic()
        self._state.seconds += now - self._counted_at
        self._counted_at = now

    def _checkpoint(self, ask: list[dict[str, Any]]) -> None:
        """Save a checkpoint. Once it is written, ask the evaluators for the entries in `ask`."""
        if self._leads:
            with self._activity.doing("saving a checkpoint"):
                written = self._saver.save(self._replica, self._state)
            if self._link:
                for due in ask:
                    self._asked.add(ask_evaluators, self._link, due, written)
        self._saved_at = time.monotonic()

    def _finish(self) -> None:
        state = self._state
        self._health.check_weights(state.step - 1)
        self._health.check_learning(state, ending=True)
        self._gather_losses()
        if state.pending:
            self._settle(0)
        if state.last is None or state.last["step"] != state.step - 1:
            state.last = self._evaluator.save(state.step - 1, state.performance)
        state.finished = True
        self._checkpoint(ask=[])


class _Logger:
    """The config's logger, which runs only on the rank that `leads`."""

    def __init__(self, replica: Replica, leads: bool, stack: ExitStack) -> None:
        nlp = replica.nlp
        self._log: Callable[[dict[str, Any] | None], None] = lambda info: None
        name = nlp.config["training"]["logger"].get("@loggers", "")
        self.opens_models = leads and "ConsoleLogger" not in name
        if leads:
            with nlp.select_pipes(disable=replica.settings["frozen_components"]):
                self._log, finalize = replica.settings["logger"](nlp, _Lines(), sys.stderr)
            stack.callback(finalize)

    def step(self) -> None:
        self._log(None)

    def evaluation(self, info: dict[str, Any], model: Location) -> None:
        if not self.opens_models:
            self._log({**info, "output_path": str(model)})
            return
        with on_local_disk(model) as path:
            self._log({**info, "output_path": str(path)})


class _Lines(io.TextIOBase):
    """The stdout of the config's logger. Its lines go to the log, in order with all others."""

    _rest = ""

    def write(self, text: str) -> int:
        *lines, self._rest = (self._rest + text).split("\n")
        for line in lines:
            log.info(line.rstrip())
        return len(text)
