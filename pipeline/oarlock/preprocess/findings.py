"""What a user should know about a corpus before training on it."""

import unicodedata
from collections import Counter
from typing import Any

import numpy

from oarlock.log import plural
from oarlock.preprocess.sequence import Duplicates, Sequence

RARE = 10
SHORTEST_RUN = 30
CHANCE = 0.001
MOST_LISTED = 10


def listed(names: list[str], most: int = MOST_LISTED) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def main_labels(labels: dict[str, dict[str, int]]) -> dict[str, dict[str, int]]:
    """The kinds of label that people choose, without spans that only repeat the entities."""
    return {
        kind: counts
        for kind, counts in labels.items()
        if kind in ("ents", "cats") or (kind.startswith("spans.") and counts != labels.get("ents"))
    }


def label_lines(labels: dict[str, dict[str, int]]) -> list[str]:
    return [
        f"{kind}: " + listed([f"{label} {n:,}" for label, n in Counter(counts).most_common()])
        for kind, counts in main_labels(labels).items()
    ]


def rare_labels(labels: dict[str, dict[str, int]]) -> list[str]:
    rare = {
        label: n
        for counts in main_labels(labels).values()
        for label, n in counts.items()
        if n < RARE
    }
    shown = listed([f"{label} ({n})" for label, n in rare.items()])
    warning = f"Labels with under {RARE} examples: {shown}. See --rename and --drop-label."
    return [warning] * bool(rare)


def look_alike_labels(labels: dict[str, dict[str, int]]) -> list[str]:
    """Labels that differ only in letter case, Unicode form or a closing full stop."""
    spellings: dict[str, dict[str, None]] = {}
    for counts in main_labels(labels).values():
        for label in counts:
            plain = unicodedata.normalize("NFKC", label).casefold().rstrip(".")
            spellings.setdefault(plain, {})[ascii(label)] = None
    alike = [" and ".join(names) for names in spellings.values() if len(names) > 1]
    return [f"These labels look alike: {listed(alike)}. --rename merges them."] * bool(alike)


def duplicate_texts(found: Duplicates, sequence: Sequence, removed: bool) -> list[str]:
    warnings = []
    if len(found.surplus) and not removed:
        file, line = sequence.place_of(int(found.surplus[0]))
        warnings.append(
            f"{plural(len(found.surplus), 'document', 'repeat')} the text of another, such as "
            f"{file}, line {line}. --dedupe keeps one copy of each text."
        )
    if found.first_conflict is not None:
        file, line = sequence.place_of(found.first_conflict)
        warnings.append(
            f"{plural(found.conflicts, 'text', 'are')} annotated in more than one way, such as "
            f"{file}, line {line}."
        )
    return warnings


def unlabelled_runs(sequence: Sequence) -> list[str]:
    """Runs without labels that are too long to be chance, given the rest of the corpus."""
    labelled = numpy.concatenate(
        [sequence.keys(placed)["labels"] > 0 for placed in sequence.placed if placed.segment.rows]
    )
    if not labelled.any():
        return []
    edges = numpy.flatnonzero(numpy.diff(labelled, prepend=True, append=True))
    starts, ends = edges[0::2], edges[1::2]
    unlabelled = len(labelled) - int(labelled.sum())
    warnings = []
    for index in numpy.argsort(starts - ends, kind="stable")[:3]:
        start, length = int(starts[index]), int(ends[index] - starts[index])
        rate = (unlabelled - length + 1) / (len(labelled) - length + 2)
        if length >= SHORTEST_RUN and len(labelled) * rate**length < CHANCE:
            file, line = sequence.place_of(start)
            warnings.append(
                f"{length:,} documents in a row have no labels, from {file}, line {line}. If "
                "nobody reviewed them, they teach that nothing is there. See --drop-unlabelled."
            )
    return warnings


def absent_labels(sequence: Sequence, named: set[str]) -> list[str]:
    for placed in sequence.placed:
        named = named - set(placed.segment.facts.get("edited", named))
    shown = listed(sorted(map(repr, named)))
    warning = f"No entity, span or category here is labelled {shown}, to be renamed or dropped."
    return [warning] * bool(named)


def folders(sequence: Sequence) -> list[str]:
    """Return the warning for texts in several folders, which holds if they have no labels."""
    texts = (one.file for one in sequence.placed if one.segment.facts.get("format") == "text")
    if len({file.rpartition("/")[0] for file in texts}) < 2:
        return []
    return ["These texts have no labels. If each folder is a class, use --format folders."]


def file_notes(sequence: Sequence) -> list[str]:
    files: dict[str, dict[str, None]] = {}
    for placed in sequence.placed:
        for note in placed.segment.facts.get("notes", ()):
            files.setdefault(note, {})[placed.file] = None
    return [
        f"{next(iter(names))}{f' and {len(names) - 1:,} more' if len(names) > 1 else ''}: {note}."
        for note, names in list(files.items())[:MOST_LISTED]
    ]


def where(problem: dict[str, Any]) -> str:
    if problem["line"] is None:
        return problem["detail"]
    return f"{problem['file']}, line {problem['line']}: {problem['detail']}."
