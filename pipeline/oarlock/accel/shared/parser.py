"""The dependency parser's update, with its oracle, its moves and its loss in one kernel.

The costs are those of spaCy's dynamic oracle for arc-eager parsing, with its repairs.
"""

from typing import TYPE_CHECKING, Any

import numpy
from spacy.errors import Errors
from spacy.pipeline import DependencyParser
from spacy.training import Example

from oarlock.accel import Accelerator
from oarlock.accel.shared import arcs, greedy, oracles, transitions
from oarlock.accel.shared.arcs import BUFFER, COUNTS, PLACE, STACK, STARTS
from oarlock.accel.shared.kernels import INTEGER, Array, kernel, reads, writes
from oarlock.patches import internals

if TYPE_CHECKING:
    import pyarrow as pa

    from oarlock.accel.arrays.tokens import Tokenized

_HEAD, _HAS_HEAD, _MOVE, _GOLD_START, _GIVEN_START, _IS_ANNOTATED, _GOLD_LENGTH = range(7)
"""A token's gold. spaCy's oracle takes an unknown head for the document's first token."""
_FIRST_CHILD, _NEXT_SIBLING, _NEXT_START = range(3)
"""The rows of a document's index."""
_FAILED, _NO_ROOM = -1, -2
_GOLD, _NUMBERS = reads(2, "int32"), reads(1, "int64")


class ParserLearner(oracles.MoveLearner):
    """The `Learner` of spaCy's dependency parser."""

    kind, letters, slots = DependencyParser, arcs.MOVES, 8
    reads_columns = False

    def gold_of(self, example: Example) -> numpy.ndarray | None:
        """Return the gold, unless only some of a document with other tokens is parsed."""
        is_annotated = example.y.to_array("DEP") != 0
        if is_annotated.all() or not is_annotated.any():
            is_annotated = is_annotated[:1]
        elif len(example.x) != len(example.y):
            return None
        gold = numpy.zeros((len(example.x), 7), "int32")
        gold[:, _IS_ANNOTATED], gold[:, _GOLD_LENGTH] = is_annotated, len(example.y)
        if not is_annotated.any():
            return gold
        for token, (head, label) in enumerate(zip(*example.get_aligned_parse(), strict=True)):
            if head is not None:
                letter = "L" if head > token else "R"
                backoff = self.numbers.get(f"{letter}-dep", -1)
                gold[token, :_GOLD_START] = head, 1, self.numbers.get(f"{letter}-{label}", backoff)
        starts = internals.sentence_starts_for_parser(example)
        gold[:, _GOLD_START] = [{True: 1, None: 0, False: -1}[start] for start in starts]
        gold[:, _GIVEN_START] = example.x.to_array("SENT_START").astype("int32")
        return gold

    def can_read(self, table: "pa.Table") -> numpy.ndarray:
        """Say no for each document, because spaCy has to make its parse projective."""
        return numpy.zeros(len(table), bool)

    def gold_in(self, tokens: "Tokenized") -> None:
        """Return None, as no document can be read from the columns."""

    def update(self, docs: Any, ends: numpy.ndarray, gold: numpy.ndarray, drop: float) -> float:
        """Follow the model's own moves, and learn from the cost of each, as spaCy does."""
        if not gold[:, _IS_ANNOTATED].any():
            return 0.0
        cut = self.draw_cut()
        steps, room, count = self.begin(docs, drop), 2 * len(gold), _NO_ROOM
        while count == _NO_ROOM:
            room += room // 2
            taken = steps.room_for_steps(room)
            is_met = numpy.zeros(len(self.numbers), bool)
            count = _take_moves(steps.weights, taken, gold, ends, *self.moves, cut, is_met)
        if count == _FAILED:
            raise ValueError(Errors.E1031)
        return self.finish(steps, taken, count, is_met)


UPDATES = Accelerator(
    "the parser's oracle", ParserLearner.find, ParserLearner.take_over, on_device=True
)


@kernel(_GOLD)
def _index_of(gold: Array) -> Array:
    """Return each token's gold children as a linked list, and the next given sentence start."""
    index = numpy.empty((3, len(gold) + 1), numpy.int64)
    for token in range(len(gold) + 1):
        index[_FIRST_CHILD, token], index[_NEXT_START, token] = -1, len(gold)
    for token in range(len(gold) - 1, -1, -1):
        head, is_start = gold[token, _HEAD], gold[token, _GIVEN_START] == 1
        if gold[token, _HAS_HEAD] and head != token:
            index[_NEXT_SIBLING, token] = index[_FIRST_CHILD, head]
            index[_FIRST_CHILD, head] = token
        index[_NEXT_START, token] = token if is_start else index[_NEXT_START, token + 1]
    return index


@kernel(arcs.STATE, _GOLD, reads(2, "int64"), INTEGER, INTEGER, INTEGER)
def _arcs_to(
    state: Array, gold: Array, index: Array, token: int, place: int, limit: int
) -> tuple[int, int]:
    """Count a token's gold head, and its gold children, among the tokens in a place.

    Only the tokens before `limit` count.
    """
    head, child, children = gold[token, _HEAD], index[_FIRST_CHILD, token], 0
    while child >= 0:
        children += 1 if state[PLACE, child] == place and child < limit else 0
        child = index[_NEXT_SIBLING, child]
    is_there = state[PLACE, head] == place and head < limit
    return 1 if gold[token, _HAS_HEAD] and head != token and is_there else 0, children


@kernel(
    arcs.STATE,
    _GOLD,
    reads(2, "int64"),
    _NUMBERS,
    _NUMBERS,
    reads(1, "boolean"),
    writes(1, "int64"),
)
def _fill_costs(
    state: Array,
    gold: Array,
    index: Array,
    kinds: Array,
    labels: Array,
    allowed: Array,
    costs: Array,
) -> int:
    """Fill in each move's cost, which is the gold arcs that it loses. Return the first cheapest."""
    depth, everything = state[COUNTS, arcs.DEPTH], len(gold)
    top, front = state[STACK, depth + 1], state[BUFFER, state[COUNTS, arcs.WAITING] + 1]
    # The buffer counts as far as the next sentence start.
    limit = index[_NEXT_START, front]
    for token in range(min(state[COUNTS, arcs.LAST_BREAK], limit - 1), max(front, 0) - 1, -1):
        limit = token if state[STARTS, token] == 1 else limit
    by_kind = numpy.zeros(5, numpy.int64)
    left = right = -1  # The token that such an arc would give its gold head, if any.
    if front >= 0:
        head, children = _arcs_to(state, gold, index, front, arcs.IN_STACK, everything)
        misses_break = allowed[arcs.BREAK] and gold[front + 1, _GOLD_START] == 1
        by_kind[arcs.SHIFT] = by_kind[arcs.RIGHT] = head + children + (1 if misses_break else 0)
        if gold[front, _HEAD] == top:
            by_kind[arcs.RIGHT], right = by_kind[arcs.RIGHT] - 1, front
        elif not state[arcs.PUT_BACK, front]:
            by_kind[arcs.RIGHT] += _arcs_to(state, gold, index, front, arcs.IN_BUFFER, limit)[0]
    if top >= 0:
        head, children = _arcs_to(state, gold, index, top, arcs.IN_BUFFER, limit)
        by_kind[arcs.REDUCE] = by_kind[arcs.LEFT] = head + children
        if state[arcs.HEADS, top]:
            by_kind[arcs.LEFT] += 1 if gold[top, _HEAD] == state[STACK, depth] else 0
        else:
            head, children = _arcs_to(state, gold, index, top, arcs.IN_STACK, everything)
            by_kind[arcs.REDUCE] -= head + children
            by_kind[arcs.LEFT] += head + children
        if state[STARTS, front] == 1:
            by_kind[arcs.REDUCE] = 0
        if gold[top, _HEAD] == front:
            by_kind[arcs.LEFT], left = by_kind[arcs.LEFT] - 1, top
    if allowed[arcs.BREAK]:
        by_kind[arcs.BREAK] = 1 if gold[front + 1, _GOLD_START] == -1 else 0
        for level in range(depth):
            token = state[STACK, level + 2]
            head, children = _arcs_to(state, gold, index, token, arcs.IN_BUFFER, limit)
            by_kind[arcs.BREAK] += head + children
            by_kind[arcs.BREAK] -= 1 if gold[front, _HEAD] == token else 0
            by_kind[arcs.BREAK] -= 1 if gold[token, _HEAD] == front else 0
    cheapest = 0
    for move, kind in enumerate(kinds):
        costs[move] = by_kind[kind] if allowed[kind] else oracles.INVALID
        child = left if kind == arcs.LEFT else right if kind == arcs.RIGHT else -1
        if allowed[kind] and child >= 0 and gold[child, _HAS_HEAD] and labels[move]:
            costs[move] += 0 if gold[child, _MOVE] == move else 1
        cheapest = move if costs[move] < costs[cheapest] else cheapest
    return cheapest


@kernel(_GOLD, INTEGER, INTEGER)
def _has_gold(gold: Array, start: int, stop: int) -> bool:
    """Say whether a slice of the gold document has an arc. As in Python, -1 is its last token."""
    length, annotated = gold[0, _GOLD_LENGTH], 0
    for token in range(start if start >= 0 else length - 1, stop if stop >= 0 else length - 1):
        annotated += gold[min(token, len(gold) - 1), _IS_ANNOTATED] if token < length else 0
    return annotated > 0


@kernel(
    greedy.WEIGHTS,
    oracles.TAKEN,
    _GOLD,
    _NUMBERS,
    _NUMBERS,
    _NUMBERS,
    INTEGER,
    writes(1, "boolean"),
)
def _take_moves(
    weights: Any,
    taken: Any,
    all_gold: Array,
    ends: Array,
    kinds: Array,
    labels: Array,
    cut: int,
    is_met: Array,
) -> int:
    """Take the model's best moves, fill in a row of `taken` for each, and return their number.

    In a long document it starts anew after each `cut` of the oracle's moves. `is_met` marks the
    moves that have been right.
    """
    ids, masks, hidden, which, scores, d_scores = taken
    costs, allowed = numpy.empty(len(kinds), numpy.int64), numpy.empty(5, numpy.bool_)
    unused, step = numpy.empty(ids.shape[1], numpy.int32), 0
    for doc in range(len(ends)):
        first = ends[doc - 1] if doc else 0
        gold = all_gold[first : ends[doc]]
        index, ahead = _index_of(gold), arcs.new_state(gold[:, _GIVEN_START].astype(numpy.int64))
        has_more = _has_gold(gold, 0, gold[0, _GOLD_LENGTH])
        while has_more:
            state, is_wanted, has_more = ahead.copy(), len(gold) < cut, len(gold) >= cut
            start, moves = ahead[BUFFER, ahead[COUNTS, arcs.WAITING] + 1], 0
            while has_more and moves < cut:
                arcs.look_at(ahead, first, unused, allowed)
                move = _fill_costs(ahead, gold, index, kinds, labels, allowed, costs)
                moves += 1 if costs[move] <= 0 else 0
                has_more = costs[move] <= 0 and arcs.take(ahead, kinds[move], labels[move])
            if moves:
                is_wanted = _has_gold(gold, start, ahead[BUFFER, ahead[COUNTS, arcs.WAITING] + 1])
            last_step = step + cut
            while is_wanted and step <= last_step:
                if step == len(ids):
                    return _NO_ROOM
                arcs.look_at(state, first, ids[step], allowed)
                transitions.score_state(*weights, ids, masks, hidden, which, scores, step)
                if costs[_fill_costs(state, gold, index, kinds, labels, allowed, costs)] > 0:
                    return _FAILED
                oracles.fill_gradient(scores[step], costs, d_scores[step], is_met)
                move = arcs.best_move(scores[step], kinds, allowed)
                is_wanted, step = arcs.take(state, kinds[move], labels[move]), step + 1
    return step
