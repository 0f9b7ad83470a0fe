"""How fast models are in plain spaCy. They take turns in one process, so that noise hits all."""

import time
from dataclasses import dataclass

import numpy

from oarlock.corpus.manifest import Corpus
from oarlock.errors import OarlockError
from oarlock.model.loading import ModelSpec
from oarlock.patches.imports import WITHOUT_TORCH
from oarlock.runtime.cluster import Cluster
from oarlock.runtime.dispatch import Pass, run_once
from oarlock.runtime.graph import Graph
from oarlock.runtime.partitions import Chunk, Partition

WORDS = 4000
"""About so many words are timed."""
LONGEST_TEXT = 10_000
FEWEST_ROUNDS, MOST_ROUNDS, SECONDS = 2, 20, 1.5
_TIMING = Pass("speed", "Timing the models", predicts=True, kind="evaluating")


def speeds_of(models: list[ModelSpec], corpus: Corpus, cluster: Cluster) -> list[float]:
    """Return each model's words a second, on one worker and on texts from all over a corpus."""
    count = min(max(WORDS * corpus.docs // corpus.tokens, 1), corpus.docs)
    positions = numpy.arange(count) * corpus.docs // count
    texts = [text[:LONGEST_TEXT] for text in corpus.take(positions, ["text"])["text"].to_pylist()]
    with Graph(cluster, "evaluate") as graph:
        return graph.result(run_once(SpeedTask(models, texts), graph, _TIMING), _TIMING.name)


@dataclass(frozen=True)
class SpeedTask:
    """Times `nlp.pipe` of each model, and returns the speed of its fastest round."""

    models: list[ModelSpec]
    texts: list[str]

    @property
    def isolation(self) -> str:
        """The name of the processes that can run every one of the models."""
        names = (model.isolation for model in self.models)
        return next((name for name in names if name != WITHOUT_TORCH), WITHOUT_TORCH)

    def prepare(self) -> None:
        """Do nothing, because the models that a process keeps have been accelerated."""

    def run(self, _: Partition) -> list[float]:
        """Return the words a second. The first model's tokenizer counts them for all."""
        pipelines = [model.build() for model in self.models]
        words = sum(len(pipelines[0].make_doc(text)) for text in self.texts)
        rounds: list[list[float]] = []
        while len(rounds) < FEWEST_ROUNDS or (
            len(rounds) < MOST_ROUNDS and numpy.sum(rounds) < SECONDS
        ):
            rounds.append([])
            for nlp in pipelines:
                began = time.perf_counter()
                list(nlp.pipe(self.texts))
                rounds[-1].append(time.perf_counter() - began)
        return (words / numpy.min(rounds, axis=0)).tolist()

    def give_up(self, chunk: Chunk, cause: str) -> None:
        """Fail, because no one document is to blame."""
        raise OarlockError(f"The process that timed the models {cause}, twice. Check its memory.")
