"""The steps of the parser and the NER, with one backprop for all of an update's transitions.

Missing features and unseen classes are treated as `patches/corrections.py` corrects them. On a GPU,
the tokens' features come to the host once, and their gradient goes back once.
"""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy
from spacy.ml import tb_framework
from spacy.ml.parser_model import ParserStepModel
from thinc.api import Model, NumpyOps

from oarlock.accel import Accelerator, Target
from oarlock.accel.shared.batch import Encoded
from oarlock.accel.shared.kernels import INTEGER, Array, inlined, kernel, reads, tuple_of, writes
from oarlock.accel.shared.masks import draw_mask
from oarlock.accel.shared.nodes import floats, is_on_gpu, kind_of, weights_of
from oarlock.patches import internals

_HOST = NumpyOps(use_blis=False)


def fits(model: Model) -> bool:
    """Say whether this is spaCy's transition model, in a form that `MoveScorer` can run."""
    if kind_of(model) != "tb_framework":
        return False
    _, lower, upper = model.layers
    return (
        kind_of(lower) == "_precomputable_affine"
        and 2 <= lower.get_dim("nP") < 256
        and (not model.attrs["has_upper"] or (kind_of(upper) == "linear" and not is_on_gpu(upper)))
    )


def forward(model: Model, docs: Any, is_train: bool) -> tuple[Any, Callable]:
    """Run a parser's model: with one backprop for all steps in training, else as spaCy does."""
    if not is_train:
        return tb_framework.forward(model, docs, is_train)
    steps = _Steps(model, docs)
    return steps, steps.finish


def _parsers(target: Target) -> list[str]:
    parsers = target.training.parsers if target.training else {}
    return [name for name, parser in parsers.items() if fits(parser.model)]


def _take_over(target: Target, name: str) -> None:
    assert target.training
    internals.set_forward(target.training.parsers.pop(name).model, forward)


UPDATES = Accelerator("parser and NER updates", _parsers, _take_over, on_device=True)


class MoveScorer:
    """The scores of a parser's moves, for any states of one batch of documents."""

    def __init__(self, model: Model, docs: Any, is_train: bool) -> None:
        layers: list[Any] = model.layers
        tok2vec, self._lower, upper = layers
        self._upper = upper if model.attrs["has_upper"] else None
        if isinstance(docs, Encoded):
            self._tokens, self._backprop_tokens = docs.through(tok2vec.layers[-1], is_train)
        else:
            self._tokens, self._backprop_tokens = tok2vec(docs, is_train)
        self.slots, self.width, _, _ = self._lower.get_param("W").shape
        features, _ = self._lower(self._tokens, is_train)
        to_host: Callable = self._lower.ops.to_numpy
        self._seen = numpy.ones((self._upper or self._lower).get_dim("nO"), bool)
        self._seen[list(model.attrs["unseen_classes"])] = False
        self.weights = (
            floats(to_host(features)).reshape(len(features), self.slots, -1),
            floats(to_host(self._lower.get_param("b"))).ravel(),
            weights_of(upper, "W") if self._upper else numpy.empty((0, 0), "float32"),
            weights_of(upper, "b") if self._upper else numpy.empty(0, "float32"),
            self._seen,
        )
        self._reader = SimpleNamespace(state2vec=SimpleNamespace(nF=self.slots))

    def score(self, states: Sequence[Any], masks: numpy.ndarray) -> tuple[numpy.ndarray, ...]:
        """Return the scores, and what their backprop needs. There may be more masks than states."""
        ids = ParserStepModel.get_token_ids(self._reader, states)
        hidden, which, scores = self.room_for(len(ids))
        _score_states((*self.weights, ids, masks, hidden, which, scores))
        return scores, ids, hidden, which

    def room_for(self, states: int) -> tuple[numpy.ndarray, ...]:
        """Return empty arrays for the states' hidden units, each unit's best piece, and scores."""
        shape = states, self.width
        scores = numpy.empty((states, len(self._seen)), "float32")
        return numpy.empty(shape, "float32"), numpy.empty(shape, "uint8"), scores


class _Steps(MoveScorer):
    """A stand-in for spaCy's `ParserStepModel` in training."""

    def __init__(self, model: Model, docs: Any) -> None:
        super().__init__(model, docs, is_train=True)
        self.ops = model.ops
        self.attrs = {"dropout_rate": 0.1}  # No setting of spaCy's changes it.
        self._masks = numpy.empty((0, self.width), "float32")
        self._taken: list[tuple[numpy.ndarray, ...]] = []

    def begin_update(self, states: Sequence[Any]) -> tuple[numpy.ndarray, Callable]:
        """Return the states' scores, and a backprop that only keeps the gradient for `finish`."""
        if len(self._masks) < len(states):
            self._masks = self._new_masks(max(len(states), len(self._tokens)))
        scores, *kept = self.score(states, self._masks)
        mask = self._masks[: len(scores)]
        self._masks = self._masks[len(scores) :]
        return scores, lambda d_scores: self._taken.append((*kept, mask, d_scores))

    def room_for_steps(self, count: int) -> tuple[numpy.ndarray, ...]:
        """Return the arguments of `keep` for a kernel to fill in. Only the masks are there."""
        hidden, which, scores = self.room_for(count)
        ids = numpy.empty((count, self.slots), "int32")
        return ids, self._new_masks(count), hidden, which, scores, numpy.empty_like(scores)

    def keep(self, ids: Any, masks: Any, hidden: Any, which: Any, _: Any, d_scores: Any) -> None:
        """Keep the steps that a kernel has taken, for `finish`. Their scores are not needed."""
        self._taken.append((ids, hidden, which, masks, d_scores))

    def _new_masks(self, count: int) -> numpy.ndarray:
        return draw_mask((count, self.width), self.attrs["dropout_rate"] if self._upper else 0)

    def finish(self, _: Any) -> None:
        """Backprop the gradients of all the steps at once, down to the tokens."""
        ops: Any = self._lower.ops
        features, bias, upper, *_ = self.weights
        # The bias's gradient and the features' share one array, so that they take one copy.
        gradients = numpy.zeros(bias.size + features.size, "float32")
        if self._taken:
            ids, hidden, which, mask, d_scores = map(
                numpy.concatenate, zip(*self._taken, strict=True)
            )
            d_hidden = d_scores = floats(d_scores) * self._seen
            if self._upper:
                gemm: Callable = _HOST.gemm if is_on_gpu(self._lower) else ops.gemm
                self._upper.inc_grad("b", d_scores.sum(axis=0))
                self._upper.inc_grad("W", gemm(d_scores, hidden, trans1=True))
                d_hidden = gemm(d_scores, upper) * mask
            d_features = gradients[bias.size :].reshape(features.shape)
            _scatter(d_hidden, which, ids, d_features, gradients[: bias.size])
        lower = self._lower.get_param("W")
        gradients = ops.asarray(gradients)
        d_features = gradients[bias.size :].reshape(len(features), -1)
        d_rows = d_features[1:]
        self._lower.inc_grad("b", gradients[: bias.size].reshape(lower.shape[1:3]))
        self._lower.inc_grad("pad", d_features[0].reshape(1, *lower.shape[:3]))
        self._lower.inc_grad("W", ops.gemm(d_rows, self._tokens, trans1=True).reshape(lower.shape))
        self._backprop_tokens(ops.gemm(d_rows, lower.reshape(-1, lower.shape[3])))

    def clear_memory(self) -> None:
        self._taken.clear()


_SCORING = (
    *(reads(3), reads(1), reads(2), reads(1), reads(1, "boolean")),
    *(reads(2, "int32"), reads(2), writes(2), writes(2, "uint8"), writes(2)),
)


@inlined
def _take_best(
    summed: Array, mask: Array, hidden: Array, which: Array, state: Any, pieces: int
) -> None:
    for unit in range(hidden.shape[1]):
        top, chosen = summed[unit * pieces], 0
        for piece in range(1, pieces):
            value = summed[unit * pieces + piece]
            chosen = piece if value > top else chosen
            top = value if value > top else top
        hidden[state, unit] = top * mask[state, unit]
        which[state, unit] = chosen


@kernel(*_SCORING, INTEGER)
def score_state(
    features: Array,
    bias: Array,
    weights: Array,
    class_bias: Array,
    seen: Array,
    ids: Array,
    mask: Array,
    hidden: Array,
    which: Array,
    scores: Array,
    number: int,
) -> None:
    """Fill in one state's `hidden` units, `which` piece of each was best, and its `scores`.

    Row 0 of `features` stands for a missing token, whose id is -1. Without an upper layer,
    `weights` is empty and the hidden units are the scores.
    """
    width, state = hidden.shape[1], numpy.uint64(number)
    pieces = len(bias) // width
    summed = numpy.empty(len(bias), numpy.float32)
    for place in range(len(bias)):
        summed[place] = bias[place]
    for slot in range(ids.shape[1]):
        token = numpy.uint64(max(ids[state, slot], -1) + 1)
        for place in range(len(bias)):
            summed[place] += features[token, slot, place]
    # Only a constant number of pieces is vectorised, and two is spaCy's.
    if pieces == 2:
        _take_best(summed, mask, hidden, which, state, 2)
    else:
        _take_best(summed, mask, hidden, which, state, pieces)
    lowest = numpy.float32(numpy.inf)
    for move in range(len(seen)):
        if len(weights):
            total = numpy.float32(0)
            for unit in range(width):
                total += hidden[state, unit] * weights[move, unit]
            scores[state, move] = total + class_bias[move]
        else:
            scores[state, move] = hidden[state, move]
        if seen[move]:
            lowest = min(lowest, scores[state, move])
    for move in range(len(seen)):
        if not seen[move]:
            scores[state, move] = lowest - numpy.float32(1)


@kernel(tuple_of(*_SCORING))
def _score_states(arguments: Any) -> None:
    for state in range(len(arguments[5])):
        score_state(*arguments, state)


@kernel(reads(2), reads(2, "uint8"), reads(2, "int32"), writes(3), writes(1))
def _scatter(d_hidden: Array, which: Array, ids: Array, d_features: Array, d_bias: Array) -> None:
    """Add the hidden units' gradient to `d_features` and `d_bias`, through their best pieces."""
    width = d_hidden.shape[1]
    pieces = len(d_bias) // width
    d_summed = numpy.empty(len(d_bias), numpy.float32)
    for state in range(len(ids)):
        for place in range(len(d_bias)):
            d_summed[place] = 0
        for unit in range(width):
            d_summed[unit * pieces + which[state, unit]] = d_hidden[state, unit]
        for place in range(len(d_bias)):
            d_bias[place] += d_summed[place]
        for slot in range(ids.shape[1]):
            token = max(ids[state, slot], -1) + 1
            for place in range(len(d_bias)):
                d_features[token, slot, place] += d_summed[place]
