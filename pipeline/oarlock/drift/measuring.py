"""The task that predicts texts, and adds up what drift is measured by for each group of them."""

import heapq
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy
import pyarrow as pa

from oarlock.corpus.manifest import Corpus, in_blocks, to_rows
from oarlock.corpus.marks import CATS, Mark, span_marks
from oarlock.corpus.views import in_real_text
from oarlock.errors import OarlockError
from oarlock.evaluate.mistakes import shortened
from oarlock.evaluate.tasks import recategorize
from oarlock.model.loading import ModelSpec
from oarlock.predict.confidence import DocScores
from oarlock.predict.predictor import Predictor
from oarlock.registry.baseline import COLUMNS, PROBABILITIES, Baseline, words_in
from oarlock.runtime.partitions import Chunk, Partition

MOST_TEXTS = 20
BLOCK_TOKENS = 20_000
DOCUMENTS, WORDS, UNSEEN = "documents", "words", "unseen"
PREDICTIONS, SCORES = "predictions", "scores"
Label = tuple[str, str]
"""A label with its kind, which is `CATS` for a class and `SPAN` for an entity or a span."""
SPAN = "spans"


@dataclass
class Measured:
    """The sums of some texts, which add up to those of all."""

    sums: Counter[tuple[str | Label, int]] = field(default_factory=Counter)
    """Each quantity's sum in each group of texts."""
    moments: numpy.ndarray = field(default_factory=lambda: numpy.zeros((3, 3)))
    """The number of texts, the sum and the sum of squares, for each trait of a single text."""
    oddest: list[tuple[float, int, dict[str, Any]]] = field(default_factory=list)

    def keep_oddest(self) -> None:
        """Forget all but the texts that differ most."""
        self.oddest = heapq.nlargest(MOST_TEXTS, self.oddest, key=lambda one: one[:2])


def add_up(total: Measured, *others: Measured) -> Measured:
    """Add the others to the first, and return it."""
    for other in others:
        total.sums.update(other.sums)
        total.moments += other.moments
        total.oddest += other.oddest
        total.keep_oddest()
    return total


@dataclass(frozen=True)
class MeasureTask:
    """Measures the texts of a corpus, or without one those of the baseline itself."""

    model: ModelSpec
    baseline: Baseline
    corpus: Corpus | None
    group_docs: int
    """So many neighbouring texts make a group."""
    usual: numpy.ndarray | None = field(default=None, compare=False)
    """The baseline's `moments`, by which a text is odd."""

    @property
    def isolation(self) -> str:
        """The name of the processes that can run the model."""
        return self.model.isolation

    def prepare(self) -> None:
        """Load the model, and log how it predicts."""
        Predictor.of(self.model).announce(scores=True)

    def run(self, partition: Partition) -> Measured:
        """Return the sums of the partition's texts."""
        found, known = Measured(), _known_words(self.baseline, self.model.digest, not self.corpus)
        for chunk in partition:
            position = chunk.start
            for table in self._blocks(chunk):
                rows = [in_real_text(row) for row in to_rows(table)]
                each = zip(rows, words_in(table["text"]), self._predicted(rows), strict=True)
                for row, words, scored in each:
                    unseen = [word for word in words if word not in known]
                    self._count(position, row, len(words), unseen, scored, found)
                    position += 1
                found.keep_oddest()
        return found

    def give_up(self, chunk: Chunk, cause: str) -> None:
        """Fail, and name the text that has killed the process."""
        (row, *_) = to_rows(next(self._blocks(chunk)))
        raise OarlockError(
            f"The model's process {cause}, twice, on {row['file']}, line {row['line']}. "
            "Shorten that text."
        )

    def _blocks(self, chunk: Chunk) -> Iterator[pa.Table]:
        if self.corpus:
            tables = self.corpus.tables(COLUMNS, chunk.start, chunk.stop)
            tokens = self.corpus.tokens / self.corpus.docs
        else:
            tables = iter([texts := self.baseline.texts().slice(chunk.start, chunk.units)])
            tokens = len(texts["words"].combine_chunks().flatten()) / len(texts)
        return in_blocks(tables, math.ceil(BLOCK_TOKENS / tokens))

    def _predicted(self, rows: list[dict[str, Any]]) -> list[DocScores]:
        from oarlock.corpus.docs import unannotated_doc

        predictor = Predictor.of(self.model)
        docs = [unannotated_doc(predictor.nlp, row) for row in rows]
        if PROBABILITIES in rows[0]:  # The model has learnt these very texts.
            return recategorize(docs, numpy.array([row[PROBABILITIES] for row in rows]), predictor)
        return predictor.predict_with_scores(docs)[1]

    def _count(
        self,
        position: int,
        row: dict[str, Any],
        words: int,
        unseen: list[str],
        scored: DocScores,
        found: Measured,
    ) -> None:
        marks = [*span_marks(scored.marks), *(one for one in scored.marks if one.kind == CATS)]
        group = position // self.group_docs
        own = {DOCUMENTS: 1, WORDS: words, UNSEEN: len(unseen), PREDICTIONS: len(marks)}
        # Sums of whole numbers are the same however the texts are partitioned.
        own[SCORES] = sum(round(10_000 * (mark.score or 0)) for mark in marks)
        found.sums.update({(name, group): count for name, count in own.items()})
        found.sums.update((_label_of(mark), group) for mark in marks)
        # A few words tell little of a text's share of unseen ones.
        traits = numpy.array([len(unseen) / (words + 5), scored.doubt, math.log(words + 1)])
        found.moments += traits ** numpy.arange(3)[:, None]
        if self.usual is not None:
            oddness = round(_oddness(traits, self.usual), 3)
            about = {"file": row["file"], "line": row["line"], "text": shortened(row["text"], 500)}
            about |= {"unseen_words": list(dict.fromkeys(unseen))[:20], "distance": oddness}
            found.oddest.append((oddness, -position, about))


def _label_of(mark: Mark) -> Label:
    return CATS if mark.kind == CATS else SPAN, mark.label


def _oddness(traits: numpy.ndarray, usual: numpy.ndarray) -> float:
    """Add up the standard deviations by which a text has more unseen words, doubt or oddity."""
    _, mean, squares = usual / usual[0]
    unseen, doubt, length = (traits - mean) / numpy.sqrt((squares - mean**2).clip(0.03**2))
    return float(max(unseen, 0) + max(doubt, 0) + abs(length))


@lru_cache(maxsize=1)
def _known_words(baseline: Baseline, digest: str, for_its_own_texts: bool) -> frozenset[str]:
    """Return the training words. To a text that was trained on, only the others' are known."""
    if for_its_own_texts and PROBABILITIES in (texts := baseline.texts()).column_names:
        counts = Counter(word for words in words_in(texts["text"]) for word in set(words))
        return baseline.words() - {word for word, count in counts.items() if count == 1}
    return baseline.words()
