"""How a training is run, as opposed to what it learns."""

import time
from dataclasses import dataclass, field

from oarlock.errors import InputError
from oarlock.train import CHECKPOINT_SECONDS, KEPT_TRAININGS, STALL_SECONDS


@dataclass(frozen=True)
class Options:
    ranks: int | None = None
    restart: bool = False
    dry_run: bool = False
    max_time: float | None = None
    checkpoint_every: float = CHECKPOINT_SECONDS
    stall_timeout: float = STALL_SECONDS
    keep: int = KEPT_TRAININGS
    began: float = field(default_factory=time.monotonic)

    def __post_init__(self) -> None:
        for name in ("ranks", "max_time", "checkpoint_every", "stall_timeout", "keep"):
            if (value := getattr(self, name)) is not None and not value > 0:
                raise InputError(f"--{name.replace('_', '-')} must be more than 0, not {value}.")

    @property
    def time_is_up(self) -> bool:
        return self.max_time is not None and time.monotonic() - self.began > self.max_time
