"""What each worker was doing, and when."""

from dataclasses import dataclass

JOINED_SECONDS = 0.02
"""Stretches of one kind that are this close are kept as one."""


@dataclass
class Interval:
    kind: str
    start: float
    end: float


class Timeline:
    """Times are the driver's `time.monotonic`, so that no two clocks have to agree."""

    def __init__(self) -> None:
        self.lanes: dict[str, list[Interval]] = {}

    def add(self, lane: str, kind: str, start: float, end: float) -> None:
        intervals = self.lanes.setdefault(lane, [])
        last = intervals[-1] if intervals else None
        if last and last.kind == kind and start - last.end < JOINED_SECONDS:
            last.end = max(last.end, end)
        else:
            intervals.append(Interval(kind, start, end))
