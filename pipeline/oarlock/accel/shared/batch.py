"""What components learn from when no Doc is made, and the interface of those that can."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

import numpy
from spacy.tokens import Doc
from spacy.training import Example
from thinc.api import Model

from oarlock.accel import TrainingParts
from oarlock.accel.shared.alignment import AlignedExample

if TYPE_CHECKING:
    import pyarrow as pa

    from oarlock.accel.arrays.tokens import Tokenized


@dataclass
class Encoded:
    """A shared tok2vec's vectors for a whole batch. Its listeners get this in place of Docs."""

    vectors: Any
    gradients: list[Any] = field(default_factory=list)
    """What the listeners have sent back."""

    def through(self, layer: Model, is_train: bool) -> tuple[Any, Callable]:
        """Run the layer that follows a listener."""
        output, backprop = layer(self.vectors, is_train)
        return output, lambda d_output: self.gradients.append(backprop(d_output))


class Learner(Protocol):
    """A component's update on gold that is an array, with a row of small numbers for each token."""

    pipe: Any
    reads_columns: bool
    """Whether `can_read` says yes for any document."""

    def gold_of(self, example: Example) -> numpy.ndarray | None:
        """Return an example's gold, or None if only spaCy's own update can learn from it."""

    def can_read(self, table: "pa.Table") -> numpy.ndarray:
        """Say for each document whether `gold_in` can take its gold from the columns."""

    def gold_in(self, tokens: "Tokenized") -> numpy.ndarray | None:
        """Return what `gold_of` would for each of these documents, end to end."""

    def update(
        self, docs: list[Doc] | Encoded, ends: numpy.ndarray, gold: numpy.ndarray, drop: float
    ) -> float:
        """Add the gradients of documents that stop at `ends`, and return their loss."""


def take_over(training: TrainingParts, learner: Learner) -> None:
    """Have a learner make its component's updates, also those on Examples."""
    pipe = learner.pipe

    def gold_of(example: Example) -> numpy.ndarray | None:
        if isinstance(example, AlignedExample):
            return example.once(pipe, lambda: learner.gold_of(example))
        return learner.gold_of(example)

    def update(examples: list[Example], drop: float, sgd: None, losses: dict[str, float]) -> None:
        golds = [gold for gold in map(gold_of, examples) if gold is not None and len(gold)]
        if len(golds) < len(examples):
            pipe.update(examples, drop=drop, sgd=sgd, losses=losses)
            return
        ends = numpy.cumsum(list(map(len, golds)), dtype="int64")
        docs = [example.x for example in examples]
        losses[pipe.name] = learner.update(docs, ends, numpy.concatenate(golds), drop)

    training.learners[pipe.name] = learner
    training.updates[pipe.name] = update
