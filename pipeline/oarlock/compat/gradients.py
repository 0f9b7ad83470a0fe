"""The corrections that make the gradients of spaCy's parser and NER add up over shares."""

from collections.abc import Callable, Iterable
from typing import Any

from spacy.language import Language
from spacy.pipeline import DependencyParser, EntityRecognizer, EntityRuler, SpanRuler
from spacy.pipeline.transition_parser import Parser
from spacy.training import Example
from thinc.api import Model

from oarlock.accel.cpu import transitions
from oarlock.compat import internals
from oarlock.compat.internals import Forward


def parsers_of(nlp: Language, frozen: Iterable[str]) -> dict[str, Any]:
    return {name: p for name, p in nlp.pipeline if isinstance(p, Parser) and name not in frozen}


def correct(nlp: Language, frozen: Iterable[str], examples: Iterable[Example]) -> None:
    parsers = parsers_of(nlp, frozen)
    # The dependency parser adds none. Each would give it a copy of SHIFT to share its score with.
    adding = [name for name, parser in parsers.items() if not isinstance(parser, DependencyParser)]
    met: dict[str, set[str]] = {name: _preset_labels(nlp, name) for name in adding}
    for example in examples if adding else ():
        for name in adding:
            met[name] |= parsers[name].moves.get_doc_labels(example.y)
    for name, parser in parsers.items():
        # The NER adds labels as it meets them, which would resize one rank's model alone.
        for label in sorted(met.get(name, ())):
            parser.add_label(label)
        if transitions.fits(parser.model):
            internals.set_forward(parser.model, transitions.forward)
        else:
            internals.wrap_forward(parser.model.get_ref("lower"), _zero_for_missing_features)
            internals.wrap_forward(parser.model, _unseen_scored_by_row)


def _preset_labels(nlp: Language, name: str) -> set[str]:
    """Entities that earlier components set. The NER would add their labels when it predicts."""
    if not isinstance(nlp.get_pipe(name), EntityRecognizer):
        return set()
    earlier = [pipe for _, pipe in nlp.pipeline[: nlp.pipe_names.index(name)]]
    setters = [
        pipe
        for pipe in earlier
        if isinstance(pipe, EntityRuler | EntityRecognizer)
        or (isinstance(pipe, SpanRuler) and pipe.annotate_ents)
    ]
    return {label for pipe in setters for label in pipe.labels}


def _zero_for_missing_features(forward: Forward) -> Forward:
    """For a missing feature, id -1, spaCy's gradient reads the last token. Make that a zero row."""

    def corrected(model: Model, tokens: Any, is_train: bool) -> tuple[Any, Callable]:
        if not is_train:
            return forward(model, tokens, is_train)
        padded = model.ops.alloc2f(len(tokens) + 1, tokens.shape[1])
        padded[:-1] = tokens
        features, backprop = forward(model, padded, is_train)
        return features[:-1], backprop

    return corrected


def _unseen_scored_by_row(forward: Forward) -> Forward:
    """spaCy gives unseen classes the batch's lowest score. Give them the state's own lowest."""

    def by_row(step: Forward) -> Forward:
        def corrected(model: Model, states: Any, is_train: bool) -> tuple[Any, Callable]:
            scores, backprop = step(model, states, is_train)
            unseen = internals.unseen_mask(model)
            if not unseen.all():
                # Just below the lowest, so that an unseen class never wins a tie.
                scores[:, unseen] = scores[:, ~unseen].min(axis=1, keepdims=True) - 1
            return scores, backprop

        return corrected

    def corrected(model: Model, docs: Any, is_train: bool) -> tuple[Any, Callable]:
        step_model, backprop = forward(model, docs, is_train)
        if is_train and model.attrs["unseen_classes"]:
            internals.wrap_forward(step_model, by_row)
        return step_model, backprop

    return corrected


def unseen_classes(parser: Any) -> set[int]:
    """The live set, from which `update` removes each class that it meets."""
    return parser.model.attrs["unseen_classes"]
