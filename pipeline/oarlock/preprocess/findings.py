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
    """Join the first `most` names with commas, and say how many more there are."""
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def main_labels(labels: dict[str, dict[str, int]]) -> dict[str, dict[str, int]]:
    """Return the counts of entities, categories and spans, which are the labels people choose.

    A span group that only repeats the entities is left out.
    """
    return {
        kind: counts
        for kind, counts in labels.items()
        if kind in ("ents", "cats") or (kind.startswith("spans.") and counts != labels.get("ents"))
    }


def label_lines(labels: dict[str, dict[str, int]]) -> list[str]:
    """Return a line for each kind of label, with the commonest labels and their counts."""
    lines = []
    for kind, counts in main_labels(labels).items():
        counted = [f"{label} {n:,}" for label, n in Counter(counts).most_common()]
        lines.append(f"{kind}: {listed(counted)}")
    return lines


def rare_labels(labels: dict[str, dict[str, int]]) -> list[str]:
    """Return a warning if any labels have very few examples."""
    rare = {
        label: n
        for counts in main_labels(labels).values()
        for label, n in counts.items()
        if n < RARE
    }
    if not rare:
        return []
    shown = listed([f"{label} ({n})" for label, n in rare.items()])
    return [f"Labels with under {RARE} examples: {shown}. See --rename and --drop-label."]


def look_alike_labels(labels: dict[str, dict[str, int]]) -> list[str]:
    """Return a warning if labels differ only in case, Unicode form, or a closing `.` or `.0`."""
    spellings: dict[str, dict[str, None]] = {}
    for counts in main_labels(labels).values():
        for label in counts:
            plain = unicodedata.normalize("NFKC", label).casefold().removesuffix(".0").rstrip(".")
            spellings.setdefault(plain, {})[ascii(label)] = None
    alike = [" and ".join(names) for names in spellings.values() if len(names) > 1]
    if not alike:
        return []
    return [f"These labels look alike: {listed(alike)}. --rename merges them."]


def duplicate_texts(duplicates: Duplicates, sequence: Sequence, removed: bool) -> list[str]:
    """Return warnings of repeated texts, unless they are `removed`, and of label conflicts."""
    warnings = []
    if len(duplicates.surplus) and not removed:
        file, line = sequence.place_of(int(duplicates.surplus[0]))
        warnings.append(
            f"{plural(len(duplicates.surplus), 'document', 'repeat')} the text of another, such as "
            f"{file}, line {line}. --dedupe keeps one copy of each text."
        )
    if duplicates.first_conflict is not None:
        file, line = sequence.place_of(duplicates.first_conflict)
        remedy = "If some copies correct the others, give those as --corrections"
        if removed:
            remedy = "The later copy of each is kept"
        warnings.append(
            f"{plural(duplicates.conflicts, 'text', 'are')} annotated in more than one way, "
            f"such as {file}, line {line}. {remedy}."
        )
    return warnings


def unlabelled_runs(sequence: Sequence) -> list[str]:
    """Return warnings of runs of unlabelled documents that are too long to be chance.

    What counts as chance follows from the share of unlabelled documents in the rest of the corpus.
    """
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
        start = int(starts[index])
        length = int(ends[index] - starts[index])
        rate = (unlabelled - length + 1) / (len(labelled) - length + 2)
        if length >= SHORTEST_RUN and len(labelled) * rate**length < CHANCE:
            file, line = sequence.place_of(start)
            warnings.append(
                f"{length:,} documents in a row have no labels, from {file}, line {line}. If "
                "nobody reviewed them, they teach that nothing is there. See --drop-unlabelled."
            )
    return warnings


def absent_labels(sequence: Sequence, named: set[str]) -> list[str]:
    """Return a warning if labels that are `named` for renaming or dropping occur nowhere."""
    for placed in sequence.placed:
        named = named - set(placed.segment.facts.get("edited", named))
    if not named:
        return []
    shown = listed(sorted(map(repr, named)))
    return [f"No entity, span or category here is labelled {shown}, to be renamed or dropped."]


def folders(sequence: Sequence) -> list[str]:
    """Return the warning for texts in several folders, which holds if they have no labels."""
    texts = (
        placed.file for placed in sequence.placed if placed.segment.facts.get("format") == "text"
    )
    if len({file.rpartition("/")[0] for file in texts}) < 2:
        return []
    return ["These texts have no labels. If each folder is a class, use --format folders."]


def file_notes(sequence: Sequence) -> list[str]:
    """Return the readers' notes on how they read files, each with the first file it concerns."""
    files: dict[str, dict[str, None]] = {}
    for placed in sequence.placed:
        for note in placed.segment.facts.get("notes", ()):
            files.setdefault(note, {})[placed.file] = None
    notes = []
    for note, names in list(files.items())[:MOST_LISTED]:
        notes.append(f"{listed(list(names), most=1)}: {note}.")
    return notes


def where(problem: dict[str, Any]) -> str:
    """Return a problem's description, after its file and line if it has a line."""
    if problem["line"] is None:
        return problem["detail"]
    return f"{problem['file']}, line {problem['line']}: {problem['detail']}."
