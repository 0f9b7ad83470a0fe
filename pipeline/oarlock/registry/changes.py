"""How a run's data differs from that of the folder's last training."""

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from difflib import SequenceMatcher
from typing import Any

from oarlock import log
from oarlock.corpus.manifest import Corpus, is_corpus
from oarlock.corpus.marks import MARK_COLUMNS, marks_of
from oarlock.formats.sources import find_sources
from oarlock.preprocess.findings import listed, main_labels
from oarlock.registry.layout import INPUTS, FolderLayout
from oarlock.registry.state import Training
from oarlock.storage.fingerprint import stream_digest
from oarlock.storage.location import Location

FORMAT_VERSION = 1
RARER = 0.5
"""A label is much rarer when it has less than this part of its former share of all labels."""
FEWEST = 10

Sets = dict[str, dict[str, Any]]
"""For each role, its `labels` with their counts, and its `files` with a version and a digest."""


@dataclass
class Changes:
    """The files and the counts of labels that differ between two trainings."""

    files: list[str] = field(default_factory=list)
    labels: list[tuple[str, str, int, int]] = field(default_factory=list)
    """The role, the label, and its counts before and now."""
    warnings: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.files or self.labels)

    def announce(self) -> None:
        """Write the changes to the log."""
        moved = sorted(self.labels, key=lambda row: -abs(row[3] - row[2]))
        lines = list(self.files)
        for role in dict.fromkeys(row[0] for row in self.labels):
            counts = [f"{label} {a:,} to {b:,}" for own, label, a, b in moved if own == role]
            lines.append(f"{role} labels: {listed(counts, 30)}")
        if lines:
            log.info("\n  ".join(["Since the last training:", *lines]))
        for warning in self.warnings:
            log.warning(warning)


@dataclass(frozen=True)
class Inputs:
    """What a training's data was, and how that differed from the last training's."""

    sets: Sets = field(default_factory=dict)
    changes: Changes = field(default_factory=Changes)


def read_inputs(place: Location) -> Inputs:
    """Return the record in a training's folder. It is empty if the training has none."""
    with suppress(FileNotFoundError, ValueError):
        if (stored := (place / INPUTS).read_json())["version"] <= FORMAT_VERSION:
            return Inputs(stored["sets"], Changes(**stored["changes"]))
    return Inputs()


def write_inputs(place: Location, inputs: Inputs) -> None:
    """Keep the record in a training's folder."""
    (place / INPUTS).write_json({"version": FORMAT_VERSION, **asdict(inputs)})


def sets_of_training(layout: FolderLayout, training: Training | None) -> Sets:
    """Return what a training's data was. Ask before the folder's corpora are replaced.

    Where it has no record, as after `oarlock train`, the corpus that it left gives the labels.
    """
    if training is None:
        return {}
    if sets := read_inputs(layout.training(training.name)).sets:
        return sets
    for place in map(layout.corpus, ("all", "train")):
        if is_corpus(place):
            return {"train": {"labels": _counts(Corpus.open(place))}}
    return {}


def inputs_of(paths: dict[str, list[str]], corpora: dict[str, Corpus], before: Sets) -> Inputs:
    """Record each role's files and labels, and how they differ from those `before`.

    The corrections have files, and no corpus of their own.
    """
    with log.phase("Looking for changed files"):
        sets: Sets = {
            role: {
                "labels": _counts(corpora[role]) if role in corpora else {},
                "files": _files(given, corpora.get(role), before.get(role, {}).get("files", {})),
            }
            for role, given in paths.items()
        }
    return Inputs(sets, _compare(before, sets, corpora))


def _counts(corpus: Corpus) -> dict[str, int]:
    """Count each label where it is commonest. Only some files may give their entities as spans."""
    most = Counter[str]()
    for counts in main_labels(corpus.manifest["labels"]).values():
        most |= Counter(counts)
    return dict(most)


def _files(
    given: list[str], corpus: Corpus | None, known: dict[str, list[str]]
) -> dict[str, list[str]]:
    """Return each file's version and digest. A file is read only if its version is new."""
    if corpus and given == [corpus.root.url]:
        return {str(corpus.root): ["", corpus.fingerprint]}
    found = {}
    for source in find_sources(given):
        version, digest = known.get(name := str(source), ["", ""])
        if version != source.version and source.file.is_local:
            with source.open() as stream:
                digest = stream_digest(stream)[:20]
        found[name] = [source.version, digest if source.file.is_local else source.version]
    return found


def _compare(before: Sets, now: Sets, corpora: dict[str, Corpus]) -> Changes:
    found = Changes()
    for role in {**now, **before} if before else ():
        old, new = (sets.get(role, {}) for sets in (before, now))
        found.files += file_changes(role, before, now)
        if old and new and role in corpora:
            a, b = Counter[str](old["labels"]), Counter[str](new["labels"])
            found.labels += [
                (role, name, a[name], b[name]) for name in sorted(a | b) if a[name] != b[name]
            ]
            found.warnings += _label_warnings(role, a, b, corpora[role])
    return found


def records_files(sets: Sets) -> bool:
    """Say whether a training's files are known. `oarlock train` and 0.1.0 keep no record."""
    return all("files" in one for one in sets.values())


def file_changes(role: str, before: Sets, now: Sets) -> list[str]:
    """Return a line on each kind of change to a role's files: added, changed or removed."""
    if not records_files(before):
        return []
    old, new = (sets.get(role, {}).get("files", {}) for sets in (before, now))
    kinds = {
        "added": [name for name in new if name not in old],
        "changed": [name for name in new if name in old and old[name][1] != new[name][1]],
        "removed": [name for name in old if name not in new],
    }
    return [f"{role} files {kind}: {listed(names)}" for kind, names in kinds.items() if names]


def _label_warnings(
    role: str, before: Counter[str], now: Counter[str], corpus: Corpus
) -> list[str]:
    warnings, new = [], [label for label in now if label not in before][:FEWEST]
    for label, files in files_with(new, corpus).items():
        said = f"The label {label} is new in the {role} data: {now[label]:,} in {listed(files, 3)}."
        if other := look_alike_of(label, before):
            said += (
                f" It looks like {other}. If it is, fix the file, or use --rename {label}={other}."
            )
        warnings.append(said)
    if gone := [f"{label} (was {count:,})" for label, count in before.items() if not now[label]]:
        warnings.append(f"Labels that are gone from the {role} data: {listed(gone)}.")
    growth = now.total() / max(before.total(), 1)
    rarer = [
        f"{label} (was {count:,} of {before.total():,}, now {now[label]:,} of {now.total():,})"
        for label, count in before.items()
        if count >= FEWEST and 0 < now[label] < RARER * count * max(growth, 1)
    ]
    if rarer:
        warnings.append(f"Labels that are much rarer in the {role} data: {listed(rarer)}.")
    return warnings


def look_alike_of(label: str, others: Iterable[str]) -> str | None:
    """Return the first of the other labels that this one may be a misspelling of."""
    return next((other for other in others if _are_alike(label, other)), None)


def _are_alike(label: str, other: str) -> bool:
    short, long = sorted((label.casefold(), other.casefold()), key=len)
    is_abbreviation = len(short) > 2 and long.startswith(short)
    return is_abbreviation or SequenceMatcher(None, short, long).ratio() >= 0.8


def files_with(labels: list[str], corpus: Corpus) -> dict[str, list[str]]:
    """Return the files that have each of these labels."""
    found: dict[str, dict[str, None]] = {label: {} for label in labels}
    with log.phase("Looking for the new labels", corpus.docs, "documents") as shown:
        for row in corpus.rows([*MARK_COLUMNS[:-1], "file"]) if labels else ():
            for mark in marks_of(row):
                found.get(mark.label, {})[row["file"]] = None
            shown.done += 1
    return {label: list(files) for label, files in found.items()}
