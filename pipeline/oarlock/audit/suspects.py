"""Where a model disagrees with records that it never saw, and how firmly."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from heapq import nlargest
from itertools import islice
from typing import TYPE_CHECKING

from oarlock.audit.phrases import NO_LABEL, Phrases
from oarlock.corpus.manifest import Corpus
from oarlock.corpus.marks import CATS, Mark, span_marks
from oarlock.corpus.schema import DOC_COLUMNS, Row
from oarlock.errors import OarlockError
from oarlock.evaluate import mistakes
from oarlock.evaluate.mistakes import Outcome
from oarlock.model.loading import ModelSpec
from oarlock.predict.predictor import Predictor
from oarlock.runtime.partitions import Chunk, Partition

if TYPE_CHECKING:
    from spacy.training import Example

BLOCK_DOCS = 250
RIVALS = 8
UNSURE = 0.5
"""Stands for a model's confidence that a labelled span is none. Only other records can tell."""
_KINDS = {
    mistakes.SPURIOUS: "missed entity",
    mistakes.MISSED: "doubtful entity",
    mistakes.WRONG_BOUNDARY: "wrong boundary",
    mistakes.WRONG_LABEL: "wrong label",
}


@dataclass(frozen=True)
class Suspect:
    row: Row
    outcome: Outcome
    """Its gold is what the record gives, and its prediction what the model suggests."""
    score: float
    rivals: tuple[tuple[str, float], ...] = ()
    """For one class of several: the likeliest others, with their probabilities."""

    @property
    def kind(self) -> str:
        return "wrong class" if self.outcome.task == CATS else _KINDS[self.outcome.kind or ""]

    @property
    def given(self) -> str:
        return self._described(self.outcome.gold, self.outcome.gold_range)

    @property
    def suggested(self) -> str:
        return self._described(self.outcome.predicted, self.outcome.predicted_range)

    def _described(self, label: str, place: tuple[int, int] | None) -> str:
        return f"{label}: {self.row['text'][slice(*place)]}" if place else label

    def weighed(self, phrases: Phrases) -> "Suspect":
        """A span's score is the mean of the model's confidence and the other records' word."""
        one = self.outcome
        if not (place := one.predicted_range or one.gold_range):
            return self
        given = one.gold if place == one.gold_range else NO_LABEL
        support = phrases.support(self.row["text"][slice(*place)], given, one.predicted)
        if one.kind == mistakes.WRONG_BOUNDARY and one.gold_range:
            text = self.row["text"][slice(*one.gold_range)]
            support *= 1 - phrases.support(text, one.gold, one.gold)
        return replace(self, score=(self.score * support) ** 0.5)


Confusions = dict[frozenset[str], float]
"""For two classes, the probability that all records of either give to the other."""


def discounted(suspects: list[Suspect], confusions: Confusions) -> list[Suspect]:
    """Where the classes are often confused, it is more likely the model that is wrong."""
    usual = [
        0.05
        + sum(p * (confusions[frozenset((one.outcome.gold, name))] - p) for name, p in one.rivals)
        for one in suspects
    ]
    mean = sum(usual) / max(len(usual), 1)
    return [
        replace(one, score=one.score / (one.score + (1 - one.score) * own / mean))
        if one.rivals
        else one
        for one, own in zip(suspects, usual, strict=True)
    ]


@dataclass(frozen=True)
class TrainedFold:
    model: ModelSpec
    corpus: Corpus
    is_bag: bool

    @property
    def blocks(self) -> Chunk:
        return Chunk(self, 0, -(-self.corpus.docs // BLOCK_DOCS))

    def __str__(self) -> str:
        return str(self.corpus.root)


@dataclass(frozen=True)
class SuspectTask:
    """Its unit is a block of a fold's documents. It gives each record's disagreements."""

    isolation: str

    def prepare(self) -> None:
        import spacy  # noqa: F401

    def run(self, partition: Partition) -> tuple[list[list[Suspect]], Confusions]:
        from oarlock.corpus.docs import blank_of, to_doc

        found, confusions = [], defaultdict[frozenset[str], float](float)
        for chunk in partition:
            predictor, ends = Predictor.of(chunk.item.model), (chunk.start, chunk.stop)
            columns = [*DOC_COLUMNS, "id", "meta", "file", "line"]
            rows = chunk.item.corpus.rows(columns, *(end * BLOCK_DOCS for end in ends))
            while block := list(islice(rows, BLOCK_DOCS)):
                docs, doc_scores = predictor.predict_with_scores(
                    [blank_of(predictor.nlp, row) for row in block]
                )
                for row, doc, scored in zip(block, docs, doc_scores, strict=True):
                    example = predictor.example(doc, to_doc(predictor.nlp.vocab, row))
                    own = [Suspect(row, *one) for one in _spans(example, scored.marks)]
                    if not predictor.confidence.is_exclusive:
                        own += (Suspect(row, *one) for one in _labels(example))
                    elif any(example.y.cats.values()):
                        # A bag of words grows surer with the length of a text, whatever it says.
                        typical = chunk.item.corpus.tokens / chunk.item.corpus.docs
                        temperature = (len(doc) / typical) ** 0.5 if chunk.item.is_bag else 1
                        own += _class(row, example, temperature, confusions)
                    found.append(own)
        return list(filter(None, found)), confusions

    def give_up(self, chunk: Chunk, cause: str) -> None:
        raise OarlockError(
            f"The model's process {cause}, twice, on {chunk.item}. Split long documents with "
            "--max-tokens."
        )


def _spans(example: "Example", marks: list[Mark]) -> Iterator[tuple[Outcome, float]]:
    scores: dict[object, float | None] = {mark[1:4]: mark.score for mark in span_marks(marks)}
    for one in mistakes.span_outcomes(example):
        if one.kind:
            yield one, scores.get((*(one.predicted_range or ()), one.predicted)) or UNSURE


def _class(
    row: Row, example: "Example", temperature: float, confusions: Confusions
) -> list[Suspect]:
    """The score is the probability of any class but the given one."""
    given = max(example.y.cats, key=example.y.cats.__getitem__)
    weights = {label: value ** (1 / temperature) for label, value in example.x.cats.items()}
    total, own = sum(weights.values()), weights.pop(given, 0)
    rivals = [
        (name, weights[name] / total) for name in nlargest(RIVALS, weights, weights.__getitem__)
    ]
    for name, probability in rivals:
        confusions[frozenset((given, name))] += probability
    if not rivals or weights[rivals[0][0]] <= own:
        return []
    return [Suspect(row, Outcome(CATS, given, rivals[0][0]), 1 - own / total, tuple(rivals))]


def _labels(example: "Example") -> Iterator[tuple[Outcome, float]]:
    gold, predicted = example.y.cats, example.x.cats
    for label in sorted(gold.keys() & predicted.keys()):
        if (gap := abs(gold[label] - predicted[label])) > 0.5:
            applies = gold[label] > predicted[label]
            yield Outcome(CATS, label * applies, label * (not applies)), gap
