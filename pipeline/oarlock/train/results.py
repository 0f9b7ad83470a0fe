"""An evaluation's result, entered in a training's state and given to the config's logger."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from oarlock.storage.folders import on_local_disk
from oarlock.storage.location import Location
from oarlock.train.setup import Setup
from oarlock.train.state import State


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
