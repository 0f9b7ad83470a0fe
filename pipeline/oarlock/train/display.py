"""Rank 0's status as progress: the steps, and beside them whatever else it is doing."""

from contextlib import ExitStack
from typing import Any, Self

from oarlock import progress


class Display:
    def __init__(self, first_step: int) -> None:
        self._stack = ExitStack()
        self._first_step = first_step
        self._phase = self._stack.enter_context(progress.phase("Starting the ranks"))
        self._training = False
        self._aside: progress.Phase | None = None

    def begin_training(self) -> None:
        self._stack.close()
        shown = progress.phase("Training", unit="steps", done=self._first_step)
        self._phase, self._training = self._stack.enter_context(shown), True

    def show(self, status: dict[str, Any]) -> None:
        if self._training and status["step"] is not None:
            self._phase.done, self._phase.total = status["step"], status["steps"]
        name = status["name"]
        if self._aside is None or self._aside.name != name:
            self._aside = progress.Phase(name, status["total"], "", status["done"])
        self._aside.done = status["done"] if status["total"] else 0
        self._phase.detail = "" if name == "training" else self._aside.line()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        self._stack.__exit__(*error)
