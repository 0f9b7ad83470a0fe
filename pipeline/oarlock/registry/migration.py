"""Reading a folder's state, and the one migration that brings an older folder up to date.

Folders of the first release have no history, and keep their reports only at the top. Trainings
of 0.1.0 were on splits that left copies and near duplicates where they fell.
"""

from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from oarlock.errors import InputError
from oarlock.evaluate.evaluation import headlines
from oarlock.registry.layout import CONFIG, METRICS, FolderLayout
from oarlock.registry.state import (
    Assessment,
    FolderState,
    HistoryEntry,
    SavedModel,
    Training,
    differences,
)
from oarlock.storage import commits
from oarlock.storage.fingerprint import fingerprint
from oarlock.storage.location import Location

if TYPE_CHECKING:
    from oarlock.corpus.manifest import Corpus
    from oarlock.runtime.cluster import Cluster


def read_state(layout: FolderLayout) -> FolderState | None:
    """Return the folder's committed state, or None if it has none. This takes no lease."""
    stored = commits.latest(layout.root, commits.RUN)
    return None if stored is None else state_of(layout, stored)


def require_state(layout: FolderLayout) -> FolderState:
    """Return the state of a folder that a user has named as the output of a run."""
    if (state := read_state(layout)) is None:
        raise InputError(
            f"{layout.root} holds no training. Give the output folder of `oarlock run`."
        )
    return state


def state_of(layout: FolderLayout, stored: dict[str, Any]) -> FolderState:
    """Return the state that a commit of any release stands for."""
    state = FolderState.of({"history": [], **stored})
    if is_outdated(stored):
        _recover_history(layout, state)
    last = state.assessment
    if last and last.report_inputs and not (last.gate_inputs or last.read_from):
        state.assessment = replace(last, read_from=_inputs_of_corpora(layout))
    return state


def was_assessed_by_first_release(
    last: Assessment, best: SavedModel, corpora: list[dict[str, Any]], *settings: Any
) -> bool:
    """Say whether the first release has assessed this model, on these documents and settings.

    Its one fingerprint covers how the files were read too, which has changed since. `corpora` are
    manifests.
    """
    if last.gate_inputs:
        return False
    files = [
        (one["fingerprint"], last.read_from.get(one["fingerprint"], one["inputs"]))
        for one in corpora
    ]
    return last.report_inputs == fingerprint(best, files, *settings, "0.1.0")


def _inputs_of_corpora(layout: FolderLayout) -> dict[str, str]:
    places = map(layout.corpus, ("all", "train", "dev", "test"))
    manifests = filter(None, (commits.latest(place, commits.CORPUS) for place in places))
    return {manifest["fingerprint"]: manifest["inputs"] for manifest in manifests}


def is_outdated(stored: dict[str, Any] | None) -> bool:
    """Say whether a commit is the first release's. Its reports have yet to be filed."""
    return stored is not None and "history" not in stored


def metrics_beside(layout: FolderLayout, place: Location) -> Location:
    """Return the scores of the scored model in `place`, even in a folder that is outdated."""
    return place / METRICS if (place / METRICS).exists() else layout.metrics


def earlier_split(
    layout: FolderLayout,
    state: FolderState,
    read: dict[str, "Corpus"],
    now: dict[str, "Corpus"],
    cluster: "Cluster",
) -> dict[str, "Corpus"] | None:
    """Return the data as 0.1.0 has split it, if the current training may be on that split.

    It serves only to go on with that training, which unchanged files must not repeat.
    """
    from oarlock.preprocess.derived import derive, fingerprint_of
    from oarlock.preprocess.splits import Part, Side

    training = state.training
    if training is None or training.keeps_sets_apart:
        return None
    has_passed = training.state.best and state.was("promoted", training.best["digest"])
    if "test" in now and layout.is_held_out_for_gate(now["test"].root) and not has_passed:
        return None  # The gate would score it on the dev set that has chosen it.
    whole, parts = read["train"], {}
    if "dev" not in read:
        has_excerpts = bool(whole.manifest.get("pieces"))
        parts = {"train": Part(Side(None, 1, has_excerpts)), "dev": Part(Side(0, 1, has_excerpts))}
    before = {role: corpus.fingerprint for role, corpus in read.items()}
    before |= {role: fingerprint_of(whole, part) for role, part in parts.items()}
    if before == {role: corpus.fingerprint for role, corpus in now.items()}:
        return None
    name = "Splitting the data as before"
    return read | {
        role: derive(whole, part, layout.corpus(f"{role}-before"), cluster, name)
        for role, part in parts.items()
    }


def _recover_history(layout: FolderLayout, state: FolderState) -> None:
    finished = [one for one in state.trainings if one.state.finished and one.state.best]
    known = {training.best["digest"] for training in finished}
    for model in state.promotions.models:
        if model.digest not in known:
            known.add(model.digest)
            entry = state.add_entry(None, [])
            entry.digest = model.digest
            entry.date = _date_of(layout.promoted_model(model.name) / CONFIG)
    before: Training | None = None
    for training in sorted(state.trainings, key=lambda training: int(training.name)):
        changes = differences(before.identity, training.identity) if before else []
        entry = state.add_entry(training.name, changes)
        entry.date = _date_of(layout.training(training.name) / CONFIG)
        if training in finished:
            entry.verdict = "trained"
            entry.digest, entry.dev_score = training.best["digest"], training.best["score"]
        # The scores at the top are those of the finished training that was used last.
        if state.assessment and [training] == finished[-1:]:
            _recover_scores(layout, entry, state.assessment.gate)
        before = training
    for model in state.promotions.models:
        for entry in state.entries_with(model.digest):
            entry.verdict = "promoted"


def _recover_scores(layout: FolderLayout, entry: HistoryEntry, gate: dict[str, Any] | None) -> None:
    with suppress(FileNotFoundError, ValueError):
        entry.scores = headlines(layout.metrics.read_json())
        entry.scored_on = "test" if layout.corpus("test").exists() else "dev"
    checks = gate["checks"] if gate else []
    if failed := [check["text"] for check in checks if not check["passed"]]:
        entry.verdict, entry.message = "rejected", failed[0]


def _date_of(file: Location) -> str | None:
    with suppress(OSError, NotImplementedError):
        return file.ask(lambda system, path: system.modified(path)).isoformat(timespec="seconds")
    return None
