"""Hiding rare words from a tok2vec while it trains, so that it learns what to do with new ones.

A hidden word gets a random hash, as a word that the model has never seen does. Its shape and its
first letter stay. If static vectors have been fitted on the training words, it gets the one that a
fit without it gives. The layers and what is saved are still spaCy's.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy
from spacy.attrs import LOWER, NORM, ORTH, SUFFIX, intify_attr
from spacy.language import Language
from thinc.api import Model

from oarlock.patches.internals import Forward, wrap_forward

STRENGTHS = {NORM: 1.0, LOWER: 1.0, ORTH: 1.0, SUFFIX: 0.5}
"""The attributes that are hidden, and the share of the config's strength that each gets."""
COUNTED_CHARACTERS = 5_000_000
"""Words are counted in this much of the training data. Any other word counts as met once."""
_KEY = "oarlock.rare_words"


@dataclass(frozen=True)
class HeldOutVectors:
    """Each training word's static vector, and under its key's complement the one for hiding it."""

    keys: numpy.ndarray
    """These are sorted."""
    vectors: numpy.ndarray

    @classmethod
    def of(cls, keys: numpy.ndarray, fitted: Any, unfitted: Any) -> "HeldOutVectors":
        """Make them from the words' vectors, and from those of fits that have left them out."""
        both = numpy.concatenate([keys, ~keys])
        order = both.argsort()
        return cls(both[order], numpy.concatenate([fitted, unfitted])[order])

    def places_of(self, keys: numpy.ndarray) -> tuple[numpy.ndarray, numpy.ndarray]:
        """Return each key's place, and whether it is there at all."""
        places = self.keys.searchsorted(keys).clip(max=len(self.keys) - 1)
        return places, self.keys[places] == keys

    def look_up(self, keys: numpy.ndarray, others: Callable[[Any], Any]) -> numpy.ndarray:
        """Return the vectors of some keys. `others` gives those of the words that are not here."""
        places, is_here = self.places_of(keys)
        vectors = self.vectors[places]
        if not is_here.all():
            vectors[~is_here] = others(keys[~is_here])
        return vectors


class RareWords:
    """Hides each value of an attribute with the probability strength / (strength + its count)."""

    def __init__(
        self,
        nlp: Language,
        texts: Iterable[str],
        strength: float,
        held_out: HeldOutVectors | None = None,
    ) -> None:
        self.held_out = held_out
        self._strength = strength
        self._layers: list[Model] = []
        self._draws = numpy.empty(0)
        self._tables = _counts_of(nlp, texts)

    def take_over(self, models: Iterable[Model]) -> None:
        """Have these models hide words. The accelerators must have been applied before."""
        nodes = {node.id: node for model in models for node in model.walk()}
        wrappers = {"extract_features": _hiding, "static_vectors": _hiding_vectors}
        self._layers = [node for node in nodes.values() if node.name in wrappers]
        for layer in self._layers:
            wrap_forward(layer, wrappers[layer.name])

    @contextmanager
    def hiding(self) -> Iterator[None]:
        """Hide words in the updates of this block, and in no others."""
        for layer in self._layers:
            layer.attrs[_KEY] = self
        try:
            yield
        finally:
            for layer in self._layers:
                del layer.attrs[_KEY]

    def hide(self, features: numpy.ndarray, columns: list[Any]) -> numpy.ndarray:
        """Return a copy of some tokens' attributes, with random hashes for those that are hidden.

        A token has one draw for all its attributes, so a rare suffix goes only with its word.
        """
        features = features.copy()
        self._draws = numpy.random.random(len(features))
        for column, attribute in enumerate(map(intify_attr, columns)):
            if attribute in self._tables:
                is_hidden = self._is_hidden(attribute, features[:, column])
                hashes = numpy.random.randint(1, 2**63, is_hidden.sum(), "uint64")
                features[is_hidden, column] = hashes
        if features.shape[1] > len(columns):
            features[:, -1] = self.hide_keys(features[:, -1])
        return features

    def hide_keys(self, keys: numpy.ndarray) -> numpy.ndarray:
        """Return the keys of static vectors for the tokens that `hide` has been given last."""
        if not self.held_out:
            return keys
        _, is_fitted = self.held_out.places_of(keys)
        return numpy.where(self._is_hidden(LOWER, keys) & is_fitted, ~keys, keys)

    def _is_hidden(self, attribute: int, given: numpy.ndarray) -> numpy.ndarray:
        values, counts = self._tables[attribute]
        at = values.searchsorted(given).clip(max=len(values) - 1)
        met = numpy.where(values[at] == given, counts[at], 1)
        strength = self._strength * STRENGTHS[attribute]
        return self._draws < strength / (strength + met)


def hiding_in(layer: Model, is_train: bool) -> RareWords | None:
    """Return what hides words from a feature extractor or from static vectors, if anything does."""
    return layer.attrs.get(_KEY) if is_train else None


def hidden(extractor: Model, features: numpy.ndarray, is_train: bool) -> numpy.ndarray:
    """Return what a feature extractor is to give, for an accelerator that does its work.

    A column beyond the extractor's own has the keys of static vectors.
    """
    if rare := hiding_in(extractor, is_train):
        return rare.hide(features, extractor.attrs["columns"])
    return features


def _hiding(forward: Forward) -> Forward:
    def hiding(model: Model, docs: Any, is_train: bool) -> tuple[Any, Callable]:
        arrays, backprop = forward(model, docs, is_train)
        if not (is_train and _KEY in model.attrs and arrays):
            return arrays, backprop
        ops: Any = model.ops
        features = numpy.concatenate(list(map(ops.to_numpy, arrays)))
        ends = numpy.cumsum(list(map(len, arrays)))
        by_doc = numpy.split(hidden(model, features, is_train), ends[:-1])
        return list(map(ops.asarray, by_doc)), backprop

    return hiding


@dataclass(frozen=True)
class _Keys:
    """All that spaCy's layer of static vectors reads of a Doc."""

    keys: numpy.ndarray
    vocab: Any

    def __len__(self) -> int:
        return len(self.keys)

    def to_array(self, _: int) -> numpy.ndarray:
        return self.keys


def _hiding_vectors(forward: Forward) -> Forward:
    def hiding(model: Model, docs: Any, is_train: bool) -> tuple[Any, Callable]:
        rare = hiding_in(model, is_train)
        if not (rare and (held_out := rare.held_out) and any(map(len, docs))):
            return forward(model, docs, is_train)
        ops: Any = model.ops
        table = docs[0].vocab.vectors

        def get_batch(keys: Any) -> Any:
            found = held_out.look_up(keys, lambda others: ops.to_numpy(table.get_batch(others)))
            return ops.asarray(found)

        keys = rare.hide_keys(numpy.concatenate([doc.to_array(LOWER) for doc in docs]))
        vocab = SimpleNamespace(vectors=SimpleNamespace(get_batch=get_batch))
        by_doc = numpy.split(keys, numpy.cumsum(list(map(len, docs)))[:-1])
        return forward(model, [_Keys(own, vocab) for own in by_doc], is_train)

    return hiding


def _counts_of(nlp: Language, texts: Iterable[str]) -> dict[int, tuple[Any, Any]]:
    """Return each attribute's values in order, and their counts.

    Each distinct run of characters between two spaces is tokenized once.
    """
    runs: Counter[str] = Counter()
    characters = 0
    for text in texts:
        runs.update(text.split())
        characters += len(text)
        if characters > COUNTED_CHARACTERS:
            break
    if not runs:
        return {}
    with nlp.memory_zone():
        tokens = [nlp.tokenizer(run).to_array(list(STRENGTHS)) for run in runs]
    repeats = numpy.repeat(list(runs.values()), list(map(len, tokens)))
    tables = {}
    for attribute, column in zip(STRENGTHS, numpy.concatenate(tokens).T, strict=True):
        values, places = numpy.unique(column, return_inverse=True)
        tables[attribute] = values, numpy.bincount(places, repeats)
    return tables
