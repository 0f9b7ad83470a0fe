"""Corrections that make spaCy's gradients add up over the shares of a batch. They are always on."""

import random
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from spacy.language import Language
from spacy.pipeline import (
    DependencyParser,
    EntityLinker,
    EntityRecognizer,
    EntityRuler,
    SpanRuler,
    TextCategorizer,
)
from spacy.pipeline.transition_parser import Parser
from spacy.training import Example
from thinc.api import Model

from oarlock.patches import internals
from oarlock.patches.internals import Forward

_BUILTIN = ("spacy.", "spacy_transformers.", "spacy_curated_transformers.")


def parsers_of(nlp: Language, frozen: Iterable[str]) -> dict[str, Any]:
    """Return the dependency parsers and NERs that are not frozen, by name."""
    return {
        name: pipe for name, pipe in nlp.pipeline if isinstance(pipe, Parser) and name not in frozen
    }


def add_labels(nlp: Language, parsers: dict[str, Any], examples: Iterable[Example]) -> None:
    """Add every label that an NER will meet, before training starts.

    The NER adds labels as it meets them, which would resize one rank's model alone.
    """
    # The dependency parser adds none. Each would give it a copy of SHIFT to share its score with.
    adding = [name for name, parser in parsers.items() if not isinstance(parser, DependencyParser)]
    if not adding:
        return
    met = {name: _preset_labels(nlp, name) for name in adding}
    for example in examples:
        for name in adding:
            met[name] |= parsers[name].moves.get_doc_labels(example.y)
    for name, labels in met.items():
        for label in sorted(labels):
            parsers[name].add_label(label)


def correct_parser(parser: Any) -> None:
    """Make a parser's gradient for one document independent of the others in its batch."""
    internals.wrap_forward(parser.model.get_ref("lower"), _zero_for_missing_features)
    internals.wrap_forward(parser.model, _unseen_scored_by_row)


def _preset_labels(nlp: Language, name: str) -> set[str]:
    """Return the entity labels that earlier components set, which the NER adds as it predicts."""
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
    """Return a parser's live set of unseen classes. Its `update` removes each one that it meets."""
    return parser.model.attrs["unseen_classes"]


def is_builtin(nlp: Language) -> bool:
    """Say whether all components are spaCy's own, which are known to leave their examples alone."""
    modules = (
        getattr(pipe, "__module__", None) or type(pipe).__module__ for _, pipe in nlp.pipeline
    )
    return all(module.startswith(_BUILTIN) for module in modules)


class Updater:
    """The backprop of examples through a pipeline: `Language.update`, made safe to split."""

    def __init__(
        self,
        nlp: Language,
        frozen: Iterable[str],
        annotating: Iterable[str],
        updates: Mapping[str, Callable] | None = None,
    ) -> None:
        """`updates` replace components' own, and may be added to later."""
        self._nlp = nlp
        self._updates = {} if updates is None else updates
        self._pipeline = list(nlp.pipeline)
        self._annotating = set(annotating)
        updatable = {name for name, pipe in self._pipeline if hasattr(pipe, "update")}
        self._updated = updatable - set(frozen)
        self._copies_examples = bool(self._annotating) or not is_builtin(nlp)
        for _, pipe in self._pipeline:
            if isinstance(pipe, EntityLinker):
                # It skips a batch without candidates, which must not depend on how that is split.
                pipe.batch_has_learnable_example = _has_entities  # type: ignore[method-assign]
            if type(pipe).__name__ == "CuratedTransformer":
                # It calls `float` on an array of one loss, which NumPy refuses from 2.4 on.
                vars(sys.modules[type(pipe).__module__])["float"] = lambda loss: loss.item()

    def update(
        self, examples: list[Example], drop: float, draw: tuple[int, ...], weight: float
    ) -> dict[str, float]:
        """Add the examples' gradients and return their losses.

        `draw` seeds Python's `random` alike in all shares, for the parser's cut size. `weight` is
        these examples' part of their batch, for the losses that are means.
        """
        try:
            return self._update(examples, drop, draw, weight)
        finally:
            # Listeners would keep a batch's activations, even those that memory has run out on.
            for _, pipe in self._pipeline:
                for listener in getattr(pipe, "listeners", ()):
                    internals.clear_listener(listener)

    def _update(
        self, examples: list[Example], drop: float, draw: tuple[int, ...], weight: float
    ) -> dict[str, float]:
        if self._copies_examples:
            examples = [Example(example.x.copy(), example.y) for example in examples]
        losses: dict[str, float] = {}
        pending = []
        for name, pipe in self._pipeline:
            if name in self._updated:
                random.seed(" ".join(map(str, (name, *draw))))
                update = self._updates.get(name) or pipe.update  # type: ignore[attr-defined]
                update(examples, drop=drop, sgd=None, losses=losses)
                if isinstance(pipe, TextCategorizer | EntityLinker):
                    losses[name] *= weight
                if listeners := getattr(pipe, "listeners", None):
                    pending.append(_Backprop(listeners[-1]))
            if name in self._annotating:
                docs = [example.x for example in examples]
                docs = internals.run_pipe(self._nlp, name, pipe, docs, self._nlp.batch_size)
                for example, doc in zip(examples, docs, strict=False):
                    example.predicted = doc
        for backprop in pending:
            backprop.finish()
        return {name: float(loss) for name, loss in losses.items()}


def _has_entities(examples: Iterable[Example]) -> bool:
    return any(example.predicted.ents for example in examples)


class _Backprop:
    """The backprop of a shared layer's last listener, which notes whether it has been called.

    The shared layer learns only when that listener calls back. The parser does not on a share with
    no gold, and the other listeners' gradients would be lost.
    """

    def __init__(self, listener: Any) -> None:
        self._outputs, self._backprop = internals.sent_to_listener(listener)
        self._called = False
        if self._backprop is not None:
            internals.set_listener_backprop(listener, self)

    def __call__(self, *gradient: Any, **more: Any) -> Any:
        assert self._backprop
        self._called = True
        return self._backprop(*gradient, **more)

    def finish(self) -> None:
        """Call the backprop with no gradient of its own, if the listener has not called it."""
        if self._backprop is None or self._called:
            return
        if hasattr(self._outputs, "all_outputs"):  # They are spacy-curated-transformers'.
            self._backprop([], outputs_to_backprop=())
        else:
            self._backprop([zeros for output in self._outputs for zeros in _zeros_like(output)])


def _zeros_like(output: Any) -> list[Any]:
    """Return a list of a document's zero gradient, or an empty one if listeners send it none."""
    if hasattr(output, "shape"):
        return [output * 0]
    if not getattr(output, "tensors", None):
        return []
    # For a transformer's output, listeners send back the last hidden state's gradient.
    hidden = type(output.model_output)(last_hidden_state=output.tensors[0] * 0)
    return [type(output)(output.wordpieces, hidden, output.align)]
