"""Scores a model on a corpus."""

from contextlib import ExitStack, nullcontext
from dataclasses import replace
from typing import Any, Literal

import numpy
import orjson

from oarlock import log, spec
from oarlock.corpus.manifest import Corpus
from oarlock.corpus.views import has_lone_sentences
from oarlock.evaluate.counts import SEPARATOR
from oarlock.evaluate.evaluation import Evaluation
from oarlock.evaluate.mistakes import Mistake, Mistakes
from oarlock.evaluate.novelty import TrainOverlap
from oarlock.evaluate.tasks import LoadTask, PredictTask, ScoreTask, Shard
from oarlock.model.device import Cpu, Device, Gpu
from oarlock.model.loading import ModelSpec
from oarlock.predict.annotate import needs_all_workers
from oarlock.preprocess.convert import Converter
from oarlock.preprocess.stage import temporary_corpus
from oarlock.report.charts import history_of
from oarlock.report.pages import Report, write_report
from oarlock.results import EvaluateResult
from oarlock.runtime.cluster import Cluster
from oarlock.runtime.dispatch import Stage, preparing_workers, run_task
from oarlock.runtime.partitions import Chunk
from oarlock.storage import owned
from oarlock.storage.location import Location

SENTENCES = 10
"""Sentence boundaries are scored on runs of this many, if each document is a lone sentence."""
_PREDICTING = Stage("Predicting", "batches", first=1, predicts=True, kind="evaluating")
_SCORING = Stage("Scoring", "steps", first=1, kind="evaluating")


def evaluate(options: spec.Evaluate, cluster: Cluster) -> EvaluateResult:
    model = ModelSpec.of(options.model, options)
    metrics, page = (Location.of(p) if p else None for p in (options.output, options.report))
    for target in filter(None, (metrics, page)):
        owned.check_replaceable(target)
    converter, beside = Converter(model, no_accel=options.no_accel), metrics or page
    reading = temporary_corpus(options.data, converter, cluster, beside or model.shared_place)
    loads_early = _has_own_gpus(cluster) or needs_all_workers(model, options.data, cluster)
    with ExitStack() as stack:
        with preparing_workers(LoadTask(model), cluster) if loads_early else nullcontext():
            corpus = stack.enter_context(reading)
        found = score(model, corpus, cluster, mistakes="sampled" if page else "unwanted")
    announce(found)
    if metrics:
        write_json(metrics_of(found), metrics)
    if page:
        history = history_of(model.locations[0]) if model.locations else None
        title = "/".join(str(model).split("/")[-2:])
        write_report(
            Report(title, found, {"test": corpus}, "test", history, cluster.timeline), page
        )
    return EvaluateResult(
        found.scores, found.intervals(), found.counts(), corpus.docs, corpus.tokens
    )


def score(
    model: ModelSpec,
    corpus: Corpus,
    cluster: Cluster,
    unscored: tuple[str, ...] = (),
    skipped: frozenset[int] = frozenset(),
    mistakes: Literal["unwanted", "sampled", "by document"] = "unwanted",
    trained_on: Corpus | None = None,
) -> Evaluation:
    """`skipped` are positions in the corpus."""
    cluster.check_visible([corpus.root, *model.locations], cluster.has_gpus)
    task = PredictTask(model, corpus, _device(cluster), unscored, skipped, mistakes != "unwanted")
    overlap = TrainOverlap.of(corpus, trained_on) if trained_on else None
    found = _scored(replace(task, overlap=overlap), cluster, mistakes == "by document")
    if found.scores.get("sents_f") is not None and has_lone_sentences(corpus) and corpus.docs > 1:
        # A model that never splits would be right about every lone sentence.
        runs = _scored(replace(task, sentences=SENTENCES, finds_mistakes=False), cluster, False)
        for own, other in ((found.scores, runs.scores), (found.estimates, runs.estimates)):
            own.update({name: one for name, one in other.items() if name.startswith("sents_")})
        found.about["sentences"] = SENTENCES
    return found


def _scored(task: PredictTask, cluster: Cluster, by_document: bool) -> Evaluation:
    total, corpus = Shard(), task.corpus
    mistake_counts = numpy.zeros(corpus.docs, "int32") if by_document else None

    def collect(shard: Shard) -> None:
        total.add(shard)
        if mistake_counts is not None:
            for positions, counts in shard.mistake_counts:
                mistake_counts[positions] = counts

    run_task(task, [Chunk(corpus.root, 0, task.blocks)], cluster, _PREDICTING, collect)
    found: dict[str, Any] = {}
    work = [Chunk(replace(total, mistakes=Mistakes()), 0, 1)]
    # A GPU's process has the model loaded already, and on this machine no other job waits for it.
    scoring = replace(_SCORING, predicts=_has_own_gpus(cluster))
    run_task(ScoreTask(**vars(task)), work, cluster, scoring, found.update)
    scores, estimates = found["scores"], {}
    for name, estimate in {**total.grouped.estimates(), **found["estimates"]}.items():
        table, separator, label = name.partition(SEPARATOR)
        value = (
            ((scores.get(table) or {}).get(label) or {}).get("f") if separator else scores.get(name)
        )
        # On partly parsed data spaCy's score is not quite the sum over documents. It stands.
        if value is not None:
            estimates[name] = estimate.at(value)
    docs = corpus.docs - len(task.skipped)
    return Evaluation(
        docs, scores, found["weights"], estimates, found["about"], total.mistakes, mistake_counts
    )


def explain(
    model: ModelSpec, corpus: Corpus, cluster: Cluster, positions: list[int]
) -> dict[int, list[Mistake]]:
    """Every mistake in some documents, which are predicted in the batches that they were before."""
    task = PredictTask(model, corpus, _device(cluster), explained=frozenset(positions))
    total = Shard()
    blocks = sorted({position // task.block_docs for position in positions})
    run_task(task, [Chunk(corpus.root, n, n + 1) for n in blocks], cluster, _PREDICTING, total.add)
    return total.by_document


def announce(evaluation: Evaluation) -> None:
    listed = ", ".join(
        "{} {:.2f} ({:.2f} to {:.2f})".format(name, *(100 * v for v in (one.value, *one.interval)))
        for name, one in evaluation.headlines.items()
    )
    nothing = "the data annotates nothing that this model predicts"
    log.info(
        f"Scores on {log.plural(evaluation.docs, 'document')}, with 95% intervals: "
        f"{listed or nothing}"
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
            f"  Without {log.plural(novelty['twins'], 'text')} with a near twin in training: "
            + ", ".join(f"{name} {100 * value:.2f}" for name, value in rest.items())
        )
    for ceiling in evaluation.about["ceilings"]:
        log.warning(ceiling)


def metrics_of(evaluation: Evaluation) -> dict[str, Any]:
    """spaCy's keys, and two of ours."""
    ours = {"intervals": evaluation.intervals(), "counts": evaluation.counts()}
    options = orjson.OPT_NON_STR_KEYS | orjson.OPT_SERIALIZE_NUMPY
    return orjson.loads(orjson.dumps(evaluation.scores | ours, default=str, option=options))


def write_json(value: Any, output: Location) -> None:
    with owned.replacing(output) as stream:
        stream.write(orjson.dumps(value, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE))
    log.info(f"Wrote {output}")


def _has_own_gpus(cluster: Cluster) -> bool:
    return cluster.has_gpus and not cluster.is_given


def _device(cluster: Cluster) -> Device:
    return Gpu() if cluster.has_gpus else Cpu()
