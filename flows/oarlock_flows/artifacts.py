"""A flow run's artifacts, which show its progress, scores, gate and report."""

import re
import threading
from contextlib import suppress
from contextvars import copy_context
from pathlib import Path
from typing import Any
from urllib.parse import quote
from uuid import UUID

from prefect import runtime
from prefect.artifacts import (
    create_link_artifact,
    create_markdown_artifact,
    create_progress_artifact,
    update_progress_artifact,
)

from oarlock import log
from oarlock.errors import describe
from oarlock.evaluate.evaluation import markdown_table
from oarlock.registry.layout import FolderLayout
from oarlock.results import DriftResult, EvaluateResult, RunResult
from oarlock.storage.location import Location
from oarlock_flows.engine import job_name

FINISH_SECONDS = 10.0
_PERCENT = {"preprocess": (0, 5), "train": (5, 95), "search": (5, 95), "evaluate": (95, 100)}
"""The part of the bar that each task of a whole job fills."""


class Progress:
    """The progress artifact. A thread sends its updates, so that no work waits for the server."""

    def __init__(self) -> None:
        self._key = _key("progress")
        self._is_whole_job = runtime.flow_run.flow_name in ("oarlock", "oarlock-tune")
        self._percent, self._text = 0.0, "Starting"
        self._is_finished = False
        self._changed = threading.Event()
        self._changed.set()
        self._thread = threading.Thread(target=copy_context().run, args=[self._send], daemon=True)
        self._thread.start()

    def follow(self, phases: list[log.Phase]) -> None:
        """Show the outermost of the phases that are under way."""
        phase = next(iter(phases), None)
        if phase is None or self._is_finished:
            return
        if not self._is_whole_job:
            self._percent = 100 * phase.share
        elif (stage := runtime.task_run.task_name) in _PERCENT:
            start, end = _PERCENT[stage]
            self._percent = start + (end - start) * phase.share
        self._text = phase.line()
        self._changed.set()

    def finish(self, has_result: bool) -> None:
        """Show that the work is done or has stopped, and wait a while for that to be sent."""
        self._percent, self._text = (100.0, "Done") if has_result else (self._percent, "Stopped")
        self._is_finished = True
        self._changed.set()
        self._thread.join(FINISH_SECONDS)

    def _send(self) -> None:
        artifact: Any = None
        is_last = False
        while not is_last:
            self._changed.wait()
            self._changed.clear()
            is_last = self._is_finished
            percent, text = round(self._percent, 1), log.markdown(self._text)
            with suppress(Exception):  # The next update makes up for one that is lost.
                if isinstance(artifact, UUID):
                    update_progress_artifact(artifact, percent, description=text)
                else:
                    artifact = create_progress_artifact(percent, self._key, description=text)


def publish(result: Any, report: str | None) -> None:
    """Publish what a job or an evaluation has found. A server that refuses fails no run."""
    try:
        if isinstance(result, RunResult) and result.scores:
            _publish_scores(result.scores, result.scores["intervals"])
            _publish_gate(result.gate)
            _publish_report(FolderLayout(Location.of(result.output)).report)
        elif isinstance(result, EvaluateResult):
            _publish_scores(result.scores, result.intervals)
            if report:
                _publish_report(Location.of(report))
        elif isinstance(result, DriftResult) and report:
            _publish_report(Location.of(report), "drift-report")
    except Exception as error:
        log.warning(f"Prefect has not taken this run's artifacts ({describe(error)}).")


def _publish_scores(scores: dict[str, Any], intervals: dict[str, Any]) -> None:
    # Not a table artifact, whose cells one Prefect UI reads as Markdown and the other as text.
    create_markdown_artifact(markdown_table(scores, intervals), _key("scores"), "Scores")


def _publish_gate(verdict: dict[str, Any] | None) -> None:
    if not verdict:
        return
    lines = [
        f"- {'✓' if check['passed'] else '✗'} {log.markdown(check['text'])}"
        for check in verdict["checks"]
    ]
    title = "Passed the gate" if verdict["passed"] else "Did not pass the gate"
    create_markdown_artifact("\n".join(lines), _key("gate"), title)


def _publish_report(page: Location, topic: str = "report") -> None:
    """Browsers follow no link from a server's page to a file, so the link's text is the path."""
    link = Path(page.url).as_uri() if page.is_local else quote(str(page), safe=":/")
    about = "The report. A later run with the same output replaces it."
    create_link_artifact(link, log.markdown(str(page)), _key(topic), about)


def _key(topic: str) -> str:
    """Prefect keeps the history of each key, which may hold only lowercase words and dashes."""
    return "-".join(["oarlock", *re.findall(r"[a-z0-9]+", job_name().lower()), topic])
