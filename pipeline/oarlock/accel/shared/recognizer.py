"""The NER's update, with its oracle, its moves and its loss in one kernel.

The NER takes one move for each token. A token's gold is its move, or -1 if that is unknown, and
three flags: whether it is white space, starts a sentence, and is annotated.
"""

from typing import TYPE_CHECKING, Any

import numpy
from spacy.errors import Errors
from spacy.pipeline import EntityRecognizer
from spacy.training import Example

from oarlock.accel import Accelerator
from oarlock.accel.shared import greedy, oracles, transitions
from oarlock.accel.shared.greedy import BEGIN, INSIDE, LAST, OUT, UNIT
from oarlock.accel.shared.kernels import INTEGER, Array, inlined, kernel, reads, writes
from oarlock.patches import internals

if TYPE_CHECKING:
    import pyarrow as pa

    from oarlock.accel.arrays.tokens import Tokenized

_MOVE, _IS_SPACE, _STARTS, _IS_ANNOTATED = range(4)
_UNKNOWN = -1
_GOLD, _NUMBERS = reads(2, "int16"), reads(1, "int64")


class RecognizerLearner(oracles.MoveLearner):
    """The `Learner` of spaCy's NER."""

    kind, letters, slots = EntityRecognizer, greedy.ENTITY_MOVES, 3
    reads_columns = True

    def gold_of(self, example: Example) -> numpy.ndarray | None:
        """Return the gold, unless entities are preset or forbidden, or a label is new."""
        x, y = example.x, example.y
        given = x.to_array(["IS_SPACE", "SENT_START", "ENT_IOB", "ENT_TYPE"])
        if (given[:, 2] % 2).any() or given[:, 3].any() or y.spans.get(self.pipe.moves.neg_key):
            return None
        is_annotated = y.to_array("ENT_IOB") != 0
        if is_annotated.all() or not is_annotated.any():
            is_annotated = is_annotated[:1]
        elif list(internals.words_of(example)[0]) != list(internals.words_of(example)[1]):
            return None  # spaCy's alignment decides which parts of it have gold.
        tags = example.get_aligned_ner()
        if any(tag not in self.numbers for tag in tags if tag and tag != "-"):
            return None
        gold = numpy.empty((len(x), 4), "int16")
        gold[:, _MOVE] = [self.numbers.get(tag, _UNKNOWN) for tag in tags]
        gold[:, _IS_SPACE], gold[:, _STARTS] = given[:, 0], given[:, 1] == 1
        gold[:, _IS_ANNOTATED] = is_annotated
        return gold

    def can_read(self, table: "pa.Table") -> numpy.ndarray:
        """Say for each document whether it is wholly annotated, and cannot forbid an entity."""
        from oarlock.accel.arrays.entities import has_all_entities

        return has_all_entities(table) & (self.pipe.moves.neg_key is None)

    def gold_in(self, tokens: "Tokenized") -> numpy.ndarray | None:
        """Return the gold. The tokens of an entity whose edges cut a token have no known move."""
        from oarlock.accel.arrays.entities import gold_entities, on_predicted_tokens

        entities = gold_entities(tokens)
        names = [f"{letter}-{name}" for letter in "BILU" for name in entities.names]
        if not self.numbers.keys() >= set(names):
            return None
        moves = numpy.array([self.numbers[name] for name in names], "int16").reshape(4, -1)
        first, last = tokens.overlapping
        begun = entities.starts.searchsorted(last, "right")
        touches_entity = begun > entities.stops.searchsorted(first, "right")
        gold = numpy.zeros((len(first), 4), "int16")
        gold[:, _MOVE] = numpy.where(touches_entity, _UNKNOWN, self.numbers["O"])
        gold[:, _IS_ANNOTATED] = 1
        gold[tokens.ends - numpy.diff(tokens.ends, prepend=0), _STARTS] = 1
        placed, fits = on_predicted_tokens(entities, tokens)
        placed = placed.only(fits)
        lengths = placed.stops - placed.starts
        inside = numpy.repeat(placed.stops - lengths.cumsum(), lengths) + numpy.arange(
            lengths.sum()
        )
        gold[inside, _MOVE] = numpy.repeat(moves[INSIDE, placed.labels], lengths)
        gold[placed.starts, _MOVE] = moves[BEGIN, placed.labels]
        gold[placed.stops - 1, _MOVE] = moves[numpy.where(lengths > 1, LAST, UNIT), placed.labels]
        return gold

    def update(self, docs: Any, ends: numpy.ndarray, gold: numpy.ndarray, drop: float) -> float:
        """Follow the model's own moves, and learn from the cost of each, as spaCy does."""
        if not gold[:, _IS_ANNOTATED].any():
            return 0.0
        cut = self.draw_cut()
        states = numpy.empty((len(ends) + len(gold) // cut, 5), "int64")
        if (count := _first_states(gold, ends, *self.moves, cut, states)) < 0:
            raise ValueError(Errors.E024)
        if not (moves := int((states[:count, 1] - states[:count, 0]).sum())):
            return 0.0
        steps = self.begin(docs, drop)
        taken, is_met = steps.room_for_steps(moves), numpy.zeros(len(self.numbers), bool)
        _take_moves(steps.weights, taken, gold, *self.moves, states[:count], is_met)
        return self.finish(steps, taken, moves, is_met)


UPDATES = Accelerator(
    "the NER's oracle", RecognizerLearner.find, RecognizerLearner.take_over, on_device=True
)


@kernel(_GOLD, _NUMBERS, _NUMBERS, *[INTEGER] * 4, writes(1, "int64"))
def _fill_costs(
    gold: Array,
    kinds: Array,
    labels: Array,
    token: int,
    end: int,
    opened: int,
    label: int,
    costs: Array,
) -> None:
    """Fill in each move's cost at a token. An entity with `label` may have been `opened` before."""
    move, goes_on = gold[token, _MOVE], token + 1 < end and not gold[token + 1, _STARTS]
    right = kinds[move] if move >= 0 else _UNKNOWN
    # An entity is sunk if it is wrong already, and may then end anywhere.
    is_sunk = False
    if opened >= 0:
        first = gold[opened, _MOVE]
        is_sunk = first < 0 or kinds[first] not in (BEGIN, UNIT) or labels[first] != label
    following = OUT
    if token + 1 < end:
        following = kinds[gold[token + 1, _MOVE]] if gold[token + 1, _MOVE] >= 0 else _UNKNOWN
    nothing_follows = following in (OUT, _UNKNOWN)
    for number, kind in enumerate(kinds):
        if kind == OUT:
            is_valid, is_wrong = opened < 0, right in (BEGIN, UNIT)
        elif kind in (BEGIN, UNIT):
            is_valid = opened < 0 and labels[number] != 0 and not gold[token, _IS_SPACE]
            is_valid = is_valid and (goes_on or kind == UNIT)
            is_wrong = move >= 0 and number != move
        elif kind == LAST:
            is_valid = opened >= 0 and labels[number] == label
            is_wrong = right == INSIDE and not is_sunk
        else:
            is_valid = opened >= 0 and labels[number] == label and goes_on
            is_wrong = (
                (right == LAST and not (is_sunk and nothing_follows))
                or (right == OUT and not nothing_follows)
                or (right == UNIT and following != OUT)
            )
        costs[number] = (1 if is_wrong else 0) if is_valid else oracles.INVALID


@inlined
def _after(kind: int, of_move: int, token: int, opened: int, label: int) -> tuple[int, int]:
    """Return the first token and the label of the entity that is open after a move."""
    if kind == BEGIN:
        return token, of_move
    return (opened, label) if kind == INSIDE else (-1, 0)


@inlined
def _has_gold(gold: Array, start: int, stop: int) -> bool:
    annotated = 0
    for token in range(start, stop):
        annotated += gold[token, _IS_ANNOTATED]
    return annotated > 0


@kernel(_GOLD, _NUMBERS, _NUMBERS, _NUMBERS, INTEGER, writes(2, "int64"))
def _first_states(
    gold: Array, ends: Array, kinds: Array, labels: Array, cut: int, states: Array
) -> int:
    """Fill in the states that an update starts from, and count them. -1 says that the oracle fails.

    A long document has one after each `cut` of the oracle's moves. A state is its first token, the
    token at which it stops, its document's end, and its open entity's first token and label.
    """
    costs = numpy.empty(len(kinds), numpy.int64)
    count = first = 0
    for end in ends:
        opened, label = -1, 0
        for start in range(first, end if _has_gold(gold, first, end) else first, cut):
            stop = min(start + cut, end)
            # spaCy does not look at a document's last token here, and takes none for all.
            looked = stop if stop < end else end - 1
            if end - first < cut or looked == start or _has_gold(gold, start, looked):
                states[count, 0], states[count, 1] = start, min(stop + 1, end)
                states[count, 2], states[count, 3], states[count, 4] = end, opened, label
                count += 1
            for token in range(start, stop if end - first >= cut else start):
                _fill_costs(gold, kinds, labels, token, end, opened, label, costs)
                move = 0
                while move < len(costs) and costs[move]:
                    move += 1
                if move == len(costs):
                    return -1
                opened, label = _after(kinds[move], labels[move], token, opened, label)
        first = end
    return count


@kernel(
    greedy.WEIGHTS,
    oracles.TAKEN,
    _GOLD,
    _NUMBERS,
    _NUMBERS,
    reads(2, "int64"),
    writes(1, "boolean"),
)
def _take_moves(
    weights: Any, taken: Any, gold: Array, kinds: Array, labels: Array, states: Array, is_met: Array
) -> None:
    """Take each state's best moves, and fill in a row of `taken` for each.

    `is_met` marks the moves that have been right.
    """
    ids, masks, hidden, which, scores, d_scores = taken
    costs, step = numpy.empty(len(kinds), numpy.int64), 0
    for state in range(len(states)):
        end, opened, label = states[state, 2], states[state, 3], states[state, 4]
        for token in range(states[state, 0], states[state, 1]):
            ids[step, 0], ids[step, 1] = token, opened
            ids[step, 2] = token - 1 if opened >= 0 else -1
            transitions.score_state(*weights, ids, masks, hidden, which, scores, step)
            _fill_costs(gold, kinds, labels, token, end, opened, label, costs)
            oracles.fill_gradient(scores[step], costs, d_scores[step], is_met)
            best = -1
            for move in range(len(kinds)):
                if costs[move] < oracles.INVALID and (
                    best < 0 or scores[step, move] > scores[step, best]
                ):
                    best = move
            opened, label = _after(kinds[best], labels[best], token, opened, label)
            step += 1
