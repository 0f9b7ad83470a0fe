"""What a rank is doing, for the thread that reports it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Activity:
    def __init__(self, changed: Callable[[], None] = lambda: None) -> None:
        """`changed` is told of each new activity at once: a frozen process cannot report later."""
        self._changed = changed
        self.name = "starting"
        self.done = 0
        self.total: int | None = None
        self.ticks = 0
        """Rises whenever anything moves. A rank whose count stands still is stalled."""
        self.step: int | None = None
        self.steps: int | None = None

    def status(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def tick(self) -> None:
        self.ticks += 1
        self.done += 1

    @contextmanager
    def doing(self, name: str, total: int | None = None) -> Iterator[None]:
        before = self.name, self.done, self.total
        self.name, self.done, self.total = name, 0, total
        self.ticks += 1
        self._changed()
        yield
        # Not after an error, whose report names the activity in which it arose.
        self.name, self.done, self.total = before
        self.ticks += 1
        self._changed()
