"""What a shard contributes to the scores."""

from dataclasses import dataclass, field
from typing import Any

import srsly

Counts = list[Any]
"""A measure's name, and its true positives, false positives and false negatives."""
Tree = dict[str, Any]


def add_into(total: Tree, more: Tree) -> None:
    for key, value in more.items():
        if isinstance(value, dict):
            add_into(total.setdefault(key, {}), value)
        elif key in total:
            total[key] = [
                value[0],
                *(a + b for a, b in zip(total[key][1:], value[1:], strict=True)),
            ]
        else:
            total[key] = value


@dataclass
class Tally:
    """Holds only what msgpack can."""

    counts: Tree = field(default_factory=dict)
    pairs: list[Any] = field(default_factory=list)
    """(position, predicted, gold) for the scorers that are not sums, and only what they need."""
    words: int = 0
    seconds: float = 0.0

    def add(self, other: "Tally") -> None:
        add_into(self.counts, other.counts)
        self.pairs += other.pairs
        self.words += other.words
        self.seconds += other.seconds

    def to_bytes(self) -> bytes:
        return srsly.msgpack_dumps(vars(self))

    @classmethod
    def from_bytes(cls, data: bytes) -> "Tally":
        return cls(**srsly.msgpack_loads(data))
