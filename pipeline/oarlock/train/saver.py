"""Writes rank 0's checkpoints in the background.

Every file carries its group's tag. A checkpoint counts once its `.json` exists, which is written
last, and the driver has committed that.
"""

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict
from typing import Any

import numpy

from oarlock.storage.location import Location
from oarlock.train.checkpoints import capture
from oarlock.train.replica import Replica
from oarlock.train.state import State

_RESULTS = ("evaluations", "pending", "best", "last", "performance")


class Saver:
    def __init__(self, folder: Location, tag: str, announce: Callable[[], None]) -> None:
        self._folder = folder
        self._tag = tag
        self._announce = announce
        self._thread = ThreadPoolExecutor(1)
        self._writing: list[Future[None]] = []
        self._state: dict[str, Any] = {}

    def name_of(self, state: State) -> str:
        return f"checkpoint-{state.step:08}-{self._tag}{'-end' * state.finished}"

    def save(self, replica: Replica, state: State) -> Future[None]:
        """The result is there once the checkpoint can be read."""
        self.wait()
        state.checkpoint = self.name_of(state)
        self._state = asdict(state)
        self._writing.append(self._thread.submit(self._write, self._state, capture(replica)))
        return self._writing[-1]

    def amend(self, state: State) -> None:
        """Add to the last checkpoint the scores and models that have come in since."""
        now = asdict(state)
        self._state = {**self._state, **{name: now[name] for name in _RESULTS}}
        self._writing.append(self._thread.submit(self._write, self._state, None))

    def wait(self) -> None:
        """Until everything is on disk. Raises what writing it raised."""
        while self._writing:
            self._writing.pop(0).result()

    def check(self) -> None:
        while self._writing and self._writing[0].done():
            self._writing.pop(0).result()

    def _write(self, state: dict[str, Any], arrays: dict[str, Any] | None) -> None:
        if arrays is not None:
            with (self._folder / f"{state['checkpoint']}.npz").writing() as stream:
                numpy.savez(stream, **arrays)
        elif not (self._folder / f"{state['checkpoint']}.npz").exists():
            return  # Writing it has failed, and the loop is about to hear that.
        if self._folder.is_local:
            for name in {state[role]["name"] for role in ("best", "last") if state[role]}:
                _flush(self._folder / name)
        (self._folder / f"{state['checkpoint']}.json").write_json(state)
        self._announce()


def _flush(model: Location) -> None:
    for name in model.files():
        with open((model / name).path, "r+b") as file:
            os.fsync(file.fileno())
