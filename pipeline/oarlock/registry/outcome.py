"""How a run has ended, in a word and in a sentence."""

import shlex
from typing import Any

from oarlock.registry.state import FolderState, HistoryEntry, Standing
from oarlock.results import name_of_score

PROMOTED, UNCHANGED, REJECTED, TRAINED = "Promoted", "Unchanged", "Rejected", "Completed"
WAITING = "Waiting"
_STANDINGS: dict[str, Standing] = {PROMOTED: "promoted", REJECTED: "rejected", WAITING: "waiting"}


def settle(
    state: FolderState, entry: HistoryEntry, verdict: dict[str, Any] | None, has_moved: bool
) -> str:
    """Note a new verdict in the history, and return the run's outcome.

    `has_moved` says that the gate promotes the model now.
    """
    if verdict is None:
        entry.message = entry.message or _scores_in_words(entry)
        return TRAINED
    if state.was("rolled back", entry.digest):
        entry.verdict = "rolled back"
        return UNCHANGED
    if verdict["passed"] and not (has_moved or verdict.get("waits")):
        return UNCHANGED
    entry.message = _reason(verdict)
    word = REJECTED
    if verdict["passed"]:
        word = PROMOTED if has_moved else WAITING
    if entry.verdict != "promoted":
        entry.verdict = _STANDINGS[word]
    return word


def decision_stands(state: FolderState, entry: HistoryEntry) -> bool:
    """Say whether someone's decision is later than the gate's verdict on this entry's model."""
    if not (state.assessment and state.assessment.gate):
        return False
    return entry.verdict == "rolled back" or state.assessment.before_decision is not None


def message_of(outcome: str, state: FolderState, entry: HistoryEntry, folder: str) -> str:
    """Return the outcome and its reason in words."""
    verdict = state.assessment.gate if state.assessment else None
    model, scores = f"Version {entry.version}", _scores_in_words(entry)
    in_use = f"Version {state.current_version} is current."
    if decision_stands(state, entry):
        why = f"{in_use} {state.decisions[-1]}" if state.decisions else in_use
        if state.current_entry and state.current_entry.digest == entry.digest:
            return f"There is no new model. {why} {scores}"
        is_promotion = state.decisions and state.decisions[-1].action == "promoted"
        stands = "promotion" if is_promotion else "rollback"
        return f"There is no new model, and the {stands} stands. {why} {model} is not. {scores}"
    if verdict and verdict.get("waits"):
        command = f"oarlock promote {shlex.quote(folder)} {entry.version}"
        waits = f"{model} has passed its gate, and waits for `{command}`."
        if outcome == UNCHANGED:
            return f"Nothing has changed. {waits}"
        return f"{waits} {entry.message}"
    if verdict and not verdict["passed"]:
        rejection = f"The model was not promoted. {_reason(verdict)}"
        return f"Nothing has changed. {rejection}" if outcome == UNCHANGED else rejection
    if outcome == UNCHANGED:
        stays = f"The current one stays, version {state.current_version}"
        still = stays if verdict else f"{model} is still the best"
        return f"There is no new model. {still}. {scores}"
    return f"{model} is promoted. {entry.message}" if verdict else f"{model} is trained. {scores}"


def _scores_in_words(entry: HistoryEntry) -> str:
    if not entry.scores:
        return ""
    listed = ", ".join(
        f"{name_of_score(name, entry.cats_measure)} {value:.4f}"
        for name, value in entry.scores.items()
    )
    said = f"It scores {listed} on the {entry.scored_on} data."
    if any(entry.scores.values()):
        return said
    return f"{said} It has learnt nothing usable: check the labels, and train for more steps."


def _reason(verdict: dict[str, Any]) -> str:
    failed = [check["text"] for check in verdict["checks"] if not check["passed"]]
    return " ".join([*failed[:1], verdict.get("summary", "")]).strip()
