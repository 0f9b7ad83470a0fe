"""Everything that is learnt from predicting some documents. It adds up without spaCy."""

from dataclasses import dataclass, field

from oarlock.scoring.bootstrap import GroupedCounts
from oarlock.scoring.mistakes import Mistake, Mistakes
from oarlock.scoring.tally import Tally


@dataclass
class Shard:
    tally: Tally = field(default_factory=Tally)
    grouped: GroupedCounts = field(default_factory=GroupedCounts)
    mistakes: Mistakes = field(default_factory=Mistakes)
    by_document: dict[int, list[Mistake]] = field(default_factory=dict)
    """Only where the job names the documents."""
    mistake_counts: list[tuple[list[int], list[int]]] = field(default_factory=list)
    """Positions, and the number of mistakes at each. Taken out as each shard arrives."""

    def add(self, other: "Shard") -> None:
        self.tally.add(other.tally)
        self.grouped.add(other.grouped)
        self.mistakes.add(other.mistakes)
        self.by_document.update(other.by_document)
