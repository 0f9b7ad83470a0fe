"""How each phrase that is labelled somewhere is labelled everywhere else."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from oarlock import log
from oarlock.corpus.manifest import Corpus
from oarlock.corpus.marks import MARK_COLUMNS, marks_of, phrase_of, span_marks
from oarlock.corpus.schema import Row, offsets

NO_LABEL = ""
LONGEST = 8
"""In tokens. Longer spans seldom occur twice."""


@dataclass
class Usage:
    """How often one phrase has each label, or `NO_LABEL`, in a corpus."""

    text: str
    counts: Counter[str] = field(default_factory=Counter)
    places: dict[str, tuple[str, int]] = field(default_factory=dict)
    """The file and line at which each label is first given."""

    @property
    def exceptions(self) -> int:
        """The number of occurrences that do not have the phrase's commonest label."""
        return self.counts.total() - max(self.counts.values(), default=0)


class Phrases:
    """The `Usage` of each phrase that is labelled as an entity or a span anywhere in a corpus."""

    def __init__(self, corpus: Corpus) -> None:
        self._usages: dict[str, Usage] = {}
        if not corpus.manifest["annotated"].keys() & {"ents", "spans"}:
            return
        with log.phase("Comparing phrases", 2 * corpus.docs, "documents") as shown:
            for find in (_labelled, self._unlabelled):
                for row in corpus.rows([*MARK_COLUMNS[:5], "file", "line"]):
                    for text, label in find(row):
                        usage = self._usages.setdefault(phrase_of(text), Usage(text))
                        usage.counts[label] += 1
                        usage.places.setdefault(label, (row["file"], row["line"]))
                    shown.done += 1

    def _unlabelled(self, row: Row) -> Iterator[tuple[str, str]]:
        """Yield the known phrases that occur in a row without a label.

        Occurrences inside another span, or where annotation is missing, do not count.
        """
        if not (row.get("ents") or row.get("spans")):
            return
        starts, ends = offsets(row)
        marks = span_marks(marks_of(row))
        covered = {at for mark in marks for at in range(mark.start, mark.end)}
        tags = row.get("ents") or ["O"] * len(starts)
        words = list(map(phrase_of, row["words"]))
        for first in range(len(words)):
            phrase = ""
            for last in range(first, min(first + LONGEST, len(words))):
                if tags[last] != "O" or starts[last] in covered or not words[last]:
                    break
                phrase += words[last]
                if phrase in self._usages:
                    text = row["text"][starts[first] : ends[last]]
                    # "US" is not "us".
                    if not (text.islower() and self._usages[phrase].text.isupper()):
                        yield text, NO_LABEL

    def support(self, text: str, given: str, suggested: str) -> float:
        """Return the share of a phrase's other occurrences that have the suggested label.

        The share is smoothed, and is a half if there are no others.
        """
        counts = self._usages.get(phrase_of(text), Usage(text)).counts - Counter([given])
        return (counts[suggested] + 0.5) / (counts.total() + 1)

    def inconsistent(self) -> list[Usage]:
        """Return the phrases with several labels, first those whose exceptions stand out most."""
        mixed = (usage for usage in self._usages.values() if usage.exceptions)

        def order(usage: Usage) -> tuple[int, str]:
            commonest = usage.counts.total() - usage.exceptions
            return usage.exceptions - commonest, usage.text

        return sorted(mixed, key=order)


def _labelled(row: Row) -> Iterator[tuple[str, str]]:
    return ((row["text"][m.start : m.end], m.label) for m in span_marks(marks_of(row)))
