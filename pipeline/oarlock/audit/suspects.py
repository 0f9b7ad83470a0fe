"""Where a model disagrees with records that it never saw, and how firmly."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import TYPE_CHECKING

from oarlock.audit.phrases import NO_LABEL, Phrases
from oarlock.corpus.manifest import Corpus
from oarlock.corpus.marks import CATS, Mark, stretches
from oarlock.corpus.schema import DOC_COLUMNS, Row
from oarlock.errors import OarlockError
from oarlock.evaluate import mistakes
from oarlock.evaluate.mistakes import Outcome
from oarlock.model.loading import ModelSpec
from oarlock.model.predictor import Predictor
from oarlock.runtime.partitions import Chunk, Partition

if TYPE_CHECKING:
    from spacy.training import Example

BLOCK_DOCS = 250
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

    def discounted(self, confusions: Counter[frozenset[str]]) -> "Suspect":
        """Where two classes are often confused, it is more likely the model that is wrong."""
        if self.outcome.task != CATS:
            return self
        doubt = (1 - self.score) * confusions[self.pair]
        return replace(self, score=self.score / (self.score + doubt))

    @property
    def pair(self) -> frozenset[str]:
        return frozenset((self.outcome.gold, self.outcome.predicted))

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


@dataclass(frozen=True)
class Fold:
    model: ModelSpec
    corpus: Corpus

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

    def run(self, partition: Partition) -> list[list[Suspect]]:
        from oarlock.corpus.docs import blank_of, to_doc

        found = []
        for chunk in partition:
            predictor, ends = Predictor.of(chunk.item.model), (chunk.start, chunk.stop)
            columns = [*DOC_COLUMNS, "id", "meta", "file", "line"]
            rows = chunk.item.corpus.rows(columns, *(end * BLOCK_DOCS for end in ends))
            while block := list(islice(rows, BLOCK_DOCS)):
                docs, ratings = predictor.rate([blank_of(predictor.nlp, row) for row in block])
                for row, doc, rating in zip(block, docs, ratings, strict=True):
                    example = predictor.example(doc, to_doc(predictor.nlp.vocab, row))
                    classes = _classes(example, predictor.rater.is_exclusive)
                    found.append(
                        [Suspect(row, *one) for one in (*_spans(example, rating.marks), *classes)]
                    )
        return list(filter(None, found))

    def give_up(self, chunk: Chunk, cause: str) -> None:
        raise OarlockError(
            f"The model's process {cause}, twice, on {chunk.item}. Split long documents with "
            "--max-tokens."
        )


def _spans(example: "Example", marks: list[Mark]) -> Iterator[tuple[Outcome, float]]:
    scores: dict[object, float | None] = {mark[1:4]: mark.score for mark in stretches(marks)}
    for one in mistakes.span_outcomes(example):
        if one.kind:
            yield one, scores.get((*(one.predicted_range or ()), one.predicted)) or UNSURE


def _classes(example: "Example", is_exclusive: bool) -> Iterator[tuple[Outcome, float]]:
    """The score is the suggestion's share of the probability that it and the given class have."""
    gold, predicted = example.y.cats, example.x.cats
    if is_exclusive and any(gold.values()):
        given, suggested = (max(cats, key=cats.__getitem__) for cats in (gold, predicted))
        if given != suggested:
            both = predicted[suggested] + predicted.get(given, 0)
            yield Outcome(CATS, given, suggested), predicted[suggested] / both
    for label in () if is_exclusive else sorted(gold.keys() & predicted.keys()):
        if (gap := abs(gold[label] - predicted[label])) > 0.5:
            applies = gold[label] > predicted[label]
            yield Outcome(CATS, label * applies, label * (not applies)), gap
