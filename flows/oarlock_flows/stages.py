"""Each stage as a flow of its own, to be deployed. They do what the commands of their names do."""

from dataclasses import Field, dataclass, fields
from typing import Any

from prefect import flow, task
from prefect.context import FlowRunContext

from oarlock import api, spec
from oarlock.errors import InputError
from oarlock.registry import decisions
from oarlock_flows.engine import FLOW_SETTINGS, TASK_SETTINGS, check_lasting
from oarlock_flows.parameters import with_parameters
from oarlock_flows.reporting import reported

_RETRIES = [one for one in fields(spec.Job) if one.name == "retries"]


@dataclass(kw_only=True)
class _Paths:
    train: str | None = spec.option(None, "", "The training data, if the config does not name it.")
    dev: str | None = spec.option(None, "", "The dev data, if the config does not name it.")


def _options(kind: Any, reading: Any = None) -> list[Field]:
    """Return a stage's options. Those that say how to read files are one parameter, `reading`."""
    if reading is None:
        return [*fields(kind), *_RETRIES]
    grouped = spec.option(None, "", reading.__doc__)
    grouped.name, grouped.type, grouped.kw_only = "reading", reading, True
    return [grouped, *(one for one in _options(kind) if one not in fields(reading))]


@task(**TASK_SETTINGS)
def _stage(options: spec.Command, retries: int) -> Any:
    """Do the stage that these are the options of."""
    return api.execute(options, retries)


def _execute(kind: Any, parameters: dict[str, Any]) -> Any:
    """Check the parameters, and do the stage as a task that has its name."""
    given = dict(parameters)
    retries, reading = given.pop("retries"), given.pop("reading", None)
    how = reading.table() if isinstance(reading, spec.Options) else reading
    options = spec.checked(kind, {**given, **(how or {})})
    try:
        spec.refuse_credentials(options.table())
    except ValueError as error:
        raise InputError(f"The flow's parameters: {error}.") from None
    check_lasting(options.output, given.get("report"))
    return _stage.with_options(name=kind.__name__.lower())(options, retries)


@flow(name="oarlock-preprocess", **FLOW_SETTINGS)
@with_parameters(_options(spec.Preprocess, spec.Annotations))
@reported
def preprocess(parameters: dict[str, Any]) -> Any:
    """Turn annotation files into a Parquet corpus. Only new and changed files are read."""
    return _execute(spec.Preprocess, parameters)


@flow(name="oarlock-train", **FLOW_SETTINGS)
@with_parameters([*_options(spec.Train), *fields(_Paths)])
@reported
def train(parameters: dict[str, Any]) -> Any:
    """Train a spaCy config on several workers, from the last checkpoint if there is one."""
    given = dict(parameters)
    overrides = dict(given["overrides"] or {})
    for role in ("train", "dev"):
        if path := given.pop(role):
            overrides[f"paths.{role}"] = path
    return _execute(spec.Train, {**given, "overrides": overrides})


@flow(name="oarlock-evaluate", **FLOW_SETTINGS)
@with_parameters(_options(spec.Evaluate))
@reported
def evaluate(parameters: dict[str, Any]) -> Any:
    """Score a model on annotated data."""
    return _execute(spec.Evaluate, parameters)


@flow(name="oarlock-annotate", **FLOW_SETTINGS)
@with_parameters(_options(spec.Annotate, spec.Texts))
@reported
def annotate(parameters: dict[str, Any]) -> Any:
    """Write a model's predictions. For a corpus, only new and changed files are predicted."""
    return _execute(spec.Annotate, parameters)


@flow(name="oarlock-audit", **FLOW_SETTINGS)
@with_parameters(_options(spec.Audit, spec.Annotations))
@reported
def audit(parameters: dict[str, Any]) -> Any:
    """List the labels that are most likely wrong, with models that never saw them."""
    return _execute(spec.Audit, parameters)


@flow(name="oarlock-drift", **FLOW_SETTINGS)
@with_parameters(_options(spec.Drift, spec.Texts))
@reported
def drift(parameters: dict[str, Any]) -> Any:
    """Compare new text with what the current model was trained and tested on."""
    return _execute(spec.Drift, parameters)


@flow(name="oarlock-promote", **FLOW_SETTINGS)
@with_parameters(fields(spec.Promote))
@reported
def promote(parameters: dict[str, Any]) -> Any:
    """Make any version that the folder keeps the current one."""
    given = {**parameters, "version": str(parameters["version"])}
    return decisions.promote(spec.checked(spec.Promote, given), _asker())


@flow(name="oarlock-rollback", **FLOW_SETTINGS)
@with_parameters(fields(spec.Rollback))
@reported
def rollback(parameters: dict[str, Any]) -> Any:
    """Make the previous model the current one again."""
    return decisions.rollback(spec.checked(spec.Rollback, parameters), _asker())


def _asker() -> str | None:
    """Name who has started a deployment's run. It is not the user under whom that runs."""
    context = FlowRunContext.get()
    if not (context and (run := context.flow_run) and run.deployment_id):
        return None
    name = run.created_by and run.created_by.display_value
    return name or f"Prefect's flow run {run.id}"
