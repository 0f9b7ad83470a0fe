"""A replica's whole state as arrays, from which any rank can go on."""

from typing import Any

import numpy

from oarlock import internals
from oarlock.errors import InputError, OarlockError
from oarlock.storage.location import Location
from oarlock.train.arrays import beside, host_copy
from oarlock.train.parsers import unseen_classes
from oarlock.train.replica import Replica
from oarlock.train.tensors import scalers_of

_MOMENTS = ("mom1", "mom2", "averages")


def capture(replica: Replica) -> dict[str, numpy.ndarray]:
    """Copies, so that training can go on while they are written."""
    arrays = {}
    for name, tensor in replica.tensors.items():
        arrays[f"weights/{name}"] = host_copy(tensor.weights)
        for moment in _MOMENTS:
            if (
                values := (getattr(replica.optimizer, moment, None) or {}).get(tensor.key)
            ) is not None:
                arrays[f"{moment}/{name}"] = host_copy(values)
    counts = getattr(replica.optimizer, "nr_update", {})
    arrays["updates"] = numpy.array(
        [counts.get(t.key, 0) for t in replica.tensors.values()], "int64"
    )
    arrays["live"] = numpy.array(sorted(replica.gradients.live), "int64")
    for name, parser in replica.parsers.items():
        arrays[f"unseen/{name}"] = numpy.array(sorted(unseen_classes(parser)), "int64")
    for number, scaler in enumerate(scalers_of(replica.tensors)):
        arrays[f"scaler/{number}"] = numpy.array(internals.scaler_state(scaler))
    return arrays


def restore(replica: Replica, file: Location, to_train: bool = True) -> None:
    """Unless it is `to_train`, only what prediction depends on."""
    try:
        with file.open() as stream, numpy.load(stream, allow_pickle=False) as saved:
            _restore_model(replica, saved, _MOMENTS if to_train else ("averages",))
            if to_train:
                _restore_counts(replica, saved)
    except OarlockError:
        raise
    except Exception as error:
        raise InputError(
            f"{file} is damaged, or was made for another model ({error!r}). Use --restart."
        ) from None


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
