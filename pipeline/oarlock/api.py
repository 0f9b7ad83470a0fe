"""The public functions. Importing them loads none of spaCy, Dask or Prefect."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from oarlock import progress
from oarlock.results import (
    CompareResult,
    CorpusResult,
    EvaluateResult,
    ExportResult,
    MapResult,
    TrainResult,
)

if TYPE_CHECKING:
    import pyarrow as pa
    from distributed import Client

PathLike = str | os.PathLike[str]
CHECKPOINT_SECONDS = 300.0
STALL_SECONDS = 600.0
KEPT_TRAININGS = 5


def as_list(inputs: PathLike | Sequence[PathLike]) -> list[str]:
    given = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
    return [os.fspath(one) for one in given]


def preprocess(
    inputs: PathLike | Sequence[PathLike],
    output: PathLike,
    *,
    config: PathLike | None = None,
    lang: str | None = None,
    code: PathLike | None = None,
    format: str | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
    text_column: str | None = None,
    label_columns: Sequence[str] = (),
    label_names: Sequence[str] = (),
    rename: Mapping[str, str] | None = None,
    drop_labels: Sequence[str] = (),
    drop_unlabelled: bool = False,
    dedupe: bool = False,
    max_tokens: int | None = None,
    strict: bool = False,
    workers: int | None = None,
    client: "Client | None" = None,
) -> CorpusResult:
    """Read files, folders, globs or URLs into a Parquet corpus at `output`.

    The arguments are the options of `oarlock preprocess`. A rerun reads only what has changed.
    """
    from oarlock.formats.record import ReadOptions
    from oarlock.model.code import Code
    from oarlock.model.loading import TokenizerSpec
    from oarlock.preprocess.convert import Converter
    from oarlock.preprocess.edits import Edits
    from oarlock.preprocess.stage import Reading, make_corpus
    from oarlock.runtime.cluster import Pool
    from oarlock.storage.location import Location

    options = ReadOptions(
        format, encoding, delimiter, text_column, tuple(label_columns), tuple(label_names)
    )
    edits = Edits(dict(rename or {}), tuple(drop_labels), drop_unlabelled, max_tokens)
    converter = Converter(TokenizerSpec.of(config, lang, Code.read(code)), edits)
    with Pool(client, workers) as pool:
        reading = Reading(converter, options, dedupe=dedupe, strict=strict)
        return make_corpus(as_list(inputs), Location.of(output), reading, pool)


def train(
    config: PathLike,
    output: PathLike,
    *,
    overrides: Mapping[str, Any] | None = None,
    code: PathLike | None = None,
    ranks: int | None = None,
    gpus: int | None = None,
    gpu_id: int | None = None,
    batch_scale: float = 1,
    restart: bool = False,
    dry_run: bool = False,
    max_time: float | None = None,
    checkpoint_every: float = CHECKPOINT_SECONDS,
    stall_timeout: float = STALL_SECONDS,
    keep: int = KEPT_TRAININGS,
    workers: int | None = None,
    client: "Client | None" = None,
) -> TrainResult:
    """Train `config` into `output/model-best` and `output/model-last`, or resume doing so.

    `overrides` are spaCy's, such as `{"paths.train": "train.conll"}`. Times are in seconds.
    Raises `Interrupted`, after saving, when `max_time` is up or on SIGTERM or SIGUSR1.
    """
    from oarlock.model.code import Code
    from oarlock.runtime.cluster import Pool
    from oarlock.runtime.workers import Gpus
    from oarlock.storage.location import Location
    from oarlock.train.driver import Options

    options = Options(ranks, restart, dry_run, max_time, checkpoint_every, stall_timeout, keep)
    with Pool(client, workers, Gpus.of(gpus, gpu_id).unless(dry_run)) as pool:
        pool.start()

        with progress.phase("Loading spaCy"):
            from oarlock.model.recipe import load_recipe
            from oarlock.train.folder import RunFolder
            from oarlock.train.stage import run_training

        recipe = load_recipe(config, overrides, Code.read(code), batch_scale=batch_scale)
        recipe.check_paths()
        with RunFolder.open(Location.of(output)) as folder:
            return run_training(recipe, recipe.read_data(folder.root, pool), folder, options, pool)


def evaluate(
    model: PathLike,
    data: PathLike | Sequence[PathLike],
    output: PathLike | None = None,
    *,
    report: PathLike | None = None,
    code: PathLike | None = None,
    gpus: int | None = None,
    gpu_id: int | None = None,
    workers: int | None = None,
    client: "Client | None" = None,
) -> EvaluateResult:
    """Score a model folder or package on a corpus or any readable files.

    `output` is a JSON file to write, and `report` an HTML page.
    """
    from oarlock.evaluate.stage import evaluate_files
    from oarlock.runtime.cluster import Pool
    from oarlock.runtime.workers import Gpus

    with Pool(client, workers, Gpus.of(gpus, gpu_id)) as pool:
        return evaluate_files(model, data, output, report, code, pool)


def compare(
    model_a: PathLike,
    model_b: PathLike,
    data: PathLike | Sequence[PathLike],
    *,
    show: int = 10,
    code: PathLike | None = None,
    gpus: int | None = None,
    gpu_id: int | None = None,
    workers: int | None = None,
    client: "Client | None" = None,
) -> CompareResult:
    """How B differs from A, with up to `show` of the documents in which B makes more mistakes."""
    from oarlock.errors import InputError
    from oarlock.evaluate.compare import compare_models
    from oarlock.model.code import Code
    from oarlock.model.loading import ModelSpec
    from oarlock.runtime.cluster import Pool
    from oarlock.runtime.workers import Gpus

    if show < 0:
        raise InputError(f"--show must be 0 or more, not {show}.")
    a, b = (ModelSpec.of(model, Code.read(code)) for model in (model_a, model_b))
    with Pool(client, workers, Gpus.of(gpus, gpu_id)) as pool:
        return compare_models(a, b, data, show, pool)


def annotate(
    model: PathLike,
    inputs: PathLike | Sequence[PathLike],
    output: PathLike,
    *,
    code: PathLike | None = None,
    format: str | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
    text_column: str | None = None,
    strict: bool = False,
    gpus: int | None = None,
    gpu_id: int | None = None,
    workers: int | None = None,
    client: "Client | None" = None,
) -> CorpusResult:
    """Run a model over the texts of `inputs`. Their ids and other columns are kept."""
    from oarlock.formats.record import ReadOptions
    from oarlock.model.code import Code
    from oarlock.model.loading import ModelSpec
    from oarlock.preprocess.annotate import Predictor
    from oarlock.preprocess.stage import Reading, make_corpus
    from oarlock.runtime.cluster import Pool
    from oarlock.runtime.workers import Gpus
    from oarlock.storage.location import Location

    spec = ModelSpec.of(model, Code.read(code))
    options = ReadOptions(format, encoding, delimiter, text_column, text_only=True)
    reading = Reading(Predictor(spec), options, strict=strict, predicts=True)
    with Pool(client, workers, Gpus.of(gpus, gpu_id)) as pool:
        pool.check_visible(spec.locations)
        return make_corpus(as_list(inputs), Location.of(output), reading, pool)


def export(
    data: PathLike | Sequence[PathLike], output: PathLike, *, lang: str | None = None
) -> ExportResult:
    """Write a corpus, or any readable files, in the format that `output` ends in."""
    from oarlock import progress
    from oarlock.model.code import Code
    from oarlock.model.loading import TokenizerSpec
    from oarlock.preprocess.convert import Converter
    from oarlock.preprocess.export import writer_for
    from oarlock.preprocess.stage import Reading, as_corpus, scratch_folder
    from oarlock.runtime.cluster import Pool
    from oarlock.storage import owned
    from oarlock.storage.location import Location

    target = Location.of(output)
    writer = writer_for(target)
    owned.check_replaceable(target)
    reading = Reading(Converter(TokenizerSpec.of(None, lang, Code())), scratch=True)
    with Pool() as pool, scratch_folder(pool, target) as scratch:
        corpus = as_corpus(as_list(data), scratch, reading, pool)
        with owned.replacing(target) as stream:
            left_out = writer.write_all(corpus, stream)
    progress.say(f"Wrote {corpus.docs:,} documents to {target}")
    if left_out:
        progress.say(f"  This format has no place for: {', '.join(left_out)}.")
    return ExportResult(str(target), corpus.docs, left_out)


def map(
    fn: Callable[["pa.RecordBatch"], Any],
    source: "pa.Table | PathLike | Sequence[PathLike]",
    output: PathLike,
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
    from oarlock.mapping import run_map
    from oarlock.runtime.cluster import Pool
    from oarlock.storage.location import Location

    with Pool(client, workers) as pool:
        return run_map(fn, source, Location.of(output), batch_size, version, pool)
