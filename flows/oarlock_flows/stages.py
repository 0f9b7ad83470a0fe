"""Each stage as a flow of its own, to be deployed. They do what the commands of their names do."""

from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from prefect import flow

import oarlock
from oarlock.api import CHECKPOINT_SECONDS, KEPT_TRAININGS, STALL_SECONDS
from oarlock.errors import InputError
from oarlock.runtime.workers import Gpus
from oarlock.storage.location import Location
from oarlock_flows.clusters import pool_for, with_retries
from oarlock_flows.job import RETRIES
from oarlock_flows.reporting import Bar, publish_scores, reported
from oarlock_flows.sections import Annotations, Cluster, Texts, refuse_credentials


def _run(call: partial[Any], output: str | None, cluster: Cluster | None, retries: int) -> Any:
    settings, gpus = cluster or Cluster(), call.keywords.get("gpus")
    place = Location.of(output or Path.cwd() / "scores")

    def attempt(again: bool) -> dict[str, Any]:
        if settings.kind == "local" and not settings.address:
            return asdict(call(workers=settings.workers))
        with pool_for(settings, Gpus.of(gpus, None), place, again) as pool:
            return asdict(call(workers=settings.workers, client=pool.client(pool.has_gpus)))

    def work() -> dict[str, Any]:
        try:
            refuse_credentials([*call.args, call.keywords, settings.model_dump()])
        except ValueError as error:
            raise InputError(f"The flow's parameters: {error}.") from None
        with Bar(place.name):
            summary = with_retries(attempt, retries)
        if "intervals" in summary:
            publish_scores(Location.of(call.args[0]).name, summary["scores"], summary["intervals"])
        return summary

    return reported(work)


def _stage(name: str) -> Callable[[Callable[..., dict[str, Any]]], Any]:
    return flow(name=f"oarlock-{name}", persist_result=False)


@_stage("preprocess")
def preprocess(
    inputs: list[str],
    output: str,
    config: str | None = None,
    code: str | None = None,
    reading: Annotations | None = None,
    cluster: Cluster | None = None,
    retries: int = RETRIES,
) -> dict[str, Any]:
    """Turn annotation files into a Parquet corpus. Only new and changed files are read.

    Args:
        inputs: Files, folders, globs or URLs.
        output: The corpus's folder.
        config: A spaCy config whose tokenizer is to be used.
        code: A Python file that registers custom functions.
        reading: How to read the files and their labels.
        cluster: Where the work runs.
        retries: How often to try again after losing the cluster or the storage.
    """
    options = (reading or Annotations()).model_dump()
    call = partial(oarlock.preprocess, inputs, output, config=config, code=code, **options)
    return _run(call, output, cluster, retries)


@_stage("train")
def train(
    config: str,
    output: str,
    train: str | None = None,
    dev: str | None = None,
    code: str | None = None,
    ranks: int | None = None,
    gpus: int | None = None,
    batch_scale: float = 1,
    overrides: dict[str, Any] | None = None,
    cluster: Cluster | None = None,
    max_time: float | None = None,
    checkpoint_every: float = CHECKPOINT_SECONDS,
    stall_timeout: float = STALL_SECONDS,
    keep: int = KEPT_TRAININGS,
    retries: int = RETRIES,
) -> dict[str, Any]:
    """Train a spaCy config on several ranks, from the last checkpoint if there is one.

    Args:
        config: A spaCy config.
        output: The folder for the models.
        train: The training data, if the config does not name it.
        dev: The dev data, if the config does not name it.
        code: A Python file that registers custom functions.
        ranks: How many shares each batch is split into.
        gpus: How many GPUs train. If unset, CPUs do.
        batch_scale: Multiplies the config's batch size, which changes the recipe.
        overrides: spaCy's dotted overrides, such as {"training.max_steps": 2000}.
        cluster: Where the work runs.
        max_time: Seconds after which training saves and stops.
        checkpoint_every: Seconds between checkpoints, besides those at each evaluation.
        stall_timeout: Seconds after which a rank that does not move is replaced.
        keep: How many trainings stay in the output folder.
        retries: How often to try again after losing the cluster or the storage.
    """
    paths = {f"paths.{role}": path for role, path in (("train", train), ("dev", dev)) if path}
    call = partial(
        oarlock.train,
        config,
        output,
        overrides={**(overrides or {}), **paths},
        code=code,
        ranks=ranks,
        gpus=gpus,
        batch_scale=batch_scale,
        max_time=max_time,
        checkpoint_every=checkpoint_every,
        stall_timeout=stall_timeout,
        keep=keep,
    )
    return _run(call, output, cluster, retries)


@_stage("evaluate")
def evaluate(
    model: str,
    data: list[str],
    output: str | None = None,
    report: str | None = None,
    code: str | None = None,
    gpus: int | None = None,
    cluster: Cluster | None = None,
    retries: int = RETRIES,
) -> dict[str, Any]:
    """Score a model on annotated data.

    Args:
        model: A spaCy model's folder, or an installed package.
        data: Files, folders, globs, URLs or a corpus.
        output: A JSON file for the scores.
        report: An HTML file for the report.
        code: A Python file that registers custom functions.
        gpus: How many GPUs predict. If unset, CPUs do.
        cluster: Where the work runs.
        retries: How often to try again after losing the cluster or the storage.
    """
    call = partial(oarlock.evaluate, model, data, output, report=report, code=code, gpus=gpus)
    return _run(call, output, cluster, retries)


@_stage("annotate")
def annotate(
    model: str,
    inputs: list[str],
    output: str,
    code: str | None = None,
    reading: Texts | None = None,
    gpus: int | None = None,
    cluster: Cluster | None = None,
    retries: int = RETRIES,
) -> dict[str, Any]:
    """Write a model's predictions as a corpus. Only new and changed files are predicted.

    Args:
        model: A spaCy model's folder, or an installed package.
        inputs: Files, folders, globs or URLs with the texts.
        output: The corpus's folder.
        code: A Python file that registers custom functions.
        reading: How to read the files.
        gpus: How many GPUs predict. If unset, CPUs do.
        cluster: Where the work runs.
        retries: How often to try again after losing the cluster or the storage.
    """
    options = (reading or Texts()).model_dump()
    call = partial(oarlock.annotate, model, inputs, output, code=code, gpus=gpus, **options)
    return _run(call, output, cluster, retries)
