"""Faster paths through spaCy, which give its results to float32 rounding.

`cpu/accelerators.py` and `cuda/accelerators.py` list them for each device.
Weights, and what is saved, stay spaCy's.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from spacy.language import Language
    from spacy.tokens import Doc
    from spacy.training import Example

    from oarlock.accel.arrays.pipeline import ArrayRecognizer, ArrayUpdater

MOVE_PROBABILITIES = "oarlock.move_probabilities"
"""The key in `Doc.user_data` where the NER's runner leaves each token's move probability."""


@dataclass
class TrainingParts:
    """The parts of a training that an accelerator may look at or replace."""

    pipes: dict[str, Any]
    tensors: dict[str, Any]
    optimizer: Any
    parsers: dict[str, Any]
    """These parsers' gradients are still to be corrected."""
    scan: "Callable[[], Iterable[Example]] | None"
    """It yields every example that training will ever see. It is None if they cannot be known."""
    has_custom_code: bool
    """Such code may change weights: once for each rank, and where an accelerator does not look."""
    is_too_large_to_copy: bool = False
    """Such a model is saved from its live arrays, for which the training has to wait."""
    detached: list[Any] = field(default_factory=list)
    """The model does not hold these tensors until their `write_back` is called."""
    updates: dict[str, Callable] = field(default_factory=dict)
    """Each is called in place of the `update` of the component of its name."""
    learners: dict[str, Any] = field(default_factory=dict)
    """These components can learn from gold that is an array."""
    array_updater: "ArrayUpdater | None" = None
    """If it is set, the whole pipeline can learn without Examples."""
    stepper: Any = None
    """If it is set, it takes the optimizer's steps in place of the optimizer."""
    merges_sub_batches: bool = False
    """Whether the sub-batches of `accumulate_gradient` are faster together, even on a CPU."""
    saved_later: list[Any] = field(default_factory=list)
    """The weights of these Thinc shims are copied, and then saved in the background."""


@dataclass
class Target:
    """A pipeline that is to train or predict, and what accelerators have put beside it."""

    nlp: "Language"
    training: TrainingParts | None = None
    runners: "dict[str, Callable[[list[Doc]], None]]" = field(default_factory=dict)
    """Each annotates documents in place of the component of its name."""
    example: "type[Example] | None" = None
    """The class to use in place of spaCy's `Example`."""
    array_recognizer: "ArrayRecognizer | None" = None
    """If it is set, the whole pipeline can predict without Docs."""
    scratch: list[Any] = field(default_factory=list)
    """These keys of `Doc.user_data` mean nothing once a document has been predicted."""
    is_in_bf16: bool = False
    remembered: dict[int, Any] | None = None
    """What layers have made of their weights. It is None whenever those may change."""

    def from_weights(self, layer: Any, make: Callable[[], Any]) -> Any:
        """Return what `make` derives from a layer's weights, and keep it while they are fixed."""
        if self.remembered is None:
            return make()
        if id(layer) not in self.remembered:
            self.remembered[id(layer)] = make()
        return self.remembered[id(layer)]


@dataclass(frozen=True)
class Accelerator:
    """A faster replacement for one part of spaCy, with the way to find and replace that part."""

    name: str
    find: Callable[[Target], Iterable[Any]]
    """It returns the places to which the accelerator applies, if there are any."""
    apply: Callable[[Target, Any], None]
    """It applies the accelerator to one of those places."""
    on_device: bool = False
    """Whether it can run on a GPU, where it must first pass a check."""
    check: Callable[[], None] | None = None
    """It raises if the accelerator is wrong.

    Only an accelerator that a batch without dropout would not put to use needs one.
    """


Guard = Callable[[Accelerator, Callable[[], None]], bool]
"""A guard calls the function that applies an accelerator, and returns False if it undid that."""


def accelerate(
    target: Target, accelerators: Iterable[Accelerator], guard: Guard | None = None
) -> list[str]:
    """Apply the accelerators that fit, and return their names. Any of them may be applied alone."""
    applied = []
    for accelerator in accelerators:
        places = list(accelerator.find(target))
        if not places:
            continue
        apply = partial(_apply, target, accelerator, places)
        if guard and accelerator.on_device:
            if not guard(accelerator, apply):
                continue
        else:
            apply()
        applied.append(accelerator.name)
    return list(dict.fromkeys(applied))


def _apply(target: Target, accelerator: Accelerator, places: list[Any]) -> None:
    for place in places:
        accelerator.apply(target, place)
