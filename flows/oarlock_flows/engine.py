"""How Oarlock's flows and tasks are set up for Prefect's engine, which they have to outlive."""

import importlib
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from re import fullmatch
from typing import Any
from uuid import UUID

from prefect import runtime
from prefect.cache_policies import NO_CACHE
from prefect.context import FlowRunContext

from oarlock import spec
from oarlock.errors import InputError
from oarlock.storage.location import Location
from oarlock_flows.handover import HANDOVER

LEASE = "prefect.flow_engine", "maintain_concurrency_lease"
POLLING = [
    (f"prefect.{module}", "critical_service_loop")
    for module in ("runner._scheduled_run_poller", "_internal._observation_delivery")
]


def job_name() -> str:
    """Return the name of the flow run's job: its own, its deployment's, or else its output's."""
    handover = HANDOVER.get()
    name = handover.run.job.name if handover else runtime.deployment.name
    if name and (handover or name != "default"):
        return name
    parameters = runtime.flow_run.parameters
    is_evaluation = runtime.flow_run.flow_name == "oarlock-evaluate"
    path = parameters.get("folder") or parameters.get("model" if is_evaluation else "output")
    return Path(str(path or "job")).name or "job"


FLOW_SETTINGS: dict[str, Any] = {
    "flow_run_name": job_name,
    "persist_result": True,
    # A run may give part of a section, so `spec` checks the options once they are merged.
    "validate_parameters": False,
}
TASK_SETTINGS: dict[str, Any] = {
    # A stage knows from its output what is done, and retries by itself after a lost cluster.
    "cache_policy": NO_CACHE,
    "persist_result": False,
    "retries": 0,
}


def is_deployments_process() -> bool:
    """Say whether a runner or a worker has started this process for the current flow run."""
    started_for = os.environ.get("PREFECT__FLOW_RUN_ID")
    return bool(started_for) and UUID(started_for) == UUID(runtime.flow_run.id)


def tasks_begun() -> int:
    """Return how many task runs the current flow run has begun."""
    context = FlowRunContext.get()
    return len(context.task_run_dynamic_keys) if context else 0


def check_lasting(*outputs: spec.File | None) -> None:
    """Refuse an output in the temporary folder in which a process worker starts each run."""
    for output in map(Location.of, filter(None, outputs)):
        parts = Path(output.url).parts if output.is_local else ()
        if any(fullmatch(r"tmp\w{8}prefect|runner_storage", part) for part in parts):
            raise InputError(
                f"{output} is in the worker's temporary folder, which is deleted after the run. "
                "Give an absolute path or a URL, or set the work pool's working_dir."
            )


def _adjust(place: tuple[str, str], settings: Callable[[], dict[str, Any]]) -> None:
    """Prefect has no setting for these. A test fails if they move."""
    with suppress(ImportError, AttributeError):
        module = importlib.import_module(place[0])
        theirs = getattr(module, place[1])
        setattr(module, place[1], lambda *args, **kwargs: theirs(*args, **kwargs | settings()))


def keep_polling() -> None:
    """Keep `serve` from ending, and cancelling its runs, when three polls in a row fail."""
    for place in POLLING:
        _adjust(place, lambda: {"consecutive": 100_000})


def _lease_settings() -> dict[str, Any]:
    """A server forgets its leases when it restarts. The output's own lease keeps runs apart."""
    flow = getattr(FlowRunContext.get(), "flow", None)
    is_ours = flow is not None and flow.fn.__module__.startswith("oarlock_flows.")
    return {"raise_on_lease_renewal_failure": False, "suppress_warnings": True} if is_ours else {}


_adjust(LEASE, _lease_settings)
if "PREFECT__FLOW_RUN_ID" in os.environ:  # This process was started for a deployment's run.
    keep_polling()
