"""Training in the test's own process, and looking at what a training has left."""

import pickle
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

from oarlock.runtime import executors
from oarlock.runtime.cluster import Cluster
from oarlock.runtime.controller import Controller, Decision
from oarlock.runtime.partitions import measured
from oarlock.storage import commits
from oarlock.storage.commits import RUN
from oarlock.storage.location import Location
from oarlock.train import stage
from oarlock.train.rank import loop

FAULTS = Path(__file__).with_name("faults.py")


@contextmanager
def unsupervised():
    """The trainer is called directly and takes all the shares, and partitions run inline."""

    def run(work, folder, training):
        if not work.options.dry_run:
            folder.admit_group(training)
        state, shares = deepcopy(training.state), training.shares
        try:
            loop.train(replace(work, state=state, shares=shares, tag=training.tag))
        finally:
            folder.catch_up(training)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stage, "Driver", lambda _, *given: SimpleNamespace(run=partial(run, *given)))
        patch.setattr(Cluster, "start", lambda _: None)
        patch.setattr(Cluster, "is_running", False)
        patch.setattr(Controller, "decision", lambda *_: Decision(False, "a test said so"))
        patch.setattr(executors.WorkerProcess, "run", _inline)
        patch.setenv("OARLOCK_RANK", "0")
        yield


def _inline(_, task, partition, cancelled):
    return executors.Results([measured(pickle.loads(task), partition)])


def weights(model):
    return {file.parent.name: file.read_bytes() for file in Path(model).glob("*/model")}


def outcome(output):
    found = {name: weights(Path(output) / name) for name in ("model-best", "model-last")}
    assert all(found.values())
    return found


def state(output):
    return commits.latest(Location.of(output), RUN)["trainings"][-1]["state"]


def fault(kind, rank, step, marker):
    block = {"@callbacks": "fault", "kind": kind, "rank": rank, "step": step, "marker": str(marker)}
    return {"training.before_update": block}
