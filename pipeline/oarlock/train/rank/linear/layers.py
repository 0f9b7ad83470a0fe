"""The three kinds of spaCy model that can hold a linear classifier, and how each is filled in."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, cg
from sklearn.preprocessing import normalize
from spacy.attrs import LOWER
from thinc.api import Model, NumpyOps

from oarlock.accel.shared.bag_of_words import buckets_of
from oarlock.errors import InputError
from oarlock.train.rank.linear.features import Counts, Settings, typical_length

LEAST_PROJECTED = 8
SPARE_DIMENSIONS = 3
"""A cosine model's last dimensions: two of ballast, and one that stays zero."""
_BALLAST, _SCORE_SCALE, _GAIN = 1000.0, 0.01, 10_000.0
_PULL_TO_ZERO = 0.05
"""How much a table's weights are drawn to zero, beside a key that one text has."""


@dataclass(frozen=True)
class Stored:
    """A fitted classifier, in the form in which spaCy's layers will hold it."""

    margins: Callable[[numpy.ndarray], numpy.ndarray]
    """It gives a score for each label, for the texts of some rows."""
    put_in: Callable[[float, float], None]
    """It fills in the layers, with the margins multiplied by a slope and moved by an offset."""


@dataclass(frozen=True)
class Design:
    """The features of some texts, and what becomes of the weights that are fitted to them."""

    features: Any
    has_bias: bool
    store: Callable[[numpy.ndarray, numpy.ndarray], Stored]
    """It takes a row of weights and a bias for each label."""


class Layers(Protocol):
    """A spaCy model, with what it reads of all the training and dev texts."""

    choices: list[dict[str, Any]]
    """The changes to the default `Settings` that are worth a try, the likeliest first."""

    def design(self, rows: numpy.ndarray, settings: Settings) -> Design:
        """Return the design for learning from the texts of these rows, and from no others."""


class Head:
    """A linear layer on the mean of a frozen encoder's vectors."""

    def __init__(self, model: Model, vectors: numpy.ndarray) -> None:
        self.choices: list[dict[str, Any]] = []
        self._layer = model.get_ref("output_layer")
        self._vectors = vectors

    def design(self, rows: numpy.ndarray, settings: Settings) -> Design:
        """Return the centred vectors, scaled to a mean length of 1."""
        mean = self._vectors[rows].mean(axis=0)
        centred = self._vectors[rows] - mean
        scale = 1 / max(numpy.linalg.norm(centred, axis=1).mean(), 1e-9)

        def store(weights: numpy.ndarray, bias: numpy.ndarray) -> Stored:
            weights = weights * scale
            bias = bias - weights @ mean
            return Stored(
                lambda rows: self._vectors[rows] @ weights.T + bias,
                lambda slope, offset: _set(self._layer, W=weights * slope, b=bias * slope + offset),
            )

        return Design(centred * scale, True, store)


class Bag:
    """spaCy's `TextCatBOW`, which sums the hashed weights of a text's words and word pairs."""

    def __init__(self, model: Model, counts: Counts, settings_in_config: dict[str, Any]) -> None:
        self._is_exclusive = not model.attrs["multi_label"]
        self.choices: list[dict[str, Any]] = [
            {"has_pairs": False},
            *([{"is_normalised": False}] if self._is_exclusive else []),
            {"has_idf": False},
            {"punctuation": 1.0},
        ]
        self._extractor = _layers_named(model, "extract_ngrams")[0]
        self._layer = model.get_ref("output_layer")
        self._config = settings_in_config
        self._counts = counts
        self._length = self._layer.get_dim("length")
        self._places = _places(buckets_of(counts.keys, self._length).T, self._length)

    def design(self, rows: numpy.ndarray, settings: Settings) -> Design:
        """Return the texts' features.

        spaCy does not normalise counts. Without a bias, that changes no exclusive class.
        """
        of_keys = self._counts.features_of_keys(rows, settings, self._length)
        used = len(self._counts.keys) if settings.has_pairs else self._counts.words
        counts, places, of_keys = self._counts.matrix[:, :used], self._places[:used], of_keys[:used]
        features = counts[rows] @ of_keys
        typical = typical_length(features)
        is_normalised = settings.is_normalised and self._is_exclusive

        def store(weights: numpy.ndarray, bias: numpy.ndarray) -> Stored:
            table = _hashed(of_keys @ weights.T / typical, places, counts[rows].getnnz(axis=0))

            def put_in(slope: float, offset: float) -> None:
                size = 2 if settings.has_pairs else 1
                # Thinc saves a layer's attributes with its weights, and loads them with those.
                self._extractor.attrs.update(ngram_size=size, attr=int(LOWER))
                self._config["ngram_size"] = size
                _set(self._layer, W=table.T.ravel() * slope, b=bias * slope + offset)

            return Stored(lambda rows: counts[rows] @ places @ table + bias, put_in)

        scaled = normalize(features) if is_normalised else features / typical
        return Design(scaled, not is_normalised, store)


class Cosine:
    """spaCy's `TextCatParametricAttention`, made to give the scores of normalised features.

    A word's vector has its weight for each label, and then a random projection of its features. The
    attention is even, so a text's vector is their mean. The layer norm that follows divides that by
    the projection's length, which is nearly that of the text's features. The layers before it are
    made to pass the vectors on as they are.
    """

    def __init__(self, model: Model, counts: Counts, seed: int) -> None:
        self.choices: list[dict[str, Any]] = [{"has_idf": False}, {"punctuation": 1.0}]
        self._model = model
        self._counts = counts
        self._seed = seed
        (self._table,) = _layers_named(model, "hashembed")
        self._length, self._width = self._table.get_dim("nV"), self._table.get_dim("nO")
        output = _layers_named(model.get_ref("output_layer"), "linear")[0]
        self._output, labels = output, output.get_dim("nO")
        if self._width < labels + LEAST_PROJECTED + SPARE_DIMENSIONS:
            raise InputError(
                f"The config's classifier is too narrow for {labels} labels. Use `oarlock run "
                "--restart`, which makes a config for them."
            )
        hashes = NumpyOps().hash(counts.keys, self._table.attrs["seed"])
        self._places = _places(hashes % self._length, self._length)

    def design(self, rows: numpy.ndarray, settings: Settings) -> Design:
        """Return the texts' normalised features."""
        counts = self._counts.matrix
        of_keys = self._counts.features_of_keys(rows, settings, self._length)
        of_keys /= typical_length(of_keys)

        def store(weights: numpy.ndarray, bias: numpy.ndarray) -> Stored:
            labels = len(weights)
            size = self._width - SPARE_DIMENSIONS - labels
            draws = numpy.random.default_rng(self._seed % 2**32)
            projection = draws.standard_normal((of_keys.shape[1], size), "float32") / size**0.5
            vectors = numpy.zeros((of_keys.shape[0], self._width), "float32")
            vectors[:, :labels] = of_keys @ weights.T * _SCORE_SCALE
            vectors[:, labels : labels + size] = of_keys @ projection
            table = _hashed(vectors, self._places, counts[rows].getnnz(axis=0))
            scale = 1 / (_SCORE_SCALE * self._width**0.5)

            def margins(rows: numpy.ndarray) -> numpy.ndarray:
                tokens = numpy.maximum(counts[rows].sum(axis=1).A, 1)
                means = counts[rows] @ self._places @ table / tokens
                deviations = numpy.sqrt(means.var(axis=1, keepdims=True) + 1e-8)
                return means[:, :labels] / deviations * scale + bias

            return Stored(
                margins,
                lambda slope, offset: self._fill(table, scale * slope, bias * slope + offset),
            )

        return Design(normalize(counts[rows] @ of_keys), True, store)

    def _fill(self, table: numpy.ndarray, scale: float, bias: numpy.ndarray) -> None:
        model, width = self._model, self._width
        for node in model.walk():
            for name in node.param_names:
                _set(node, **{name: numpy.zeros(node.get_param(name).shape)})
        _set(self._table, E=table)
        # Two large constants keep the first layer norm from dividing each word by its own length.
        ballast, gains = numpy.zeros(width), numpy.full(width, _BALLAST * (2 / width) ** 0.5)
        ballast[-3:-1], gains[-3:-1] = (_BALLAST, -_BALLAST), 0
        _set_maxout(_layers_named(model, "maxout")[0], numpy.eye(width), ballast)
        _set(_layers_named(model, "layernorm")[0], G=gains)
        # A layer norm subtracts the mean, and the dimension that was zero shows by how much.
        differences = numpy.eye(width)
        differences[:, -1] -= 1
        differences[-SPARE_DIMENSIONS:] = 0
        _set_maxout(_layers_named(model, "maxout")[-1], differences, numpy.zeros(width))
        # The gain drowns the residual connection around these two layers.
        _set(_layers_named(model, "layernorm")[-1], G=numpy.full(width, _GAIN))
        _set(self._output, W=differences[: len(bias)] * scale / _GAIN, b=bias)


def _layers_named(model: Model, name: str) -> list[Model]:
    return [node for node in model.walk(order="dfs_pre") if node.name == name]


def _set(layer: Model, **params: Any) -> None:
    ops: Any = layer.ops
    for name, values in params.items():
        layer.set_param(name, ops.asarray(numpy.ascontiguousarray(values, "float32")))


def _set_maxout(layer: Model, weights: numpy.ndarray, bias: numpy.ndarray) -> None:
    """Make a maxout linear, by giving all its pieces the same weights."""
    pieces = layer.get_dim("nP")
    _set(layer, W=weights[:, None].repeat(pieces, axis=1), b=bias[:, None].repeat(pieces, axis=1))


def _places(hashed: numpy.ndarray, length: int) -> Any:
    """Return a sparse row for each key, which counts the table's rows that add up to its weight."""
    keys = numpy.arange(len(hashed)).repeat(hashed.shape[1])
    entries = numpy.ones(hashed.size, "float32"), (keys, hashed.ravel())
    return sparse.csr_matrix(entries, (len(hashed), length))


def _hashed(wanted: numpy.ndarray, places: Any, texts_with_key: numpy.ndarray) -> numpy.ndarray:
    """Return the table whose rows add up most nearly to each key's wanted weights.

    Keys share rows, so this is a least-squares problem. A key counts once for each of its texts.
    """
    weighed = (sparse.diags(texts_with_key.astype("float32")) @ places).T.tocsr()
    weighed.eliminate_zeros()
    used = numpy.flatnonzero(weighed.getnnz(axis=1))
    pull = _PULL_TO_ZERO * sparse.identity(len(used), "float32")
    normal = (weighed[used] @ places[:, used] + pull).tocsr()
    targets = weighed[used] @ wanted.astype("float32")
    diagonal = normal.diagonal()[:, None]

    def on_columns(apply: Callable[[numpy.ndarray], Any]) -> LinearOperator:
        def flat(values: numpy.ndarray) -> numpy.ndarray:
            return apply(values.reshape(targets.shape)).ravel()

        return LinearOperator((targets.size, targets.size), flat, dtype="float32")

    scaling = on_columns(lambda values: values / diagonal)
    solution, _ = cg(on_columns(normal.dot), targets.ravel(), M=scaling, rtol=1e-3, maxiter=60)
    table = numpy.zeros((places.shape[1], wanted.shape[1]), "float32")
    table[used] = solution.reshape(targets.shape)
    return table
