"""A training as it is asked for, in plain data. A Dask worker carries one out without spaCy."""

from dataclasses import dataclass
from typing import Any

from oarlock import spec
from oarlock.corpus.manifest import Corpus
from oarlock.model.code import Code
from oarlock.recipe.custom_readers import CustomReaders
from oarlock.registry.state import Training, TrainingState, differences

LIMITS = MAX_STEPS, MAX_EPOCHS, PATIENCE = (
    "training.max_steps",
    "training.max_epochs",
    "training.patience",
)


@dataclass(frozen=True)
class TrainingPlan:
    """A checked recipe with its data and options."""

    config: str
    """The config's text."""
    code: Code
    corpora: dict[str, Corpus]
    """The corpora for the roles "train" and "dev"."""
    roles_read: tuple[str, ...]
    """The roles whose corpora the ranks read. The config's own readers serve the others."""
    options: spec.TrainingOptions
    identity: dict[str, Any]
    limits: dict[str, Any]
    seed: int | None
    unscored: tuple[str, ...]
    own: CustomReaders
    solves: bool
    cross_validates: bool
    directory: str
    """The client's working directory, at which the config's relative paths start."""

    def differences_from(self, training: Training) -> list[str]:
        """Return what keeps a stored training from being reused or resumed for this plan."""
        changed = differences(training.identity, self.identity)
        if self.options.ranks not in (None, training.shares):
            changed.append("--ranks")
        if has_gone_too_far(training.state, training.limits, self.limits):
            changed += differences(training.limits, self.limits)
        return changed

    def is_fulfilled_by(self, training: Training) -> bool:
        """Say whether a training that fits this plan has no step left to take."""
        return training.state.finished and training.limits == self.limits


def has_gone_too_far(state: TrainingState, before: dict[str, Any], now: dict[str, Any]) -> bool:
    """Say whether new limits would have ended a training before the step that it has reached."""
    steps, epochs, patience = (now[name] for name in LIMITS)
    epochs_before = before[MAX_EPOCHS]
    if epochs > 0 and epochs != epochs_before and state.epoch >= epochs:
        return True
    # Patience runs out, if at all, just before an evaluation or at the last step.
    ends = [evaluation["step"] - 1 for evaluation in state.evaluations] + [state.step - 2]
    return any(state.is_over(step, steps, patience) for step in ends if step >= 0)
