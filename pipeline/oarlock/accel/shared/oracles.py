"""What the updates of the NER and of the parser have in common, when a kernel takes their moves."""

import random
from typing import Any

import numpy
from thinc.api import set_dropout_rate

from oarlock.accel import Target
from oarlock.accel.shared import batch, greedy, transitions
from oarlock.accel.shared.kernels import Array, kernel, reads, tuple_of, writes
from oarlock.patches import internals

INVALID = 9000
"""The cost of a move that a state does not allow."""
TAKEN = tuple_of(writes(2, "int32"), reads(2), writes(2), writes(2, "uint8"), writes(2), writes(2))
"""The type of what `room_for_steps` returns."""
_NO_CUT = 2**60


class MoveLearner:
    """The part of a `Learner` that is the same for all components which take moves."""

    kind: Any
    letters: str
    slots: int

    def __init__(self, pipe: Any) -> None:
        self.pipe = pipe
        self._note_moves()

    @classmethod
    def find(cls, target: Target) -> list[str]:
        """Return the names of the components of this kind that learn in spaCy's usual way."""
        parsers = target.training.parsers if target.training else {}
        return [
            name
            for name, pipe in parsers.items()
            if type(pipe) is cls.kind
            and pipe.cfg["beam_width"] == 1
            and pipe.cfg["update_with_oracle_cut_size"] != 1
            and not internals.has_other_objectives(pipe)
            and transitions.fits(pipe.model)
            and greedy.moves_of(pipe, cls.letters, cls.slots)
            and "subtok" not in pipe.labels
            and pipe.moves.n_moves < 2**15
        ]

    @classmethod
    def take_over(cls, target: Target, name: str) -> None:
        """Make the updates of the named component."""
        assert target.training
        learner: Any = cls(target.training.parsers[name])
        batch.take_over(target.training, learner)
        transitions.UPDATES.apply(target, name)

    def draw_cut(self) -> int:
        """Return after how many moves a long document gets a new state. spaCy draws it so."""
        if len(self.numbers) != self.pipe.moves.n_moves:
            self._note_moves()
        size = self.pipe.cfg["update_with_oracle_cut_size"]
        return int(random.uniform(size // 2, size * 2)) if size >= 1 else _NO_CUT

    def begin(self, docs: Any, drop: float) -> Any:
        """Compute the tokens' features, and return the object that keeps the steps."""
        if not isinstance(docs, batch.Encoded):
            set_dropout_rate(self.pipe.model, drop)
        return self.pipe.model.begin_update(docs)[0]

    def finish(self, steps: Any, taken: tuple[Any, ...], count: int, is_met: Any) -> float:
        """Backprop the first `count` steps that are `taken`, and return their loss."""
        if not count:
            return 0.0
        *_, d_scores = used = [array[:count] for array in taken]
        steps.keep(*used)
        steps.finish(None)
        if unseen := self.pipe.model.attrs["unseen_classes"]:
            unseen.difference_update(numpy.flatnonzero(is_met).tolist())
        return float(numpy.vdot(d_scores, d_scores))

    def _note_moves(self) -> None:
        moves = self.pipe.moves
        self.numbers = {moves.get_class_name(move): move for move in range(moves.n_moves)}
        kinds_and_labels = greedy.moves_of(self.pipe, self.letters, self.slots)
        assert kinds_and_labels
        self.moves = kinds_and_labels


@kernel(reads(1), reads(1, "int64"), writes(1), writes(1, "boolean"))
def fill_gradient(scores: Array, costs: Array, d_scores: Array, is_met: Array) -> None:
    """Fill in the gradient of one state's scores, and mark the moves that cost nothing.

    The cheapest moves are all right, and share the probability as their scores say.
    """
    least, top, top_right = 1, -numpy.inf, -numpy.inf
    for move in range(len(costs)):
        least = min(least, costs[move])
        is_met[move] |= costs[move] <= 0
    for move in range(len(costs)):
        top = max(top, scores[move])
        if costs[move] <= least:
            top_right = max(top_right, scores[move])
    total = total_right = 1e-10
    shares = numpy.zeros((2, len(costs)))
    for move in range(len(costs)):
        shares[0, move] = numpy.exp(scores[move] - top)
        total += shares[0, move]
        if costs[move] <= least:
            shares[1, move] = numpy.exp(scores[move] - top_right)
            total_right += shares[1, move]
    for move in range(len(costs)):
        d_scores[move] = shares[0, move] / total - shares[1, move] / total_right
