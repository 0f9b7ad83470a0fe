"""A pipeline of one tok2vec and its listeners, run on a batch of arrays."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Any

import numpy
import pyarrow as pa
from spacy.pipeline import EntityRecognizer, Tok2Vec
from spacy.pipeline.tok2vec import Tok2VecListener
from spacy.pipeline.transition_parser import Parser
from spacy.training import Example
from thinc.api import set_dropout_rate

from oarlock.accel import Accelerator, Target
from oarlock.accel.arrays.entities import Entities
from oarlock.accel.arrays.tokens import ArrayTokenizer, reads_only_words
from oarlock.accel.shared import greedy
from oarlock.accel.shared.batch import Encoded, Learner
from oarlock.accel.shared.nodes import kind_of, on_arrays, split_rows
from oarlock.patches.hiding import hidden

ArrayExample = tuple[numpy.ndarray, ...]
"""A document's features, and then its gold for each learner. Each has a row for each token."""


class ArrayTok2Vec:
    """A shared tok2vec whose layers take arrays, with the tokenizer that makes those."""

    def __init__(self, target: Target, pipe: Any) -> None:
        self.pipe = pipe
        self._embed, self._encode = map(on_arrays, _layers_of(pipe))
        self.attributes = self._embed.attributes
        self.tokenize = ArrayTokenizer(
            target.nlp, self.attributes, self._embed.spellings, is_kept=bool(target.training)
        )

    def __call__(self, features: Any, ends: Any, is_train: bool) -> tuple[Encoded, Callable]:
        """Encode the tokens of documents that stop at `ends`."""
        features = hidden(self._embed.extractor, features, is_train)
        embedded, backprop_embedding = self._embed.on_arrays(features, is_train)
        vectors, backprop = self._encode.on_arrays(embedded, ends, is_train)
        return Encoded(vectors), lambda d_vectors: backprop_embedding(backprop(d_vectors))


class ArrayUpdater:
    """What `Updater` does with Examples, to the same bytes."""

    def __init__(self, tok2vec: ArrayTok2Vec, learners: list[Learner]) -> None:
        self._tok2vec = tok2vec
        self._learners = learners
        self._drop: float | None = None
        self.reads_columns = all(one.reads_columns for one in learners)
        """Whether `examples_in` can give any."""

    def examples_in(self, table: pa.Table) -> list[ArrayExample | None]:
        """Return each document as arrays, or None if it must first be made an Example."""
        is_readable = reduce(numpy.logical_and, (one.can_read(table) for one in self._learners))
        tokens = self._tok2vec.tokenize(table, is_readable)
        examples: list[ArrayExample | None] = [None] * len(table)
        if not len(tokens.ends):
            return examples
        columns: list[Any] = [tokens.features, *(one.gold_in(tokens) for one in self._learners)]
        if all(column is not None for column in columns):
            lengths = numpy.diff(tokens.ends, prepend=0).tolist()
            made = zip(*(split_rows(column, lengths) for column in columns), strict=True)
            for row, example in zip(numpy.flatnonzero(tokens.is_plain), made, strict=True):
                examples[row] = example
        return examples

    def example_of(self, example: Example) -> ArrayExample | None:
        """Return an Example as arrays, or None if only `Updater` can learn from it."""
        golds: list[Any] = [learner.gold_of(example) for learner in self._learners]
        if any(gold is None for gold in golds):
            return None
        features = example.x.to_array(self._tok2vec.attributes)
        return features.reshape(len(example), -1), *golds

    def update(
        self, examples: list[ArrayExample], drop: float, draw: tuple[int, ...]
    ) -> dict[str, float]:
        """Add the examples' gradients and return their losses."""
        if drop != self._drop:
            set_dropout_rate(self._tok2vec.pipe.model, drop)
            self._drop = drop
        features, *golds = map(numpy.concatenate, zip(*examples, strict=True))
        ends = numpy.cumsum([len(example[0]) for example in examples], dtype="int64")
        encoded, backprop = self._tok2vec(features, ends, is_train=True)
        losses = {}
        for learner, gold in zip(self._learners, golds, strict=True):
            random.seed(" ".join(map(str, (learner.pipe.name, *draw))))
            losses[learner.pipe.name] = float(learner.update(encoded, ends, gold, drop))
        gradients = encoded.gradients or [encoded.vectors * 0]
        backprop(reduce(add, gradients))
        own = sum(float((gradient * gradient).sum()) for gradient in gradients)
        return {self._tok2vec.pipe.name: own, **losses}


@dataclass(frozen=True)
class ArrayRecognizer:
    """The predictions of a pipeline that has nothing but a tok2vec and an NER."""

    tok2vec: ArrayTok2Vec
    ner: Any

    def __call__(self, features: Any, ends: Any) -> tuple[Entities, numpy.ndarray]:
        """Return the entities among tokens that are no white space, and each move's probability."""
        encoded, _ = self.tok2vec(features, ends, is_train=False)
        no, tags, types = numpy.zeros((3, len(features)), "int64")
        probabilities = greedy.take_entity_moves(self.ner, encoded, ends, no, no, tags, types)
        keys, labels = numpy.unique(types.view("uint64"), return_inverse=True)
        names = [self.ner.vocab.strings[key] for key in keys.tolist()]
        begins, goes_on = tags == greedy.TAG_B, tags == greedy.TAG_I
        return Entities.of_tags(begins, goes_on, labels, names), probabilities


def _layers_of(tok2vec: Any) -> list[Any]:
    """Return the embedding and the encoder of spaCy's `Tok2Vec` architecture."""
    return tok2vec.model.layers if kind_of(tok2vec.model) == "chain" else []


def _listens(pipe: Any, tok2vec: Any) -> bool:
    """Say whether a component has nothing before its own layers but a listener."""
    inner = pipe.model.get_ref("tok2vec")
    kinds = list(map(kind_of, inner.layers[1:]))
    if isinstance(pipe, Parser) and (kind_of(inner), kinds) == (
        "chain",
        ["list2array", "linear"],
    ):
        inner = inner.layers[0]
    return type(inner) is Tok2VecListener and inner in tok2vec.listeners


def _learners(target: Target, tok2vec: Any) -> list[Learner]:
    """Return the learners, if they and the tok2vec are all that training updates."""
    training = target.training
    if (
        not training
        or training.has_custom_code
        or target.nlp.config["training"]["annotating_components"]
    ):
        return []
    first, *others = training.pipes.items()
    learners = [training.learners.get(name) for name, _ in others]
    if first[1] is tok2vec and all(one and _listens(one.pipe, tok2vec) for one in learners):
        return learners  # type: ignore[return-value]
    return []


def _recognizer(target: Target, tok2vec: Any) -> Any:
    """Return the NER, if it alone follows the tok2vec and a kernel takes its moves."""
    name, last = target.nlp.pipeline[-1]
    fits = len(target.nlp.pipeline) == 2 and type(last) is EntityRecognizer
    if fits and name in target.runners and greedy.moves_of(last, greedy.ENTITY_MOVES, slots=3):
        return last if _listens(last, tok2vec) else None
    return None


def _tok2vecs(target: Target) -> list[Any]:
    pipes = [pipe for _, pipe in target.nlp.pipeline if type(pipe) is Tok2Vec]
    if len(pipes) != 1 or len(layers := _layers_of(pipes[0])) != 2:
        return []
    embed, encode = map(on_arrays, layers)
    if not (embed and encode and reads_only_words(embed.attributes)):
        return []
    return pipes if _learners(target, pipes[0]) or _recognizer(target, pipes[0]) else []


def _take_over(target: Target, pipe: Any) -> None:
    tok2vec = ArrayTok2Vec(target, pipe)
    if target.training and (learners := _learners(target, pipe)):
        target.training.array_updater = ArrayUpdater(tok2vec, learners)
    if ner := _recognizer(target, pipe):
        target.array_recognizer = ArrayRecognizer(tok2vec, ner)


ARRAYS = Accelerator("arrays in place of Docs", _tok2vecs, _take_over)
"""This builds on the accelerators of the layers and the components, and so comes after them."""
