"""The last task of an evaluation: from the sum of all counts to scores and their intervals."""

from dataclasses import dataclass, replace
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

import numpy

from oarlock.errors import OarlockError
from oarlock.evaluate import calibration
from oarlock.evaluate.counts import SEPARATOR, Estimate, GroupedCounts
from oarlock.evaluate.evaluation import Evaluation
from oarlock.evaluate.novelty import MENTIONS
from oarlock.evaluate.slices import SLICE_GROUPS, Slicing
from oarlock.evaluate.tasks import Counted, PredictTask
from oarlock.predict.predictor import Predictor
from oarlock.runtime.partitions import Chunk, Partition

if TYPE_CHECKING:
    from spacy.training import Example

    from oarlock.evaluate.scoring import Scoring

_GROUP = 1
"""A document's position is followed by its group, and then by its group in each slicing."""


@dataclass(frozen=True)
class ScoreTask:
    """Turns the sum of all counts into scores, where the model and the user's code are loaded."""

    predicted_by: PredictTask

    @property
    def isolation(self) -> str:
        """The name of the user's code that the model loads. See `Task.isolation`."""
        return self.predicted_by.isolation

    def prepare(self) -> None:
        """Load the model, whose scorers are needed."""
        self.predicted_by.prepare()

    def run(self, _: Partition, total: Counted) -> Evaluation:
        """Return the evaluation that follows from the findings of all partitions."""
        task = self.predicted_by
        predictor = Predictor.of(task.model)
        scoring = task.scoring(predictor)
        examples = scoring.examples(total.tally)
        scores = scoring.scores(total.tally, examples)
        stated = scoring.nlp.config.interpolate()["training"].get("score_weights", {})
        weights = {name: weight for name, weight in stated.items() if weight}
        mistake_counts = None
        if task.mistakes == "by document":
            mistake_counts = numpy.zeros(task.corpus.docs, "int32")
            for positions, counts in total.mistake_counts:
                mistake_counts[positions] = counts
        estimates = _estimates(scoring, total, examples, scores, weights)
        docs = task.corpus.docs - len(task.skipped)
        gold_macro_f = None
        if scoring.categories and "cats" in task.corpus.manifest["annotated"]:
            gold_macro_f = scoring.categories.gold_macro_f(total.grouped, *_category_blocks(total))
        about = self._about(predictor, total)
        whole = Evaluation(
            docs, scores, weights, estimates, about, total.mistakes, mistake_counts, gold_macro_f
        )
        slices = [
            _slices(whole, scoring, total, examples, slicing, number)
            for number, slicing in enumerate(task.slicings)
        ]
        if task.overlap:
            about["novelty"] = task.overlap.summary(total.sliced.get(MENTIONS), slices.pop())
        return replace(
            whole, slices={one.name: own for one, own in zip(task.by, slices, strict=True)}
        )

    def give_up(self, chunk: Chunk, cause: str, _: Counted) -> None:
        """Fail, because no one document is to blame."""
        raise OarlockError(f"The process that ran the scorers {cause}, twice. Check its memory.")

    def _about(self, predictor: Predictor, total: Counted) -> dict[str, Any]:
        from oarlock.evaluate.ceilings import ceilings, described

        nlp = predictor.nlp
        confidence = predictor.confidence
        return {
            "config": nlp.config.to_str(),
            "pipeline": list(nlp.pipe_names),
            "language": nlp.lang,
            "trained in": nlp.meta.get("oarlock", {}).get("precision", "fp32"),
            "predicted in": self.predicted_by.model.options.precision,
            "made with spaCy": nlp.meta.get("spacy_version"),
            "versions": {name: version(name) for name in ("oarlock", "spacy", "thinc", "numpy")},
            "ceilings": [described(*low) for low in ceilings(total.reach).items()],
            "confidence": {
                kind: calibration.summary(histogram, kind in confidence.fits)
                for kind, histogram in sorted(total.tally.confidence.items())
                if kind in confidence.kinds and histogram[:-1].any()
            },
        }


def _estimates(
    scoring: "Scoring",
    total: Counted,
    examples: Any,
    scores: dict[str, Any],
    weights: dict[str, float],
) -> dict[str, Estimate]:
    """Return each score with its resampled values, from which its interval follows."""
    resampled = total.grouped.estimates()
    if scoring.categories and scoring.scores_categories and scores.get("cats_score") is not None:
        resampled |= scoring.categories.means(scores, total.grouped, *_category_blocks(total))
    resampled |= scoring.opaque_estimates(examples, scores, weights)
    estimates = {}
    for name, estimate in resampled.items():
        table, separator, label = name.partition(SEPARATOR)
        if separator:
            by_label = scores.get(table) or {}
            measures = by_label.get(label) or {}
            value = measures.get("f")
        else:
            value = scores.get(name)
        # On partly parsed data spaCy's score is not quite the sum over documents. It stands.
        if value is not None:
            estimates[name] = estimate.at(value)
    return estimates


def _category_blocks(total: Counted, column: int = _GROUP) -> tuple[list[Any], numpy.ndarray]:
    """Return the blocks of categories, and the group of each document in them."""
    # In the corpus's order, so that sums are rounded alike for any workers.
    batches = sorted(total.tally.categories, key=lambda batch: batch[0][0, 0])
    groups = numpy.concatenate([positions[:, column] for positions, _ in batches])
    return [block for _, block in batches], groups


def _slices(
    whole: Evaluation,
    scoring: "Scoring",
    total: Counted,
    examples: list["Example"],
    slicing: Slicing,
    number: int,
) -> dict[str, Evaluation]:
    """Return the scores of each slice that has documents, the worst first."""
    column = _GROUP + 1 + number
    placed = sorted(position for position, *_ in total.tally.pairs)
    blocks, groups = _category_blocks(total, column) if total.tally.categories else ([], None)
    parts = total.sliced[number].parts(SLICE_GROUPS) if number in total.sliced else []
    found = {}
    for at, (value, grouped) in enumerate(zip(slicing.values, parts, strict=False)):
        if not grouped.docs.any():
            continue
        own = [
            eg
            for eg, one in zip(examples, placed, strict=True)
            if one[column] // SLICE_GROUPS == at
        ]
        categories = None
        if groups is not None:
            is_in = groups // SLICE_GROUPS == at
            categories = _only(blocks, is_in), groups[is_in] % SLICE_GROUPS
        found[value] = _slice(whole, scoring, grouped, own, categories)
    return dict(sorted(found.items(), key=lambda item: item[1].rank))


def _only(blocks: list[Any], is_kept: numpy.ndarray) -> list[numpy.ndarray]:
    """Return one block of categories, with some of the documents of these."""
    by_block = numpy.split(is_kept, numpy.cumsum([block[0].shape[1] for block in blocks])[:-1])
    return [
        numpy.hstack([one[:, kept] for one, kept in zip(arrays, by_block, strict=True)])
        for arrays in zip(*blocks, strict=True)
    ]


def _slice(
    whole: Evaluation,
    scoring: "Scoring",
    grouped: GroupedCounts,
    examples: list["Example"],
    categories: tuple[list[numpy.ndarray], numpy.ndarray] | None,
) -> Evaluation:
    """Return one slice's own values of the scores that the whole has."""
    estimates = grouped.estimates()
    scores = {name: one.value for name, one in estimates.items()} | scoring.central_scores(examples)
    estimates |= scoring.opaque_estimates(examples, scores, whole.weights)
    gold_macro_f = None
    if scoring.categories and categories and whole.gold_macro_f:
        block, groups = categories
        gold_macro_f = scoring.categories.gold_macro_f(grouped, [block], groups)
        if scoring.scores_categories:
            of_categories = scoring.categories.of_slice(grouped, block, groups)
            estimates |= of_categories
            scores |= {name: one.value for name, one in of_categories.items()}
    estimates = {
        name: one.at(scores[name])
        for name, one in estimates.items()
        if name in whole.estimates and scores.get(name) is not None
    }
    scores = {name: float(one.value) for name, one in estimates.items()}
    described = {"cats_score_desc": whole.cats_measure} if whole.cats_measure else {}
    docs = int(grouped.docs.sum())
    return Evaluation(docs, scores | described, whole.weights, estimates, gold_macro_f=gold_macro_f)
