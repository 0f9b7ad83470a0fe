"""The Prefect flow `oarlock`: a run of the library, with a subflow for each stage."""

from dataclasses import fields
from typing import Any

from prefect.runtime import deployment

from oarlock import spec
from oarlock.run.job import job_of
from oarlock.run.stages import Run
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

    def work(current: FlowRun) -> dict[str, Any]:
        name = None if deployment.name == "default" else deployment.name
        job = job_of({**parameters, "name": name})
        check_lasting(job.output)
        with (run := Run(job)).opened():
            return current.execute(run)

    return reported(work, parameters["debug"])
