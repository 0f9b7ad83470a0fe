"""Hiding rare words from a tok2vec while it trains, so that it learns what to do with new ones.

A hidden word gets a random hash, as a word that the model has never seen does. Its shape and its
first letter stay. The layers and what is saved are still spaCy's.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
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


class RareWords:
    """Hides each value of an attribute with the probability strength / (strength + its count)."""

    def __init__(self, nlp: Language, texts: Iterable[str], strength: float) -> None:
        self._strength = strength
        self._extractors: list[Model] = []
        self._tables = _counts_of(nlp, texts)

    def take_over(self, models: Iterable[Model]) -> None:
        """Have these models hide words. The accelerators must have been applied before."""
        nodes = {node.id: node for model in models for node in model.walk()}
        self._extractors = [node for node in nodes.values() if node.name == "extract_features"]
        for extractor in self._extractors:
            wrap_forward(extractor, _hiding)

    @contextmanager
    def hiding(self) -> Iterator[None]:
        """Hide words in the updates of this block, and in no others."""
        for extractor in self._extractors:
            extractor.attrs[_KEY] = self
        try:
            yield
        finally:
            for extractor in self._extractors:
                del extractor.attrs[_KEY]

    def hide(self, features: numpy.ndarray, columns: list[Any]) -> numpy.ndarray:
        """Return a copy of some tokens' attributes, with random hashes for those that are hidden.

        A token has one draw for all its attributes, so a rare suffix goes only with its word.
        """
        features = features.copy()
        draws = numpy.random.random(len(features))
        for column, attribute in enumerate(map(intify_attr, columns)):
            if attribute in self._tables:
                values, counts = self._tables[attribute]
                at = values.searchsorted(features[:, column]).clip(max=len(values) - 1)
                met = numpy.where(values[at] == features[:, column], counts[at], 1)
                strength = self._strength * STRENGTHS[attribute]
                is_hidden = draws < strength / (strength + met)
                hashes = numpy.random.randint(1, 2**63, is_hidden.sum(), "uint64")
                features[is_hidden, column] = hashes
        return features


def hidden(extractor: Model, features: numpy.ndarray, is_train: bool) -> numpy.ndarray:
    """Return what a feature extractor is to give, for an accelerator that does its work."""
    if is_train and (rare := extractor.attrs.get(_KEY)):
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
