"""On a GPU, each accelerator repeats a small batch beside the code that it replaces."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from copy import copy
from typing import Any

import numpy
from spacy.tokens import Doc
from thinc.api import Model, PyTorchShim

from oarlock import log
from oarlock.accel import Accelerator, Target
from oarlock.accel.shared.nodes import nodes_of
from oarlock.errors import describe
from oarlock.model.device import module_of, reduced
from oarlock.patches import internals

Probe = Callable[[], dict[str, Any]]
"""A probe runs the batch, and returns its results as named arrays."""

TEXTS = (
    "Anna Berg flew from Oslo to New York on 3 May 2021, and met the board of Unilever there.",
    "Hypotension followed.",
    "No",
)
TOLERANCE = 5e-3
"""An array may differ by this part of its norm.

That is wide, because rounding decides which of two tied maxima is chosen.
"""
_ANNOTATION: Any = "TAG POS MORPH LEMMA HEAD DEP SENT_START ENT_IOB ENT_TYPE".split()  # noqa: SIM905


def predictions(
    target: Target, predict: Callable[[list[Doc]], list[Doc]], docs: list[Doc]
) -> dict[str, Any]:
    """Predict copies of the documents, and return the annotation and each component's vectors."""
    docs = predict([doc.copy() for doc in docs])
    arrays: dict[str, Any] = {}
    arrays["the annotation"] = numpy.concatenate([doc.to_array(_ANNOTATION) for doc in docs])
    for name, pipe in target.nlp.pipeline:
        model = getattr(pipe, "model", None)
        if isinstance(model, Model) and model.has_ref("tok2vec"):
            inner = model.get_ref("tok2vec")
            vectors = inner.predict(docs)
            if isinstance(vectors, list):
                vectors = inner.ops.flatten(vectors)
            arrays[f"the vectors of {name}"] = vectors
    return arrays


class SelfCheck:
    """The `Guard` of a GPU. It undoes an accelerator that fails its check on any rank."""

    def __init__(
        self,
        target: Target,
        probe: Probe,
        allgather: Callable[[bytes], list[bytes]] = lambda data: [data],
    ) -> None:
        self._target = target
        self._probe = probe
        self._allgather = allgather

    def __call__(self, accelerator: Accelerator, apply: Callable[[], None]) -> bool:
        undo = undoing(self._target)
        fault = ""
        try:
            if accelerator.check:
                accelerator.check()
                apply()
            else:
                expected = self._probe_without_noise()
                apply()
                _compare(self._probe_without_noise(), expected)
        except Exception as error:
            log.debug(log.traceback_of(error))
            fault = describe(error).splitlines()[0]
        if faults := list(filter(None, self._allgather(fault.encode()))):
            undo()
            log.warning(
                f'The accelerator "{accelerator.name}" failed its check on a GPU '
                f"({faults[0].decode()}). spaCy's own code runs in its place."
            )
        return not faults

    def _probe_without_noise(self) -> dict[str, Any]:
        """Run the probe with PyTorch's layers in full precision and without dropout."""
        with ExitStack() as stack:
            shims = [shim for node in nodes_of(self._target.nlp) for shim in node.shims]
            for shim in shims:
                if isinstance(shim, PyTorchShim):
                    stack.enter_context(internals.full_precision(shim))
                    stack.enter_context(_without_dropout(internals.torch_module(shim)))
            return self._probe()


@contextmanager
def _without_dropout(module: Any) -> Iterator[None]:
    """Keep a PyTorch model in evaluation mode within this block.

    It has dropout rates of its own, and Thinc turns them on for every update.
    """
    module.eval()
    module.train = lambda mode=True: module
    try:
        yield
    finally:
        del module.train


def undoing(target: Target) -> Callable[[], None]:
    """Return a function that takes back whatever an accelerator does to the target from now on."""
    forwards = [(node, internals.forward_of(node)) for node in nodes_of(target.nlp)]
    holders = [target, target.training] if target.training else [target]
    saved: list[tuple[Any, str, Any, Any]] = []
    for holder in holders:
        for name, value in vars(holder).items():
            content = copy(value) if type(value) in (dict, list) else None
            saved.append((holder, name, value, content))

    def undo() -> None:
        for node, forward in forwards:
            internals.set_forward(node, forward)
        for holder, name, value, content in saved:
            setattr(holder, name, value)
            if content is None:
                continue
            value.clear()
            if isinstance(value, dict):
                value.update(content)
            else:
                value.extend(content)

    return undo


def _compare(actual: dict[str, Any], expected: dict[str, Any]) -> None:
    """Raise unless arrays of floats agree within the tolerance, and all others exactly."""
    if differing := actual.keys() ^ expected.keys():
        raise ArithmeticError(f"only one of the two gives {min(differing)}")
    floats = [name for name, values in expected.items() if values.dtype.kind == "f"]
    wrong = [name for name in expected.keys() - floats if (actual[name] != expected[name]).any()]
    sizes = reduced([expected[name] for name in floats], _norm)
    errors = reduced((actual[name] - expected[name] for name in floats), _norm)
    # A gradient that is truly zero, as that of attention's key bias is, holds only rounding.
    noise = 1e-5 * max(sizes, default=0)
    measured = zip(floats, sizes, errors, strict=True)
    wrong += [name for name, size, error in measured if not error <= TOLERANCE * size + noise]
    if wrong:
        raise ArithmeticError(f"it changes {wrong[0]}")


def _norm(values: Any) -> Any:
    return module_of(values).sqrt((values * values).sum())
