"""Gradients of a few examples, taken without a trace, to check how the model computes them."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import numpy
from spacy.training import Example

from oarlock.accel import Target
from oarlock.model.device import beside
from oarlock.model.selfcheck import undoing
from oarlock.patches import corrections, internals
from oarlock.patches.corrections import Updater, unseen_classes
from oarlock.patches.internals import Forward
from oarlock.patches.tensors import Tensor

TOKENS = 500


def sample_of(examples: Iterable[Example]) -> list[Example]:
    """A few of the first hundred. Long ones, which might not fit a GPU together, come last."""
    sample: list[Example] = []
    for example in sorted(islice(examples, 100), key=lambda example: max(len(example), TOKENS)):
        sample.append(example)
        if len(sample) >= (2 if len(example) > TOKENS else 4) and sum(map(len, sample)) > TOKENS:
            break
    return sample


@contextmanager
def shaken(tensors: dict[str, Tensor]) -> Iterator[None]:
    """Output layers start at zero, which would hide every layer beneath them."""
    zeros = [tensor.weights for tensor in tensors.values() if not tensor.weights.any()]
    noise = numpy.random.default_rng(0)
    for weights in zeros:
        weights[...] = beside(weights, noise.normal(0, 0.05, weights.shape).astype("float32"))
    try:
        yield
    finally:
        for weights in zeros:
            weights[...] = 0


def gradients_of(
    parts: list[list[Example]], tensors: dict[str, Tensor], parsers: Iterable[Any], updater: Updater
) -> dict[str, Any]:
    """Summed over the parts, for the tensors that get one."""
    found: dict[str, Any] = {}
    unseen = [(unseen_classes(parser), set(unseen_classes(parser))) for parser in parsers]
    for part in parts:
        try:
            updater.update(part, 0.0, (0,), 1.0)
        finally:
            for classes, before in unseen:
                classes.update(before)
            for name, tensor in tensors.items():
                if (gradient := tensor.gradient()) is not None:
                    found[name] = found.get(name, 0) + gradient
                    tensor.clear_gradient()
    return found


@contextmanager
def comparable_parsers(target: Target, parsers: Iterable[Any]) -> Iterator[None]:
    """Corrected if no accelerator has taken them over, and without their fixed dropout."""
    assert target.training
    undo = undoing(target)
    for parser in target.training.parsers.values():
        corrections.correct_parser(parser)
    for parser in parsers:
        internals.wrap_forward(parser.model, _without_hidden_dropout)
    try:
        yield
    finally:
        undo()


def _without_hidden_dropout(forward: Forward) -> Forward:
    def quiet(model: Any, docs: Any, is_train: bool) -> Any:
        steps, backprop = forward(model, docs, is_train)
        steps.attrs["dropout_rate"] = 0.0
        return steps, backprop

    return quiet
