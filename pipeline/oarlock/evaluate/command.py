"""`oarlock evaluate`: from a model and files to the outputs that were asked for."""

from collections.abc import Sequence

from oarlock.cluster.pool import Pool
from oarlock.evaluate import EvaluateResult
from oarlock.evaluate.report import Story, write_report
from oarlock.evaluate.stage import announce, metrics_of, score, write_json
from oarlock.pipelines.code import Code
from oarlock.pipelines.models import ModelSpec
from oarlock.preprocess import PathLike, as_list
from oarlock.preprocess.any_data import as_corpus, scratch_folder
from oarlock.preprocess.convert import Converter
from oarlock.preprocess.stage import Reading
from oarlock.storage import owned
from oarlock.storage.location import Location
from oarlock.train.history import history_of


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
        write_report(Story(title, found, {"test": corpus}, "test", history, pool.timeline), page)
    return EvaluateResult(
        found.scores, found.intervals(), found.counts(), corpus.docs, corpus.tokens
    )
