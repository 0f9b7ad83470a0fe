"""What a folder remembers of its trainings: `oarlock history`, and a model's learning curve."""

from dataclasses import asdict, dataclass
from typing import Any

from oarlock import log, spec
from oarlock.errors import InputError
from oarlock.model.code import Code
from oarlock.registry.failures import failures_in
from oarlock.registry.layout import CODE, MODULES, TRAININGS, FolderLayout
from oarlock.registry.migration import read_state, require_state
from oarlock.registry.state import FolderState, HistoryEntry
from oarlock.results import HistoryResult
from oarlock.storage import commits
from oarlock.storage.fingerprint import folder_fingerprint
from oarlock.storage.location import Location


def history(options: spec.History) -> HistoryResult:
    """List a folder's trainings. This takes no lease, so it can be asked while a run goes on."""
    layout = FolderLayout(Location.of(options.folder))
    return HistoryResult([row for _, row in rows_of(layout, require_state(layout))])


def rows_of(layout: FolderLayout, state: FolderState) -> list[tuple[HistoryEntry, dict[str, Any]]]:
    """Return an entry and its row for each training and each failed run, the oldest first."""
    entries = list(state.history)
    for failure in reversed(failures_in(layout)):
        failed = HistoryEntry(None, None, failure.date, verdict="failed", message=failure.reason)
        entries.insert(failure.after, failed)
    current, kept = state.current_entry, set((layout.root / TRAININGS).names())
    rows = []
    for entry in entries:
        row = asdict(entry)
        del row["is_new_reference"]
        row["current"] = entry is current and entry.verdict == "promoted"
        row["kept"] = entry.training in kept
        decisions = (one for one in state.decisions if one.version == entry.version)
        row["decisions"] = [{**asdict(one), "message": str(one)} for one in decisions]
        rows.append((entry, row))
    return rows


def is_kept(entry: HistoryEntry, layout: FolderLayout, state: FolderState) -> bool:
    """Say whether the folder still has an entry's model."""
    if any(model.digest == entry.digest for model in state.promotions.models):
        return True
    training = state.training_with(entry.digest)
    return bool(training and (layout.training(training.name) / training.best["name"]).exists())


def model_in_use(layout: FolderLayout) -> tuple[Location, HistoryEntry]:
    """Return the current model, or else the best one, and its entry.

    Its code and its scores lie beside it.
    """
    state = require_state(layout)
    if (current := state.promotions.current) and state.current_entry:
        return layout.promoted_model(current.name), state.current_entry
    training = state.training
    if not (training and training.state.finished):
        raise InputError(f"The training in {layout.root} is not finished. Its command resumes it.")
    log.info(f"No model has been promoted in {layout.root}, so the best one is taken.")
    entry = state.entry_for(training.best["digest"])
    assert entry
    return layout.training(training.name) / training.best["name"], entry


def code_beside(model: Location) -> Code:
    """Return the user's code that a training's model or a promoted one needs."""
    return Code.stored(model.parent / CODE, model.parent / MODULES)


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
