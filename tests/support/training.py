"""Training in the test's own process, and looking at what a training has left."""

from contextlib import contextmanager
from pathlib import Path

import pytest

from oarlock.runtime.cluster import in_one_process
from oarlock.storage import commits
from oarlock.storage.commits import RUN
from oarlock.storage.location import Location

FAULTS = Path(__file__).with_name("faults.py")


@contextmanager
def unsupervised():
    """Everything runs in this process, which the injected faults take for rank 0."""
    with pytest.MonkeyPatch.context() as patch, in_one_process():
        patch.setenv("OARLOCK_RANK", "0")
        yield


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
