"""What a rank is told at its start, and where a training stands."""

from dataclasses import dataclass, field
from typing import Any

from oarlock.corpus.manifest import Corpus
from oarlock.model.code import Code
from oarlock.storage.location import Location


@dataclass
class State:
    """Holds only what JSON can."""

    step: int = 0
    """The number of steps taken, and so the index of the next."""
    epoch: int = 0
    words: int = 0
    seconds: float = 0.0
    losses: dict[str, float] = field(default_factory=dict)
    """Summed since the last evaluation."""
    evaluations: list[dict[str, Any]] = field(default_factory=list)
    pending: list[dict[str, Any]] = field(default_factory=list)
    """Evaluations that have no score yet, each with the checkpoint that holds its weights."""
    best: dict[str, Any] | None = None
    """A saved model's folder name, digest, step and score. So is `last`."""
    last: dict[str, Any] | None = None
    performance: dict[str, Any] = field(default_factory=dict)
    """For the meta.json of a model that is saved between evaluations."""
    checkpoint: str | None = None
    finished: bool = False
    with_gradient: list[str] = field(default_factory=list)
    """Components that have had a gradient."""

    def is_over(self, step: int, max_steps: int, patience: int) -> bool:
        """Whether spaCy would stop after this step. A pending evaluation can only delay that."""
        so_far = [(e["score"], -e["step"]) for e in self.evaluations if e["step"] <= step]
        since_best = step + max(so_far)[1] if so_far else step
        return bool(patience and since_best >= patience) or bool(max_steps and step >= max_steps)


@dataclass(frozen=True)
class Assignment:
    """The same for every rank of one group."""

    config: str
    code: Code
    corpora: dict[str, Corpus]
    """For "train" and "dev", unless the config reads it with a function of its own."""
    folder: Location
    seed: int
    shares: int
    blas: str | None
    state: State
    tag: str = ""
    """Marks the files that this group writes."""
    generation: int = 0
    ranks: int = 1
    evaluators: int = 0
    """Further members of the group, which evaluate while the ranks go on."""
    secret: bytes = field(default=b"", repr=False)
    unscored: tuple[str, ...] = ()
    directory: str = "."
    checkpoint_seconds: float = 300.0
    stall_seconds: float = 600.0
    dry_run: bool = False
