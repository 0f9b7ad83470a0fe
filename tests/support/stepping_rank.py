"""A rank that takes some steps, and reports everything that they did."""

from itertools import islice

from oarlock.collective.mesh import Membership, Mesh, listen
from oarlock.collective.shared import SharedCollective
from oarlock.pipelines import blas
from oarlock.train.activity import Activity
from oarlock.train.plan import batches
from oarlock.train.setup import set_up


def without_hidden_dropout(parser):
    forward = parser.model._func

    def quiet(model, docs, is_train):
        step_model, backprop = forward(model, docs, is_train)
        step_model.attrs["dropout_rate"] = 0.0
        return step_model, backprop

    parser.model._func = quiet


def sabotage(reducer, how, ranks):
    real = reducer.allreduce
    if how == "average":
        reducer.allreduce = lambda: real() / ranks
    elif how == "remove":
        reducer.allreduce = lambda: next(iter(reducer.rows.values())).copy()


def main(parent):
    blas.use("numpy")
    while True:
        work, rank, steps, how = parent.receive()
        server = listen("127.0.0.1")
        parent.send(server.getsockname())
        group = SharedCollective(
            Mesh(server, Membership(rank, parent.receive(), 1, work.secret), 60)
        )
        setup = set_up(work, group, Activity())
        replica = setup.replica
        for parser in replica.parsers.values():
            without_hidden_dropout(parser)
        sabotage(replica.gradients._reducer, how, group.size)
        tensors = replica.tensors.items()
        plan = batches(
            lambda setup=setup: setup.examples.epoch(setup.replica.nlp, True),
            setup.settings["batcher"],
            0,
            work.seed,
        )
        history = [{"weights": {name: tensor.weights.copy() for name, tensor in tensors}}]
        for step, (_, batch) in enumerate(islice(plan, steps)):
            replica.backprop(batch, step, 0.0, lambda: None)
            replica.gradients.allreduce(set())
            summed = {n: t.gradient().copy() for n, t in tensors if t.gradient() is not None}
            replica.optimize()
            weights = {name: tensor.weights.copy() for name, tensor in tensors}
            history.append(
                {"batch": [s.index for s in batch], "summed": summed, "weights": weights}
            )
        parent.send(history)
