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

MOVE_CHANCES = "oarlock.move_chances"
"""In `Doc.user_data`, where the NER's runner leaves the probability of each token's move."""


@dataclass
class TrainingParts:
    """The parts of a training that an accelerator may look at or replace."""

    pipes: dict[str, Any]
    tensors: dict[str, Any]
    optimizer: Any
    parsers: dict[str, Any]
    """Those whose gradients are still to be corrected."""
    scan: "Callable[[], Iterable[Example]] | None"
    """Gives every example that training will ever see, if that can be known."""
    has_custom_code: bool
    """Such code may change weights: once for each rank, and where an accelerator does not look."""
    detached: list[Any] = field(default_factory=list)
    """Tensors that the model does not hold until their `write_back` is called."""
    updates: dict[str, Callable] = field(default_factory=dict)
    """Each is called in place of the `update` of the component of its name."""
    stepper: Any = None
    """Takes the optimizer's steps in place of it."""
    merges_sub_batches: bool = False
    """Whether the pieces of `accumulate_gradient` are faster together, even on a CPU."""
    saved_later: list[Any] = field(default_factory=list)
    """Thinc's shims whose weights are to be copied, and then saved in the background."""


@dataclass
class Target:
    """A pipeline that is to train or predict, and what accelerators have put beside it."""

    nlp: "Language"
    training: TrainingParts | None = None
    runners: "dict[str, Callable[[list[Doc]], None]]" = field(default_factory=dict)
    """Each annotates documents in place of the component of its name."""
    example: "type[Example] | None" = None
    """The class to use in place of spaCy's `Example`."""
    scratch: list[Any] = field(default_factory=list)
    """Keys of `Doc.user_data` that mean nothing once a document has been predicted."""
    is_in_bf16: bool = False


@dataclass(frozen=True)
class Accelerator:
    name: str
    find: Callable[[Target], Iterable[Any]]
    """The places to which it applies, if any."""
    apply: Callable[[Target, Any], None]
    """Applies it to one of them."""
    on_device: bool = False
    """Whether it can run on a GPU, where it must first pass a check."""
    check: Callable[[], None] | None = None
    """Raises if it is wrong. Only for one that a batch without dropout would not put to use."""


Guard = Callable[[Accelerator, Callable[[], None]], bool]
"""Calls the function that applies an accelerator. False if it has undone that."""


def accelerate(
    target: Target, accelerators: Iterable[Accelerator], guard: Guard | None = None
) -> list[str]:
    """Apply those that fit, and return their names. Any one of them may be applied alone."""
    applied = []
    for accelerator in accelerators:
        if places := list(accelerator.find(target)):
            apply = partial(_apply, target, accelerator, places)
            if not (guard and accelerator.on_device):
                apply()
            elif not guard(accelerator, apply):
                continue
            applied.append(accelerator.name)
    return list(dict.fromkeys(applied))


def _apply(target: Target, accelerator: Accelerator, places: list[Any]) -> None:
    for place in places:
        accelerator.apply(target, place)
