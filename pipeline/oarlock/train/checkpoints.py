"""What rank 0 writes: models, and checkpoints from which any rank can go on.

Every file is new and carries its group's tag. A checkpoint counts once its `.json` exists, which
is written last, and the driver has committed that.
"""

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy

from oarlock.errors import InputError
from oarlock.storage.fingerprint import folder_fingerprint
from oarlock.storage.location import Location
from oarlock.train.parsers import unseen_classes
from oarlock.train.replica import Replica
from oarlock.train.state import State

_MOMENTS = ("mom1", "mom2", "averages")


def capture(replica: Replica) -> dict[str, numpy.ndarray]:
    """Copies, so that training can go on while they are written."""
    arrays = {}
    for name, tensor in replica.tensors.items():
        arrays[f"weights/{name}"] = tensor.weights.copy()
        for moment in _MOMENTS:
            if (
                values := (getattr(replica.optimizer, moment, None) or {}).get(tensor.key)
            ) is not None:
                arrays[f"{moment}/{name}"] = values.copy()
    counts = getattr(replica.optimizer, "nr_update", {})
    arrays["updates"] = numpy.array(
        [counts.get(t.key, 0) for t in replica.tensors.values()], "int64"
    )
    arrays["live"] = numpy.array(sorted(replica.gradients.live), "int64")
    for name, parser in replica.parsers.items():
        arrays[f"unseen/{name}"] = numpy.array(sorted(unseen_classes(parser)), "int64")
    return arrays


def restore(replica: Replica, file: Location) -> None:
    try:
        with numpy.load(file.path, allow_pickle=False) as saved:
            _restore(replica, saved)
    except Exception as error:
        raise InputError(
            f"{file} is damaged, or was made for another model ({error!r}). Use --restart."
        ) from None


def _restore(replica: Replica, saved: Any) -> None:
    updates = saved["updates"].tolist()
    for (name, tensor), count in zip(replica.tensors.items(), updates, strict=True):
        tensor.weights[...] = saved[f"weights/{name}"].reshape(tensor.weights.shape)
        if count:
            replica.optimizer.nr_update[tensor.key] = count
        for moment in _MOMENTS:
            if f"{moment}/{name}" in saved:
                getattr(replica.optimizer, moment)[tensor.key] = saved[f"{moment}/{name}"]
    replica.gradients.live.update(saved["live"].tolist())
    for name, parser in replica.parsers.items():
        unseen_classes(parser).intersection_update(saved[f"unseen/{name}"].tolist())


class Saver:
    def __init__(self, folder: Location, tag: str, announce: Callable[[], None]) -> None:
        self._folder = folder
        self._tag = tag
        self._announce = announce
        self._thread = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None

    def save_model(
        self, write: Callable[[Path], None], step: int, score: float | None
    ) -> dict[str, Any]:
        name = f"model-{step:08}-{self._tag}"
        draft = self._folder / f".{name}"
        write(draft.path)
        draft.move(self._folder / name)
        return {
            "name": name,
            "digest": folder_fingerprint(self._folder / name),
            "step": step,
            "score": score,
        }

    def save_checkpoint(self, replica: Replica, state: State) -> None:
        self.wait()
        state.checkpoint = f"checkpoint-{state.step:08}-{self._tag}{'-end' * state.finished}"
        self._writing = self._thread.submit(self._write, capture(replica), asdict(state))

    def wait(self) -> None:
        """Until the last checkpoint is on disk. Raises what writing it raised."""
        if self._writing is not None:
            self._writing.result()

    def check(self) -> None:
        if self._writing is not None and self._writing.done():
            self._writing.result()

    def _write(self, arrays: dict[str, Any], state: dict[str, Any]) -> None:
        for path in (self._folder / state["last"]["name"]).path.rglob("*"):
            if path.is_file():
                with open(path, "r+b") as file:
                    os.fsync(file.fileno())
        with (self._folder / f"{state['checkpoint']}.npz").writing() as stream:
            numpy.savez(stream, **arrays)
        (self._folder / f"{state['checkpoint']}.json").write_json(state)
        self._announce()
