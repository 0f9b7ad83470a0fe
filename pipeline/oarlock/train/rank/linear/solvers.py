"""scikit-learn's solvers, and the choice of their settings on texts that they have not learnt."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy
from scipy import sparse
from scipy.optimize import minimize_scalar
from scipy.special import expit, log_softmax, softmax
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score, roc_auc_score
from sklearn.svm import LinearSVC

from oarlock.errors import InputError
from oarlock.train.rank.linear.features import Settings
from oarlock.train.rank.linear.layers import Design, Layers, Stored

STRENGTHS = {"svm": (2.0, 0.5, 8.0), "logistic": (100.0, 1000.0, 10.0)}
"""The values of C for rows of length 1. The usual one comes first."""
NEVER = -30.0
"""The bias of a category that the training data gives no example of."""
MOST_WORK = 4e8
"""No further settings are tried once the fits have met this many features, times the labels."""
_WORK_OF_FEATURES = 20
"""Making the features takes as long as fitting so many labels."""
LEAD = 0.5
"""Other settings must lead by a standard error: this, over the root of the number of texts."""
Split = tuple[numpy.ndarray, numpy.ndarray]
"""The rows to learn from, and the rows to predict."""


@dataclass(frozen=True)
class Validation:
    """How some settings do on texts that were not learnt."""

    settings: Settings
    score: float
    """The macro F of exclusive classes, and otherwise the macro AUC."""
    margins: numpy.ndarray
    """The predictions of the splits, one after another."""
    last_fit: Stored


class Solver:
    """An SVM or a logistic regression, for given texts and labels."""

    def __init__(
        self,
        name: str,
        layers: Layers,
        labels: numpy.ndarray,
        row_weights: numpy.ndarray,
        is_exclusive: bool,
        seed: int,
        tick: Callable[[], None],
    ) -> None:
        """The labels have a row for each text: 1, 0, or NaN where one is not annotated.

        `tick` is called after each fit.
        """
        self._name = name
        self._layers = layers
        self._labels = labels
        self._row_weights = row_weights
        self._is_exclusive = is_exclusive
        self._seed = seed % 2**32
        self._tick = tick
        self._work = 0
        self._usual, *others = STRENGTHS[name]
        self.choices = [*layers.choices, *({"strength": strength} for strength in others)]
        """The changes to the default settings that `choose` may try."""
        if is_exclusive:
            self.choices.append({"is_balanced": False})

    def check(self, rows: numpy.ndarray) -> None:
        """Raise if there is nothing to tell apart in these rows."""
        if self._is_exclusive and (self._labels[rows] >= 0.5).any(axis=0).sum() < 2:
            raise InputError("The training data has examples of only one class. Add another's.")

    def choose(self, splits: list[Split]) -> Validation:
        """Try one change after another, keep those that help, and return the best settings."""
        best = self._validated(Settings(self._usual), splits)
        lead = LEAD / len(best.margins) ** 0.5
        work_of_one = self._work
        for change in self.choices:
            if self._work + work_of_one > MOST_WORK or best.score + lead >= 1:
                break
            other = self._validated(replace(best.settings, **change), splits)
            if other.score > best.score + lead:
                best = other
        return best

    def fit(self, rows: numpy.ndarray, settings: Settings) -> Stored:
        """Return the classifier that learns from these rows."""
        design = self._layers.design(rows, settings)
        self._work += design.features.size * (self._labels.shape[1] + _WORK_OF_FEATURES)
        stored = design.store(*self._solve(design, rows, settings))
        self._tick()
        return stored

    def calibration(self, margins: numpy.ndarray, rows: numpy.ndarray) -> tuple[float, float]:
        """Return the slope and the offset at which these rows' margins make the best logits.

        An SVM's margins are not probabilities. Scaling them changes no exclusive class.
        """
        labels = self._labels[rows]
        if not self._is_exclusive:
            known = ~numpy.isnan(labels) & (numpy.abs(margins) < -NEVER / 2)
            if len(set(labels[known] >= 0.5)) < 2:
                return 1.0, 0.0
            line = LogisticRegression().fit(margins[known][:, None], labels[known] >= 0.5)
            slope, offset = float(line.coef_[0, 0]), float(line.intercept_[0])
            return (slope, offset) if slope > 0 else (1.0, 0.0)
        is_right = (labels >= 0.5) & (margins != NEVER)
        if not is_right.any():
            return 1.0, 0.0

        def loss(power: float) -> float:
            return -float(log_softmax(margins * 10**power, axis=1)[is_right].mean())

        return float(10 ** minimize_scalar(loss, bounds=(-1, 1.5), method="bounded").x), 0.0

    def probabilities(self, logits: numpy.ndarray) -> numpy.ndarray:
        """Return what the model's last layer makes of these."""
        return softmax(logits, axis=1) if self._is_exclusive else expit(logits)

    def _validated(self, settings: Settings, splits: list[Split]) -> Validation:
        predicted = []
        for learnt, held_out in splits:
            stored = self.fit(learnt, settings)
            predicted.append(stored.margins(held_out))
        margins = numpy.concatenate(predicted)
        labels = self._labels[numpy.concatenate([held_out for _, held_out in splits])]
        return Validation(settings, self._score(margins, labels), margins, stored)

    def _score(self, margins: numpy.ndarray, labels: numpy.ndarray) -> float:
        if self._is_exclusive:
            known = (labels >= 0.5).any(axis=1)
            gold, chosen = (labels[known] >= 0.5).argmax(axis=1), margins[known].argmax(axis=1)
            return float(f1_score(gold, chosen, average="macro")) if known.any() else 0.0
        areas = []
        for gold, values in zip(labels.T, margins.T, strict=True):
            known = ~numpy.isnan(gold)
            if len(set(gold[known] >= 0.5)) == 2:
                areas.append(roc_auc_score(gold[known] >= 0.5, values[known]))
        return float(numpy.mean(areas or [0]))

    def _solve(
        self, design: Design, rows: numpy.ndarray, settings: Settings
    ) -> tuple[numpy.ndarray, numpy.ndarray]:
        """Return a row of weights and a bias for each label."""
        labels, features = self._labels[rows], design.features.astype("float64")
        if sparse.issparse(features):
            features.sort_indices()  # Each label's fit would do that to its own copy.
        weights = numpy.zeros((labels.shape[1], features.shape[1]), "float32")
        bias = numpy.full(labels.shape[1], NEVER)
        applies = labels >= 0.5

        def fitted(known: Any, targets: numpy.ndarray) -> Any:
            model = self._model(settings, design)
            # The score on other texts shows how far the solver has got.
            with warnings.catch_warnings(action="ignore"):
                some = features if known.all() else features[known]
                return model.fit(some, targets[known], self._row_weights[rows][known])

        if self._is_exclusive:
            bias[applies.any(axis=0)] = 0
            if applies.any(axis=0).sum() > 1:  # A fold of very few rows may have one class.
                model = fitted(applies.any(axis=1), applies.argmax(axis=1))
                # Of two classes, only the second has weights.
                classes = model.classes_[-len(model.coef_) :]
                weights[classes], bias[classes] = model.coef_, model.intercept_
            return weights, bias
        for label in range(labels.shape[1]):
            known = ~numpy.isnan(labels[:, label])
            if applies[known, label].all() and known.any():
                bias[label] = -NEVER
            elif applies[:, label].any():
                model = fitted(known, applies[:, label])
                weights[label], bias[label] = model.coef_[0], numpy.ravel(model.intercept_)[0]
        return weights, bias

    def _model(self, settings: Settings, design: Design) -> Any:
        shared = {
            "C": settings.strength,
            "fit_intercept": design.has_bias,
            "class_weight": "balanced" if settings.is_balanced and self._is_exclusive else None,
            "random_state": self._seed,
        }
        if self._name == "svm":
            return LinearSVC(**shared, dual=True, tol=0.1)
        if not self._is_exclusive and sparse.issparse(design.features):
            return LogisticRegression(**shared, solver="liblinear", dual=True, tol=0.1)
        return LogisticRegression(**shared, max_iter=300)
