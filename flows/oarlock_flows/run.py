"""`oarlock run` and `oarlock tune`: a job's flow, called in the command's own process."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import NoReturn

from oarlock import api, log, spec
from oarlock.errors import OarlockError, describe
from oarlock.formats.sources import find_sources
from oarlock.results import RunResult
from oarlock.run.job import name_of, noting_failure
from oarlock.runtime.child import without_collections
from oarlock.storage.location import Location
from oarlock_flows.handover import HANDOVER, Ending, Handover
from oarlock_flows.server import PrefectServer, check_answers, connected, quieten

DRAIN_SECONDS = 20.0
RECORDING_SECONDS = 5.0


def run_job(job: spec.Job, stack: ExitStack, leave: Callable[[Ending], NoReturn]) -> RunResult:
    """Check the job and start its workers while Prefect starts, and then call its flow.

    The server lives as long as `stack`. If the server is lost, `leave` may end the command.
    """
    log.info(f"Running {job.name or 'the job'}, with its output in {Location.of(job.output)}")
    with _telling_of_failure(job), noting_failure(job):
        for inputs in job.data.inputs().values():
            find_sources(inputs)
    quieten()
    server = stack.enter_context(PrefectServer())
    with ExitStack() as resources, ExitStack() as waiting:
        with log.phase("Loading spaCy"), without_collections():
            import oarlock.tune.stage  # noqa: F401
            from oarlock.run.opening import open_run

        with _telling_of_failure(job):
            run = resources.enter_context(open_run(job))
        handover = Handover(run, resources, waiting, is_embedded=False, leave=leave)
        _call_flow(server, handover)
        if handover.ending is None:
            waiting.close()
            return api.run_stages(run)
    if handover.ending.error is not None:
        raise handover.ending.error
    return handover.ending.result


@contextmanager
def _telling_of_failure(job: spec.Job) -> Iterator[None]:
    """Emit the event of a run that fails before its flow has begun."""
    try:
        yield
    except Exception as error:
        from oarlock.registry.failures import is_failure

        if is_failure(error) and not job.dry_run:
            from oarlock_flows.events import emit_failure, tell_standing_server

            output = str(Location.of(job.output))
            tell_standing_server(partial(emit_failure, name_of(job), error, output))
        raise


def _call_flow(server: PrefectServer, handover: Handover) -> None:
    """Leave the flow's ending in the handover, unless Prefect cannot begin a flow run."""
    job = handover.run.job
    handover.waiting.enter_context(log.phase("Starting Prefect"))
    try:
        server.configure()
        with without_collections():
            from oarlock_flows import flows, path_lists

        server.wait()
    except OarlockError as error:
        log.warning(f"{error} The run goes on without Prefect.")
        return
    handover.is_embedded = server.url is not None
    if not handover.is_embedded:
        check_answers()

    from prefect.exceptions import Abort, TerminationSignal

    from oarlock_flows.watch import warn_unheard

    flow = flows.tune if isinstance(job, spec.Tune) else flows.pipeline
    given = {name: value for name, value in job.table().items() if name not in spec.NOT_PARAMETERS}
    HANDOVER.set(handover)
    try:
        flow(**path_lists.shortened(given), return_state=True)
    except TerminationSignal:
        raise KeyboardInterrupt from None
    except (Exception, Abort) as error:
        log.debug(log.traceback_of(error))
        if handover.ending is None:
            cause = describe(error).splitlines()[0]
            log.warning(f"Prefect has not begun a flow run ({cause}). The run goes on without it.")
        else:
            warn_unheard()
        return
    with log.phase("Reporting to Prefect"):
        _drain(handover)


def _drain(handover: Handover) -> None:
    """Send the logs and events that Prefect still holds, as it would at a process's usual end."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    EventsWorker.drain_all(DRAIN_SECONDS)
    APILogWorker.drain_all(DRAIN_SECONDS)
    if not handover.is_embedded:
        return
    # The server records task runs from events, and would drop those that it has not come to.
    query = {"flow_runs": {"id": {"any_": [handover.flow_run_id]}}}
    deadline = time.monotonic() + RECORDING_SECONDS
    with suppress(Exception), connected() as client:
        while time.monotonic() < deadline:
            recorded = client.request("POST", "/task_runs/filter", json=query).json()
            ended = [one for one in recorded if one["end_time"]]
            if len(ended) >= handover.tasks:
                return
            time.sleep(0.05)
