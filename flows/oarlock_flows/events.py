"""The events that Oarlock emits, on which Prefect's automations can act."""

import logging
from collections.abc import Callable
from typing import Any

from oarlock import log
from oarlock.errors import describe
from oarlock.evaluate.evaluation import headlines
from oarlock.registry import outcome
from oarlock.registry.failures import reason_of
from oarlock.results import DecisionResult, DriftResult, RunResult

DRAIN_SECONDS = 10.0
MOST_WARNINGS, LONGEST_WARNING = 20, 1000
_OUTCOMES = {
    outcome.PROMOTED: "promoted",
    outcome.WAITING: "waiting",
    outcome.REJECTED: "rejected",
    outcome.TRAINED: "trained",
}


def emit_result(job: str, result: Any) -> None:
    """Emit the event of a run, a decision or a measure of drift, if it has one."""
    if isinstance(result, RunResult) and result.scores and result.outcome in _OUTCOMES:
        facts = {name: getattr(result, name) for name in ("version", "current", "output", "report")}
        event = f"model.{_OUTCOMES[result.outcome]}"
        _emit(event, job, result.message, scores=headlines(result.scores), **facts)
    elif isinstance(result, DecisionResult) and result.action:
        (row, *_) = (row for row in result.trainings if row["version"] == result.version)
        facts = {"version": result.version, "current": result.current, "output": result.output}
        event = f"model.{result.action.replace(' ', '-')}"
        _emit(event, result.job, result.message, scores=row["scores"], by=result.by, **facts)
    elif isinstance(result, DriftResult):
        facts = {name: getattr(result, name) for name in ("version", "output", "report")}
        event = "data.drifted" if result.drifted else "data.steady"
        _emit(event, result.job, result.message, measures=result.measures, **facts)


def emit_failure(job: str, error: BaseException, output: str | None) -> None:
    """Emit the event of a run that has ended in an error."""
    _emit("run.failed", job, reason_of(error), output=output)


def _emit(event: str, job: str, message: str, **facts: Any) -> None:
    """Every event has the same keys, so that one template can show any."""
    from prefect.events import emit_event

    said = (one.getMessage() for one in log.reporter().records if one.levelno == logging.WARNING)
    warnings = [text[:LONGEST_WARNING] for text in dict.fromkeys(said)][:MOST_WARNINGS]
    usual: dict[str, Any] = {"version": None, "scores": {}, "report": None, "warnings": warnings}
    emit_event(
        event=f"oarlock.{event}",
        resource={"prefect.resource.id": f"oarlock.model.{job}", "prefect.resource.name": job},
        payload={"message": message, **usual, **facts},
    )


def tell_standing_server(emit: Callable[[], None]) -> None:
    """Emit events outside a flow run, if a server is configured. One that is out fails nothing."""
    from oarlock_flows.server import bypass_proxies, quieten, why_unusable

    quieten()
    bypass_proxies()
    try:
        from prefect.settings import get_current_settings

        if not get_current_settings().api.url:
            return
        with log.phase("Reporting to Prefect"):
            from prefect.events.worker import EventsWorker

            if fault := why_unusable():
                log.warning(f"{fault} It has no event for this.")
                return
            emit()
            EventsWorker.drain_all(DRAIN_SECONDS)
    except Exception as error:
        log.warning(f"Prefect has not taken the event ({describe(error)}).")
