"""Where a model disagrees with records that it never saw, and how firmly."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from heapq import nlargest
from itertools import islice
from typing import TYPE_CHECKING

from oarlock import spec
from oarlock.audit.phrases import NO_LABEL, Phrases
from oarlock.corpus.manifest import Corpus
from oarlock.corpus.marks import CATS, Mark, span_marks
from oarlock.corpus.schema import DOC_COLUMNS, Row
from oarlock.errors import OarlockError
from oarlock.evaluate import mistakes
from oarlock.evaluate.mistakes import Outcome
from oarlock.model.code import Code
from oarlock.model.loading import ModelSpec
from oarlock.predict.predictor import Predictor
from oarlock.runtime.partitions import Chunk, Partition

if TYPE_CHECKING:
    from spacy.training import Example

    from oarlock.tune.trials import Trial

BLOCK_DOCS = 250
RIVALS = 8
MOST_SUSPECTS = 20_000
UNSURE = 0.5
"""This stands for a model's confidence that a labelled span is none. Only other records tell."""
_KINDS = {
    mistakes.SPURIOUS: "missed entity",
    mistakes.MISSED: "doubtful entity",
    mistakes.WRONG_BOUNDARY: "wrong boundary",
    mistakes.WRONG_LABEL: "wrong label",
}


@dataclass(frozen=True)
class Suspect:
    """One disagreement between a record and a model that never saw it."""

    row: Row
    outcome: Outcome
    """Its gold is what the record gives, and its prediction what the model suggests."""
    score: float
    rivals: tuple[tuple[str, float], ...] = ()
    """The likeliest other classes with their probabilities, if classes are exclusive."""

    @property
    def kind(self) -> str:
        """The kind of mistake that the record seems to have."""
        return "wrong class" if self.outcome.task == CATS else _KINDS[self.outcome.kind or ""]

    @property
    def given(self) -> str:
        """The record's own label, with its text if it is a span's."""
        return self._described(self.outcome.gold, self.outcome.gold_range)

    @property
    def suggested(self) -> str:
        """The model's label, with its text if it is a span's."""
        return self._described(self.outcome.predicted, self.outcome.predicted_range)

    def _described(self, label: str, place: tuple[int, int] | None) -> str:
        return f"{label}: {self.row['text'][slice(*place)]}" if place else label

    def weighed(self, phrases: Phrases) -> "Suspect":
        """Return the suspect with a span's score weighed by the phrase's other occurrences.

        The new score is the geometric mean of the model's confidence and their support.
        """
        outcome = self.outcome
        if not (place := outcome.predicted_range or outcome.gold_range):
            return self
        given = outcome.gold if place == outcome.gold_range else NO_LABEL
        support = phrases.support(self.row["text"][slice(*place)], given, outcome.predicted)
        if outcome.kind == mistakes.WRONG_BOUNDARY and outcome.gold_range:
            text = self.row["text"][slice(*outcome.gold_range)]
            support *= 1 - phrases.support(text, outcome.gold, outcome.gold)
        return replace(self, score=(self.score * support) ** 0.5)


Confusions = dict[frozenset[str], float]
"""For two classes, the probability that all records of either give to the other."""


@dataclass
class Disagreements:
    """What some records' models disagree with."""

    suspects: list[Suspect] = field(default_factory=list)
    """Each record's firmest disagreement, up to `MOST_SUSPECTS` of them."""
    kinds: Counter[str] = field(default_factory=Counter)
    """How many records have each kind, whether or not they are kept."""
    confusions: Confusions = field(default_factory=lambda: defaultdict(float))

    def ranked(self) -> list[Suspect]:
        """Return the suspects, the likeliest first.

        Where two classes are often confused, it is more likely the model that is wrong.
        """
        usual = [self._usual_confusion(suspect) for suspect in self.suspects]
        mean = sum(usual) / max(len(usual), 1)
        discounted = []
        for suspect, confusion in zip(self.suspects, usual, strict=True):
            if suspect.rivals:
                score = suspect.score / (suspect.score + (1 - suspect.score) * confusion / mean)
                suspect = replace(suspect, score=score)
            discounted.append(suspect)
        return sorted(discounted, key=lambda suspect: -suspect.score)

    def _usual_confusion(self, suspect: Suspect) -> float:
        given = suspect.outcome.gold
        others = (p * (self.confusions[frozenset((given, name))] - p) for name, p in suspect.rivals)
        return 0.05 + sum(others)


Candidates = tuple[list[list[Suspect]], Confusions]
"""All the disagreements of each record that has any, and how the classes were confused."""


def weighed(phrases: Phrases, *found: Candidates) -> Disagreements:
    """Weigh each record's disagreements by the other records, and keep its firmest."""
    parts = []
    for records, confusions in found:
        firmest = []
        for suspects in records:
            candidates = (suspect.weighed(phrases) for suspect in suspects)
            firmest.append(max(candidates, key=lambda suspect: suspect.score))
        kinds = Counter(suspect.kind for suspect in firmest)
        parts.append(Disagreements(firmest, kinds, confusions))
    return merged(*parts)


def merged(*parts: Disagreements) -> Disagreements:
    """Return the disagreements of all these records together."""
    total = Disagreements()
    for part in parts:
        total.suspects += part.suspects
        total.kinds += part.kinds
        for pair, probability in part.confusions.items():
            total.confusions[pair] += probability
    total.suspects.sort(key=_firmest_first)
    del total.suspects[MOST_SUSPECTS:]
    return total


def _firmest_first(suspect: Suspect) -> tuple[float, str, int, str]:
    return -suspect.score, suspect.row["file"], suspect.row["line"], suspect.row["text"]


FoldModel = tuple[int | None, ModelSpec]
"""A fold's number, and the model that was trained without it."""


def best_model_of(options: spec.Options, code: Code, trial: "Trial") -> FoldModel:
    """Return the model that a fold's trial has left."""
    assert trial.layout
    return trial.fold, ModelSpec.of(trial.layout.best.url, options, code)


@dataclass(frozen=True)
class HeldOut:
    """The records that one fold's model never saw."""

    fold: int
    corpus: Corpus
    is_bag: bool
    """Whether that model is a bag of words."""

    @property
    def blocks(self) -> Chunk:
        """The chunk that covers all of its records, counted in blocks."""
        return Chunk(self, 0, math.ceil(self.corpus.docs / BLOCK_DOCS))

    def __str__(self) -> str:
        return str(self.corpus.root)


@dataclass(frozen=True)
class SuspectTask:
    """Compares blocks of held-out records with predictions. Its inputs are their folds' models."""

    isolation: str

    def prepare(self) -> None:
        """Import spaCy, so that its time counts as start-up. The models come with partitions."""
        import spacy  # noqa: F401

    def run(self, partition: Partition, *models: FoldModel) -> Candidates:
        """Predict the partition's records, and return the disagreements with their labels."""
        records: list[list[Suspect]] = []
        confusions = defaultdict[frozenset[str], float](float)
        columns = [*DOC_COLUMNS, "id", "meta", "file", "line"]
        for chunk in partition:
            held_out: HeldOut = chunk.item
            predictor = Predictor.of(dict(models)[held_out.fold])
            rows = held_out.corpus.rows(columns, chunk.start * BLOCK_DOCS, chunk.stop * BLOCK_DOCS)
            while block := list(islice(rows, BLOCK_DOCS)):
                records += filter(None, _compare(block, held_out, predictor, confusions))
        return records, confusions

    def give_up(self, chunk: Chunk, cause: str, *_: FoldModel) -> None:
        """Fail, and name the fold's corpus on which the process died."""
        raise OarlockError(
            f"The model's process {cause}, twice, on {chunk.item}. Split long documents with "
            "--max-tokens."
        )


def _compare(
    rows: list[Row], held_out: HeldOut, predictor: Predictor, confusions: Confusions
) -> Iterator[list[Suspect]]:
    """Yield each record's disagreements, and add to `confusions`."""
    from oarlock.corpus.docs import to_doc, unannotated_doc

    nlp = predictor.nlp
    typical_length = held_out.corpus.tokens / held_out.corpus.docs
    docs, doc_scores = predictor.predict_with_scores([unannotated_doc(nlp, row) for row in rows])
    for row, doc, scored in zip(rows, docs, doc_scores, strict=True):
        example = predictor.example(doc, to_doc(nlp.vocab, row))
        suspects = [
            Suspect(row, outcome, score) for outcome, score in _spans(example, scored.marks)
        ]
        has_one_class = sum(value > 0 for value in example.y.cats.values()) == 1
        if not (predictor.confidence.is_exclusive and has_one_class):
            suspects += (Suspect(row, outcome, score) for outcome, score in _labels(example))
        else:
            # A bag of words grows surer with the length of a text, whatever it says.
            temperature = (len(doc) / typical_length) ** 0.5 if held_out.is_bag else 1
            suspects += _class(row, example, temperature, confusions)
        yield suspects


def _spans(example: "Example", marks: list[Mark]) -> Iterator[tuple[Outcome, float]]:
    scores: dict[object, float | None] = {mark[1:4]: mark.score for mark in span_marks(marks)}
    for outcome in mistakes.span_outcomes(example):
        if outcome.kind:
            key = (*(outcome.predicted_range or ()), outcome.predicted)
            yield outcome, scores.get(key) or UNSURE


def _class(
    row: Row, example: "Example", temperature: float, confusions: Confusions
) -> list[Suspect]:
    """Return the suspect, if there is one. Its score is the probability of any other class."""
    given = max(example.y.cats, key=example.y.cats.__getitem__)
    weights = {label: value ** (1 / temperature) for label, value in example.x.cats.items()}
    total = sum(weights.values())
    given_weight = weights.pop(given, 0)
    rivals = [
        (name, weights[name] / total) for name in nlargest(RIVALS, weights, weights.__getitem__)
    ]
    for name, probability in rivals:
        confusions[frozenset((given, name))] += probability
    if not rivals or weights[rivals[0][0]] <= given_weight:
        return []
    return [
        Suspect(row, Outcome(CATS, given, rivals[0][0]), 1 - given_weight / total, tuple(rivals))
    ]


def _labels(example: "Example") -> Iterator[tuple[Outcome, float]]:
    gold, predicted = example.y.cats, example.x.cats
    for label in sorted(gold.keys() & predicted.keys()):
        if (gap := abs(gold[label] - predicted[label])) > 0.5:
            applies = gold[label] > predicted[label]
            yield (Outcome(CATS, label, "") if applies else Outcome(CATS, "", label)), gap
