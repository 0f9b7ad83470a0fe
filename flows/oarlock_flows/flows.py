"""The Prefect flows `oarlock` and `oarlock-tune`, with a task for each stage."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from typing import Any

from prefect import flow, runtime, task

from oarlock import spec
from oarlock.distil import labelling, teaching
from oarlock.results import RunResult
from oarlock.run import data, scoring, training
from oarlock.run.job import job_of
from oarlock.run.opening import Run, open_run
from oarlock.tune import stage as tuning
from oarlock_flows.engine import FLOW_SETTINGS, TASK_SETTINGS, check_lasting, job_name
from oarlock_flows.handover import HANDOVER
from oarlock_flows.parameters import with_parameters
from oarlock_flows.reporting import reported


@task(**TASK_SETTINGS)
def preprocess(run: Run) -> data.Corpora:
    """Turn the annotation files into Parquet corpora."""
    return data.preprocess(run)


@task(**TASK_SETTINGS)
def teach(run: Run, corpora: data.Corpora) -> data.Teacher | None:
    """Train the teacher, or take the given one."""
    return teaching.teach(run, corpora)


@task(**TASK_SETTINGS)
def label(run: Run, corpora: data.Corpora, teacher: data.Teacher | None) -> data.Corpora:
    """Have the teacher label the unlabelled text, and add that to the training data."""
    return labelling.label(run, corpora, teacher)


@task(**TASK_SETTINGS)
def train(run: Run, corpora: data.Corpora) -> training.Trained:
    """Train on the workers, from the last checkpoint if there is one."""
    return training.train(run, corpora)


@task(**TASK_SETTINGS)
def search(run: Run, corpora: data.Corpora) -> training.Trained:
    """Train the trials, and make the one that does best on the dev data the folder's training."""
    return tuning.search(run, corpora)


@task(**TASK_SETTINGS)
def evaluate(run: Run, corpora: data.Corpora, trained: training.Trained) -> RunResult:
    """Score the best model, apply the gate and write the report."""
    return scoring.evaluate(run, corpora, trained, runtime.flow_run.id)


@task(**TASK_SETTINGS)
def track(run: Run) -> None:
    """Tell MLflow of the trainings and the promoted models that it has not heard of."""
    scoring.track(run)


@flow(name="oarlock", **FLOW_SETTINGS)
@with_parameters(fields(spec.Job))
@reported
def pipeline(parameters: dict[str, Any]) -> RunResult:
    """Preprocess, train and evaluate a spaCy pipeline."""
    with _opened(spec.Job, parameters) as run:
        corpora = preprocess(run)
        if corpora.unlabelled:
            teacher = teach(run, corpora)
            corpora = label(run, corpora, teacher)
        trained = train(run, corpora)
        result = evaluate(run, corpora, trained)
        if run.job.mlflow:
            track(run)
        return scoring.conclude(run, result)


@flow(name="oarlock-tune", **FLOW_SETTINGS)
@with_parameters(fields(spec.Tune))
@reported
def tune(parameters: dict[str, Any]) -> RunResult:
    """Train several recipes side by side, and keep the one that does best on the dev data."""
    with _opened(spec.Tune, parameters) as run:
        corpora = preprocess(run)
        if corpora.unlabelled:
            teacher = teach(run, corpora)
            corpora = label(run, corpora, teacher)
        trained = search(run, corpora)
        result = evaluate(run, corpora, trained)
        if run.job.mlflow:
            track(run)
        return scoring.conclude(run, result)


@contextmanager
def _opened(kind: type[spec.Job], parameters: dict[str, Any]) -> Iterator[Run]:
    """Hold the job's workers and folder, which `oarlock run` has opened while Prefect started."""
    if handover := HANDOVER.get():
        with handover.resources:
            yield handover.run
        return
    job = job_of({**parameters, "name": job_name()}, kind=kind)
    check_lasting(job.output)
    with open_run(job) as run:
        yield run
