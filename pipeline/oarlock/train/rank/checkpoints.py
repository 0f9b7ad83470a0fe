"""A replica's whole state as arrays, from which any rank can go on."""

import os
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy
import srsly

from oarlock.errors import InputError, OarlockError
from oarlock.model.device import beside, host_copy, on_host
from oarlock.patches import internals
from oarlock.patches.corrections import unseen_classes
from oarlock.patches.tensors import scalers_of
from oarlock.registry.layout import checkpoint_name
from oarlock.registry.state import SavedModel, TrainingState
from oarlock.storage.location import Location
from oarlock.threads import Background
from oarlock.train.rank.step import Replica

_MOMENTS = ("mom1", "mom2", "averages")
_RESULTS = ("evaluations", "pending", "best", "last", "performance")


def capture(replica: Replica, take: Callable[[Any], Any] = host_copy) -> dict[str, numpy.ndarray]:
    """Return a replica's state. By default it is copied, so that training can go on meanwhile."""
    arrays = {}
    for name, tensor in replica.tensors.items():
        arrays[f"weights/{name}"] = take(tensor.weights)
        for moment in _MOMENTS:
            held = getattr(replica.optimizer, moment, None) or {}
            if tensor.key in held:
                arrays[f"{moment}/{name}"] = take(held[tensor.key])
    counts = getattr(replica.optimizer, "nr_update", {})
    updates = [counts.get(tensor.key, 0) for tensor in replica.tensors.values()]
    arrays["updates"] = numpy.array(updates, "int64")
    arrays["live"] = numpy.array(sorted(replica.gradients.live), "int64")
    for name, parser in replica.parsers.items():
        arrays[f"unseen/{name}"] = numpy.array(sorted(unseen_classes(parser)), "int64")
    for number, scaler in enumerate(scalers_of(replica.tensors)):
        arrays[f"scaler/{number}"] = numpy.array(internals.scaler_state(scaler))
    for name, state in replica.custom_states.items():
        arrays[f"custom-1/{name}"] = numpy.frombuffer(srsly.msgpack_dumps(state.read()), "uint8")
    return arrays


def restore(replica: Replica, file: Location, to_train: bool = True) -> None:
    """Load a checkpoint. Unless it is `to_train`, load only what prediction depends on."""
    try:
        with file.open() as stream, numpy.load(stream, allow_pickle=False) as saved:
            _restore_custom_states(replica, saved)
            _restore_model(replica, saved, _MOMENTS if to_train else ("averages",))
            if to_train:
                _restore_counts(replica, saved)
    except OarlockError:
        raise
    except Exception as error:
        raise InputError(
            f"{file} is damaged, or was made for another model ({error!r}). Use --restart."
        ) from None


def _restore_custom_states(replica: Replica, saved: Any) -> None:
    # The optimizer and other ranks may share these arrays, so they have to stay the live ones.
    live = [(tensor, tensor.weights) for tensor in replica.tensors.values()]
    for name, state in replica.custom_states.items():
        if f"custom-1/{name}" in saved:
            state.write(srsly.msgpack_loads(saved[f"custom-1/{name}"].tobytes()))
    for tensor, weights in live:
        if tensor.weights is not weights:
            tensor.keep_in(weights)


def _restore_model(replica: Replica, saved: Any, moments: tuple[str, ...]) -> None:
    for name, tensor in replica.tensors.items():
        weights = tensor.weights
        weights[...] = beside(weights, saved[f"weights/{name}"].reshape(weights.shape))
        for moment in moments:
            if f"{moment}/{name}" in saved:
                values = beside(weights, saved[f"{moment}/{name}"])
                getattr(replica.optimizer, moment)[tensor.key] = values
    for name, parser in replica.parsers.items():
        unseen_classes(parser).intersection_update(saved[f"unseen/{name}"].tolist())


def _restore_counts(replica: Replica, saved: Any) -> None:
    for tensor, count in zip(replica.tensors.values(), saved["updates"].tolist(), strict=True):
        if count:
            replica.optimizer.nr_update[tensor.key] = count
    replica.gradients.live.update(saved["live"].tolist())
    for number, scaler in enumerate(scalers_of(replica.tensors)):
        internals.set_scaler_state(scaler, saved[f"scaler/{number}"].tolist())


class Saver(Background):
    """Writes rank 0's checkpoints in the background. Every file carries its group's tag.

    A checkpoint counts once its `.json`, which is written last, has been committed by the client.
    """

    def __init__(self, folder: Location, tag: str, announce: Callable[[], None]) -> None:
        super().__init__()
        self._folder = folder
        self._tag = tag
        self._announce = announce
        self._state: dict[str, Any] = {}
        self._written: Future[None] | None = None
        self._digests: dict[str, str] = {}

    def name_of(self, state: TrainingState) -> str:
        """Return the name, without a suffix, of this group's checkpoint of a state."""
        return checkpoint_name(state.step, self._tag, state.finished)

    def save(self, replica: Replica, state: TrainingState) -> Future[None]:
        """Begin to write a checkpoint, and return a future that is done once it can be read."""
        if self._written:
            self._written.result()
        state.checkpoint = self.name_of(state)
        self._state = asdict(state)
        file = self._folder / f"{state.checkpoint}.npz"
        if replica.is_too_large_to_copy:
            with ExitStack() as stack:
                arrays: Any = capture(replica, on_host)
                numpy.savez(stack.enter_context(file.writing()), **arrays)
                finish = stack.pop_all().close  # That flushes the file, or uploads it.
        else:
            finish = partial(_write_arrays, file, capture(replica))
        self._written = self.add(self._write, self._state, finish)
        return self._written

    def finish_model(self, model: SavedModel, finish: Callable[[], str]) -> None:
        """Complete a saved model and its digest, before any checkpoint that names it."""

        def run() -> None:
            self._digests[model["name"]] = model["digest"] = finish()

        self.add(run)

    def amend(self, state: TrainingState) -> None:
        """Add to the last checkpoint the scores and models that have come in since."""
        now = asdict(state)
        self._state = {**self._state, **{name: now[name] for name in _RESULTS}}
        self.add(self._write, self._state, None)

    def _write(self, state: dict[str, Any], finish_arrays: Callable[[], None] | None) -> None:
        if finish_arrays:
            finish_arrays()
        elif not (self._folder / f"{state['checkpoint']}.npz").exists():
            return  # Writing it has failed, and the loop is about to hear that.
        models = [state[role] for role in ("best", "last") if state[role]]
        for model in models:
            model["digest"] = model["digest"] or self._digests[model["name"]]
        if self._folder.is_local:
            for name in {model["name"] for model in models}:
                _flush(self._folder / name)
        (self._folder / f"{state['checkpoint']}.json").write_json(state)
        self._announce()


def _write_arrays(file: Location, arrays: dict[str, Any]) -> None:
    with file.writing() as stream:
        numpy.savez(stream, **arrays)


def _flush(model: Location) -> None:
    for name in model.files():
        with open((model / name).path, "r+b") as file:
            os.fsync(file.fileno())
