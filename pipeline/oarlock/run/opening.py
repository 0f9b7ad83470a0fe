"""A job that has passed its checks, and holds its workers and its output folder."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from importlib.util import find_spec
from itertools import chain, count
from typing import TypeVar

from thinc.api import Config

from oarlock import log, spec
from oarlock.errors import InputError, OarlockError
from oarlock.formats.detect import check_options
from oarlock.formats.sources import find_sources
from oarlock.model.config import parse_config
from oarlock.model.loading import TokenizerSpec
from oarlock.preprocess.corrections import files_of
from oarlock.preprocess.stage import Reading, check_inputs
from oarlock.recipe.source import RecipeSource, StartingPoint
from oarlock.recipe.teachers import is_spacy_model
from oarlock.registry.changes import Sets, sets_of_training
from oarlock.registry.failures import is_failure
from oarlock.registry.folder import OutputFolder, check_output, check_teacher
from oarlock.registry.layout import FolderLayout
from oarlock.registry.migration import read_state
from oarlock.registry.tracking import check_installed
from oarlock.run.job import name_of, noting_failure
from oarlock.runtime.cluster import Cluster
from oarlock.storage import owned
from oarlock.storage.location import Location
from oarlock.train.outlook import forking_children

T = TypeVar("T")


@dataclass(frozen=True)
class Run:
    """What every stage of a job is given."""

    job: spec.Job
    source: RecipeSource
    reading: Reading
    kept_config: Config | None
    """The config that an earlier run has generated in this folder, and trained."""
    last_sets: Sets
    """The data of the folder's last training."""
    folder: OutputFolder
    cluster: Cluster

    def retrying(self, attempt: Callable[[], T]) -> T:
        """Do a stage's work, and try again after a fault of the cluster or the storage."""
        return self.cluster.retrying(attempt, self.job.retries)

    def restarting(self, attempt: Callable[[bool], T]) -> T:
        """Do as `retrying`, and tell each attempt whether to restart. A retry resumes the first."""
        attempts = count()
        return self.retrying(lambda: attempt(self.job.restart and next(attempts) == 0))


@contextmanager
def open_run(job: spec.Job) -> Iterator[Run]:
    """Check the job, reach its cluster and hold its folder. Local workers start meanwhile."""
    with noting_failure(job), Cluster.of(job) as cluster:
        with log.phase("Checking the job"):
            source, reading, kept_config = check_job(job)
        cluster.connect()
        with OutputFolder.open(source.layout) as folder:
            lang = source.tokenizer.lang if isinstance(source.tokenizer, TokenizerSpec) else None
            cluster.keep(forking_children(job, lang))
            cluster.start()
            last_sets = sets_of_training(folder.layout, folder.state.training)
            if not job.dry_run:
                _remember(job, folder)
            try:
                yield Run(job, source, reading, kept_config, last_sets, folder, cluster)
            except Exception as error:
                if is_failure(error) and not job.dry_run:
                    with suppress(OSError, OarlockError):
                        folder.release_version()
                raise


def _remember(job: spec.Job, folder: OutputFolder) -> None:
    """Keep what `promote`, `rollback` and `drift` need of a job, since they get only its folder."""
    state, name = folder.state, name_of(job)
    mlflow = {"uri": job.mlflow.uri, "name": job.mlflow.name or name} if job.mlflow else None
    if (state.job, state.mlflow) != (name, mlflow):
        state.job, state.mlflow = name, mlflow
        folder.commit()


def check_job(job: spec.Job) -> tuple[RecipeSource, Reading, Config | None]:
    """Check all that can be checked in a second or two, and change nothing.

    Returns the source of its recipe, how its data is read, and the config that its folder keeps.
    """
    layout = FolderLayout(Location.of(job.output))
    check_output(layout)
    written = [layout.metrics, layout.report]
    if job.config is None:
        written.append(layout.config)
    if isinstance(job, spec.Tune):
        written.append(layout.trials_table)
    for file in written:
        owned.check_replaceable(file)
    kept = None if job.config or job.restart else _kept_config(layout)
    start, options = job.part(StartingPoint), job.part(spec.TrainingOptions)
    if job.data.unlabelled is not None:
        check_teacher(layout, read_state(layout))
        find_sources(spec.as_list(job.data.unlabelled))
        options = replace(options, precision="fp32")  # The job's precision is the teacher's.
    if corrections := files_of(job.data.corrections):
        find_sources(corrections)
    if job.mlflow:
        check_installed()
    if job.teacher and not is_spacy_model(job.teacher) and not find_spec("spacy_transformers"):
        raise InputError(
            "An encoder as --teacher needs Oarlock's extra `transformers`. Install it."
        )
    source = RecipeSource.of(
        start, job.data, options, layout, kept["nlp"]["lang"] if kept else None
    )
    return source, checked_reading(source), kept


def checked_reading(source: RecipeSource) -> Reading:
    """Return how the data is to be read, after a quick look at whether it can be."""
    inputs = source.data.inputs().values()
    reading = Reading.of(source.data, source.tokenizer, source.options.no_accel)
    for files in inputs:
        check_inputs(files, reading)
    check_options(list(chain(*inputs)), reading.options)
    return reading


def _kept_config(layout: FolderLayout) -> Config | None:
    state = read_state(layout)
    if layout.config.exists() and state and state.trainings and not state.is_choosing:
        return parse_config(layout.config.read().decode())
    return None
