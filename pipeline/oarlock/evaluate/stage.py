"""Scores a model on a corpus."""

from typing import Any

import orjson

from oarlock import progress
from oarlock.cluster.pool import Pool
from oarlock.cluster.remote import check_visible
from oarlock.corpus.manifest import Corpus
from oarlock.evaluate.job import PredictJob, ScoreJob, Tallies
from oarlock.partition.driver import Stage, run_job
from oarlock.partition.work import Stretch
from oarlock.pipelines.models import ModelSpec
from oarlock.storage import owned
from oarlock.storage.location import Location

_HEADLINES = (
    *("ents_f", "cats_score", "tag_acc", "pos_acc", "morph_acc", "lemma_acc", "dep_uas", "dep_las"),
    *("sents_f", "spans_sc_f", "nel_score"),
)


def score(
    model: ModelSpec, corpus: Corpus, pool: Pool, unscored: tuple[str, ...] = ()
) -> dict[str, Any]:
    if pool.is_given:
        check_visible(pool.client(), [corpus.root, *model.locations])
    job = PredictJob(model, corpus, unscored)
    tallies: list[bytes] = []
    work = [Stretch(corpus.root, 0, job.blocks)]
    run_job(job, work, pool, Stage("Predicting", "batches", first=1), tallies.append)
    scores: dict[str, Any] = {}
    work = [Stretch(Tallies(tallies), 0, 1)]
    run_job(ScoreJob(job), work, pool, Stage("Scoring", "steps", first=1), scores.update)
    return scores


def headlines(scores: dict[str, Any]) -> dict[str, float]:
    return {key: scores[key] for key in _HEADLINES if isinstance(scores.get(key), float)}


def report(scores: dict[str, Any], corpus: Corpus, output: Location | None) -> None:
    listed = ", ".join(f"{key} {100 * value:.2f}" for key, value in headlines(scores).items())
    nothing = "the data annotates nothing that this model predicts"
    progress.say(f"Scores on {corpus.docs:,} documents: {listed or nothing}")
    if output is not None:
        options = orjson.OPT_INDENT_2 | orjson.OPT_NON_STR_KEYS | orjson.OPT_SERIALIZE_NUMPY
        with owned.replacing(output) as stream:
            stream.write(orjson.dumps(scores, default=str, option=options) + b"\n")
        progress.say(f"Wrote {output}")
