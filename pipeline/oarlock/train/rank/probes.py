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
    """Return a few of the first hundred examples.

    Long ones, which might not fit a GPU together, are taken last.
    """
    sample: list[Example] = []
    for example in sorted(islice(examples, 100), key=lambda example: max(len(example), TOKENS)):
        sample.append(example)
        fewest = 2 if len(example) > TOKENS else 4
        if len(sample) >= fewest and sum(map(len, sample)) > TOKENS:
            break
    return sample


@contextmanager
def shaken(tensors: dict[str, Tensor]) -> Iterator[None]:
    """Put noise in the tensors that are all zeros, for the length of the block.

    Output layers start at zero, which would hide the gradient of every layer beneath them.
    """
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
    """Return the gradient of each tensor that gets one, summed over the parts."""
    sums: dict[str, Any] = {}
    unseen = [(unseen_classes(parser), set(unseen_classes(parser))) for parser in parsers]
    for part in parts:
        try:
            updater.update(part, 0.0, (0,), 1.0)
        finally:
            for classes, before in unseen:
                classes.update(before)
            for name, tensor in tensors.items():
                if (gradient := tensor.gradient()) is not None:
                    sums[name] = sums.get(name, 0) + gradient
                    tensor.clear_gradient()
    return sums


@contextmanager
def comparable_parsers(target: Target, parsers: Iterable[Any]) -> Iterator[None]:
    """Turn off the parsers' fixed dropout, for the length of the block.

    The parsers that no accelerator has taken over are corrected for that time too.
    """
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
