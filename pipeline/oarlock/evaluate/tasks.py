"""Everything that is learnt from predicting some documents. It adds up without spaCy."""

import time
from collections import Counter
from dataclasses import dataclass, field
from importlib.metadata import version
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy

from oarlock.corpus.manifest import Corpus
from oarlock.corpus.schema import DOC_COLUMNS, Row
from oarlock.corpus.views import SOURCE_COLUMNS, in_real_text, in_runs
from oarlock.errors import OarlockError
from oarlock.evaluate import calibration
from oarlock.evaluate.counts import GROUPS, GroupedCounts, Tally
from oarlock.evaluate.evaluation import HEADLINES
from oarlock.evaluate.mistakes import Mistake, Mistakes, Outcome, highlighted, outcomes
from oarlock.evaluate.novelty import TrainOverlap
from oarlock.model.device import Device
from oarlock.model.loading import ModelSpec
from oarlock.predict.predictor import Predictor
from oarlock.runtime.partitions import Chunk, Partition

if TYPE_CHECKING:
    from spacy.training import Example

    from oarlock.evaluate.scoring import Scoring

BLOCK_VALUES = 50_000
"""Of categories in a block. spaCy has Python objects for each."""
_COLUMNS = [*DOC_COLUMNS, "file", "line", "text_hash", *SOURCE_COLUMNS]


@dataclass
class Shard:
    tally: Tally = field(default_factory=Tally)
    grouped: GroupedCounts = field(default_factory=GroupedCounts)
    mistakes: Mistakes = field(default_factory=Mistakes)
    by_document: dict[int, list[Mistake]] = field(default_factory=dict)
    """Only where the job names the documents."""
    mistake_counts: list[tuple[list[int], list[int]]] = field(default_factory=list)
    """Positions, and the number of mistakes at each. Taken out as each shard arrives."""
    reach: Counter[tuple[str, bool]] = field(default_factory=Counter)
    without_twins: Tally = field(default_factory=Tally)
    recalled: Counter[tuple[bool, bool]] = field(default_factory=Counter)

    def __str__(self) -> str:
        return "the scorers"

    def add(self, other: "Shard") -> None:
        self.tally.add(other.tally)
        self.grouped.add(other.grouped)
        self.mistakes.add(other.mistakes)
        self.by_document.update(other.by_document)
        self.reach.update(other.reach)
        self.without_twins.add(other.without_twins)
        self.recalled.update(other.recalled)


@dataclass(frozen=True)
class LoadTask:
    """Leaves a process with the model loaded. What goes wrong is said when it is next used."""

    model: ModelSpec

    @property
    def isolation(self) -> str:
        return self.model.isolation

    def prepare(self) -> None:
        Predictor.of(self.model)

    def run(self, partition: Partition) -> None:
        pass

    def give_up(self, chunk: Chunk, cause: str) -> None:
        pass


@dataclass(frozen=True)
class PredictTask:
    """Its unit is a block of documents. Rounding depends on batches, so no batch crosses one."""

    model: ModelSpec
    corpus: Corpus
    device: Device
    unscored: tuple[str, ...] = ()
    skipped: frozenset[int] = frozenset()
    finds_mistakes: bool = True
    explained: frozenset[int] = frozenset()
    """Positions of documents whose mistakes are wanted in full."""
    sentences: int = 1
    """This many documents in a row are predicted as one."""
    overlap: TrainOverlap | None = None

    @property
    def isolation(self) -> str:
        return self.model.isolation

    @property
    def block_docs(self) -> int:
        docs = self.device.batch_tokens * 2 * self.corpus.docs // self.corpus.tokens
        docs = min(
            docs, BLOCK_VALUES // max(len(self.corpus.manifest["labels"].get("cats", ())), 1)
        )
        return max(docs // self.sentences, 1) * self.sentences

    @property
    def blocks(self) -> int:
        return -(-self.corpus.docs // self.block_docs)

    def prepare(self) -> None:
        Predictor.of(self.model).announce()

    def scoring(self, predictor: Predictor) -> "Scoring":
        from oarlock.evaluate.scoring import Scoring

        fully_parsed = self.corpus.manifest["parsed_tokens"] in (0, self.corpus.tokens)
        return Scoring(
            predictor.nlp, fully_parsed, self.unscored, self.corpus.manifest["annotated"]
        )

    def run(self, partition: Partition) -> Shard:
        predictor = Predictor.of(self.model)
        scoring, shard = self.scoring(predictor), Shard()
        for chunk in partition:
            start, stop = chunk.start * self.block_docs, chunk.stop * self.block_docs
            rows = enumerate(self.corpus.gold_rows(_COLUMNS, start, stop), start)
            while block := list(islice(rows, self.block_docs)):
                kept = {at: in_real_text(row) for at, row in block if at not in self.skipped}
                runs = in_runs(kept.values(), [self.sentences])
                kept = dict(zip(list(kept)[:: self.sentences], runs, strict=True))
                self._predict(kept, predictor, scoring, shard)
        shard.mistakes.trim()
        return shard

    def _predict(
        self, rows: dict[int, Row], predictor: Predictor, scoring: "Scoring", shard: Shard
    ) -> None:
        from oarlock.corpus.docs import blank_of, to_doc
        from oarlock.evaluate.ceilings import reach

        nlp = scoring.nlp
        golds = [to_doc(nlp.vocab, row) for row in rows.values()]
        blanks = [blank_of(nlp, row) for row in rows.values()]
        shard.reach.update(reach(nlp, zip(blanks, golds, strict=True)))
        began = time.perf_counter()
        predicted: Any
        predicted, doc_scores = (
            predictor.predict_with_scores(blanks)
            if self.finds_mistakes
            else (dict(predictor.predict(blanks)), [])
        )
        seconds = time.perf_counter() - began
        examples = [predictor.example(predicted[index], gold) for index, gold in enumerate(golds)]
        groups = [row["text_hash"] % GROUPS for row in rows.values()]
        numpy.add.at(shard.grouped.docs, groups, 1)
        tally = scoring.tally(
            examples,
            list(zip(rows, groups, strict=True)),
            seconds,
            lambda index, counts: shard.grouped.count_tree(groups[index], counts),
            doc_scores,
        )
        shard.tally.add(tally)
        if self.overlap:
            shard.recalled.update(self.overlap.recalled(examples))
        if self.overlap and len(self.overlap.twins):
            positions = list(rows)
            new = numpy.flatnonzero(~numpy.isin(positions, self.overlap.twins))
            shard.without_twins.add(
                scoring.tally([examples[at] for at in new], [positions[at] for at in new], seconds)
            )
        categorized = _categories(examples, tally, scoring, shard)
        if self.finds_mistakes:
            placed = zip(examples, categorized, rows, rows.values(), strict=True)
            found = dict(zip(rows, (_inspect(*one, shard) for one in placed), strict=True))
            shard.by_document.update({at: found[at] for at in self.explained & found.keys()})
            shard.mistake_counts.append((list(found), list(map(len, found.values()))))

    def give_up(self, chunk: Chunk, cause: str) -> None:
        (row,) = self.corpus.rows(
            ["file", "line"], *(chunk.start * self.block_docs + i for i in (0, 1))
        )
        raise OarlockError(
            f"The model's process {cause}, twice, on the documents from "
            f"{row['file']}, line {row['line']}. Split long ones with --max-tokens."
        )


def _categories(
    examples: list["Example"], tally: Tally, scoring: "Scoring", shard: Shard
) -> list[list[Outcome]]:
    """Each example's. They are counted, for their intervals."""
    from oarlock.evaluate import categories

    found: list[list[Outcome]] = [[] for _ in examples]
    for positions, block in tally.categories:
        for at, pairs in enumerate(categories.outcomes(scoring.categorizer, block)):
            for pair in pairs:
                categories.count(shard.grouped, int(positions[at, 1]), *pair)
            found[at] += [Outcome("Categories", *pair) for pair in pairs if examples[at].y.cats]
    return found


def _inspect(
    example: "Example", categories: list[Outcome], position: int, row: Row, shard: Shard
) -> list[Mistake]:
    mistakes, text, place = [], "", f"{row.get('file')}, line {row.get('line')}"
    for outcome in (*outcomes(example), *categories):
        mistake = None
        if kind := outcome.kind:
            text = text or example.x.text
            start, _ = outcome.gold_range or outcome.predicted_range or (0, 0)
            lot = row["text_hash"], position, start
            labels = outcome.gold, outcome.predicted
            mistake = Mistake(lot, outcome.task, kind, *labels, place, highlighted(text, outcome))
            mistakes.append(mistake)
        shard.mistakes.note(outcome, mistake)
    return mistakes


class ScoreTask(PredictTask):
    """Turns the counts into scores, where the model and the user's code are loaded."""

    def run(self, partition: Partition) -> Any:
        from oarlock.evaluate import categories
        from oarlock.evaluate.ceilings import ceilings, described
        from oarlock.evaluate.scoring import opaque_estimates

        total: Shard = partition[0].item
        scoring = self.scoring(predictor := Predictor.of(self.model))
        nlp, examples = scoring.nlp, scoring.examples(total.tally)
        scores = scoring.scores(total.tally, examples)
        stated = nlp.config.interpolate()["training"].get("score_weights", {})
        weights = {name: weight for name, weight in stated.items() if weight}
        estimates = {}
        # In the corpus's order, so that sums are rounded alike for any workers.
        batches = sorted(total.tally.categories, key=lambda batch: batch[0][0, 0])
        if scoring.categorizer and scores.get("cats_score") is not None:
            groups = numpy.concatenate([positions[:, 1] for positions, _ in batches])
            blocks = [block for _, block in batches]
            estimates = categories.means(scores, total.grouped, scoring.categorizer, blocks, groups)
        wanted = {
            n: scores[n] for n in {*weights, "nel_score"} if isinstance(scores.get(n), int | float)
        }
        estimates.update(opaque_estimates(scoring.opaque, examples, wanted))
        about: dict[str, Any] = {
            "config": nlp.config.to_str(),
            "pipeline": list(nlp.pipe_names),
            "language": nlp.lang,
            "trained in": nlp.meta.get("oarlock", {}).get("precision", "fp32"),
            "predicted in": self.model.options.precision,
            "made with spaCy": nlp.meta.get("spacy_version"),
            "versions": {name: version(name) for name in ("oarlock", "spacy", "thinc", "numpy")},
        }
        about["ceilings"] = [described(*low) for low in ceilings(total.reach).items()]
        about["confidence"] = {
            kind: calibration.summary(histogram, kind in predictor.confidence.fits)
            for kind, histogram in sorted(total.tally.confidence.items())
            if kind in predictor.confidence.kinds and histogram[:-1].any()
        }
        if self.overlap:
            rest = scoring.scores(total.without_twins) if total.without_twins.words else {}
            # Sentence F may be that of runs of documents, which the twins are part of.
            shown = [
                n for n in (*weights, *HEADLINES) if rest.get(n) is not None and n != "sents_f"
            ]
            about["novelty"] = self.overlap.summary(total.recalled, {n: rest[n] for n in shown})
        return {"scores": scores, "weights": weights, "estimates": estimates, "about": about}

    def give_up(self, chunk: Chunk, cause: str) -> None:
        raise OarlockError(f"The process that ran the scorers {cause}, twice. Check its memory.")
