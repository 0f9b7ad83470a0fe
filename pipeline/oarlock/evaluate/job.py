"""The partitions of an evaluation."""

import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from oarlock.corpus.manifest import Corpus
from oarlock.errors import OarlockError
from oarlock.partition.work import Partition, Stretch
from oarlock.pipelines.batches import BATCH_TOKENS, predict
from oarlock.pipelines.loaded import pipeline
from oarlock.pipelines.models import ModelSpec

if TYPE_CHECKING:
    from oarlock.evaluate.scoring import Scoring


@dataclass(frozen=True)
class PredictJob:
    """Its unit is a block of documents. Rounding depends on batches, so no batch crosses one."""

    model: ModelSpec
    corpus: Corpus
    unscored: tuple[str, ...]

    @property
    def isolation(self) -> str:
        return self.model.code.digest

    @property
    def block_docs(self) -> int:
        return max(BATCH_TOKENS * 2 * self.corpus.docs // self.corpus.tokens, 1)

    @property
    def blocks(self) -> int:
        return -(-self.corpus.docs // self.block_docs)

    def prepare(self) -> None:
        self.scoring()

    def scoring(self) -> "Scoring":
        from oarlock.evaluate.scoring import Scoring

        fully_parsed = self.corpus.manifest["parsed_tokens"] == self.corpus.tokens
        return Scoring(pipeline(self.model), fully_parsed, self.unscored)

    def run(self, partition: Partition) -> bytes:
        from oarlock.corpus.docs import to_doc
        from oarlock.corpus.reader import examples_of
        from oarlock.evaluate.scoring import Tally

        (stretch,) = partition
        nlp, scoring, total = pipeline(self.model), self.scoring(), Tally()
        start, stop = stretch.start * self.block_docs, stretch.stop * self.block_docs
        rows = self.corpus.rows(start=start, stop=stop)
        for first in range(start, stop, self.block_docs):
            block = [row for _, row in zip(range(self.block_docs), rows, strict=False)]
            examples = list(examples_of(nlp, (to_doc(nlp.vocab, row) for row in block)))
            began = time.perf_counter()
            for index, doc in predict(nlp, [example.x for example in examples]):
                examples[index].predicted = doc
            seconds = time.perf_counter() - began
            total.add(scoring.tally(examples, range(first, first + len(examples)), seconds))
        return total.to_bytes()

    def give_up(self, stretch: Stretch, cause: str) -> None:
        (row,) = self.corpus.rows(
            ["file", "line"], *(stretch.start * self.block_docs + i for i in (0, 1))
        )
        raise OarlockError(
            f"The model's process {cause}, twice, on the {self.block_docs} document(s) from "
            f"{row['file']}, line {row['line']}. Split long ones with --max-tokens."
        )


@dataclass(frozen=True)
class ScoreJob:
    """Turns the shards' tallies into scores, where the model and the user's code are loaded."""

    predicted: PredictJob

    @property
    def isolation(self) -> str:
        return self.predicted.isolation

    def prepare(self) -> None:
        self.predicted.prepare()

    def run(self, partition: Partition) -> dict[str, Any]:
        from oarlock.evaluate.scoring import Tally

        total = Tally()
        for data in partition[0].item.tallies:
            total.add(Tally.from_bytes(data))
        return self.predicted.scoring().scores(total)

    def give_up(self, stretch: Stretch, cause: str) -> None:
        raise OarlockError(f"The process that ran the scorers {cause}, twice. Check its memory.")


@dataclass(frozen=True)
class Tallies:
    tallies: list[bytes]

    def __str__(self) -> str:
        return "the scorers"
