"""A training's batches in order, and winding forward to where a checkpoint was made."""

from itertools import islice
from typing import Any

from oarlock.ranks.activity import Activity
from oarlock.train.plan import batches, seed_arrays, seed_python
from oarlock.train.setup import Setup


class Course:
    def __init__(self, setup: Setup, seed: int) -> None:
        self._setup = setup
        self._seed = seed
        self._wound = 0
        epochs, nlp = setup.settings["max_epochs"], setup.replica.nlp
        self._plan = batches(
            lambda: setup.examples.epoch(nlp, shuffle=epochs >= 0),
            setup.settings["batcher"],
            epochs,
            seed,
        )

    def next_batch(self) -> tuple[int, list[Any]] | None:
        """With its epoch. None after the last."""
        return next(self._plan, None)

    def before_update(self, step: int, epoch: int) -> None:
        if callback := self._setup.settings["before_update"]:
            seed_python(self._seed, "before update", step)
            seed_arrays(self._seed, step, 0)
            callback(self._setup.replica.nlp, {"step": step, "epoch": epoch})

    def wind_to(self, step: int, activity: Activity) -> None:
        """Pass over the steps before this one without taking them."""
        with activity.doing("going to the checkpoint's place", step - self._wound, "steps"):
            for epoch, _ in islice(self._plan, step - self._wound):
                # The callback may have switched something on for good at an earlier step.
                self.before_update(self._wound, epoch)
                self._setup.replica.optimizer.step_schedules()
                self._wound += 1
                activity.tick()
