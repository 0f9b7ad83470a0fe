"""scikit-learn's solvers, with the strength of regularisation chosen on the dev set."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy
from scipy import sparse
from scipy.optimize import minimize_scalar
from scipy.special import expit, log_softmax, softmax
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import normalize
from sklearn.svm import LinearSVC

from oarlock.errors import InputError

STRENGTHS = {"svm": (0.4, 1.2, 3.6, 11.0), "logistic": (1.0, 10.0, 100.0, 1000.0)}
"""Values of C, for rows of length 1."""
NEVER = -30.0
"""The bias of a category that the training data gives no example of."""


@dataclass(frozen=True)
class Fit:
    """A classifier that was fitted at one value of C, and how it does on the dev set."""

    strength: float
    score: float
    """The right class's geometric mean probability on the dev set, or else macro AUC there.

    F would choose among near equals by chance.
    """
    weights: numpy.ndarray
    bias: numpy.ndarray
    dev_probabilities: numpy.ndarray

    def __str__(self) -> str:
        return f"C = {self.strength:g} fits the dev set best ({self.score:.4f})."


def stacked(blocks: list[Any]) -> Any:
    """Return the rows of some sparse matrices as one matrix."""
    return sparse.vstack(blocks, "csr")


class Solver:
    """An SVM or a logistic regression for given training and dev labels."""

    def __init__(
        self,
        name: str,
        exclusive: bool,
        train: numpy.ndarray,
        dev: numpy.ndarray,
        seed: int,
        progress: Callable[[int], None],
    ) -> None:
        """The labels have a row for each document: 1, 0, or NaN where one is not annotated.

        `progress` is told how many of `most_fits` are done, or have turned out not to be needed.
        """
        self._progress = progress
        self._done = 0
        self._fits_per_strength = 1 if exclusive else train.shape[1]
        self._name = name
        self._exclusive = exclusive
        self._seed = seed % 2**32
        self._train = train
        self._dev = dev
        self._learnable = (dev >= 0.5) & (train >= 0.5).any(axis=0)
        if exclusive and (train >= 0.5).any(axis=0).sum() < 2:
            raise InputError("The training data has examples of only one class. Add another's.")

    def most_fits(self, feature_sets: int) -> int:
        """Return the number of fits: every C on the first set of features, and one on others."""
        return (len(STRENGTHS[self._name]) + feature_sets - 1) * self._fits_per_strength

    def on_bags(self, sets: list[Any], only: list[float]) -> Fit:
        """Return the best fit to counts of n-grams. `only` replaces the usual values of C.

        `sets` has the counts of the training texts as written, of the same in lower case, and of
        the dev texts. spaCy counts words as they are written, so each text is also learnt in lower
        case.
        """
        written, lower, dev = sets
        differs = numpy.flatnonzero((written != lower).getnnz(axis=1))
        rows = numpy.concatenate([numpy.arange(written.shape[0]), differs])
        both = stacked([written, lower[differs]])
        used = numpy.unique(both.indices)
        both = both[:, used]
        rarity = numpy.log((1 + len(rows)) / (1 + both.getnnz(axis=0))) + 1
        both = both @ sparse.diags(rarity)
        # spaCy does not normalise counts. Without a bias, that changes no exclusive class.
        typical = numpy.median(sparse.linalg.norm(both, axis=1))
        features = normalize(both) if self._exclusive else both / typical
        scale = rarity / typical
        fit = self._best(
            features, rows, dev[:, used] @ sparse.diags(scale), not self._exclusive, only
        )
        weights = numpy.zeros((len(fit.weights), written.shape[1]), "float32")
        weights[:, used] = fit.weights * scale
        return replace(fit, weights=weights)

    def on_vectors(self, train: numpy.ndarray, dev: numpy.ndarray) -> Fit:
        """Return the best fit to a vector for each text. Its weights apply to unscaled vectors."""
        mean = train.mean(axis=0)
        scale = 1 / max(numpy.linalg.norm(train - mean, axis=1).mean(), 1e-9)
        rows = numpy.arange(len(train))
        fit = self._best((train - mean) * scale, rows, (dev - mean) * scale, True, [])
        weights = fit.weights * scale
        return replace(fit, weights=weights, bias=fit.bias - weights @ mean)

    def _best(
        self, features: Any, rows: numpy.ndarray, dev: Any, bias: bool, only: list[float]
    ) -> Fit:
        """Try values of C until the dev score falls, and return the best fit, calibrated.

        Row n of the features is of document `rows[n]`. Of equal scores, the first is taken.
        """
        row_weights = 1 / numpy.bincount(rows)[rows]
        fits: list[Fit] = []
        strengths = only or STRENGTHS[self._name]
        for strength in strengths:
            weights, offsets = self._solve(features, self._train[rows], row_weights, strength, bias)
            margins = dev @ weights.T + offsets
            fits.append(Fit(strength, self._score(margins), weights, offsets, margins))
            if len(fits) > 1 and fits[-1].score < fits[-2].score:
                break
        self._advance((len(strengths) - len(fits)) * self._fits_per_strength)
        best = max(fits, key=lambda fit: fit.score)
        temperature = self._temperature(best.dev_probabilities)
        margins = best.dev_probabilities / temperature
        probabilities = softmax(margins, axis=1) if self._exclusive else expit(margins)
        weights = best.weights / temperature
        offsets = best.bias / temperature
        return Fit(best.strength, best.score, weights, offsets, probabilities)

    def _advance(self, fits: int) -> None:
        self._done += fits
        self._progress(self._done)

    def _solve(
        self,
        features: Any,
        labels: numpy.ndarray,
        row_weights: numpy.ndarray,
        strength: float,
        bias: bool,
    ) -> tuple[numpy.ndarray, numpy.ndarray]:
        weights = numpy.zeros((labels.shape[1], features.shape[1]), "float32")
        offsets = numpy.full(labels.shape[1], NEVER)
        applies = labels >= 0.5

        def fitted(known: Any, targets: numpy.ndarray) -> Any:
            settings = {"C": strength, "fit_intercept": bias, "random_state": self._seed}
            if self._name == "svm":
                model = LinearSVC(**settings, dual=True, tol=0.1)
            else:
                is_binary = not self._exclusive and sparse.issparse(features)
                model = LogisticRegression(
                    **settings, solver="liblinear" if is_binary else "lbfgs", max_iter=300
                )
            with warnings.catch_warnings(action="ignore"):  # The dev set shows how far it has got.
                return model.fit(features[known], targets[known], row_weights[known])

        if self._exclusive:
            model = fitted(applies.any(axis=1), applies.argmax(axis=1))
            classes = model.classes_
            offsets[classes] = 0
            weights[classes[-len(model.coef_) :]] = model.coef_
            offsets[classes[-len(model.coef_) :]] = model.intercept_
            self._advance(1)
            return weights, offsets
        for label in range(labels.shape[1]):
            known = ~numpy.isnan(labels[:, label])
            if applies[known, label].all() and known.any():
                offsets[label] = -NEVER
            elif applies[:, label].any():
                model = fitted(known, applies[:, label])
                weights[label] = model.coef_[0]
                offsets[label] = numpy.ravel(model.intercept_)[0]
            self._advance(1)
        return weights, offsets

    def _score(self, margins: numpy.ndarray) -> float:
        if self._exclusive:
            logs = log_softmax(margins / self._temperature(margins), axis=1)
            return float(numpy.exp(logs[self._learnable].mean())) if self._learnable.any() else 0.0
        areas = []
        for gold, values in zip(self._dev.T, margins.T, strict=True):
            known = ~numpy.isnan(gold)
            if len(set(gold[known] >= 0.5)) == 2:
                areas.append(roc_auc_score(gold[known] >= 0.5, values[known]))
        return float(numpy.mean(areas or [0]))

    def _temperature(self, margins: numpy.ndarray) -> float:
        """Return the divisor of the margins at which their softmax fits the dev set best.

        An SVM's margins are not probabilities. Dividing them changes no prediction.
        """
        if not self._exclusive or not self._learnable.any():
            return 1.0

        def loss(power: float) -> float:
            return -float(log_softmax(margins / 10**power, axis=1)[self._learnable].mean())

        return float(10 ** minimize_scalar(loss, bounds=(-1.5, 1), method="bounded").x)
