"""The predictions of the parser and the NER."""

from typing import Any

import numpy
from spacy.pipeline import DependencyParser, EntityRecognizer
from spacy.tokens import Doc

from oarlock import internals
from oarlock.kernels import greedy
from oarlock.layers import transitions

_OUTSIDE = 2
"""As a value of ENT_IOB. The NER is as free with such a token as with one that has none."""


def can_parse(pipe: Any) -> bool:
    return (
        type(pipe) in (DependencyParser, EntityRecognizer)
        and pipe.cfg["beam_width"] == 1
        and (
            transitions.fits(pipe.model) or internals.forward_of(pipe.model) is transitions.forward
        )
    )


def parse(parser: Any, docs: list[Doc]) -> None:
    at_once = _recognise if type(parser) is EntityRecognizer else _attach
    if not (any(map(len, docs)) and at_once(parser, docs)):
        _step_by_step(parser, docs)


def _step_by_step(parser: Any, docs: list[Doc]) -> None:
    """spaCy's own loop lets go of the GIL, and then takes it back for each look at a state."""
    every = parser.moves.init_batch(docs)
    if states := [state for state in every if not state.is_final()]:
        internals.add_labels_of(parser, docs)
        scorer = transitions.Scorer(parser.model, docs, is_train=False)
        ones = numpy.ones((len(states), scorer.width), "float32")
        while states:
            states = parser.transition_states(states, scorer.score(states, ones)[0])
    parser.set_annotations(docs, every)


def _recognise(ner: Any, docs: list[Doc]) -> bool:
    """False, with nothing done, where the kernel does not apply."""
    given = _columns(docs, "SENT_START", "IS_SPACE", "ENT_IOB", "ENT_TYPE", "ENT_KB_ID")
    starts, is_space, tags, types, _ = given
    moves = _moves(ner, greedy.ENTITY_MOVES, slots=3)
    if moves is None or (tags % _OUTSIDE).any() or given[3:].any():
        return False
    tags[:] = _OUTSIDE
    greedy.recognise(*_scoring(ner, docs), *moves, _ends(docs), starts, is_space, tags, types)
    _annotate(ner, docs, ENT_IOB=tags, ENT_TYPE=types)
    return True


def _attach(parser: Any, docs: list[Doc]) -> bool:
    starts, heads, deps = _columns(docs, "SENT_START", "HEAD", "DEP")
    moves = _moves(parser, greedy.ARC_MOVES, slots=8)
    if moves is None or heads.any() or deps.any() or "subtok" in parser.labels:
        return False
    greedy.attach(*_scoring(parser, docs), *moves, _ends(docs), starts, heads, deps)
    deps.view("uint64")[heads == 0] = parser.moves.root_label
    _annotate(parser, docs, HEAD=heads, DEP=deps)
    return True


def _moves(parser: Any, letters: str, slots: int) -> tuple[numpy.ndarray, numpy.ndarray] | None:
    """The kind and the label of each, for a parser with spaCy's usual moves and features."""
    names = list(map(parser.moves.get_class_name, range(parser.moves.n_moves)))
    kinds = numpy.array([letters.find(name[0]) for name in names], "int64")
    if parser.model.layers[1].get_dim("nF") != slots or (kinds < 0).any():
        return None
    labels = [parser.vocab.strings[name[2:]] for name in names]
    return kinds, numpy.array(labels, "uint64").view("int64")


def _scoring(parser: Any, docs: list[Doc]) -> tuple[tuple[numpy.ndarray, ...], ...]:
    scorer = transitions.Scorer(parser.model, docs, is_train=False)
    ids, ones = numpy.empty((1, scorer.slots), "int32"), numpy.ones((1, scorer.width), "float32")
    return scorer.weights, (ids, ones, *scorer.room_for(1))


def _ends(docs: list[Doc]) -> numpy.ndarray:
    return numpy.cumsum(list(map(len, docs)), dtype="int64")


def _columns(docs: list[Any], *attributes: str) -> numpy.ndarray:
    table = numpy.concatenate([doc.to_array(attributes) for doc in docs])
    return table.view("int64").T.copy()


def _annotate(parser: Any, docs: list[Any], **columns: numpy.ndarray) -> None:
    table, hooks = numpy.column_stack(list(columns.values())).view("uint64"), parser.postprocesses
    for doc, end in zip(docs, _ends(docs).tolist(), strict=True):
        doc.from_array(list(columns), table[end - len(doc) : end])
        for hook in hooks:
            hook(doc)
