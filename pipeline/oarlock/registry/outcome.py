"""How a run has ended, in a word and in a sentence."""

from typing import Any

from oarlock.registry.state import FolderState, HistoryEntry
from oarlock.results import name_of_score

PROMOTED, UNCHANGED, REJECTED, TRAINED = "Promoted", "Unchanged", "Rejected", "Completed"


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
    if verdict["passed"] and state.was("promoted", entry.digest) and not has_moved:
        return UNCHANGED
    entry.message = _reason(verdict)
    if entry.verdict != "promoted":
        entry.verdict = "promoted" if verdict["passed"] else "rejected"
    return PROMOTED if verdict["passed"] else REJECTED


def rollback_stands(state: FolderState, entry: HistoryEntry) -> bool:
    """Say whether a rollback is later than the gate's verdict on the model of this entry."""
    if not (state.assessment and state.assessment.gate):
        return False
    return entry.verdict == "rolled back" or state.assessment.before_rollback is not None


def message_of(outcome: str, state: FolderState, entry: HistoryEntry) -> str:
    """Return the outcome and its reason in words."""
    verdict = state.assessment.gate if state.assessment else None
    model, scores = f"Version {entry.version}", _scores_in_words(entry)
    if rollback_stands(state, entry):
        return f"There is no new model, and the rollback stands. {model} is not promoted. {scores}"
    if verdict and not verdict["passed"]:
        rejection = f"The model was not promoted. {_reason(verdict)}"
        return f"Nothing has changed. {rejection}" if outcome == UNCHANGED else rejection
    if outcome == UNCHANGED:
        still = "The current one stays" if verdict else f"{model} is still the best"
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
