"""The record of a folder's trainings, which outlives their files."""

from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from oarlock.errors import InputError
from oarlock.evaluate.evaluation import HEADLINES
from oarlock.storage import commits
from oarlock.storage.location import Location

PAPERS = METRICS, REPORT = "metrics.json", "report.html"
UNFINISHED, TRAINED, PROMOTED, REJECTED = "unfinished", "trained", "promoted", "rejected"
ROLLED_BACK = "rolled back"


@dataclass
class Entry:
    training: str | None
    """Its folder's name. A finished training that is given more steps gets another entry."""
    version: str
    date: str | None
    changes: list[str] = field(default_factory=list)
    verdict: str = UNFINISHED
    message: str = ""
    scores: dict[str, float] = field(default_factory=dict)
    scored_on: str | None = None
    dev_score: float | None = None
    digest: str | None = None
    """Of its best model, once it is finished."""
    flow_run: str | None = None


def next_entry(entries: list[Entry], training: str | None, changes: list[str]) -> Entry:
    now = datetime.now(UTC).isoformat(timespec="seconds")
    return Entry(training, f"{len(entries) + 1}.0.0", now, changes)


def headlines(metrics: dict[str, Any]) -> dict[str, float]:
    return {name: metrics[name] for name in HEADLINES if name in metrics.get("intervals", ())}


def differences(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    return [name for name in {**now, **before} if before.get(name) != now.get(name)]


def committed(root: Location) -> dict[str, Any]:
    if (stored := commits.latest(root, commits.RUN)) is None:
        raise InputError(f"{root} holds no training. Give the output folder of `oarlock run`.")
    return stored


def entries_of(root: Location, stored: dict[str, Any]) -> list[Entry]:
    if "history" in stored:
        return [Entry(**entry) for entry in stored["history"]]
    return _recovered(root, stored)


def _recovered(root: Location, stored: dict[str, Any]) -> list[Entry]:
    """The first release kept no history. The scores at the top are the last finished training's."""
    trainings, promoted = stored.get("trainings", []), stored.get("promoted", {})
    bests = {t["name"]: t["state"]["best"] for t in trainings if t["state"]["finished"]}
    entries: list[Entry] = []
    unknown = {best["digest"] for best in bests.values() if best}
    for role in ("reference", "previous", "current"):
        if (model := promoted.get(role)) and model["digest"] not in unknown:
            unknown.add(model["digest"])
            entries.append(entry := next_entry(entries, None, []))
            entry.digest = model["digest"]
            entry.date = _date(root / "promoted" / model["name"] / "model" / "config.cfg")
    before: dict[str, Any] = {}
    for training in sorted(trainings, key=lambda training: int(training["name"])):
        changes = differences(before, training["identity"]) if before else []
        entries.append(entry := next_entry(entries, training["name"], changes))
        entry.date, before = (
            _date(root / "trainings" / training["name"] / "config.cfg"),
            training["identity"],
        )
        if best := bests.get(training["name"]):
            entry.verdict, entry.digest, entry.dev_score = TRAINED, best["digest"], best["score"]
        if stored.get("outcome") and [training["name"]] == list(bests)[-1:]:
            with suppress(FileNotFoundError, ValueError):
                entry.scores = headlines((root / METRICS).read_json())
                entry.scored_on = "test" if (root / "corpus" / "test").exists() else "dev"
            checks = (stored["outcome"].get("gate") or {}).get("checks", ())
            if failed := [check["text"] for check in checks if not check["passed"]]:
                entry.verdict, entry.message = REJECTED, failed[0]
    for entry in entries:
        if entry.digest in {model["digest"] for model in promoted.values()}:
            entry.verdict = PROMOTED
    return entries


def _date(file: Location) -> str | None:
    with suppress(OSError, NotImplementedError):
        return file.ask(lambda system, path: system.modified(path)).isoformat(timespec="seconds")
    return None
