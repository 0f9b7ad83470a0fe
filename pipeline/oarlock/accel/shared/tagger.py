"""The tagger's update, with one loss for a whole batch. A token's gold is its tag's number."""

from typing import TYPE_CHECKING, Any

import numpy
from spacy.pipeline import Tagger
from spacy.training import Example
from thinc.api import CategoricalCrossentropy, set_dropout_rate

from oarlock.accel import Accelerator, Target
from oarlock.accel.shared import batch
from oarlock.accel.shared.nodes import kind_of, split_rows

if TYPE_CHECKING:
    import pyarrow as pa

    from oarlock.accel.arrays.tokens import Tokenized

_UNKNOWN = -1


class TaggerLearner:
    """The `Learner` of spaCy's tagger."""

    reads_columns = True

    def __init__(self, pipe: Any) -> None:
        self.pipe = pipe
        prefix = pipe.cfg["neg_prefix"]
        self._numbers: dict[str | None, int] = {None: _UNKNOWN, "": _UNKNOWN}
        for number, tag in enumerate(pipe.labels):
            if not (prefix and tag.startswith(prefix)):
                self._numbers[tag] = number
        self._loss: Any = CategoricalCrossentropy(
            normalize=False, missing_value=_UNKNOWN, label_smoothing=pipe.cfg["label_smoothing"]
        )

    def gold_of(self, example: Example) -> numpy.ndarray | None:
        """Return the gold, unless a tag is new or is a negative one."""
        return self._numbered(example.get_aligned("TAG", as_string=True))

    def can_read(self, table: "pa.Table") -> numpy.ndarray:
        """Say for each document whether it has tags."""
        return table["tags"].is_valid().to_numpy()

    def gold_in(self, tokens: "Tokenized") -> numpy.ndarray | None:
        """Return the gold. A token over several gold ones has a tag only if they all agree."""
        encoded = tokens.gold("tags").dictionary_encode(null_encoding="encode")
        if (numbers := self._numbered(encoded.dictionary.to_pylist())) is None:
            return None
        tags = numbers[encoded.indices.to_numpy()]
        changes = numpy.concatenate([[0], (tags[1:] != tags[:-1]).cumsum()])
        first, last = tokens.overlapping
        gold = tags[first]
        gold[changes[first] != changes[last]] = _UNKNOWN
        return gold

    def update(self, docs: Any, ends: numpy.ndarray, gold: numpy.ndarray, drop: float) -> Any:
        """Learn from the tokens that have a tag."""
        model = self.pipe.model
        tok2vec, softmax = model.get_ref("tok2vec"), model.get_ref("softmax")
        if isinstance(docs, batch.Encoded):
            probabilities, backprop = docs.through(softmax, is_train=True)
        else:
            set_dropout_rate(model, drop)
            vectors, backprop_vectors = tok2vec.begin_update(docs)
            probabilities, backprop_softmax = softmax.begin_update(model.ops.flatten(vectors))

            def backprop(d_scores: Any) -> None:
                backprop_vectors(split_rows(backprop_softmax(d_scores), list(map(len, docs))))

        d_scores = self._loss.get_grad(probabilities, gold[:, 0].astype("int32"))
        backprop(d_scores)
        return (d_scores * d_scores).sum()

    def _numbered(self, tags: list[str | None]) -> numpy.ndarray | None:
        if not self._numbers.keys() >= set(tags):
            return None
        return numpy.array([self._numbers[tag] for tag in tags], "int16").reshape(-1, 1)


def _taggers(target: Target) -> list[Any]:
    pipes = target.training.pipes.values() if target.training else ()
    return [pipe for pipe in pipes if type(pipe) is Tagger and _fits(pipe)]


def _fits(pipe: Any) -> bool:
    """Say whether a tagger is a softmax on the host over its tok2vec, and nothing else."""
    model = pipe.model
    if kind_of(model) != "chain" or not (model.has_ref("tok2vec") and model.has_ref("softmax")):
        return False
    *before, last = model.layers
    tok2vec, softmax = model.get_ref("tok2vec"), model.get_ref("softmax")
    return (
        before in ([tok2vec], tok2vec.layers)
        and (kind_of(last), last.layers, kind_of(softmax)) == ("with_array", [softmax], "softmax")
        and softmax.ops.xp is numpy
        and len(pipe.labels) < 2**15
    )


def _take_over(target: Target, pipe: Any) -> None:
    assert target.training
    batch.take_over(target.training, TaggerLearner(pipe))


UPDATES = Accelerator("tagger updates", _taggers, _take_over)
