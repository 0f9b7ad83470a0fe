"""What a rank is told at its start, and where a training stands."""

import os
from dataclasses import dataclass, field
from typing import Any

from oarlock import spec
from oarlock.corpus.manifest import Corpus
from oarlock.model.code import Code
from oarlock.recipe.recipe import OwnReading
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

    def record(self, result: dict[str, Any]) -> dict[str, Any]:
        """Settle the oldest pending evaluation. Returns what spaCy's loggers are given."""
        due, score, scores = self.pending.pop(0), result["score"], result["scores"]
        shared = {name: due[name] for name in ("step", "epoch", "losses")} | {"score": score}
        plain = {name: value for name, value in scores.items() if isinstance(value, int | float)}
        self.evaluations.append({**shared, "scores": plain})
        self.performance, self.last = result["performance"], result["model"]
        if score == max(earlier["score"] for earlier in self.evaluations):
            self.best = self.last
        return {
            **shared,
            "other_scores": scores,
            "checkpoints": [(earlier["score"], earlier["step"]) for earlier in self.evaluations],
            "seconds": int(due["seconds"]),
            "words": due["words"],
        }

    def is_over(self, step: int, max_steps: int, patience: int) -> bool:
        """Whether spaCy would stop after this step. A pending evaluation can only delay that."""
        so_far = [(e["score"], -e["step"]) for e in self.evaluations if e["step"] <= step]
        since_best = step + max(so_far)[1] if so_far else step
        return bool(patience and since_best >= patience) or bool(max_steps and step >= max_steps)


@dataclass(frozen=True)
class Assignment:
    """What to train, and where to put it. The same for every rank of one group."""

    config: str
    """The config's text."""
    folder: Location
    corpora: dict[str, Corpus] = field(default_factory=dict)
    """For "train" and "dev". Without one, the config's own reader is used."""
    code: Code = field(default_factory=Code)
    options: spec.TrainingOptions = field(default_factory=spec.TrainingOptions)
    seed: int = 0
    shares: int = 1
    blas: str | None = None
    state: State = field(default_factory=State)
    unscored: tuple[str, ...] = ()
    own: OwnReading = field(default_factory=OwnReading)
    solves: bool = False
    """A solver fits the classifier, and no gradient step is taken."""
    directory: str = "."
    tag: str = "alone"
    """Marks the files that this group writes."""
    generation: int = 0
    ranks: int = 1
    evaluators: int = 0
    """Further members of the group, which evaluate while the ranks go on."""
    secret: bytes = field(default_factory=lambda: os.urandom(32), repr=False)
