"""Work inside Prefect's engine, as a deployment's run is, which has to outlive the server."""

import importlib
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from re import fullmatch
from typing import Any

from prefect.context import FlowRunContext
from prefect.runtime import flow_run
from prefect.states import Completed, Failed

from oarlock import log, spec
from oarlock.errors import InputError, OarlockError
from oarlock.storage.location import Location
from oarlock_flows.flow_run import FlowRun
from oarlock_flows.outbox import Outbox

PATIENCE_SECONDS = 120.0
LEASE = "prefect.flow_engine", "maintain_concurrency_lease"
POLLING = [
    (f"prefect.{module}", "critical_service_loop")
    for module in ("runner._scheduled_run_poller", "_internal._observation_delivery")
]


def reported(work: Callable[[FlowRun], dict[str, Any]], debug: bool) -> Any:
    """Its failure is a state: for an exception there would be a traceback."""
    with log.Reporter(debug), Outbox(PATIENCE_SECONDS) as outbox:
        current, failure = FlowRun(outbox, str(flow_run.id)), None
        try:
            with current.logging():
                summary = work(current)
            result: Any = Completed(data=summary, **current.ending)  # type: ignore[arg-type]
        except OarlockError as error:
            result, failure = Failed(data=error, **{"message": str(error), **current.ending}), error  # type: ignore[arg-type]
        if not outbox.flush():  # The engine will fail to tell it too.
            current.end(failure)
        return result


def check_lasting(*outputs: spec.File | None) -> None:
    """A process worker starts each run in a temporary folder, unless its pool names another."""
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
    """`serve` would end, and cancel its runs, after the third poll in a row that fails."""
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
