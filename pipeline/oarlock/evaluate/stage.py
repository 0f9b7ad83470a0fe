"""Scores a model on a corpus."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy
import orjson

from oarlock import progress
from oarlock.api import PathLike, as_list
from oarlock.corpus.manifest import Corpus
from oarlock.evaluate.bootstrap import SEPARATOR
from oarlock.evaluate.evaluation import Evaluation
from oarlock.evaluate.history import history_of
from oarlock.evaluate.mistakes import Mistake
from oarlock.evaluate.report import Report, write_report
from oarlock.evaluate.tasks import PredictTask, ScoreTask, Shard, Totals
from oarlock.model.code import Code
from oarlock.model.loading import ModelSpec
from oarlock.preprocess.convert import Converter
from oarlock.preprocess.stage import Reading, as_corpus, scratch_folder
from oarlock.results import EvaluateResult
from oarlock.runtime.cluster import Pool
from oarlock.runtime.dispatch import Stage, run_task
from oarlock.runtime.partitions import Chunk
from oarlock.storage import owned
from oarlock.storage.location import Location

_PREDICTING = Stage("Predicting", "batches", first=1, predicts=True, kind="evaluating")


def score(
    model: ModelSpec,
    corpus: Corpus,
    pool: Pool,
    unscored: tuple[str, ...] = (),
    skipped: frozenset[int] = frozenset(),
    mistakes: Literal["unwanted", "sampled", "by document"] = "unwanted",
) -> Evaluation:
    """`skipped` are positions in the corpus."""
    pool.check_visible([corpus.root, *model.locations], pool.has_gpus)
    task = PredictTask(model, corpus, pool.has_gpus, unscored, skipped, mistakes != "unwanted")
    total = Shard()
    mistake_counts = numpy.zeros(corpus.docs, "int32") if mistakes == "by document" else None

    def collect(shard: Shard) -> None:
        total.add(shard)
        if mistake_counts is not None:
            for positions, counts in shard.mistake_counts:
                mistake_counts[positions] = counts

    run_task(task, [Chunk(corpus.root, 0, task.blocks)], pool, _PREDICTING, collect)
    found: dict[str, Any] = {}
    work = [Chunk(Totals(total.tally, total.grouped), 0, 1)]
    run_task(
        ScoreTask(task), work, pool, Stage("Scoring", "steps", 1, kind="evaluating"), found.update
    )
    scores, estimates = found["scores"], {}
    for name, estimate in {**total.grouped.estimates(), **found["estimates"]}.items():
        table, separator, label = name.partition(SEPARATOR)
        value = (
            ((scores.get(table) or {}).get(label) or {}).get("f") if separator else scores.get(name)
        )
        # On partly parsed data spaCy's score is not quite the sum over documents. It stands.
        if value is not None and (
            not name.startswith("cats_") or "cats" in corpus.manifest["annotated"]
        ):
            estimates[name] = estimate.at(value)
    docs = corpus.docs - len(skipped)
    return Evaluation(
        docs, scores, found["weights"], estimates, found["about"], total.mistakes, mistake_counts
    )


def explain(
    model: ModelSpec, corpus: Corpus, pool: Pool, positions: list[int]
) -> dict[int, list[Mistake]]:
    """Every mistake in some documents, which are predicted in the batches that they were before."""
    task, total = PredictTask(model, corpus, pool.has_gpus, explained=frozenset(positions)), Shard()
    blocks = sorted({position // task.block_docs for position in positions})
    run_task(task, [Chunk(corpus.root, n, n + 1) for n in blocks], pool, _PREDICTING, total.add)
    return total.by_document


def announce(evaluation: Evaluation) -> None:
    listed = ", ".join(
        "{} {:.2f} ({:.2f} to {:.2f})".format(name, *(100 * v for v in (one.value, *one.interval)))
        for name, one in evaluation.headlines.items()
    )
    nothing = "the data annotates nothing that this model predicts"
    progress.say(
        f"Scores on {evaluation.docs:,} documents, with 95% intervals: {listed or nothing}"
    )


def metrics_of(evaluation: Evaluation) -> dict[str, Any]:
    """spaCy's keys, and two of ours."""
    metrics = {
        **evaluation.scores,
        "intervals": evaluation.intervals(),
        "counts": evaluation.counts(),
    }
    options = orjson.OPT_NON_STR_KEYS | orjson.OPT_SERIALIZE_NUMPY
    return orjson.loads(orjson.dumps(metrics, default=str, option=options))


def write_json(value: Any, output: Location) -> None:
    with owned.replacing(output) as stream:
        stream.write(orjson.dumps(value, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE))
    progress.say(f"Wrote {output}")


def evaluate_files(
    model: PathLike,
    data: PathLike | Sequence[PathLike],
    output: PathLike | None,
    report: PathLike | None,
    code: PathLike | None,
    pool: Pool,
) -> EvaluateResult:
    spec = ModelSpec.of(model, Code.read(code))
    metrics, page = (None if path is None else Location.of(path) for path in (output, report))
    for target in filter(None, (metrics, page)):
        owned.check_replaceable(target)
    with scratch_folder(pool, metrics or page or spec.shared_place) as scratch:
        corpus = as_corpus(as_list(data), scratch, Reading(Converter(spec), scratch=True), pool)
        found = score(spec, corpus, pool, mistakes="sampled" if page else "unwanted")
    announce(found)
    if metrics:
        write_json(metrics_of(found), metrics)
    if page:
        history = history_of(spec.locations[0]) if spec.locations else None
        title = "/".join(str(spec).split("/")[-2:])
        write_report(Report(title, found, {"test": corpus}, "test", history, pool.timeline), page)
    return EvaluateResult(
        found.scores, found.intervals(), found.counts(), corpus.docs, corpus.tokens
    )
