"""Work on other threads, which reports where its caller does."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from typing import Any


@contextmanager
def every(seconds: float, work: Callable[[], None]) -> Iterator[None]:
    """Call `work` after each pause of this length, until the block ends."""
    over = threading.Event()

    def repeat() -> None:
        while not over.wait(seconds):
            work()

    thread = threading.Thread(target=copy_context().run, args=[repeat], daemon=True)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()


class Background(ThreadPoolExecutor):
    """Runs calls in order on one thread. Leaving its `with` waits for them."""

    def __init__(self) -> None:
        super().__init__(1)
        self._calls: deque[Future] = deque()

    def add(self, work: Callable[..., Any], *arguments: Any) -> Future:
        """Queue a call, which runs in the caller's context."""
        self._calls.append(self.submit(copy_context().run, work, *arguments))
        return self._calls[-1]

    @property
    def has_result(self) -> bool:
        """Whether the oldest call has finished."""
        return bool(self._calls) and self._calls[0].done()

    def take(self) -> Any:
        """Wait for the oldest call, and return or raise what it did."""
        return self._calls.popleft().result()

    def check(self, wait: bool = False) -> None:
        """Raise what a finished call has raised."""
        while self._calls and (wait or self.has_result):
            self.take()
