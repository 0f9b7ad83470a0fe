"""The Prefect flow `oarlock`: a run of the library, with a subflow around each stage.

Stages are subflows because their states reach the server before they return. A task's are sent
in the background, and a server that stops with the run would lose them.
"""

from contextvars import ContextVar
from dataclasses import asdict, fields
from typing import Any

from prefect import flow
from prefect.runtime import deployment

from oarlock import log, spec
from oarlock.errors import GateFailed
from oarlock.run.job import job_of
from oarlock.run.stages import Run, Stage
from oarlock.storage.location import Location
from oarlock_flows.artifacts import progress_bar, publish, reported
from oarlock_flows.parameters import flow_with

opened_run: ContextVar[Run | None] = ContextVar("opened_run", default=None)
"""`oarlock run` opens its run first, so that workers start while Prefect is being loaded."""

_PERCENT = {"preprocess": (0, 5), "train": (5, 95), "evaluate": (95, 100)}


@flow_with(
    "oarlock",
    fields(spec.Job),
    "output data config base code ranks gpus batch_scale overrides gate cluster max_time "
    "checkpoint_every stall_timeout keep retries restart",
)
def pipeline(**parameters: Any) -> dict[str, Any]:
    """Preprocess, train and evaluate a spaCy pipeline."""
    if run := opened_run.get():
        return reported(lambda: _execute(run))

    def work() -> dict[str, Any]:
        name = None if deployment.name == "default" else deployment.name
        run = Run(job_of({**parameters, "name": name}))
        with run.opened():
            return _execute(run)

    with log.Reporter(parameters["debug"]):
        return reported(work)


def _execute(run: Run) -> dict[str, Any]:
    name = run.job.name or Location.of(run.job.output).name

    def as_subflow(stage: Stage) -> Stage:
        def subflow() -> dict[str, Any]:
            part[:] = _PERCENT[stage.__name__]
            return reported(stage)

        settings: Any = {"description": stage.__doc__, "flow_run_name": stage.__name__}
        return flow(name=f"oarlock-{stage.__name__}", persist_result=False, **settings)(subflow)

    failure = None
    with progress_bar(name) as part:
        try:
            result = run.execute(as_subflow)
        except GateFailed as error:
            failure, result = error, error.result
    if result.scores:
        publish(name, result.scores, result.scores["intervals"], result.gate)
    if failure:
        raise failure
    return asdict(result)
