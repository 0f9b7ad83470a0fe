"""A rank that takes some steps, and reports everything that they did."""

import pickle
from itertools import islice
from pkgutil import resolve_name

import pytest

from oarlock.accel.shared.bag_of_words import BagOfWords
from oarlock.collective.connections import Connections, Membership, listen
from oarlock.model.device import Device, host_copy
from oarlock.runtime.rank import Activity
from oarlock.train.rank.setup import set_up
from support import moves


def without_hidden_dropout(parser):
    forward = parser.model._func

    def quiet(model, docs, is_train):
        step_model, backprop = forward(model, docs, is_train)
        step_model.attrs["dropout_rate"] = 0.0
        return step_model, backprop

    parser.model._func = quiet


def sabotage(reducer, how, ranks):
    real = getattr(reducer, "drain", None)
    if how == "average":
        reducer.drain = lambda add_up: real(add_up) / ranks
    elif how == "remove":
        reducer.drain = lambda add_up: (next(iter(reducer.rows.values())).copy(), real(add_up))[0]


def watch_updates(replica, most_tokens):
    """Memory runs out only after the gradients have been added.

    Returns a list of each update's tokens, and one of the running update's stubs.
    """
    real, sizes, running = replica.update, [], []

    def update(part, *rest):
        running[:] = part.items
        losses = real(part, *rest)
        sizes.append(part.tokens)
        if sizes[-1] > most_tokens:
            from cupy.cuda.memory import OutOfMemoryError

            raise OutOfMemoryError
        return losses

    replica.update = update
    return sizes, running


def nothing(*_):
    """For a rank to patch a function with. Pickle carries it by name."""


def broken(*_, **__):
    raise RuntimeError("an illegal memory access was encountered")


def as_it_is(_, value):
    return value


def whole(tensor, values):
    return tensor.widened(values) if isinstance(tensor, BagOfWords) else host_copy(values)


def joined(parent, work, rank):
    server = listen("127.0.0.1")
    parent.send(server.getsockname())
    return Connections(server, Membership(rank, parent.receive(), 1, work.secret), 60)


def main(parent):
    (device := Device.current()).activate("numpy")
    while True:
        work, rank, steps, how = parent.receive()
        with pytest.MonkeyPatch.context() as patch:
            for name, value in how.get("patches", {}).get(rank, {}).items():
                owner, _, attribute = name.rpartition(".")
                patch.setattr(resolve_name(owner), attribute, value)
            group = device.collective(joined(parent, work, rank))
            patch.setattr("oarlock.log.warning", (warnings := []).append)
            history = take_steps(set_up(work, group, Activity()), steps, group, how)
        history[0].update(warnings=warnings, collective=group.name)
        parent.send(history)


def take_steps(replica, steps, group, how):
    scores = {}
    sizes, running = watch_updates(replica, how.get("memory", 10**9))
    for parser in replica.parsers.values():
        without_hidden_dropout(parser)
        moves.record(parser, scores, running)
    reducer, tensors = replica.gradients._reducer, replica.tensors.items()
    sabotage(reducer, how.get("sabotage"), group.size)
    bags = [name for name, tensor in tensors if tensor in replica.detached]
    weights = {name: whole(tensor, tensor.weights) for name, tensor in tensors}
    history = [{"weights": weights, "bags": bags, "accelerated": replica.predictor.accelerated}]
    for step, (_, batch) in enumerate(islice(replica.batches, steps)):
        replica.backprop(batch, step, 0.0, lambda: None)
        taken = {"batch": [s.index for s in batch], "begun": getattr(reducer, "begun", 0)}
        taken["scores"] = {}
        for data in group.allgather(pickle.dumps(scores)):
            taken["scores"].update(pickle.loads(data))
        scores.clear()
        replica.gradients.allreduce(set())
        summed = {n: whole(t, t.gradient()) for n, t in tensors if t.gradient() is not None}
        replica.optimize()
        weights = {name: whole(t, t.weights) for name, t in tensors}
        history.append({**taken, "summed": summed, "weights": weights, "updates": sizes[:]})
        sizes.clear()
    return history
