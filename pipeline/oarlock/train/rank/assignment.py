"""What a rank is told at its start."""

import os
from dataclasses import dataclass, field

from oarlock import spec
from oarlock.corpus.manifest import Corpus
from oarlock.model.code import Code
from oarlock.recipe.custom_readers import CustomReaders
from oarlock.registry.state import TrainingState
from oarlock.storage.location import Location


@dataclass(frozen=True)
class Assignment:
    """What to train, and where to put it. It is the same for every rank of one group."""

    config: str
    """The config's text."""
    folder: Location
    corpora: dict[str, Corpus] = field(default_factory=dict)
    """The corpora for "train" and "dev". A role without one uses the config's own reader."""
    code: Code = field(default_factory=Code)
    options: spec.TrainingOptions = field(default_factory=spec.TrainingOptions)
    seed: int = 0
    shares: int = 1
    blas: str | None = None
    state: TrainingState = field(default_factory=TrainingState)
    unscored: tuple[str, ...] = ()
    own: CustomReaders = field(default_factory=CustomReaders)
    solves: bool = False
    """A solver fits the classifier, and no gradient step is taken."""
    cross_validates: bool = False
    """The solver scores itself on folds of the training data, which includes the dev set."""
    directory: str = "."
    tag: str = "alone"
    """The mark in the name of each file that this group writes."""
    generation: int = 0
    ranks: int = 1
    evaluators: int = 0
    """Further members of the group, which evaluate while the ranks go on."""
    secret: bytes = field(default_factory=lambda: os.urandom(32), repr=False)
