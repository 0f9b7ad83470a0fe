"""A person's choice of the current model: `oarlock promote` and `oarlock rollback`."""

import getpass
from dataclasses import replace

from oarlock import log, spec
from oarlock.errors import InputError
from oarlock.registry.folder import OutputFolder
from oarlock.registry.history import history, is_kept
from oarlock.registry.layout import REPORTS, FolderLayout
from oarlock.registry.migration import require_state
from oarlock.registry.promotion import promoted_copy
from oarlock.registry.state import (
    Decision,
    FolderState,
    HistoryEntry,
    PromotedModel,
    Promotions,
    now,
)
from oarlock.registry.tracking import track
from oarlock.results import DecisionResult
from oarlock.storage.location import Location


def rollback(options: spec.Rollback, by: str | None = None) -> DecisionResult:
    """Make the previous model the current one again. It is `by` this user, unless one is named."""
    layout = FolderLayout(Location.of(options.folder))
    require_state(layout)
    with OutputFolder.open(layout) as folder:
        state, before = folder.state, folder.state.promotions
        current, previous = before.current, before.previous
        if current is None or previous is None:
            raise InputError(
                f"{layout.root} has no previous model to go back to. It gets one when a job with "
                "a gate has promoted two. `oarlock promote` takes any version that is kept."
            )
        if state.was("rolled back", previous.digest) and folder.has_finished_promotion:
            return _result(folder, "An earlier rollback was cut off, and is now finished.", True)
        if state.was("rolled back", previous.digest):
            raise InputError(
                f"{layout.root} has been rolled back already. The model that was taken back is "
                f"{layout.previous}. `oarlock promote` makes that current again, or any version "
                "that is kept."
            )
        reference = previous if before.reference == current else before.reference
        after = Promotions(current=previous, previous=current, reference=reference)
        taken_back = state.current_entry
        assert taken_back
        _carry_out(folder, after, _decision("rolled back", taken_back, by), takes_back=True)
        said = (
            f"{layout.current} is version {state.current_version} again. "
            f"Version {taken_back.version} is rolled back, and no run will promote it."
        )
        return _result(folder, said, True)


def promote(options: spec.Promote, by: str | None = None) -> DecisionResult:
    """Make a version the current one. It is `by` this user, unless one is named."""
    layout = FolderLayout(Location.of(options.folder))
    _entry_of(options.version, layout, require_state(layout))
    with OutputFolder.open(layout) as folder:
        state, before = folder.state, folder.state.promotions
        entry = _entry_of(options.version, layout, state)
        if before.current and before.current.digest == entry.digest:
            said = f"Version {entry.version} is the current one already."
            return _result(folder, said, folder.has_finished_promotion)
        model = _model_of(entry, folder)
        # Later models are held to one that is chosen against the gate, and not to a better one.
        keeps_reference = entry.verdict == "waiting" and not entry.is_new_reference
        after = Promotions(model, before.current, before.reference if keeps_reference else model)
        undone = state.assessment and state.assessment.before_decision
        if undone and (undone.current, undone.previous) == (after.current, after.previous):
            after = undone
        replaced = state.current_entry
        takes_back = bool(replaced and state.history.index(replaced) > state.history.index(entry))
        _carry_out(folder, after, _decision("promoted", entry, by), takes_back)
        said = f"{layout.current} is version {state.current_version}."
        if replaced and takes_back:
            said += f" Version {replaced.version} is rolled back, and no run will promote it."
        return _result(folder, said, True)


def _entry_of(version: str, layout: FolderLayout, state: FolderState) -> HistoryEntry:
    """Return the entry of a version that can be promoted. 3 and v3 stand for 3.0.0."""
    number = version.strip().lower().removeprefix("v")
    spellings = version, number, f"{number}.0", f"{number}.0.0"
    named = [entry for entry in state.history if entry.version in spellings]
    kept = [entry for entry in state.history if entry.digest and is_kept(entry, layout, state)]
    if found := [entry for entry in named if entry in kept]:
        return found[-1]
    cause = f"{layout.root} has no version {version}."
    if named and named[-1].digest:
        cause = f"The files of version {version} have been deleted. `keep` says how many stay."
    elif named:
        cause = f"The training of version {version} is not finished."
    versions = ", ".join(dict.fromkeys(str(entry.version) for entry in kept))
    raise InputError(f"{cause} {f'Choose from {versions}.' if kept else 'Run its job first.'}")


def _model_of(entry: HistoryEntry, folder: OutputFolder) -> PromotedModel:
    """Return an entry's promoted copy, which is made of its training if it has none."""
    for model in folder.state.promotions.models:
        if model.digest == entry.digest:
            return model
    training = folder.state.training_with(entry.digest)
    assert training
    model = promoted_copy(folder, training)
    for name in REPORTS:
        if (report := folder.place_of(training) / name).exists():
            (folder.layout.promotion(model.name) / name).write(report.read())
    return model


def _decision(action: str, entry: HistoryEntry, by: str | None) -> Decision:
    try:
        user = by or getpass.getuser()
    except (KeyError, OSError):  # A container may run under an id that has no name.
        user = "an unnamed user"
    return Decision(action, str(entry.version), user, now())


def _carry_out(
    folder: OutputFolder, after: Promotions, decision: Decision, takes_back: bool
) -> None:
    """Record a decision and its promotions in one commit, once the models are ready to be shown."""
    state, before = folder.state, folder.state.promotions
    assert after.current
    folder.stage(after)
    for entry in state.entries_with(before.current.digest) if before.current and takes_back else ():
        entry.verdict = "rolled back"
    for entry in state.entries_with(after.current.digest):
        entry.verdict = "promoted"
    state.decisions.append(decision)
    if last := state.assessment:
        judged = last.before_decision or before
        state.assessment = replace(last, before_decision=None if judged == after else judged)
    folder.promote(after)


def _result(folder: OutputFolder, said: str, has_changed: bool) -> DecisionResult:
    log.info(said)
    state, root = folder.state, folder.layout.root
    track(folder.layout)
    decision = state.decisions[-1] if has_changed and state.decisions else None
    return DecisionResult(
        history(spec.History(root.url)).trainings,
        output=str(root),
        job=state.job or root.name,
        current=str(state.current_version),
        action=decision.action if decision else None,
        version=decision.version if decision else None,
        by=decision.by if decision else None,
        message=f"{decision} {said}" if decision else said,
    )
