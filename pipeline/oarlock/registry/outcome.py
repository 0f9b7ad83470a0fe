"""How a run has ended, in a word and a sentence, and the papers that its model keeps."""

import json
import re
from typing import Any

from oarlock.registry import history
from oarlock.registry.folder import RunFolder
from oarlock.registry.history import Entry
from oarlock.storage.fingerprint import META, fingerprint, stamp

PROMOTED, UNCHANGED, REJECTED, TRAINED = "Promoted", "Unchanged", "Rejected", "Completed"
PROVENANCE_VERSION = 1


def package_name(job: str) -> str:
    return re.sub(r"[^a-z0-9]+", "_", job.lower()).strip("_") or "pipeline"


def stamp_best(folder: RunFolder, entry: Entry, job: str, metrics: dict[str, Any]) -> None:
    """A name or a version that the user's own code has set stays."""
    training, shown = folder.trainings[-1], folder.root / "model-best"
    assert training.state.best
    meta = json.loads((shown / META).read())
    own = meta.setdefault("oarlock", {})
    if meta.get("name") == package_name(own.get("job", "")):
        meta["name"] = package_name(job)
    if meta.get("version") == "0.0.0":
        meta["version"] = entry.version
    entry.version = meta["version"]
    shaped = dict(training.identity)
    data = {name: shaped.pop(name) for name in list(shaped) if name.startswith("the ")}
    code = data.pop("the code")
    own.update(
        version=PROVENANCE_VERSION,
        job=job,
        output=str(folder.root),
        date=entry.date,
        flow_run_id=entry.flow_run,
        scored_on=entry.scored_on,
        scores=entry.scores,
        intervals={name: metrics["intervals"][name] for name in entry.scores},
        fingerprints={
            "data": fingerprint(data),
            "config": fingerprint(shaped, training.limits),
            "code": code,
        },
    )
    for model in (folder.place_of(training) / training.state.best["name"], shown):
        stamp(model, meta)


def scores_in_words(entry: Entry) -> str:
    listed = ", ".join(f"{name} {value:.4f}" for name, value in entry.scores.items())
    return f"It scores {listed} on the {entry.scored_on} data." if listed else ""


def settle(folder: RunFolder, entry: Entry, verdict: dict[str, Any] | None, has_moved: bool) -> str:
    """Note a new verdict in the history, and return the run's outcome.

    `has_moved`: the gate has just promoted the model. A run that died then has not noted it.
    """
    if verdict is None:
        entry.message = entry.message or scores_in_words(entry)
        return TRAINED
    earlier = folder.verdicts_on(entry.digest)
    if history.ROLLED_BACK in earlier:
        entry.verdict = history.ROLLED_BACK
        return UNCHANGED
    if verdict["passed"] and history.PROMOTED in earlier and not has_moved:
        return UNCHANGED
    entry.message = _reason(verdict)
    if entry.verdict != history.PROMOTED:
        entry.verdict = history.PROMOTED if verdict["passed"] else history.REJECTED
    return PROMOTED if verdict["passed"] else REJECTED


def _reason(verdict: dict[str, Any]) -> str:
    failed = [check["text"] for check in verdict["checks"] if not check["passed"]]
    return " ".join([*failed[:1], verdict.get("summary", "")]).strip()


def message_of(outcome: str, entry: Entry, verdict: dict[str, Any] | None, is_held: bool) -> str:
    """`is_held`: a rollback has settled which model is current."""
    model, scores = f"Version {entry.version}", scores_in_words(entry)
    if is_held:
        return f"There is no new model, and the rollback stands. {model} is not promoted. {scores}"
    if verdict and not verdict["passed"]:
        again = "Nothing has changed. " * (outcome == UNCHANGED)
        return f"{again}The model was not promoted. {_reason(verdict)}"
    if outcome == UNCHANGED:
        still = "The current one stays" if verdict else f"{model} is still the best"
        return f"There is no new model. {still}. {scores}"
    return f"{model} is promoted. {entry.message}" if verdict else f"{model} is trained. {scores}"
