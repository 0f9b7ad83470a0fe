"""What a folder remembers of its trainings: `oarlock history`, and a model's learning curve."""

from dataclasses import asdict, dataclass
from typing import Any

from oarlock import spec
from oarlock.registry.layout import TRAININGS, FolderLayout
from oarlock.registry.migration import read_state, require_state
from oarlock.results import HistoryResult
from oarlock.storage import commits
from oarlock.storage.fingerprint import folder_fingerprint
from oarlock.storage.location import Location


def history(options: spec.History) -> HistoryResult:
    """List a folder's trainings. This takes no lease, so it can be asked while a run goes on."""
    layout = FolderLayout(Location.of(options.folder))
    state = require_state(layout)
    current, kept = state.promotions.current, set((layout.root / TRAININGS).names())
    rows = []
    for entry in state.history:
        is_current = bool(
            current and entry.verdict == "promoted" and entry.digest == current.digest
        )
        rows.append({**asdict(entry), "current": is_current, "kept": entry.training in kept})
    return HistoryResult(rows)


@dataclass(frozen=True)
class LearningCurve:
    """The dev scores of the training that has made a model."""

    evaluations: list[dict[str, Any]]
    step: int
    """The step at which the model was saved."""
    shares: int
    seed: int


def curve_of(model: Location) -> LearningCurve | None:
    """Return a model's curve, or None if no training in its parent folder has made it."""
    if commits.kind_of(model.parent) != commits.RUN.kind:
        return None
    state, digest = read_state(FolderLayout(model.parent)), folder_fingerprint(model)
    for training in state.trainings if state else ():
        for saved in (training.state.best, training.state.last):
            if saved and saved["digest"] == digest:
                evaluations = training.state.evaluations
                return LearningCurve(evaluations, saved["step"], training.shares, training.seed)
    return None
