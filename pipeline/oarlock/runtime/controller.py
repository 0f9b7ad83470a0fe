"""How large the next partition is, and whether workers would pay. No clock or I/O is used."""

import math
from dataclasses import dataclass

TARGET_SECONDS = 1.0
SHORTEST_SECONDS = 0.1
TASKS_PER_SECOND = 250
"""What the scheduler is asked to take at most. One Dask scheduler manages a few thousand."""
GROWTH = 4
EVIDENCE_SECONDS = 0.2
"""Measured work needed before workers are started on the strength of it."""
MARGIN = 1.5
"""Workers must save this many times what they cost to start."""


@dataclass(frozen=True)
class Decision:
    """Whether to start workers, and the reason in words."""

    use_workers: bool
    reason: str


class Controller:
    """Chooses the size of each partition, from what the earlier ones have cost."""

    def __init__(self, total: int, first: int, memory_budget: int) -> None:
        self.left = total
        """Units not yet handed out."""
        self._first = first
        self._memory_budget = memory_budget
        self._largest = 0
        self._recent_units = 0.0
        self._recent_seconds = 0.0
        self._seconds = 0.0
        self._cpu_seconds = 0.0
        self._bytes_per_unit = 0.0
        self._quickest = math.inf
        self._has_been_small = False

    def handed_out(self, units: int) -> None:
        """Note that a partition of this size has been started."""
        self.left -= units

    def observe(
        self, units: int, seconds: float, cpu_seconds: float, memory: int, slots: int = 1
    ) -> None:
        """Learn from the time and the memory that a finished partition has taken."""
        # Cost drifts along the input, so about one round of partitions is remembered.
        keep = 1 - 1 / min(slots + 1, 32)
        self._recent_units = self._recent_units * keep + units
        self._recent_seconds = self._recent_seconds * keep + seconds
        self._seconds += seconds
        self._cpu_seconds += cpu_seconds
        rate = memory / max(units, 1)
        # In a small partition, memory that does not grow with size would pass for a rate. It may
        # still lower one that was too high, as when CUDA has loaded its libraries in the first.
        if units * 2 < self._largest:
            rate = min(rate, self._bytes_per_unit)
        self._bytes_per_unit = max(rate, self._bytes_per_unit / 2)
        self._largest = max(self._largest, units)
        self._quickest = min(self._quickest, seconds)
        if units * 8 <= self._largest:
            self._has_been_small = True

    @property
    def seconds_per_unit(self) -> float:
        """The cost of one unit in the latest partitions."""
        return max(self._recent_seconds / max(self._recent_units, 1), 1e-12)

    def next_size(self, slots: int) -> int:
        """Return the size of the next partition, where `slots` can run at once."""
        if not self._largest:
            return max(min(self._first, self.left // slots), 1)
        shortest = max(SHORTEST_SECONDS, slots / TASKS_PER_SECOND)
        seconds = max(TARGET_SECONDS, shortest)
        if slots > 1:
            # A part of a fair share of what is left, so that the workers finish together. The
            # more workers, the likelier that a slow one meets a costly chunk, so the smaller.
            fair = self.left * self.seconds_per_unit / slots
            tapered = fair / (2 * math.log2(slots) + 1)
            seconds = min(seconds, max(tapered, shortest / GROWTH, SHORTEST_SECONDS))
        if self._has_been_small:
            # Time that even a small partition takes is a fixed cost, which only size spreads.
            seconds = max(seconds, GROWTH * self._quickest)
        size = min(seconds / self.seconds_per_unit, self._largest * GROWTH)
        if self._bytes_per_unit:
            size = min(size, self._memory_budget / self._bytes_per_unit)
        return max(min(round(size), self.left), 1)

    def decision(self, slots: int, start_seconds: float) -> Decision:
        """Decide whether to go from inline work to `slots` workers, by what it has cost so far."""
        if slots < 2:
            return Decision(False, "one worker was allowed, so the work ran inline")
        if self._seconds < EVIDENCE_SECONDS:
            return Decision(False, "the work was too short for workers to help, so it ran inline")
        alone = self.left * self.seconds_per_unit
        # A function with threads of its own has that many cores already.
        cores = max(self._cpu_seconds / self._seconds, 1.0)
        saved = alone * (1 - cores / slots)
        pays = saved > start_seconds * MARGIN
        return Decision(
            pays,
            f"with {alone:.1f} s of work left on {cores:.1f} cores, {slots} workers would save "
            f"{max(saved, 0):.1f} s and cost {start_seconds:.1f} s to start, so "
            + ("they were used" if pays else "it ran inline"),
        )
