"""A rank that takes some steps, and reports everything that they did."""

from itertools import islice

from oarlock.accel.cpu.bag_of_words import BagOfWords
from oarlock.collective.connections import Connections, Membership, listen
from oarlock.model.device import Device
from oarlock.runtime.rank import Activity
from oarlock.trainer.setup import set_up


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


def limit_memory(updater, most_tokens):
    """Memory runs out only after the gradients have been added. Returns each update's tokens."""
    real, sizes = updater.update, []

    def update(examples, *rest):
        losses = real(examples, *rest)
        sizes.append(sum(map(len, examples)))
        if sizes[-1] > most_tokens:
            from cupy.cuda.memory import OutOfMemoryError

            raise OutOfMemoryError
        return losses

    updater.update = update
    return sizes


def whole(tensor, values):
    return tensor.widened(values) if isinstance(tensor, BagOfWords) else values.copy()


def main(parent):
    Device().activate("numpy")  # The stand-in for a GPU has no layers.
    device = Device.current()
    while True:
        work, rank, steps, how = parent.receive()
        server = listen("127.0.0.1")
        parent.send(server.getsockname())
        connections = Connections(server, Membership(rank, parent.receive(), 1, work.secret), 60)
        group = device.collective(connections)
        replica = set_up(work, group, Activity())
        for parser in replica.parsers.values():
            without_hidden_dropout(parser)
        sabotage(replica.gradients._reducer, how, group.size)
        sizes = limit_memory(replica.updater, 40 if how == "small memory" else 10**9)
        tensors = replica.tensors.items()
        bags = [name for name, tensor in tensors if tensor in replica.detached]
        history = [{"weights": {name: whole(t, t.weights) for name, t in tensors}, "bags": bags}]
        for step, (_, batch) in enumerate(islice(replica.batches, steps)):
            replica.backprop(batch, step, 0.0, lambda: None)
            replica.gradients.allreduce(set())
            summed = {n: whole(t, t.gradient()) for n, t in tensors if t.gradient() is not None}
            replica.optimize()
            weights = {name: whole(t, t.weights) for name, t in tensors}
            taken = {"batch": [s.index for s in batch], "summed": summed, "weights": weights}
            history.append({**taken, "updates": sizes[:]})
            sizes.clear()
        parent.send(history)
