"""Backprop of some examples through a pipeline: `Language.update`, made safe to split."""

from collections.abc import Callable, Iterable
from typing import Any

from spacy.language import Language
from spacy.pipeline import EntityLinker, TextCategorizer
from spacy.training import Example

from oarlock import internals
from oarlock.train.plan import seed_python


def is_builtin(nlp: Language) -> bool:
    """Whether all components are spaCy's own, which are known to leave their examples alone."""
    modules = (
        getattr(pipe, "__module__", None) or type(pipe).__module__ for _, pipe in nlp.pipeline
    )
    return all(module.startswith(("spacy.", "spacy_transformers.")) for module in modules)


class Updater:
    def __init__(self, nlp: Language, frozen: Iterable[str], annotating: Iterable[str]) -> None:
        self._nlp = nlp
        self._pipeline = list(nlp.pipeline)
        self._annotating = set(annotating)
        self._updated = {name for name, p in self._pipeline if hasattr(p, "update")} - set(frozen)
        self._copy = bool(self._annotating) or not is_builtin(nlp)
        for _, pipe in self._pipeline:
            if isinstance(pipe, EntityLinker):
                # It skips a batch without candidates, which must not depend on how that is split.
                pipe.batch_has_learnable_example = _has_entities  # type: ignore[method-assign]

    def update(
        self, examples: list[Example], drop: float, draw: tuple[int, ...], weight: float
    ) -> dict[str, float]:
        """Add the examples' gradients and return their losses.

        `draw` seeds Python's `random` alike in all shares, for the parser's cut size. `weight` is
        these examples' part of their batch, for the losses that are means.
        """
        if self._copy:
            examples = [Example(example.x.copy(), example.y) for example in examples]
        losses: dict[str, float] = {}
        pending = []
        for name, pipe in self._pipeline:
            if name in self._updated:
                seed_python(name, *draw)
                pipe.update(examples, drop=drop, sgd=None, losses=losses)  # type: ignore[attr-defined]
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
    """A shared layer learns only when its last listener calls back, which that may never do.

    The parser does not on a share with no gold, and the other listeners' gradients would be lost.
    """

    def __init__(self, listener: Any) -> None:
        self._outputs, self._backprop = internals.sent_to_listener(listener)
        self._called = False
        if self._backprop is not None:
            internals.set_listener_backprop(listener, self)

    def __call__(self, gradient: Any) -> Any:
        assert self._backprop
        self._called = True
        return self._backprop(gradient)

    def finish(self) -> None:
        if self._backprop is not None and not self._called:
            self._backprop([_zeros_like(output) for output in self._outputs])


def _zeros_like(output: Any) -> Any:
    if not hasattr(output, "model_output"):
        return output * 0
    # A transformer's output, of which listeners send back the last hidden state's gradient.
    zeros: Callable = type(output.model_output)
    hidden = {"last_hidden_state": output.tensors[0] * 0} if output.tensors else {}
    return type(output)(output.wordpieces, zeros(**hidden), output.align)
