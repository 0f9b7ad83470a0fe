"""A job's `[checks]`: what in its data stops a run before it trains."""

from collections.abc import Iterator, Mapping

from oarlock import spec
from oarlock.corpus.manifest import Corpus
from oarlock.errors import InputError
from oarlock.preprocess.findings import listed
from oarlock.registry.changes import (
    FEWEST,
    Sets,
    file_changes,
    files_with,
    look_alike_of,
    records_files,
)
from oarlock.run.opening import Run
from oarlock.storage.fingerprint import META

MOST_FAULTS = 5


def check_data(run: Run, read: Mapping[str, Corpus], now: Sets) -> None:
    """Raise if the data fails a check. `read` has the corpus of each set's files."""
    checks = run.job.checks or (spec.Checks() if run.job.gate else None)
    if checks is None:
        return
    in_use = _labels_in_use(run)
    faults = [
        *_rejections(checks, read, run.last_sets, now),
        *_new_labels(checks, read, run.last_sets, now, in_use),
        *_lost_labels(checks, run, now, in_use),
    ]
    if faults:
        lines = ["The data fails its checks, so nothing is trained.", *faults[:MOST_FAULTS]]
        raise InputError("\n  ".join(lines))


def _labels_in_use(run: Run) -> set[str] | None:
    """Return the labels of the current model, or None if there is none."""
    if not run.folder.state.promotions.current:
        return None
    by_component = (run.folder.layout.current / META).read_json().get("labels", {})
    return {label for labels in by_component.values() for label in labels}


def _rejections(
    checks: spec.Checks, read: Mapping[str, Corpus], before: Sets, now: Sets
) -> Iterator[str]:
    if not records_files(before):
        return  # No file is known to be new.
    known = {digest for one in before.values() for _, digest in one["files"].values()}
    for role, corpus in read.items():
        for file, found in corpus.manifest.get("unusable", {}).items():
            _, digest = now[role]["files"].get(file, (None, None))
            if (
                digest
                and digest not in known
                and found["count"] > checks.max_rejected * found["records"]
            ):
                yield (
                    f"{found['count']:,} of the {found['records']:,} records of {file} are "
                    f"rejected, which is over {100 * checks.max_rejected:g}%. The first is "
                    f"{found['first']} Export the file again, or raise checks.max_rejected."
                )


def _new_labels(
    checks: spec.Checks,
    read: Mapping[str, Corpus],
    before: Sets,
    now: Sets,
    in_use: set[str] | None,
) -> Iterator[str]:
    if checks.new_labels == "warn" or not before:
        return
    known = {label for one in before.values() for label in one["labels"]} | (in_use or set())
    for role, corpus in read.items():
        new = {
            label: look_alike_of(label, sorted(known))
            for label in now[role]["labels"].keys() - known
        }
        failing = [label for label, old in new.items() if old or checks.new_labels == "fail"]
        for label, files in files_with(sorted(failing)[:FEWEST], corpus).items():
            said = f"The label {label} is new, in {listed(files, 3)}."
            if old := new[label]:
                said += f" It looks like {old}. If it is, fix the file, or rename {label}={old}."
            yield f'{said} If it is meant, run once with checks.new_labels = "warn".'


def _lost_labels(
    checks: spec.Checks, run: Run, now: Sets, in_use: set[str] | None
) -> Iterator[str]:
    """A label that only a rejected model has had is no loss, and neither is one that is edited."""
    before = run.last_sets.get("train", {}).get("labels", {})
    lost = before.keys() - now["train"]["labels"].keys() - run.reading.edits.labels
    if in_use is not None:
        lost &= in_use
    if lost and checks.lost_labels == "fail":
        labels = listed([f"{label} (was {before[label]:,})" for label in sorted(lost)])
        roles = "train", "corrections"
        files = [line for role in roles for line in file_changes(role, run.last_sets, now)]
        yield (
            f"Labels are gone from the train data: {labels}. {''.join(f'{one}. ' for one in files)}"
            'Restore them, or if that is meant, run once with checks.lost_labels = "warn".'
        )
