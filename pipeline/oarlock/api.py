"""The public functions. Importing them loads none of spaCy, Dask or Prefect.

A stage's keywords are the fields of its class in `spec`. The command line and Prefect's flows
check their options in the same way, and then call `execute`.
"""

import inspect
from collections.abc import Callable
from functools import partial, update_wrapper
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from oarlock import log, spec
from oarlock.errors import OarlockError
from oarlock.results import (
    AuditResult,
    CompareResult,
    CorpusResult,
    DecisionResult,
    DriftResult,
    EvaluateResult,
    ExportResult,
    MapResult,
    RunResult,
    TrainResult,
    TuneResult,
)

if TYPE_CHECKING:
    import pyarrow as pa
    from distributed import Client

    from oarlock.model.loading import ModelSpec
    from oarlock.run.opening import Run
    from oarlock.runtime.cluster import Cluster

P = ParamSpec("P")
Result = TypeVar("Result")

_STAGES: dict[Any, Callable[[Any, "Cluster"], Any]] = {}


def execute(options: spec.Command, retries: int = 0) -> Any:
    """Do the stage that these are the options of."""
    from oarlock.runtime.cluster import Cluster

    advised = log.reporter().advised = partial(spec.advised, command=type(options))
    try:
        with Cluster.of(options) as cluster:
            return cluster.retrying(partial(_STAGES[type(options)], options, cluster), retries)
    except OarlockError as error:
        error.args = (advised(str(error)),)
        raise


def _stage(
    kind: Callable[P, spec.Command],
) -> Callable[[Callable[[Any, "Cluster"], Result]], Callable[P, Result]]:
    """Make a function of options and a cluster into one that takes the options' fields."""

    def public(work: Callable[[Any, "Cluster"], Result]) -> Callable[P, Result]:
        _STAGES[kind] = work
        returned = work.__annotations__["return"]
        signature = inspect.signature(kind).replace(return_annotation=returned)

        def call(*args: P.args, **kwargs: P.kwargs) -> Result:
            from oarlock.formats.in_memory import as_files

            given = signature.bind(*args, **kwargs).arguments
            if kind is spec.Annotate and given.get("output") is None:
                from oarlock.predict.frames import annotate_frame

                return annotate_frame(given)
            with log.Reporter(bool(given.get("debug"))), as_files(given) as paths:
                return execute(spec.checked(kind, paths))  # type: ignore[arg-type]

        update_wrapper(call, work, ("__module__", "__name__", "__qualname__", "__doc__"))
        call.__signature__ = signature  # type: ignore[attr-defined]
        return call

    return public


def run(job: spec.File | None = None, **options: Any) -> RunResult:
    """Preprocess, train and evaluate, as `oarlock run` does, but with no Prefect server.

    `job` is a job file. The options are the command's flags and the file's keys, which they
    replace: `train`, `dev`, `test`, `unlabelled`, `output`, `overrides`, `gate` and so on.
    What is finished is reused. Raises `GateFailed` if the job has a gate that the model fails.
    """
    return _run(job, options, spec.Job)


def tune(job: spec.File | None = None, **options: Any) -> TuneResult:
    """Train several recipes side by side, and leave what `run` leaves for the best on dev.

    It takes `run`'s options, and `tries` (as `{"training.dropout": [0.1, 0.3]}`), `seeds`, `folds`
    and `budget`. Finished trials are reused.
    """
    return _run(job, options, spec.Tune)


def _run(job: spec.File | None, options: dict[str, Any], kind: type[spec.Job]) -> Any:
    from oarlock.formats.in_memory import as_files
    from oarlock.run.job import make_job
    from oarlock.train.outlook import forking_children

    with log.Reporter() as reporter, as_files(options) as paths:
        checked = make_job(job, paths, kind)
        reporter.debug = checked.debug
        with forking_children(checked):
            with log.phase("Loading spaCy"):
                from oarlock.run.opening import open_run

            with open_run(checked) as opened:
                return run_stages(opened)


def run_stages(opened: "Run") -> RunResult:
    """Do the stages of a job that has been opened, as its Prefect flow does."""
    from oarlock.distil import labelling, teaching
    from oarlock.run import data, scoring, training
    from oarlock.tune.stage import search

    corpora = data.preprocess(opened)
    if corpora.unlabelled:
        corpora = labelling.label(opened, corpora, teaching.teach(opened, corpora))
    if isinstance(opened.job, spec.Tune):
        trained = search(opened, corpora)
    else:
        trained = training.train(opened, corpora)
    result = scoring.evaluate(opened, corpora, trained)
    scoring.track(opened)
    return scoring.conclude(opened, result)


@_stage(spec.Preprocess)
def preprocess(options: spec.Preprocess, cluster: "Cluster") -> CorpusResult:
    """Read files, folders, globs or URLs into a Parquet corpus. A rerun reads only what changed."""
    from oarlock.preprocess.command import preprocess

    return preprocess(options, cluster)


@_stage(spec.Export)
def export(options: spec.Export, cluster: "Cluster") -> ExportResult:
    """Write a corpus, or any readable files, in the format that `output` ends in."""
    from oarlock.preprocess.export import export

    return export(options, cluster)


@_stage(spec.Train)
def train(options: spec.Train, cluster: "Cluster") -> TrainResult:
    """Train `config` into `output/model-best` and `output/model-last`, or resume doing so.

    `overrides` are spaCy's, such as `{"paths.train": "train.conll"}`. Times are in seconds.
    Raises `Interrupted`, after saving, when `max_time` is up or on SIGTERM or SIGUSR1.
    """
    from oarlock.train.outlook import forking_children

    cluster.keep(forking_children(options))
    cluster.start()
    with log.phase("Loading spaCy"):
        from oarlock.train.stage import train

    return train(options, cluster)


@_stage(spec.Evaluate)
def evaluate(options: spec.Evaluate, cluster: "Cluster") -> EvaluateResult:
    """Score a model folder or package on a corpus or any readable files.

    `output` is a JSON file to write, and `report` an HTML page.
    """
    model = _model_of(options, cluster)
    from oarlock.report.evaluate_command import evaluate

    return evaluate(options, model, cluster)


@_stage(spec.Compare)
def compare(options: spec.Compare, cluster: "Cluster") -> CompareResult:
    """Compare model B with A, and list up to `show` documents in which B makes more mistakes."""
    from oarlock.evaluate.compare import compare

    return compare(options, cluster)


@_stage(spec.Annotate)
def annotate(options: spec.Annotate, cluster: "Cluster") -> CorpusResult | Any:
    """Run a model over the texts of `inputs`. Their ids and other columns are kept.

    Without an `output`, a frame comes back with the columns `ents`, or `label` and `score`. For a
    Dask DataFrame that is lazy.
    """
    model = _model_of(options, cluster)
    from oarlock.predict.annotate import annotate

    return annotate(options, model, cluster)


def _model_of(options: spec.Evaluate | spec.Annotate, cluster: "Cluster") -> "ModelSpec":
    """Describe the model, and have its children's imports begin before those of the stage."""
    from oarlock.model.loading import ModelSpec

    model = ModelSpec.of(options.model, options)
    cluster.fork_children(model.isolation)
    return model


@_stage(spec.Audit)
def audit(options: spec.Audit, cluster: "Cluster") -> AuditResult:
    """Rank records by how firmly a model that never saw them disagrees. No data is changed."""
    from oarlock.audit.stage import audit

    return audit(options, cluster)


@_stage(spec.Drift)
def drift(options: spec.Drift, cluster: "Cluster") -> DriftResult:
    """Compare unlabelled text with what a folder's current model was trained and tested on.

    `output` is a JSON file to write, and `report` an HTML page.
    """
    from oarlock.drift.stage import drift

    return drift(options, cluster)


def promote(folder: spec.File, version: str | int) -> DecisionResult:
    """Make any version that an output folder keeps its `model-current`."""
    from oarlock.registry.decisions import promote

    with log.Reporter():
        return promote(spec.checked(spec.Promote, {"folder": folder, "version": str(version)}))


def map(
    fn: Callable[["pa.RecordBatch"], Any],
    source: "pa.Table | spec.Files",
    output: spec.File,
    *,
    batch_size: int = 1000,
    version: str | None = None,
    workers: int | None = None,
    client: "Client | None" = None,
) -> MapResult:
    """Call `fn` on record batches of a table or of Parquet files, and write its results in order.

    `fn` returns a record batch, a table, a dict of columns, or None to drop the batch. Oarlock
    cannot tell when a function has changed, so a rerun over Parquet files reuses finished rows
    only if both runs give the same `version`.
    """
    from oarlock.formats.in_memory import mappable
    from oarlock.mapping import run_map
    from oarlock.runtime.cluster import Cluster
    from oarlock.storage.location import Location

    options = spec.checked(spec.Workers, {"workers": workers, "client": client})
    with log.Reporter(), Cluster.of(options) as cluster, mappable(source, output, client) as rows:
        return run_map(fn, rows, Location.of(output), batch_size, version, cluster)
