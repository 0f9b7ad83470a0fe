"""Each stage as a flow of its own, to be deployed. They do what the commands of their names do."""

from dataclasses import Field, asdict, dataclass, fields
from pathlib import Path
from typing import Any

from oarlock import api, spec
from oarlock.errors import InputError
from oarlock.storage.location import Location
from oarlock_flows.engine import check_lasting, reported
from oarlock_flows.flow_run import FlowRun
from oarlock_flows.parameters import flow_with

_RETRIES = [one for one in fields(spec.Job) if one.name == "retries"]


@dataclass
class _Paths:
    train: str | None = spec.option(None, "", "The training data, if the config does not name it.")
    dev: str | None = spec.option(None, "", "The dev data, if the config does not name it.")


def _options(kind: Any, reading: Any = None) -> list[Field]:
    """Those of a stage. The ones that say how to read files are one parameter, `reading`."""
    if reading is None:
        return [*fields(kind), *_RETRIES]
    grouped = spec.option(None, "", reading.__doc__)
    grouped.name, grouped.type = "reading", reading
    return [grouped, *(one for one in _options(kind) if one not in fields(reading))]


def _execute(kind: Any, retries: int, reading: Any = None, **given: Any) -> dict[str, Any]:
    def work(current: FlowRun) -> dict[str, Any]:
        how = reading.table() if isinstance(reading, spec.Options) else reading
        options = spec.checked(kind, {**given, **(how or {})})
        try:
            spec.refuse_credentials(options.table())
        except ValueError as error:
            raise InputError(f"The flow's parameters: {error}.") from None
        check_lasting(options.output, given.get("report"))
        with current.progress_bar(Location.of(options.output or Path.cwd() / "scores").name):
            result = api.execute(options, retries)
        if kind is spec.Evaluate:
            current.publish(Location.of(options.model).name, result.scores, result.intervals)
        return asdict(result)

    return reported(work, given["debug"])


@flow_with(
    "oarlock-preprocess",
    _options(spec.Preprocess, spec.Annotations),
    "inputs output config code reading cluster retries",
)
def preprocess(**parameters: Any) -> dict[str, Any]:
    """Turn annotation files into a Parquet corpus. Only new and changed files are read."""
    return _execute(spec.Preprocess, **parameters)


@flow_with(
    "oarlock-train",
    [*_options(spec.Train), *fields(_Paths)],
    "config output train dev code ranks gpus batch_scale overrides cluster max_time "
    "checkpoint_every stall_timeout keep retries",
)
def train(train: str | None, dev: str | None, overrides: Any, **parameters: Any) -> dict[str, Any]:
    """Train a spaCy config on several workers, from the last checkpoint if there is one."""
    paths = {f"paths.{role}": path for role, path in (("train", train), ("dev", dev)) if path}
    return _execute(spec.Train, overrides={**(overrides or {}), **paths}, **parameters)


@flow_with(
    "oarlock-evaluate",
    _options(spec.Evaluate),
    "model data output report code gpus cluster retries",
)
def evaluate(**parameters: Any) -> dict[str, Any]:
    """Score a model on annotated data."""
    return _execute(spec.Evaluate, **parameters)


@flow_with(
    "oarlock-annotate",
    _options(spec.Annotate, spec.Texts),
    "model inputs output code reading gpus cluster retries",
)
def annotate(**parameters: Any) -> dict[str, Any]:
    """Write a model's predictions. For a corpus, only new and changed files are predicted."""
    return _execute(spec.Annotate, **parameters)


@flow_with("oarlock-audit", _options(spec.Audit, spec.Annotations), "data output test")
def audit(**parameters: Any) -> dict[str, Any]:
    """List the labels that are most likely wrong, with models that never saw them."""
    return _execute(spec.Audit, **parameters)
