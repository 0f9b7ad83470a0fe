"""Scores a model on a corpus."""

from typing import Any, Literal

import numpy
import orjson

from oarlock import progress
from oarlock.cluster.pool import Pool
from oarlock.corpus.manifest import Corpus
from oarlock.evaluate.evaluation import Evaluation
from oarlock.evaluate.job import PredictJob, ScoreJob, Totals
from oarlock.evaluate.shard import Shard
from oarlock.partition.driver import Stage, run_job
from oarlock.partition.work import Stretch
from oarlock.pipelines.models import ModelSpec
from oarlock.scoring.bootstrap import SEPARATOR
from oarlock.scoring.mistakes import Mistake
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
    job = PredictJob(model, corpus, pool.has_gpus, unscored, skipped, mistakes != "unwanted")
    total = Shard()
    mistake_counts = numpy.zeros(corpus.docs, "int32") if mistakes == "by document" else None

    def collect(shard: Shard) -> None:
        total.add(shard)
        if mistake_counts is not None:
            for positions, counts in shard.mistake_counts:
                mistake_counts[positions] = counts

    run_job(job, [Stretch(corpus.root, 0, job.blocks)], pool, _PREDICTING, collect)
    found: dict[str, Any] = {}
    work = [Stretch(Totals(total.tally, total.grouped), 0, 1)]
    run_job(
        ScoreJob(job), work, pool, Stage("Scoring", "steps", 1, kind="evaluating"), found.update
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
    job, total = PredictJob(model, corpus, pool.has_gpus, explained=frozenset(positions)), Shard()
    blocks = sorted({position // job.block_docs for position in positions})
    run_job(job, [Stretch(corpus.root, n, n + 1) for n in blocks], pool, _PREDICTING, total.add)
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
