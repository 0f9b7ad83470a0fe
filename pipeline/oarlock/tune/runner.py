"""The one loop that submits trials, and the graph that they form.

corpus -> trial, for each recipe, seed and fold -> scores, for each recipe -> choice
"""

import math
import queue
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any

from distributed import KilledWorker, Variable

from oarlock import log
from oarlock.corpus.manifest import Corpus
from oarlock.errors import ClusterError, InputError, Interrupted
from oarlock.runtime.graph import Graph, Known, Node
from oarlock.runtime.signals import stop_requests
from oarlock.runtime.workers import addresses_of
from oarlock.storage.location import Location
from oarlock.train.plan import TrainingPlan
from oarlock.train.resume import launch_in_this_process
from oarlock.tune import choice
from oarlock.tune.planner import Planner
from oarlock.tune.trials import News, Trial, TrialTask, passing_on_warnings, take_trial

BUDGET = "the budget"


class Runner:
    """Runs one round of trials, as many at once as there are workers."""

    def __init__(self, planner: Planner, graph: Graph) -> None:
        self._planner = planner
        self._graph = graph
        self._cluster = graph.cluster
        self._max_time = planner.source.options.max_time
        self._said = graph.cluster.said
        self._trials: Sequence[Trial] = ()
        self._nodes: dict[int, Node] = {}
        self._flying: dict[Any, int] = {}
        self._corpora: dict[Location, Node] = {}
        self._heard: dict[int, tuple[News, float]] = {}
        self._started: set[int] = set()
        self._orders: Variable | None = None

    def run(self, trials: Sequence[Trial], name: str, deadline: float = math.inf) -> list[Node]:
        """Train the trials in their order, until the deadline. Return the node of each.

        The trials are brought up to date. A trial's own failure is noted in it.
        """
        self._trials = trials
        if deadline == math.inf:
            self._planner.place_all(trials)
        waiting = deque(number for number, trial in enumerate(trials) if trial.is_due)
        with (
            stop_requests(self._cluster.began, self._max_time) as requested,
            log.phase(name, len(trials), "trials", len(trials) - len(waiting)) as shown,
        ):

            def stop_cause() -> str | None:
                return requested() or (BUDGET if time.monotonic() > deadline else None)

            self._loop(waiting, stop_cause, shown)
            if (cause := requested()) and any(trial.is_due for trial in trials):
                raise Interrupted(f"Stopped by {cause}. The same command resumes.")
        return [self._nodes.get(number, Known([trial])) for number, trial in enumerate(trials)]

    def rank(self, trials: Sequence[Trial], name: str, deadline: float) -> list[int]:
        """Train the trials, and return the numbers of the recipes with a score, best first."""
        by_recipe: dict[int, list[Node]] = {}
        for trial, node in zip(trials, self.run(trials, name, deadline), strict=True):
            by_recipe.setdefault(trial.recipe_number, []).append(node)
        scores = [
            self._graph.call(f"scores-recipe{number}", choice.scores_of_recipe, *nodes)
            for number, nodes in by_recipe.items()
        ]
        return self._graph.result(
            self._graph.call("choice", choice.best_first, *scores), "Choosing"
        )

    def _loop(
        self, waiting: deque[int], stop_cause: Callable[[], str | None], shown: log.Phase
    ) -> None:
        is_stopping = False
        while waiting or self._flying:
            if not is_stopping and (cause := stop_cause()):
                is_stopping = True
                waiting.clear()
                if self._orders:
                    self._orders.set(cause)
            elif waiting and len(self._flying) < self._slots():
                number = waiting.popleft()
                if not self._start(number):
                    shown.done += 1
            elif self._flying:
                self._slots()
                self._hear()
                for future in [future for future in self._flying if future.done()]:
                    self._hear(wait=False)
                    self._finish(future)
                    shown.done += 1
                steps = [news.text for news, _ in self._heard.values()]
                shown.detail = f"at steps {', '.join(steps[:8])}" if steps else ""

    def _slots(self) -> int:
        """An adaptive cluster with no workers grows only for a task, so it is given one."""
        if self._cluster.is_one_process:
            return 1
        return max(self._graph.slots(self._cluster.has_gpus), 1)

    def _start(self, number: int) -> bool:
        """Submit a trial, and say whether it is now under way. It may fail its checks instead."""
        trial = self._trials[number]
        self._planner.place(trial)
        if not trial.is_due:
            return False
        try:
            plan, warnings = self._planner.plan_of(trial)
        except InputError as error:
            self._settle(number, replace(trial, error=error))
            return False
        for warning in warnings:
            self._warn(warning)
        if self._cluster.is_one_process:
            self._settle(number, self._take_here(trial, plan))
            return False
        graph, gpu = self._graph, self._cluster.has_gpus
        if self._orders is None:
            roots = (corpus.root for corpus in plan.corpora.values())
            output = self._planner.source.layout.root  # A distillation's is made by its trials.
            self._cluster.check_visible([output if output.exists() else output.parent, *roots], gpu)
            graph.client(gpu)
            self._orders = graph.variable(graph.topic, "")
        corpora = [self._corpus(plan, role, trial) for role in ("train", "dev")]
        plan = replace(plan, corpora={})
        task = TrialTask(number, copy(trial), plan, gpu, graph.topic, log.reporter().debug)
        future = graph.submit(f"trial-{trial.key}", task, *corpora, gpu=gpu, is_long=True)
        self._flying[future] = number
        return True

    def _take_here(self, trial: Trial, plan: TrainingPlan) -> Trial:
        warnings: list[str] = []
        with passing_on_warnings(log.reporter().debug, warnings.append):
            ended = take_trial(trial, plan, launch_in_this_process, lambda: False)
        for warning in warnings:
            self._warn(warning)
        return ended

    def _corpus(self, plan: TrainingPlan, role: str, trial: Trial) -> Node:
        root = plan.corpora[role].root
        if root not in self._corpora:
            name = f"corpus-{role}" if trial.fold is None else f"corpus-{role}-fold{trial.fold}"
            self._corpora[root] = self._graph.submit(name, partial(_open_corpus, root))
        return self._corpora[root]

    def _hear(self, wait: bool = True) -> None:
        """Take all the news that has come, after a short wait for the first."""
        told = self._graph.told(News)
        with suppress(queue.Empty):
            self._note(told.get(timeout=0.2 if wait else 0))
            while True:
                self._note(told.get_nowait())

    def _note(self, news: News) -> None:
        # A finished trial is repeated too when its worker is lost, and then has nothing to do.
        if news.trial not in self._flying.values():
            return
        now, trial = time.monotonic(), self._trials[news.trial]
        if news.kind == "warning":
            self._warn(news.text)
        elif news.kind == "started" and news.trial in self._started:
            trial.look()
            step = trial.training.state.step if trial.training else 0
            log.warning(f"the trial {trial} lost its worker.\nGoing on from step {step}.")
            self._heard.pop(news.trial, None)
        elif news.kind == "started":
            self._started.add(news.trial)
        else:
            if heard := self._heard.get(news.trial):
                self._cluster.timeline.add(news.worker, heard[0].activity, heard[1], now)
            self._heard[news.trial] = news, now

    def _finish(self, future: Any) -> None:
        number = self._flying.pop(future)
        if heard := self._heard.pop(number, None):
            self._cluster.warm_worker = heard[0].worker
        if future.status == "error" and isinstance(future.exception(), KilledWorker):
            addresses_of(self._graph.client())  # This raises if the scheduler is gone too.
            error = ClusterError("Each worker that took it was lost. Check their memory.")
            self._settle(number, replace(self._trials[number], error=error))
            return
        (ended,) = self._graph.values(future)
        self._settle(number, ended)
        if not ended.error:
            self._nodes[number] = future
        else:
            self._graph.release(future)  # Dask must not train it again after a loss.

    def _settle(self, number: int, ended: Trial) -> None:
        trial = self._trials[number]
        trial.training, trial.error = ended.training, ended.error
        if trial.error:
            log.warning(f"the trial {trial} has failed: {trial.error}")
        elif trial.score is not None:
            steps = log.plural(trial.steps, "step")
            log.info(f"  {trial}: dev score {trial.score:.4f} after {steps}")

    def _warn(self, warning: str) -> None:
        """Most trials have the same warnings, and each is given once."""
        if warning not in self._said:
            self._said.add(warning)
            log.warning(warning)


def _open_corpus(root: Location) -> list[Corpus]:
    return [Corpus.open(root)]
