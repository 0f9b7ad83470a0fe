"""The best moves of spaCy's NER and dependency parser through documents with nothing preset.

Tokens are numbered through a whole batch, in which `ends` says where each document stops.
"""

from functools import partial
from typing import Any

import numpy
from spacy.pipeline import DependencyParser, EntityRecognizer
from spacy.tokens import Doc

from oarlock.accel import MOVE_PROBABILITIES, Accelerator, Target
from oarlock.accel.shared import arcs, transitions
from oarlock.accel.shared.kernels import Array, kernel, reads, tuple_of, writes
from oarlock.patches import internals

_OUTSIDE = 2
"""This value of ENT_IOB means "O". The NER is as free with such a token as with an untagged one."""
TAG_I, TAG_B = 1, 3
ENTITY_MOVES = "BILUO"
"""A move's kind is the position of its name's first letter here."""
BEGIN, INSIDE, LAST, UNIT, OUT = range(5)
WEIGHTS = tuple_of(reads(3), reads(1), reads(2), reads(1), reads(1, "boolean"))
_ROOM = tuple_of(writes(2, "int32"), reads(2), writes(2), writes(2, "uint8"), writes(2))
"""`WEIGHTS` and `_ROOM` together are the arguments of `transitions.score_state`."""
_NUMBERS = reads(1, "int64")
_RESULTS = writes(1, "int64")


def _parsers(target: Target) -> list[tuple[str, Any]]:
    pipes: list[tuple[str, Any]] = list(target.nlp.pipeline)
    return [
        (name, pipe)
        for name, pipe in pipes
        if type(pipe) in (DependencyParser, EntityRecognizer)
        and pipe.cfg["beam_width"] == 1
        and transitions.fits(pipe.model)
    ]


def _take_over(target: Target, named: tuple[str, Any]) -> None:
    name, parser = named
    target.runners[name] = partial(parse, parser)
    target.scratch.append(MOVE_PROBABILITIES)


PREDICTIONS = Accelerator("parser and NER predictions", _parsers, _take_over, on_device=True)


def parse(parser: Any, docs: list[Doc]) -> None:
    """Annotate documents by a parser or an NER: in one kernel if that applies, else by steps."""
    in_one_kernel = _recognise if type(parser) is EntityRecognizer else _attach
    has_tokens = any(map(len, docs))
    if has_tokens and in_one_kernel(parser, docs):
        return
    _step_by_step(parser, docs)


def _step_by_step(parser: Any, docs: list[Doc]) -> None:
    """Take the moves on spaCy's own states, one step of all the documents at a time.

    spaCy's own loop lets go of the GIL, and then takes it back for each look at a state.
    """
    all_states = parser.moves.init_batch(docs)
    if states := [state for state in all_states if not state.is_final()]:
        internals.add_labels_of(parser, docs)
        scorer = transitions.MoveScorer(parser.model, docs, is_train=False)
        ones = numpy.ones((len(states), scorer.width), "float32")
        while states:
            states = parser.transition_states(states, scorer.score(states, ones)[0])
    parser.set_annotations(docs, all_states)


def _recognise(ner: Any, docs: list[Doc]) -> bool:
    """Set the entities. Return False, with nothing done, if the kernel does not apply."""
    given = _columns(docs, "SENT_START", "IS_SPACE", "ENT_IOB", "ENT_TYPE", "ENT_KB_ID")
    starts, is_space, tags, types, _ = given
    # B and I are the odd tags, and the last two rows are the entities' types and ids.
    has_presets = (tags % _OUTSIDE).any() or given[3:].any()
    if has_presets or not moves_of(ner, ENTITY_MOVES, slots=3):
        return False
    tags[:] = _OUTSIDE
    ends = _ends(docs)
    probabilities = take_entity_moves(ner, docs, ends, starts, is_space, tags, types)
    _annotate(ner, docs, ENT_IOB=tags, ENT_TYPE=types)
    listed = probabilities.tolist()
    for doc, end in zip(docs, ends.tolist(), strict=True):
        doc.user_data[MOVE_PROBABILITIES] = listed[end - len(doc) : end]
    return True


def take_entity_moves(ner: Any, docs: Any, ends: Any, *columns: numpy.ndarray) -> numpy.ndarray:
    """Run the NER on Docs or their vectors, and return the probability of each token's move.

    The columns are SENT_START and IS_SPACE, and then ENT_IOB and ENT_TYPE, which get the entities.
    """
    moves = moves_of(ner, ENTITY_MOVES, slots=3)
    assert moves
    probabilities = numpy.ones(ends[-1])
    _entity_moves(*_scoring(ner, docs), *moves, ends, *columns, probabilities)
    return probabilities


def _attach(parser: Any, docs: list[Doc]) -> bool:
    """Set heads and dependencies. Return False, with nothing done, if the kernel does not apply."""
    starts, heads, deps = _columns(docs, "SENT_START", "HEAD", "DEP")
    moves = moves_of(parser, arcs.MOVES, slots=8)
    if moves is None or heads.any() or deps.any() or "subtok" in parser.labels:
        return False
    _arc_moves(*_scoring(parser, docs), *moves, _ends(docs), starts, heads, deps)
    deps.view("uint64")[heads == 0] = parser.moves.root_label
    _annotate(parser, docs, HEAD=heads, DEP=deps)
    return True


def moves_of(parser: Any, letters: str, slots: int) -> tuple[numpy.ndarray, numpy.ndarray] | None:
    """Return each move's kind and label, or None unless moves and features are spaCy's usual."""
    names = list(map(parser.moves.get_class_name, range(parser.moves.n_moves)))
    kinds = numpy.array([letters.find(name[0]) for name in names], "int64")
    if parser.model.layers[1].get_dim("nF") != slots or (kinds < 0).any():
        return None
    labels = [parser.vocab.strings[name[2:]] for name in names]
    return kinds, numpy.array(labels, "uint64").view("int64")


def _scoring(parser: Any, docs: Any) -> tuple[tuple[numpy.ndarray, ...], ...]:
    """Return the kernels' arguments `weights` and `room`."""
    scorer = transitions.MoveScorer(parser.model, docs, is_train=False)
    ids = numpy.empty((1, scorer.slots), "int32")
    ones = numpy.ones((1, scorer.width), "float32")
    return scorer.weights, (ids, ones, *scorer.room_for(1))


def _ends(docs: list[Doc]) -> numpy.ndarray:
    return numpy.cumsum(list(map(len, docs)), dtype="int64")


def _columns(docs: list[Any], *attributes: str) -> numpy.ndarray:
    """Return a row for each attribute, with its value for every token of the batch."""
    table = numpy.concatenate([doc.to_array(attributes) for doc in docs])
    return table.view("int64").T.copy()


def _annotate(parser: Any, docs: list[Any], **columns: numpy.ndarray) -> None:
    table = numpy.column_stack(list(columns.values())).view("uint64")
    hooks = parser.postprocesses
    for doc, end in zip(docs, _ends(docs).tolist(), strict=True):
        doc.from_array(list(columns), table[end - len(doc) : end])
        for hook in hooks:
            hook(doc)


@kernel(WEIGHTS, _ROOM, *[_NUMBERS] * 5, _RESULTS, _RESULTS, writes(1, "float64"))
def _entity_moves(
    weights: Any,
    room: Any,
    kinds: Array,
    labels: Array,
    ends: Array,
    starts: Array,
    is_space: Array,
    tags: Array,
    types: Array,
    probabilities: Array,
) -> None:
    """Set spaCy's ENT_IOB and ENT_TYPE of the tokens in entities, and each move's probability."""
    allowed, first = numpy.empty(5, numpy.int64), 0
    is_valid = numpy.empty(len(kinds), numpy.bool_)
    ids, scores = room[0][0], room[-1][0]
    for end in ends:
        opened, label = -1, 0
        for token in range(first, end):
            ids[0], ids[1], ids[2] = token, opened, token - 1 if opened >= 0 else -1
            transitions.score_state(*weights, *room, 0)
            goes_on = token + 1 < end and starts[token + 1] != 1
            allowed[OUT], allowed[LAST] = opened < 0, opened >= 0
            allowed[UNIT] = opened < 0 and not is_space[token]
            allowed[BEGIN], allowed[INSIDE] = allowed[UNIT] and goes_on, opened >= 0 and goes_on
            best = -1
            for move, kind in enumerate(kinds):
                fits = kind == OUT or (labels[move] == label if label else labels[move] != 0)
                is_valid[move] = allowed[kind] and fits
                if is_valid[move] and (best < 0 or scores[move] > scores[best]):
                    best = move
            if best < 0:
                break
            total = 1.0  # In double precision, as most moves are all but certain.
            for move in range(len(kinds)):
                if is_valid[move] and move != best:
                    total += numpy.exp(scores[move] - scores[best])
            probabilities[token] = 1 / total
            if kinds[best] in (BEGIN, UNIT):
                opened, label = token, labels[best]
            if kinds[best] in (LAST, UNIT):
                for inside in range(opened, token + 1):
                    tags[inside], types[inside] = TAG_B if inside == opened else TAG_I, label
                opened, label = -1, 0
        first = end


@kernel(WEIGHTS, _ROOM, *[_NUMBERS] * 4, _RESULTS, _RESULTS)
def _arc_moves(
    weights: Any,
    room: Any,
    kinds: Array,
    labels: Array,
    ends: Array,
    starts: Array,
    heads: Array,
    deps: Array,
) -> None:
    """Set the offset of the head, and the label, of each token but the roots."""
    allowed, first = numpy.empty(5, numpy.bool_), 0
    ids, scores = room[0][0], room[-1][0]
    for end in ends:
        state, has_more = arcs.new_state(starts[first:end]), end > first
        while has_more:
            arcs.look_at(state, first, ids, allowed)
            transitions.score_state(*weights, *room, 0)
            best = arcs.best_move(scores, kinds, allowed)
            has_more = arcs.take(state, kinds[best], labels[best])
        for token in range(end - first):
            heads[first + token] = state[arcs.HEADS, token]
            deps[first + token] = state[arcs.DEPS, token]
        first = end
