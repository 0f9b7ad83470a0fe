"""What a rank is doing, for the thread that reports it."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal

Manner = Literal["works", "loads", "waits"]
"""Loading gives no sign of progress. A rank that waits for another is not at fault."""


class Activity:
    def __init__(self, changed: Callable[[], None] = lambda: None) -> None:
        """`changed` is told of each new activity at once: a frozen process cannot report later."""
        self._changed = changed
        self.name = "starting"
        self.manner: Manner = "loads"
        self.done = 0
        self.total: int | None = None
        self.unit = ""
        self.ticks = 0
        """Rises whenever anything moves. A rank whose count stands still is stalled."""
        self.step: int | None = None
        self.steps: int | None = None
        self._seconds: dict[str, float] = defaultdict(float)
        self._since = time.monotonic()

    def seconds(self) -> dict[str, float]:
        """Spent on each activity so far, without those that were nested in it."""
        self._book()
        return dict(self._seconds)

    def _book(self) -> None:
        now = time.monotonic()
        self._seconds[self.name] += now - self._since
        self._since = now

    def status(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def tick(self) -> None:
        self.ticks += 1
        self.done += 1

    def reach(self, done: int) -> None:
        self.ticks += done != self.done
        self.done = done

    @contextmanager
    def doing(
        self, name: str, total: int | None = None, unit: str = "", manner: Manner = "works"
    ) -> Iterator[None]:
        self._book()
        before = self.name, self.done, self.total, self.unit, self.manner
        self.name, self.done, self.total, self.unit, self.manner = name, 0, total, unit, manner
        self.ticks += 1
        self._changed()
        yield
        # Not after an error, whose report names the activity in which it arose.
        self._book()
        self.name, self.done, self.total, self.unit, self.manner = before
        self.ticks += 1
        self._changed()
