"""spaCy's `MultiHashEmbed`, with or without static vectors, on the distinct words of a batch.

While the weights are fixed, a word's vector is kept for later batches.
"""

from collections.abc import Callable
from typing import Any

import numpy
from spacy.attrs import ORTH
from spacy.vectors import Vectors  # type: ignore[import-not-found]
from thinc.api import Model
from thinc.layers.chain import forward as run_chain

from oarlock.accel import Target
from oarlock.accel.cpu import maxout, products
from oarlock.accel.cpu.vectors import WIDTHS, aligned
from oarlock.accel.shared.kernels import INTEGER, Array, kernel, reads, writes
from oarlock.accel.shared.masks import draw_mask
from oarlock.accel.shared.nodes import (
    floats,
    gradient_of,
    is_chain_of,
    kind_of,
    layer_on_arrays,
    split_rows,
    weights_of,
)
from oarlock.patches.hiding import hiding_in

REMEMBERED = 40_000
"""So many words' vectors are kept, and then all are forgotten."""


def _parts_of(node: Model) -> tuple[Model, Model, Model | None, Model] | None:
    """Return the feature extractor, the tables, any static vectors, and the layer that mixes."""
    looking_up = "featureextractor", "list2ragged", "with_array"
    if is_chain_of(node, *looking_up, "with_array", "ragged2list"):
        return node.layers[0], node.layers[2].layers[0], None, node.layers[3].layers[0]
    if is_chain_of(node, "concatenate", "with_array", "ragged2list"):
        hashed, *others = node.layers[0].layers
        if is_chain_of(hashed, *looking_up) and list(map(kind_of, others)) == ["staticvectors"]:
            return hashed.layers[0], hashed.layers[2].layers[0], others[0], node.layers[1].layers[0]
    return None


def fits(node: Model) -> bool:
    """Say whether this is `MultiHashEmbed`, in a width of whole vectors."""
    if (parts := _parts_of(node)) is None:
        return False
    _, tables, _, mixer = parts
    if not (
        kind_of(tables) == "concatenate"
        and all(is_chain_of(table, "array_getitem", "hashembed") for table in tables.layers)
        and is_chain_of(mixer, "chain", "dropout")
        and is_chain_of(mixer.layers[0], "maxout", "layernorm")
    ):
        return False
    dense = mixer.layers[0].layers[0]
    widths = {inner.get_dim("nO") for inner in node.walk() if inner.param_names}
    return dense.get_dim("nP") == products.PIECES and len(widths) == 1 and min(widths) % WIDTHS == 0


class Words:
    """Gives each distinct row of features a number, in the order in which they are met."""

    def __init__(self, most: int, columns: int) -> None:
        self.features = numpy.empty((most, columns), "uint64")
        self.count = 0
        self._slots = numpy.full(1 << (2 * most).bit_length(), -1, "int32")

    def numbers_of(self, features: numpy.ndarray) -> numpy.ndarray:
        """Return each row's number. There must be room for all of them as new words."""
        numbers = numpy.empty(len(features), "int32")
        self.count = _number_rows(features, self.features, self.count, self._slots, numbers)
        return numbers


class Embedding:
    """The function that runs such a layer, on Docs or on an array of their tokens' attributes."""

    def __init__(self, target: Target, model: Model) -> None:
        parts = _parts_of(model)
        assert parts
        self._target = target
        self.extractor, tables, self._static, mixer = parts
        self._tables = [table.layers[1] for table in tables.layers]
        self._normed, self._dropout = mixer.layers
        self.attributes = list(self.extractor.attrs["columns"])
        """What it reads of each token. With static vectors, their key comes last."""
        self.spellings: dict[int, str] | None = None
        """The word of each key that comes in an array, if static vectors need its letters."""
        if self._static:
            table = target.nlp.vocab.vectors
            self.attributes.append(getattr(table, "attr", ORTH))
            self.spellings = None if _has_rows(table) else {}

    def __call__(self, model: Model, docs: Any, is_train: bool) -> tuple[Any, Callable]:
        lengths = list(map(len, docs))
        if not any(lengths) or (self._static and docs[0].vocab is not self._target.nlp.vocab):
            return run_chain(model, docs, is_train)
        features = numpy.concatenate(self.extractor(docs, is_train)[0])
        if self._static:
            keys = numpy.concatenate([doc.to_array(self.attributes[-1]) for doc in docs])
            if rare := hiding_in(self._static, is_train):
                keys = rare.hide_keys(keys)
            features = numpy.column_stack([features, keys])
        output, backprop = self.on_arrays(features, is_train)

        def backprop_docs(d_docs: Any) -> list:
            backprop(numpy.concatenate(d_docs))
            return []

        return split_rows(output, lengths), backprop_docs

    def on_arrays(self, features: numpy.ndarray, is_train: bool) -> tuple[Any, Callable]:
        """Embed tokens, each of which is a row of its `attributes`."""
        if self._target.remembered is not None and not is_train and len(features) <= REMEMBERED:
            return self._recalled(features, self._target.remembered), _no_backprop
        words = Words(*features.shape)
        numbers = words.numbers_of(features)
        vectors, backprop_words = self._embedded(words.features[: words.count], is_train)
        output = vectors.take(numbers, axis=0)
        mask = maxout.mask_of(self._dropout, output.shape, is_train)

        def backprop(d_output: Any) -> None:
            d_vectors = numpy.zeros_like(vectors)
            ops: Any = self._normed.ops
            ops.scatter_add(d_vectors, numbers, floats(d_output * mask if mask.size else d_output))
            backprop_words(d_vectors)

        return output * mask if mask.size else output, backprop

    def _recalled(self, features: numpy.ndarray, remembered: dict[int, Any]) -> numpy.ndarray:
        if id(self) not in remembered or remembered[id(self)][0].count + len(features) > REMEMBERED:
            room = aligned(REMEMBERED, self._tables[0].get_dim("nO"))
            remembered[id(self)] = Words(REMEMBERED, features.shape[1]), room
        words, vectors = remembered[id(self)]
        known = words.count
        numbers = words.numbers_of(features)
        if known < words.count:
            new = slice(known, words.count)
            vectors[new], _ = self._embedded(words.features[new], is_train=False)
        return vectors.take(numbers, axis=0)

    def _embedded(self, words: numpy.ndarray, is_train: bool) -> tuple[Any, Callable]:
        dense = self._normed.layers[0]
        width, count = dense.get_dim("nO"), len(words)
        inputs = products.room_for_rows(count, dense.get_dim("nI"))
        ops: Any = dense.ops
        looked_up = []
        for number, table in enumerate(self._tables):
            weights = weights_of(table, "E")
            keys = numpy.ascontiguousarray(words[:, table.attrs["column"]])
            rows = ops.hash(keys, table.attrs["seed"]) % numpy.uint32(len(weights))
            looked_up.append((table, rows, _mask_of(table, is_train)))
            _look_up(weights, *looked_up[-1][1:], number * width, inputs)
        if self._static:
            inputs[:count, -width:], backprop_static = self._projected(words[:, -1], is_train)
        panels = self._target.from_weights(
            dense, lambda: products.maxout_panels(weights_of(dense, "W"))
        )
        best, which = aligned(count, width), numpy.empty((count, width), "uint8")
        products.best_pieces(inputs, panels, floats(weights_of(dense, "b").T), best, which)
        vectors, backprop_mixer = maxout.normalised(self._normed, best, which)

        def backprop(d_vectors: Any) -> None:
            d_inputs = backprop_mixer(d_vectors, inputs[:count])
            for number, (table, rows, mask) in enumerate(looked_up):
                _add_to_table(d_inputs, rows, mask, number * width, gradient_of(table, "E"))
            if self._static:
                backprop_static(d_inputs[:, -width:])

        return vectors, backprop

    def _projected(self, keys: numpy.ndarray, is_train: bool) -> tuple[Any, Callable]:
        """Return the words' static vectors in the layer's width. A word without one gets zeros."""
        layer = self._static
        assert layer
        found = products.room_for_rows(len(keys), layer.get_dim("nM"))
        vectors = found[: len(keys)]
        if (rare := hiding_in(layer, is_train)) and rare.held_out:
            vectors[...] = rare.held_out.look_up(keys, self._static_vectors)
        else:
            vectors[...] = self._static_vectors(keys)
        panels = self._target.from_weights(
            layer, lambda: products.linear_panels(weights_of(layer, "W"))
        )
        output, mask = aligned(len(keys), layer.get_dim("nO")), _mask_of(layer, is_train)
        products.linear(found, panels, output)

        def backprop(d_output: Any) -> None:
            gemm: Callable = layer.ops.gemm
            gradient_of(layer, "W")[...] += gemm(d_output * mask, vectors, trans1=True)

        return output * mask, backprop

    def _static_vectors(self, keys: numpy.ndarray) -> numpy.ndarray:
        table = self._target.nlp.vocab.vectors
        if self.spellings is None:
            rows = table.find(keys=keys.tolist())
            vectors = table.data[rows]
            vectors[rows < 0] = 0
            return vectors
        return table.get_batch([self.spellings.get(key, key) for key in keys.tolist()])


def _has_rows(table: Any) -> bool:
    """Say whether static vectors have a row for each key, so that they need not know its word."""
    return isinstance(table, Vectors) and table.mode == "default"


def _mask_of(layer: Model, is_train: bool) -> numpy.ndarray:
    """Return the mask of a table or of static vectors, which is the same for all words."""
    rate = layer.attrs.get("dropout_rate") if is_train else None
    return draw_mask((layer.get_dim("nO"),), rate or 0)


def _no_backprop(d_output: Any) -> None:
    raise ValueError("A gradient came back for a prediction. Use --no-accel.")


@kernel(reads(2), reads(2, "uint32"), reads(1), INTEGER, writes(2))
def _look_up(table: Array, rows: Array, mask: Array, left: int, inputs: Array) -> None:
    """Write the masked sum of each word's four rows to the inputs, from the column `left` on."""
    for word in range(len(rows)):
        a, b, c, d = rows[word, 0], rows[word, 1], rows[word, 2], rows[word, 3]
        target = inputs[word, left:]
        for at in range(len(mask)):
            target[at] = (table[a, at] + table[b, at] + table[c, at] + table[d, at]) * mask[at]


@kernel(reads(2), reads(2, "uint32"), reads(1), INTEGER, writes(2))
def _add_to_table(d_inputs: Array, rows: Array, mask: Array, left: int, d_table: Array) -> None:
    for word in range(len(rows)):
        source = d_inputs[word, left:]
        for row in rows[word]:
            for at in range(len(mask)):
                d_table[row, at] += source[at] * mask[at]


@kernel(reads(2, "uint64"), writes(2, "uint64"), INTEGER, writes(1, "int32"), writes(1, "int32"))
def _number_rows(rows: Array, known: Array, count: int, slots: Array, numbers: Array) -> int:
    """Fill in each row's place among the `known` ones, to which new ones are added. Count those."""
    last_slot = len(slots) - 1
    for row in range(len(rows)):
        mixed = numpy.uint64(0)
        for column in range(rows.shape[1]):
            mixed = (mixed + rows[row, column]) * numpy.uint64(0x9E3779B97F4A7C15)
        slot = numpy.int64(mixed >> numpy.uint64(32)) & last_slot
        while slots[slot] >= 0:
            is_same = True
            for column in range(rows.shape[1]):
                is_same &= known[slots[slot], column] == rows[row, column]
            if is_same:
                break
            slot = (slot + 1) & last_slot
        if slots[slot] < 0:
            slots[slot] = count
            for column in range(rows.shape[1]):
                known[count, column] = rows[row, column]
            count += 1
        numbers[row] = slots[slot]
    return count


DISTINCT_WORDS = layer_on_arrays("embedding each word once", fits, Embedding)
