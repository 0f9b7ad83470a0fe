"""How a model in a run's folder was trained, read without the lease or spaCy."""

from dataclasses import dataclass
from typing import Any

from oarlock.storage import commits
from oarlock.storage.commits import RUN
from oarlock.storage.fingerprint import folder_fingerprint
from oarlock.storage.location import Location


@dataclass(frozen=True)
class History:
    evaluations: list[dict[str, Any]]
    step: int
    """Of the model."""
    shares: int
    seed: int


def history_of(model: Location) -> History | None:
    """None for a model that no training in its parent folder has made."""
    if commits.kind_of(model.parent) != RUN.kind:
        return None
    digest = folder_fingerprint(model)
    for training in (commits.latest(model.parent, RUN) or {})["trainings"]:
        state = training["state"]
        for saved in (state["best"], state["last"]):
            if saved and saved["digest"] == digest:
                return History(
                    state["evaluations"], saved["step"], training["shares"], training["seed"]
                )
    return None
