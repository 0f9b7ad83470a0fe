"""What a flow's work looks like in Prefect: its log, its progress and its last state."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from functools import wraps
from typing import Any

from prefect import State, get_run_logger, runtime
from prefect.exceptions import MissingContextError, TerminationSignal
from prefect.states import Cancelled, Completed, Crashed, Failed

from oarlock import log
from oarlock.errors import OarlockError, describe, machine_fault
from oarlock.registry.failures import is_failure
from oarlock.results import DecisionResult, DriftResult, RunResult
from oarlock.storage.location import Location
from oarlock_flows import artifacts, events, path_lists, unsent
from oarlock_flows.engine import job_name, tasks_begun
from oarlock_flows.handover import HANDOVER, Ending
from oarlock_flows.watch import ServerWatch

MOST_CHARACTERS = 100_000
"""Of one message. Prefect drops a log record that is larger than a megabyte."""


def reported(body: Callable[[dict[str, Any]], Any]) -> Callable[[dict[str, Any]], State]:
    """Make a flow's body report to Prefect, and end in a state that says how its work has ended.

    A failure that Oarlock can explain is returned as a state, so that it has no traceback.
    """

    @wraps(body)
    def reporting(parameters: dict[str, Any]) -> State:
        handover = HANDOVER.get()
        with ExitStack() as stack:
            if handover:
                handover.waiting.close()
                handover.flow_run_id = runtime.flow_run.id
            else:
                stack.enter_context(log.Reporter(bool(parameters["debug"])))
            progress, watch = artifacts.Progress(), ServerWatch.start()
            stack.enter_context(_logged(progress))

            def work() -> Any:
                unsent.send(is_embedded=bool(handover and handover.is_embedded))
                return body(path_lists.expanded(parameters))

            ending = Ending.of(work)
            if handover:
                if isinstance(ending.error, TerminationSignal):
                    ending = Ending(error=KeyboardInterrupt())
                handover.ending, handover.tasks = ending, tasks_begun()
            watch.count_down(ending)
            progress.finish(has_result=ending.result is not None)
            is_stopped = watch.is_cancelled and ending.result is None
            if not is_stopped:
                _emit(ending, parameters)
            artifacts.publish(ending.result, parameters.get("report"))
            if ending.error is not None:
                log.debug(log.traceback_of(ending.error))
            if is_stopped:
                return Cancelled(message="The run was cancelled. The next one resumes it.")
            if handover and isinstance(ending.error, KeyboardInterrupt):
                return Crashed(message="The run was interrupted. The next one resumes it.")
            return _state_of(ending)

    return reporting


def _emit(ending: Ending, parameters: dict[str, Any]) -> None:
    try:
        if ending.error and is_failure(ending.error):
            output = parameters.get("folder") or parameters.get("output")
            events.emit_failure(job_name(), ending.error, output and str(Location.of(output)))
        else:
            events.emit_result(job_name(), ending.result)
    except Exception as error:
        log.warning(f"Prefect has not taken this run's event ({describe(error)}).")


def _state_of(ending: Ending) -> State:
    """Return the state for a result or for an error of Oarlock's. Raise any other error."""
    outcome: dict[str, Any] = {}
    if isinstance(ending.result, RunResult) and ending.result.scores:
        outcome = {"name": ending.result.outcome, "message": log.printable(ending.result.message)}
    elif isinstance(ending.result, DriftResult):
        name = "Drifted" if ending.result.drifted else "Steady"
        outcome = {"name": name, "message": log.printable(ending.result.message)}
    elif isinstance(ending.result, DecisionResult):
        outcome = {"message": log.printable(ending.result.message)}
    if ending.error is None:
        return Completed(data=asdict(ending.result), **outcome)
    error = machine_fault(ending.error) or ending.error
    if not isinstance(error, OarlockError):
        raise error
    return Failed(data=error, **{"message": log.printable(str(error)), **outcome})


@contextmanager
def _logged(progress: artifacts.Progress) -> Iterator[None]:
    """Send Oarlock's messages to the run's logger, and its progress to the progress artifact."""
    reporter, flow_logger = log.reporter(), get_run_logger()

    def send(record: logging.LogRecord) -> None:
        if log.is_progress(record):
            progress.follow(reporter.phases)
            return
        if record.levelno <= logging.DEBUG and not reporter.debug:
            return
        try:
            logger = get_run_logger()
        except MissingContextError:  # This thread was started before the flow.
            logger = flow_logger
        text = record.getMessage()[:MOST_CHARACTERS].encode(errors="replace").decode()
        logger.log(max(record.levelno, logging.INFO), text, extra={"is_copy": True})

    for handler in logging.root.handlers:
        handler.addFilter(_is_original)
    logging.getLogger("prefect.task_runs").addFilter(_without_traceback)
    for earlier in list(reporter.records):
        send(earlier)
    with reporter.calling(send):
        yield


def _is_original(record: logging.LogRecord) -> bool:
    """The console has had Oarlock's messages from Oarlock's own logger."""
    return not getattr(record, "is_copy", False)


def _without_traceback(record: logging.LogRecord) -> bool:
    """Prefect logs a task's failure with a traceback, which an explained one does not need."""
    if record.exc_info and isinstance(error := record.exc_info[1], OarlockError):
        record.msg, record.args, record.exc_info = log.printable(str(error)), (), None
    return True
