"""A folder's models over time: `oarlock history` and `oarlock rollback`."""

from dataclasses import asdict

from oarlock import log, spec
from oarlock.errors import InputError
from oarlock.registry.history import PROMOTED, ROLLED_BACK, committed, entries_of
from oarlock.results import HistoryResult
from oarlock.storage.location import Location


def history(options: spec.History) -> HistoryResult:
    """It takes no lease, so it can be asked while a run goes on."""
    stored = committed(root := Location.of(options.folder))
    current = stored.get("promoted", {}).get("current", {}).get("digest")
    kept, rows = set((root / "trainings").names()), []
    for entry in entries_of(root, stored):
        is_current = entry.verdict == PROMOTED and entry.digest == current
        rows.append({**asdict(entry), "current": is_current, "kept": entry.training in kept})
    return HistoryResult(rows)


def rollback(options: spec.Rollback) -> HistoryResult:
    from oarlock.registry.folder import RunFolder

    committed(root := Location.of(options.folder))
    with RunFolder.open(root) as folder:
        before = folder.promoted
        if "previous" not in before:
            raise InputError(
                f"{root} has no previous model to go back to. It gets one when a job with a gate "
                "has promoted two."
            )
        current, previous = before["current"], before["previous"]
        own, older = (
            [e for e in folder.history if e.digest == m["digest"]] for m in (current, previous)
        )
        if ROLLED_BACK in folder.verdicts_on(previous["digest"]):
            raise InputError(
                f"{root} has been rolled back already, and keeps no older model. The one that was "
                f"taken back is {root / 'model-previous'}."
            )
        for entry in own:
            entry.verdict = ROLLED_BACK
        # The last run's scores and verdict were reached beside these.
        folder.outcome = {**folder.outcome, "before_rollback": before}
        reference = previous if before["reference"] == current else before["reference"]
        folder.promote({"current": previous, "previous": current, "reference": reference})
        log.info(
            f"{root / 'model-current'} is version {older[-1].version} again. "
            f"Version {own[-1].version} is rolled back, and no run will promote it."
        )
    return history(options)
