"""A bag of words, trained on those of its millions of weights that the corpus can reach.

The others never get a gradient, so they stay at zero. They are put back when the model is saved.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import murmurhash
import numpy
from spacy.attrs import LOWER, ORTH
from spacy.training import Example
from spacy.util import minibatch
from thinc.api import Model, Optimizer
from thinc.layers import sparselinear

from oarlock.accel import Accelerator, Target
from oarlock.accel.shared import nodes
from oarlock.accel.shared.nodes import floats, is_chain_of, kind_of, weights_of
from oarlock.errors import OarlockError
from oarlock.patches import internals


def buckets_of(keys: numpy.ndarray, length: int) -> numpy.ndarray:
    """Return the two buckets of each key, as Thinc finds them, in an array of two rows."""
    packed = [key.to_bytes(8, "little") for key in keys.tolist()]
    hashes = [[murmurhash.hash(key, seed) for key in packed] for seed in (0, 1)]
    return numpy.array(hashes, "int64") % 2**32 % length


class BagOfWords:
    """The `Tensor` in place of a `SparseLinear`'s weights: a row of classes for each bucket."""

    scaler = None

    def __init__(self, ngrams: Model, layer: Model, examples: Iterable[Example]) -> None:
        self.key = layer.id, "W"
        self._layer = layer
        self._length = layer.get_dim("length")
        whole: Any = layer.get_param("W").reshape((-1, self._length))
        self._reached = whole.any(axis=0)
        for batch in minibatch(examples, 256):
            keys = ngrams.predict([example.x for example in batch])[0]
            self._reached[buckets_of(keys, self._length)] = True
        self._rows = (self._reached.cumsum() - 1).clip(0).astype("int32")
        self.weights = floats(whole[:, self._reached].T)
        self._gradient: Any = None
        internals.set_forward(layer, self._forward)

    def keep_in(self, array: Any) -> None:
        """Make this array the live weights."""
        self.weights = array

    def gradient(self) -> Any:
        """Return the gradient of the reachable weights, or None if there is none."""
        return self._gradient

    def bind_gradient(self, array: Any) -> None:
        """Make backprop add into this array."""
        self._gradient = array

    def clear_gradient(self) -> None:
        """Forget the gradient."""
        self._gradient = None

    def widened(self, values: numpy.ndarray) -> Any:
        """Return the reachable weights, or their gradient, in Thinc's layout of all the weights."""
        whole = numpy.zeros((values.shape[1], self._length), "float32")
        whole[:, self._reached] = values.T
        return whole.ravel()

    def write_back(self) -> None:
        """Give the trained weights to Thinc's layer, so that they are saved with it."""
        self._layer.set_param("W", self.widened(self.weights))

    def _forward(self, model: Model, features: Any, is_train: bool) -> tuple[Any, Callable]:
        keys, counts, lengths = features
        ops: Any = model.ops
        buckets = buckets_of(keys, self._length)
        rows, reached = self._rows[buckets], self._reached[buckets]
        docs = numpy.arange(len(lengths), dtype="int32").repeat(lengths)
        scores = numpy.tile(weights_of(model, "b"), (len(lengths), 1))
        for hash_rows, is_reached in zip(rows, reached, strict=True):
            ops.scatter_add(scores, docs, self.weights[hash_rows] * (counts * is_reached)[:, None])

        def backprop(d_scores: Any) -> Any:
            if not reached.all():
                raise OarlockError("A batch has words that the training corpus did not have.")
            if self._gradient is None:
                self._gradient = numpy.zeros_like(self.weights)
            d_rows = floats(d_scores[docs] * counts[:, None])
            for hash_rows in rows:
                ops.scatter_add(self._gradient, hash_rows, d_rows)
            model.inc_grad("b", d_scores.sum(axis=0))
            return features

        return scores, backprop


def _bags_in(target: Target) -> Iterator[tuple[Model, Model]]:
    """Yield the n-gram extractor and the sparse layer of each bag that can be narrowed."""
    training = target.training
    if not (training and training.scan) or training.has_custom_code:
        return
    # Thinc's optimizer leaves a zero without a gradient alone. Averages need the layer's shape.
    if type(training.optimizer) is not Optimizer or training.optimizer.averages is not None:
        return
    for pipe in training.pipes.values():
        for node in pipe.model.walk():
            if not is_chain_of(node, "extract_ngrams", "resizable"):
                continue
            ngrams, resizable = node.layers
            layer = resizable.layers[0]
            if (
                ngrams.attrs["attr"] in (ORTH, LOWER)
                and kind_of(layer) == "sparselinear"
                and not layer.attrs["v1_indexing"]
            ):
                yield ngrams, layer


def _narrow(target: Target, layers: tuple[Model, Model]) -> None:
    training = target.training
    assert training and training.scan
    bag = BagOfWords(*layers, training.scan())
    training.detached.append(bag)
    for name, tensor in list(training.tensors.items()):
        if tensor.key == bag.key:
            training.tensors[name] = bag


def _is_sparse_linear(node: Model) -> bool:
    return kind_of(node) == "sparselinear"


def _forward(model: Model, features: Any, is_train: bool) -> tuple[Any, Callable]:
    """Run a bag that trains all its weights. Thinc would add its gradient through a new array."""
    scores, backprop = sparselinear.forward(model, features, is_train)
    if is_train and model.has_grad("W"):
        internals.set_sparse_layer(backprop, _OwnGradient(model))
    return scores, backprop


class _OwnGradient:
    """A stand-in for the layer and its ops, which hands out the live gradient as that new array."""

    def __init__(self, model: Model) -> None:
        self.ops = self
        self.attrs = model.attrs
        self.get_dim = model.get_dim
        self._model = model

    def alloc(self, shape: tuple[int]) -> Any:
        gradient = self._model.get_grad("W")
        is_weights = shape == gradient.shape and self.get_dim("length") > 1
        return gradient if is_weights else self._model.ops.alloc(shape)

    def inc_grad(self, name: str, values: Any) -> None:
        if values is not self._model.get_grad("W"):
            self._model.inc_grad(name, values)


REACHABLE_WEIGHTS = Accelerator("bag of words", _bags_in, _narrow)
SPARSE_GRADIENT = nodes.layer("sparse gradients", _is_sparse_linear, _forward)
