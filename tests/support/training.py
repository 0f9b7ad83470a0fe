"""Looking at what a training has left."""

from pathlib import Path

from oarlock.storage import commits
from oarlock.storage.commits import RUN
from oarlock.storage.location import Location

FAULTS = Path(__file__).with_name("faults.py")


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
