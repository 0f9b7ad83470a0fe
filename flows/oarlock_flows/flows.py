"""The Prefect flows `oarlock` and `oarlock-tune`: a run, with a subflow for each stage."""

from dataclasses import fields
from typing import Any

from prefect.runtime import deployment

from oarlock import spec
from oarlock.api import run_of
from oarlock.run.job import job_of
from oarlock_flows.engine import check_lasting, reported
from oarlock_flows.flow_run import FlowRun
from oarlock_flows.parameters import flow_with


@flow_with(
    "oarlock",
    fields(spec.Job),
    "output data config base code ranks gpus batch_scale overrides gate cluster max_time "
    "checkpoint_every stall_timeout keep retries restart",
)
def pipeline(**parameters: Any) -> dict[str, Any]:
    """Preprocess, train and evaluate a spaCy pipeline."""

    return _reported(spec.Job, parameters)


@flow_with("oarlock-tune", fields(spec.Tune), "output data tries seeds folds budget")
def tune(**parameters: Any) -> dict[str, Any]:
    """Train several recipes side by side, and keep the one that does best on the dev data."""
    return _reported(spec.Tune, parameters)


def _reported(kind: type[spec.Job], parameters: dict[str, Any]) -> dict[str, Any]:
    def work(current: FlowRun) -> dict[str, Any]:
        name = None if deployment.name == "default" else deployment.name
        job = job_of({**parameters, "name": name}, kind=kind)
        check_lasting(job.output)
        with (run := run_of(job)).opened():
            return current.execute(run)

    return reported(work, parameters["debug"])
