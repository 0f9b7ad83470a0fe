"""What the user sees of a group: the steps, what else is going on, and where the time went."""

import time
from contextlib import ExitStack
from typing import Any

from oarlock import log
from oarlock.runtime.cluster import Timeline

SLOW_EVALUATION = 0.2
FEW_GPU_TOKENS = 1000
_KINDS = {
    "training": "training",
    "communicating": "communicating",
    "predicting the dev set": "predicting",
    "scoring the dev set": "scoring",
    "saving the model": "saving",
    "saving a checkpoint": "saving",
    "waiting for the evaluators": "waiting",
}
_ON_TIMELINE = {"predicting": "evaluating", "scoring": "evaluating"}


class Display(ExitStack):
    """The progress line and the timeline of one group, which its members' statuses update."""

    def __init__(self, first_step: int, workers: list[str], ranks: int, timeline: Timeline) -> None:
        """Show that the group is starting. The `workers` from number `ranks` on are evaluators."""
        super().__init__()
        self._first_step = first_step
        self._phase = self.enter_context(log.phase("Starting the ranks"))
        self._training = False
        self._workers = workers
        self._ranks = ranks
        self._timeline = timeline
        self._asides: dict[int, log.Phase] = {}
        self._last = dict.fromkeys(range(len(workers)), ("starting", time.monotonic()))

    def begin_training(self) -> None:
        """Replace the line for the ranks' start with one that counts steps."""
        self.close()
        shown = log.phase("Training", unit="steps", done=self._first_step)
        self._phase = self.enter_context(shown)
        self._training = True

    def show(self, status: dict[str, Any]) -> None:
        """Put a member's status on the timeline.

        The statuses of rank 0 and of the first evaluator also go on the progress line.
        """
        rank, name = status["rank"], status["name"]
        waits = status["manner"] == "waits"
        self._draw(rank, _KINDS.get(name, "waiting" if waits else "starting"))
        if rank == 0 and self._training and status["step"] is not None:
            self._phase.done, self._phase.total = status["step"], status["steps"]
        if rank not in (0, self._ranks):
            return
        if name == "training" or (rank and waits):
            self._asides.pop(rank, None)
        else:
            shown = f"evaluator {name}" if rank else name
            if rank not in self._asides or self._asides[rank].name != shown:
                self._asides[rank] = log.Phase(shown, status["total"], status["unit"], 0)
            self._asides[rank].total = status["total"]
            self._asides[rank].done = status["done"] if status["unit"] else 0
        self._phase.detail = "; ".join(self._asides[rank].line() for rank in sorted(self._asides))

    def _draw(self, rank: int, kind: str) -> None:
        before, since = self._last[rank]
        now = time.monotonic()
        self._timeline.add(self._workers[rank], before, since, now)
        self._last[rank] = _ON_TIMELINE.get(kind, kind), now


def log_pace(pace: dict[str, Any], ranks: int, gpu: bool, final: bool) -> None:
    """Log where rank 0's time went, with advice if its steps are small or evaluation is slow."""
    if not pace.get("steps"):
        return
    seconds = dict.fromkeys(_KINDS.values(), 0.0)
    for name, kind in _KINDS.items():
        seconds[kind] += pace["seconds"].get(name, 0.0)
    whole = sum(seconds.values())
    tokens = pace["words"] // (pace["steps"] * ranks)
    entries = []
    for kind, spent in seconds.items():
        if spent and (kind != "communicating" or ranks > 1):
            shown = "waiting for evaluators" if kind == "waiting" else kind
            entries.append(f"{shown} {spent:.1f} s ({spent / whole:.0%})")
    listed = ", ".join(entries)
    log.info(f"A step had {log.plural(tokens, 'token')} per rank. Time spent: {listed}.")
    if gpu and ranks > 1 and tokens < FEW_GPU_TOKENS and not final:
        log.info(
            "That is little work for a GPU. Use fewer, or change the recipe with --batch-scale."
        )
    if final and whole > 10:
        _advise({kind: spent / whole for kind, spent in seconds.items()})


def _advise(parts: dict[str, float]) -> None:
    scoring = parts["predicting"] + parts["scoring"] + parts["waiting"]
    if scoring + parts["saving"] <= SLOW_EVALUATION:
        return
    other = "faster storage for the output" if parts["saving"] > scoring else "a corpora.dev.limit"
    spare = "" if parts["waiting"] else " So do spare workers: more --workers than --ranks."
    log.info(
        f"Evaluating and saving took {scoring + parts['saving']:.0%} of the training. A higher "
        f"training.eval_frequency or {other} shortens that.{spare}"
    )
