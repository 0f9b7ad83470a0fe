"""The tasks of an evaluation: predicting and counting, and adding up the counts."""

import time
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import TYPE_CHECKING, Any, Literal

import numpy

from oarlock.corpus.manifest import Corpus, in_blocks, to_rows
from oarlock.corpus.schema import DOC_COLUMNS, Row
from oarlock.corpus.views import SOURCE_COLUMNS, in_real_text, in_real_texts, join_in_groups
from oarlock.errors import OarlockError
from oarlock.evaluate import slices
from oarlock.evaluate.counts import GROUPS, CountTree, GroupedCounts, Tally
from oarlock.evaluate.mistakes import Mistake, Mistakes, Outcome, highlighted, outcomes
from oarlock.evaluate.novelty import MENTIONS, TrainOverlap
from oarlock.model.device import Device
from oarlock.model.loading import ModelSpec
from oarlock.patches.imports import keep_pandas_unloaded
from oarlock.predict.confidence import DocScores
from oarlock.predict.predictor import Predictor
from oarlock.runtime.partitions import Chunk, Partition

if TYPE_CHECKING:
    from spacy.tokens import Doc
    from spacy.training import Example

    from oarlock.evaluate.entities import EntityCounter
    from oarlock.evaluate.scoring import Scoring

BLOCK_VALUES = 50_000
"""The most category values in a block, because spaCy has Python objects for each."""
Detail = Literal["unwanted", "sampled", "by document"]
"""How much is to be known of mistakes: nothing, a sample for a report, or each document's."""
_COLUMNS = [*DOC_COLUMNS, "file", "line", "text_hash", *SOURCE_COLUMNS]


@dataclass
class Counted:
    """Everything that is learnt from predicting some documents. It adds up without spaCy."""

    tally: Tally = field(default_factory=Tally)
    grouped: GroupedCounts = field(default_factory=GroupedCounts)
    mistakes: Mistakes = field(default_factory=Mistakes)
    by_document: dict[int, list[Mistake]] = field(default_factory=dict)
    """All the mistakes of the documents that `PredictTask.explained` names, by position."""
    mistake_counts: list[numpy.ndarray] = field(default_factory=list)
    """For each block, a row of positions and a row of the number of mistakes at each."""
    reach: Counter[tuple[str, bool]] = field(default_factory=Counter)
    sliced: dict[int | str, GroupedCounts] = field(default_factory=dict)
    """The counts of each slicing under its number, and those of seen and unseen `MENTIONS`."""

    def slices(self, key: int | str, values: Sequence[str]) -> GroupedCounts:
        """Return the counts of some slices, which start empty."""
        if key not in self.sliced:
            self.sliced[key] = slices.new_counts(values)
        return self.sliced[key]


def add_up(total: Counted, *others: Counted) -> Counted:
    """Add the others to the first, and return it."""
    for other in others:
        total.tally.add(other.tally)
        total.grouped.add(other.grouped)
        total.mistakes.add(other.mistakes)
        total.by_document.update(other.by_document)
        total.mistake_counts += other.mistake_counts
        total.reach.update(other.reach)
        for key, counts in other.sliced.items():
            total.sliced.setdefault(key, GroupedCounts(len(counts.docs))).add(counts)
    return total


@dataclass(frozen=True)
class LoadTask:
    """Leaves a process with the model loaded. What goes wrong is said when it is next used."""

    model: ModelSpec

    @property
    def isolation(self) -> str:
        """The name of the user's code that the model loads. See `Task.isolation`."""
        return self.model.isolation

    def prepare(self) -> None:
        """Load the model."""
        Predictor.of(self.model)

    def run(self, partition: Partition) -> None:
        """Do nothing, because `prepare` is all of this task."""

    def give_up(self, chunk: Chunk, cause: str) -> None:
        """Do nothing, because the task that next uses the model reports the failure."""


@dataclass(frozen=True)
class PredictTask:
    """Predicts blocks of documents, and counts them. No batch, and so no rounding, crosses one."""

    model: ModelSpec
    corpus: Corpus
    device: Device
    unscored: tuple[str, ...] = ()
    skipped: frozenset[int] = frozenset()
    mistakes: Detail = "unwanted"
    explained: frozenset[int] = frozenset()
    """Positions of documents whose mistakes are wanted in full."""
    sentences: int = 1
    """This many documents in a row are predicted as one."""
    overlap: TrainOverlap | None = None
    categories: numpy.ndarray | None = field(default=None, compare=False)
    """A classifier's probabilities for each document, which are scored in place of its own."""
    by: tuple[slices.ByColumn, ...] = ()

    @property
    def slicings(self) -> tuple[slices.Slicing, ...]:
        """The slicings that were asked for, and then that of the texts that training has met."""
        return (*self.by, self.overlap) if self.overlap else self.by

    @property
    def columns(self) -> list[str]:
        """The columns of the corpus that it reads."""
        return list(dict.fromkeys([*_COLUMNS, *slices.COLUMNS])) if self.by else _COLUMNS

    @property
    def isolation(self) -> str:
        """The name of the user's code that the model loads. See `Task.isolation`."""
        return self.model.isolation

    @property
    def block_docs(self) -> int:
        """The number of documents in a block, which is the unit of its partitions."""
        docs = self.device.batch_tokens * 2 * self.corpus.docs // self.corpus.tokens
        categories = len(self.corpus.manifest["labels"].get("cats", ()))
        docs = min(docs, BLOCK_VALUES // max(categories, 1))
        return max(docs // self.sentences, 1) * self.sentences

    @property
    def blocks(self) -> int:
        """The number of blocks in the corpus."""
        return -(-self.corpus.docs // self.block_docs)

    def prepare(self) -> None:
        """Load the model, and log which accelerators it uses."""
        if not self.model.code.source:
            keep_pandas_unloaded()
        Predictor.of(self.model).announce()

    def scoring(self, predictor: Predictor) -> "Scoring":
        """Return the scorers that apply to this model on this corpus."""
        from oarlock.evaluate.categories import GoldCategories
        from oarlock.evaluate.scoring import Scoring

        manifest = self.corpus.manifest
        fully_parsed = manifest["parsed_tokens"] in (0, self.corpus.tokens)
        gold = GoldCategories.of(manifest)
        return Scoring(predictor.nlp, fully_parsed, self.unscored, manifest["annotated"], gold)

    def run(self, partition: Partition) -> Counted:
        """Predict the partition's blocks, and return their counts and mistakes."""
        from oarlock.evaluate.entities import EntityCounter

        predictor = Predictor.of(self.model)
        scoring = self.scoring(predictor)
        findings = Counted()
        for chunk in partition:
            start, stop = chunk.start * self.block_docs, chunk.stop * self.block_docs
            if self._needs_only_counts and (counter := EntityCounter.of(predictor, scoring)):
                self._count_as_arrays(start, stop, counter, findings)
                continue
            rows = enumerate(self.corpus.gold_rows(self.columns, start, stop), start)
            while block := list(islice(rows, self.block_docs)):
                kept = {at: in_real_text(row) for at, row in block if at not in self.skipped}
                runs = join_in_groups(kept.values(), [self.sentences])
                kept = dict(zip(list(kept)[:: self.sentences], runs, strict=True))
                self._predict(kept, predictor, scoring, findings)
        findings.mistakes.trim()
        return findings

    @property
    def _needs_only_counts(self) -> bool:
        return self.mistakes == "unwanted" and self.sentences == 1 and not self.overlap

    def _count_as_arrays(
        self, start: int, stop: int, counter: "EntityCounter", findings: Counted
    ) -> None:
        """Count a range of blocks. Only their documents that are not plain are made Docs."""
        for table in in_blocks(self.corpus.tables(self.columns, start, stop), self.block_docs):
            positions = numpy.arange(start, start + len(table))
            start += len(table)
            is_kept = numpy.array([at not in self.skipped for at in positions.tolist()])
            block = counter.prepared(in_real_texts(table), is_kept)
            plain = block.tokens.table
            rows = to_rows(plain.select(slices.COLUMNS)) if self.by else []
            hashes = plain["text_hash"].to_numpy()
            grouped = self._grouped(rows, positions[block.tokens.is_plain], hashes, findings)
            findings.tally.add(counter.tally(block, grouped))
            findings.reach.update(block.reach)
            if (is_left := is_kept & ~block.tokens.is_plain).any():
                left = map(in_real_text, to_rows(table.filter(is_left)))
                placed = dict(zip(positions[is_left].tolist(), left, strict=True))
                self._predict(placed, counter.predictor, counter.scoring, findings)

    def _grouped(
        self, rows: Iterable[Row], positions: Any, text_hashes: Any, findings: Counted
    ) -> list[tuple[GroupedCounts, numpy.ndarray]]:
        """Count the documents into their groups, of the whole and then of each slicing.

        Returns each set of counts, with the documents' groups in it.
        """
        groups = (numpy.asarray(text_hashes, "uint64") % GROUPS).astype(int)
        grouped = [(findings.grouped, groups)]
        for number, slicing in enumerate(self.slicings):
            own = slices.groups_of(slicing.numbers(rows, positions), groups)
            grouped.append((findings.slices(number, slicing.values), own))
        for counts, own in grouped:
            numpy.add.at(counts.docs, own, 1)
        return grouped

    def _predict(
        self, rows: dict[int, Row], predictor: Predictor, scoring: "Scoring", findings: Counted
    ) -> None:
        from oarlock.corpus.docs import to_doc, unannotated_doc
        from oarlock.evaluate.ceilings import reach

        nlp = scoring.nlp
        positions = list(rows)
        golds = [to_doc(nlp.vocab, row) for row in rows.values()]
        blanks = [unannotated_doc(nlp, row) for row in rows.values()]
        findings.reach.update(reach(nlp, zip(blanks, golds, strict=True)))
        # Only a report shows how well the model's confidence fits.
        doc_scores = [DocScores() for _ in blanks] if self.mistakes == "sampled" else []
        began = time.perf_counter()
        predicted = predictor.predict(blanks, doc_scores)
        seconds = time.perf_counter() - began
        if self.categories is not None:
            doc_scores = recategorize(predicted, self.categories[positions], predictor)
        examples = [
            predictor.example(doc, gold) for doc, gold in zip(predicted, golds, strict=True)
        ]
        hashes = [row["text_hash"] for row in rows.values()]
        grouped = self._grouped(rows.values(), positions, hashes, findings)
        placed = list(zip(positions, *(groups.tolist() for _, groups in grouped), strict=True))

        def count(index: int, counts: CountTree) -> None:
            _, group, *in_slices = placed[index]
            findings.grouped.count_tree(group, counts)
            for number, own in enumerate(in_slices):
                findings.sliced[number].count_tree(own, counts, slices.is_counted_in_slices)

        tally = scoring.tally(examples, placed, seconds, count, doc_scores)
        findings.tally.add(tally)
        if self.overlap:
            mentions = findings.slices(MENTIONS, self.overlap.values)
            self.overlap.count_mentions(examples, grouped[0][1], mentions)
        categorized = _categories(examples, tally, scoring, findings)
        if self.mistakes != "unwanted":
            made = {}
            for example, cats, at in zip(examples, categorized, positions, strict=True):
                made[at] = _inspect(example, cats, at, rows[at], findings)
            findings.by_document.update({at: made[at] for at in self.explained & made.keys()})
            if self.mistakes == "by document":
                counts = list(map(len, made.values()))
                findings.mistake_counts.append(numpy.array([positions, counts], "int64"))

    def give_up(self, chunk: Chunk, cause: str) -> None:
        """Fail, and name the first document of the block that killed the process."""
        first = chunk.start * self.block_docs
        (row,) = self.corpus.rows(["file", "line"], first, first + 1)
        raise OarlockError(
            f"The model's process {cause}, twice, on the documents from "
            f"{row['file']}, line {row['line']}. Split long ones with --max-tokens."
        )


def recategorize(
    docs: list["Doc"], probabilities: numpy.ndarray, predictor: Predictor
) -> list[DocScores]:
    """Give each document a row of probabilities as its categories, and return their scores."""
    labels = predictor.nlp.pipeline[-1][1].labels  # type: ignore[attr-defined]
    doc_scores = [DocScores() for _ in docs]
    for doc, row, scored in zip(docs, probabilities.tolist(), doc_scores, strict=True):
        doc.cats = dict(zip(labels, row, strict=True))
        predictor.confidence.finish(doc, scored)
    return doc_scores


def _categories(
    examples: list["Example"], tally: Tally, scoring: "Scoring", findings: Counted
) -> list[list[Outcome]]:
    """Return the outcomes of each example's categories, and count them for their intervals."""
    from oarlock.evaluate import categories

    by_example: list[list[Outcome]] = [[] for _ in examples]
    for positions, block in tally.categories:
        assert scoring.categories
        for at, pairs in enumerate(scoring.categories.outcomes(block)):
            if scoring.scores_categories:
                for pair in pairs:
                    categories.count(findings.grouped, int(positions[at, 1]), *pair)
            if pairs and examples[at].y.cats:
                by_example[at] += [Outcome("Categories", *pair) for pair in pairs]
    return by_example


def _inspect(
    example: "Example", categories: list[Outcome], position: int, row: Row, findings: Counted
) -> list[Mistake]:
    """Note every outcome of an example among the findings, and return its mistakes."""
    mistakes = []
    text = ""
    place = f"{row.get('file')}, line {row.get('line')}"
    for outcome in (*outcomes(example), *categories):
        mistake = None
        if kind := outcome.kind:
            text = text or example.x.text
            start, _ = outcome.gold_range or outcome.predicted_range or (0, 0)
            sample_key = row["text_hash"], position, start
            labels = outcome.gold, outcome.predicted
            mistake = Mistake(
                sample_key, outcome.task, kind, *labels, place, highlighted(text, outcome)
            )
            mistakes.append(mistake)
        findings.mistakes.note(outcome, mistake)
    return mistakes
