"""Commits a training's checkpoints on a thread, so that slow storage stalls no other work."""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

from oarlock.train.folder import RunFolder, Training


class Committer:
    def __init__(self, folder: RunFolder, training: Training) -> None:
        self._folder = folder
        self._training = training
        self._thread = ThreadPoolExecutor(1)
        self._running: Future[None] | None = None
        self._behind = False

    def catch_up(self) -> None:
        self._behind = True

    def check(self) -> None:
        """To be called often. Raises what the last commit raised."""
        if self._running is not None and self._running.done():
            self._running.result()
            self._running = None
        if self._behind and self._running is None:
            self._behind = False
            self._running = self._thread.submit(self._folder.catch_up, self._training)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._thread.shutdown()
