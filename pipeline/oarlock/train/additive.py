"""Finding out, before training, whether custom code gives the same gradient when split."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy
from spacy.training import Example

from oarlock import internals
from oarlock.errors import NotAdditive
from oarlock.train.arrays import beside, on_host
from oarlock.train.parsers import unseen_classes
from oarlock.train.replica import Replica
from oarlock.train.tensors import component_of, scalers_of


def check_additive(replica: Replica, examples: list[Example]) -> None:
    """Compare the gradient of a batch with the sum over its halves, on this rank alone."""
    halves = [examples[: len(examples) // 2], examples[len(examples) // 2 :]]
    with _shaken(replica):
        whole, again = _gradient(replica, [examples]), _gradient(replica, [examples])
        split = _gradient(replica, halves)
    scalers = scalers_of(replica.tensors)
    for scaler in scalers:
        internals.set_overflowed(scaler, False)
    rounding = 5e-2 if scalers else 1e-3
    for name in reversed(whole):
        scale = float(numpy.linalg.norm(whole[name]))
        # Dropout that cannot be turned off shows as a difference between two whole batches.
        noise = float(numpy.linalg.norm(whole[name] - again[name]))
        difference = float(numpy.linalg.norm(whole[name] - split[name]))
        if difference > rounding * scale + 3 * noise + 1e-6:
            raise NotAdditive(
                f"The gradient of {component_of(name)} on a batch differs by "
                f"{difference / max(scale, 1e-12):.0%} from the sum over its halves, as for "
                "a mean loss or batch normalisation. Several ranks would change the recipe. "
                "Sum its loss over the examples, or use --ranks 1."
            )


@contextmanager
def _shaken(replica: Replica) -> Iterator[None]:
    """Output layers start at zero, which would hide every layer beneath them."""
    zeros = [tensor.weights for tensor in replica.tensors.values() if not tensor.weights.any()]
    noise = numpy.random.default_rng(0)
    for weights in zeros:
        weights[...] = beside(weights, noise.normal(0, 0.05, weights.shape).astype("float32"))
    try:
        yield
    finally:
        for weights in zeros:
            weights[...] = 0


def _gradient(replica: Replica, parts: list[list[Example]]) -> dict[str, numpy.ndarray]:
    """Leaves the model as it was."""
    found = {name: numpy.zeros(t.weights.shape, "float32") for name, t in replica.tensors.items()}
    for part in parts:
        unseen = {name: set(unseen_classes(parser)) for name, parser in replica.parsers.items()}
        replica.updater.update(part, 0.0, (0,), 1.0)
        for name, parser in replica.parsers.items():
            unseen_classes(parser).update(unseen[name])
        for name, tensor in replica.tensors.items():
            if (gradient := tensor.gradient()) is not None:
                found[name] += on_host(gradient)
                tensor.clear_gradient()
    return found
