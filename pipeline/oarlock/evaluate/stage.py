"""The graph that scores a model on a corpus.

predict and count, for each partition -> sum, as a tree -> scores
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy
import orjson

from oarlock import log, spec
from oarlock.corpus.manifest import Corpus
from oarlock.corpus.views import has_lone_sentences
from oarlock.evaluate.evaluation import Evaluation
from oarlock.evaluate.mistakes import Mistake, shortened
from oarlock.evaluate.novelty import TrainOverlap
from oarlock.evaluate.scores import ScoreTask
from oarlock.evaluate.slices import ByColumn
from oarlock.evaluate.tasks import Detail, LoadTask, PredictTask, add_up
from oarlock.model.device import Cpu, Device, Gpu
from oarlock.model.loading import ModelSpec
from oarlock.predict.annotate import needs_all_workers
from oarlock.results import name_of_score
from oarlock.runtime.cluster import Cluster
from oarlock.runtime.dispatch import Pass, preparing_workers, run_once, run_partitions
from oarlock.runtime.graph import Graph, Node, Tree
from oarlock.runtime.partitions import Chunk
from oarlock.storage import owned
from oarlock.storage.location import Location

SENTENCES = 10
"""Sentence boundaries are scored on runs of this many, if each document is a lone sentence."""
_PREDICTING = Pass("predict", "Predicting", "batches", predicts=True, kind="evaluating")
_SCORING = Pass("scores", "Scoring", kind="evaluating")


def score(
    model: ModelSpec,
    corpus: Corpus,
    cluster: Cluster,
    unscored: tuple[str, ...] = (),
    skipped: frozenset[int] = frozenset(),
    mistakes: Detail = "unwanted",
    trained_on: Corpus | None = None,
    categories: numpy.ndarray | None = None,
    by: tuple[ByColumn, ...] = (),
) -> Evaluation:
    """Score a model on a corpus, without the documents at the positions that are `skipped`.

    `categories` are a classifier's cross-validated probabilities, to score in place of its own.
    """
    cluster.check_visible([corpus.root, *model.locations], cluster.has_gpus)
    task = PredictTask(model, corpus, _device(cluster), unscored, skipped, mistakes)
    overlap = TrainOverlap.of(corpus, trained_on) if trained_on else None
    found = _scored(replace(task, overlap=overlap, categories=categories, by=by), cluster)
    found.about["megabytes"] = model.megabytes()
    if found.scores.get("sents_f") is not None and has_lone_sentences(corpus) and corpus.docs > 1:
        # A model that never splits would be right about every lone sentence.
        runs = _scored(replace(task, sentences=SENTENCES, mistakes="unwanted"), cluster)
        for own, other in ((found.scores, runs.scores), (found.estimates, runs.estimates)):
            own.update({name: one for name, one in other.items() if name.startswith("sents_")})
        for part in (one for slices in found.slices.values() for one in slices.values()):
            for name in ("sents_p", "sents_r", "sents_f"):
                part.scores.pop(name, None)
                part.estimates.pop(name, None)
        found.about["sentences"] = SENTENCES
    return found


def explain(
    model: ModelSpec, corpus: Corpus, cluster: Cluster, positions: list[int]
) -> dict[int, list[Mistake]]:
    """Return every mistake in some documents, which are predicted in the same batches as before."""
    if not positions:
        return {}
    explained = frozenset(positions)
    task = PredictTask(model, corpus, _device(cluster), mistakes="by document", explained=explained)
    blocks = sorted({position // task.block_docs for position in positions})
    with Graph(cluster, "compare") as graph:
        total = _counted(task, [Chunk(corpus.root, block, block + 1) for block in blocks], graph)
        return graph.result(total, "Adding up the counts").by_document


@contextmanager
def loading_meanwhile(model: ModelSpec, data: spec.Files, cluster: Cluster) -> Iterator[None]:
    """Have local workers load the model while the block reads the data, if they will be used."""
    if _has_own_gpus(cluster) or needs_all_workers(model, data, cluster):
        with Graph(cluster, "evaluate") as graph, preparing_workers(LoadTask(model), graph):
            yield
    else:
        yield


def _scored(task: PredictTask, cluster: Cluster) -> Evaluation:
    with Graph(cluster, "evaluate") as graph:
        total = _counted(task, [Chunk(task.corpus.root, 0, task.blocks)], graph)
        # A GPU's process has the model loaded, and on this machine no other job waits for it.
        how = replace(_SCORING, predicts=_has_own_gpus(cluster))
        return graph.result(run_once(ScoreTask(task), graph, how, total), how.name)


def _counted(task: PredictTask, work: list[Chunk], graph: Graph) -> Node:
    tree = Tree(graph, "sum", add_up)
    run_partitions(task, work, graph, _PREDICTING, tree.add)
    return tree.total()


def announce(evaluation: Evaluation) -> None:
    """Write the headline scores to the log, with whatever limits or flatters them."""
    nothing = "the data annotates nothing that this model predicts"
    log.info(
        f"Scores on {log.plural(evaluation.docs, 'document')}, with 95% intervals: "
        f"{_listed(evaluation) or nothing}"
    )
    if count := evaluation.about.get("sentences"):
        log.info(f"  Each document is one sentence, so sents_f is of runs of {count}.")
    novelty = evaluation.about.get("novelty", {})
    if len(mentions := novelty.get("mentions", {})) == 2:
        seen, unseen = (100 * one["recall"] for one in mentions.values())
        log.info(
            f"  Recall is {seen:.1f} for mentions seen in training, and {unseen:.1f} for others."
        )
    if rest := novelty.get("without_twins"):
        log.info(
            f"  Without {log.plural(novelty['twins'], 'text')} with a near duplicate in training: "
            + ", ".join(
                f"{name_of_score(name, evaluation.cats_measure)} {100 * value:.2f}"
                for name, value in rest.items()
            )
        )
    for column, slices in evaluation.slices.items():
        lines = [
            f"  {shortened(value, 60)}, {log.plural(one.docs, 'document')}: "
            + (_listed(one, without="token_f") or "nothing to score")
            for value, one in slices.items()
        ]
        log.info("\n".join([f"By {column}, the worst first:", *lines]))
    for ceiling in evaluation.about["ceilings"]:
        log.warning(ceiling)


def _listed(evaluation: Evaluation, without: str = "") -> str:
    return ", ".join(
        f"{name_of_score(name, evaluation.cats_measure)} {100 * one.value:.2f} "
        f"({100 * one.interval[0]:.2f} to {100 * one.interval[1]:.2f})"
        for name, one in evaluation.headlines.items()
        if name != without
    )


def write_metrics(metrics: dict[str, Any], output: Location) -> None:
    """Write scores as a JSON file."""
    with owned.replacing(output) as stream:
        stream.write(orjson.dumps(metrics, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE))
    log.info(f"Wrote {output}")


def _has_own_gpus(cluster: Cluster) -> bool:
    return cluster.has_gpus and not cluster.is_given and not cluster.is_one_process


def _device(cluster: Cluster) -> Device:
    return Gpu() if cluster.has_gpus else Cpu()
