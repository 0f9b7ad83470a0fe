"""Telling a stalled rank from a slow one, and from those that only wait for it."""

from dataclasses import dataclass, field
from typing import Any

from oarlock.log import duration

WARNING_SECONDS = 60.0
SILENCE_SECONDS = 5.0
START_SECONDS = 120.0
"""Importing spaCy and loading weights give no sign of progress, so they get at least this long."""
PATIENCE = 10
"""A rank may take this many times its longest pause so far."""
_UNHEARD = {"name": "starting", "manner": "loads", "stack": []}


@dataclass
class RankWatch:
    """The latest status of one rank, when that was heard, and when the rank last moved."""

    rank: int
    worker: str
    heard: float
    moved: float
    status: dict[str, Any] = field(default_factory=_UNHEARD.copy)
    warned: bool = False

    def is_waiting(self, now: float) -> bool:
        """Say whether the rank is known to be waiting for another."""
        waits = self.status.get("waiting_for") or self.status["manner"] == "waits"
        return bool(waits) and now - self.heard < SILENCE_SECONDS

    def describe(self, now: float) -> str:
        """Return an account of where the rank has stalled."""
        text = f"Rank {self.rank} on {self.worker} has not moved for {duration(now - self.moved)}"
        if now - self.heard > SILENCE_SECONDS:
            text += " and its process does not answer"
        text += f", while {self.status['name']}"
        if (step := self.status.get("step")) is not None:
            text += f" at step {step}"
        stack = "".join(f"\n    {frame}" for frame in reversed(self.status["stack"]))
        return f"{text}. Its last Python stack:{stack}" if stack else f"{text}."


class Stalls:
    """Watches the ranks of one group. It is given the time, and reads no clock."""

    def __init__(self, workers: list[str], timeout: float, now: float) -> None:
        self.ranks = {
            rank: RankWatch(rank, worker, now, now) for rank, worker in enumerate(workers)
        }
        self._timeout = timeout
        self._longest_pause = 0.0

    def hear(self, rank: int, status: dict[str, Any], now: float) -> None:
        """Take a rank's latest status."""
        if (one := self.ranks.get(rank)) is None:
            return
        if status["ticks"] != one.status.get("ticks"):
            if one.status["manner"] != "loads" and not one.is_waiting(now):
                self._longest_pause = max(self._longest_pause, now - one.moved)
            one.moved, one.warned = now, False
        one.heard, one.status = now, status

    def warnings(self, now: float) -> list[str]:
        """Return a warning for each rank that has newly stood still for unusually long."""
        found = []
        for one in self._suspects(now):
            limit = min(WARNING_SECONDS, self._limit(one) / 2)
            if not one.warned and now - one.moved > max(limit, 2 * self._longest_pause):
                one.warned = True
                found.append(one.describe(now))
        return found

    def overdue(self, now: float) -> RankWatch | None:
        """Return a rank that has stood still beyond its limit, if there is one."""
        return next((p for p in self._suspects(now) if now - p.moved > self._limit(p)), None)

    def _limit(self, one: RankWatch) -> float:
        least = START_SECONDS if one.status["manner"] == "loads" else PATIENCE * self._longest_pause
        return max(self._timeout, least)

    def _suspects(self, now: float) -> list[RankWatch]:
        """Return the ranks that wait for no other. If all wait, their network is at fault."""
        ranks = list(self.ranks.values())
        busy = [one for one in ranks if not one.is_waiting(now)]
        return busy or sorted(ranks, key=lambda one: one.moved)[-1:]
