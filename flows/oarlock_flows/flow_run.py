"""What a flow run shows in Prefect: its state, its log, its subflows and its artifacts."""

import logging
import re
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from datetime import UTC, datetime
from typing import Any, TypeVar

from oarlock import log
from oarlock.errors import GateFailed, Interrupted, describe, machine_fault
from oarlock.registry import outcome
from oarlock.registry.history import headlines
from oarlock.results import RunResult
from oarlock.run.stages import Run, Stage
from oarlock.threads import every
from oarlock_flows.outbox import LOGS, Outbox, connected

T = TypeVar("T")

UPDATE_SECONDS = 5.0
ID_SECONDS = 5.0
"""How long a model's meta.json waits for the id of its flow run, if the server is out."""
MOST_ROWS = 300
MOST_CHARACTERS = 100_000
_EVENTS = {outcome.PROMOTED: "promoted", outcome.REJECTED: "rejected", outcome.TRAINED: "trained"}
_PERCENT = {"preprocess": (0, 5), "train": (5, 95), "evaluate": (95, 100)}


class FlowRun:
    """All that it shows goes through an outbox. Prefect's engine would wait for each answer."""

    def __init__(self, outbox: Outbox, id: str) -> None:
        self._outbox = outbox
        self._id = id
        self._parent: FlowRun | None = None
        self.ending: dict[str, str] = {}
        """The name and the message of its last state, if it has an outcome to tell."""

    @classmethod
    def begin(cls, outbox: Outbox, flow: str, **fields: Any) -> "FlowRun":
        fields.update(flow_id=outbox.add("/flows/", {"name": flow}), idempotency_key=_unique())
        return cls(outbox, outbox.add("/flow_runs/", {**fields, "state": {"type": "PENDING"}}))

    def set_state(self, kind: str, **fields: str) -> None:
        state = {"type": kind, **fields}
        self._outbox.add(f"/flow_runs/{self._id}/set_state", {"state": state, "force": True})

    def end(self, error: BaseException | None) -> None:
        is_stopped = isinstance(error, Interrupted) or not isinstance(error, Exception | None)
        if is_stopped and self._parent and self._parent.is_cancelled():
            self.set_state("CANCELLED", message="The run was cancelled. The next one resumes it.")
        elif error is None:
            self.set_state("COMPLETED", **self.ending)
        elif isinstance(error, Exception):
            message = log.printable(describe(machine_fault(error) or error))
            self.set_state("FAILED", **{"message": message, **self.ending})
        else:
            self.set_state("CRASHED", message="The run was interrupted.")

    def is_cancelled(self) -> bool:
        if self._outbox.is_for_own_server:  # Nobody else can reach that.
            return False
        with suppress(Exception), connected() as client:
            path: Any = f"/flow_runs/{self._outbox.id_of(self._id, 0) or self._id}"
            return client.request("GET", path).json()["state_type"].startswith("CANCELL")
        return False

    def call(self, work: Callable[[], T]) -> T:
        """Do the work as this run."""
        self.set_state("RUNNING")
        try:
            with self.logging():
                result = work()
        except BaseException as error:
            self.end(error)
            raise
        self.end(None)
        return result

    @contextmanager
    def logging(self) -> Iterator[None]:
        reporter = log.reporter()

        def send(record: logging.LogRecord) -> None:
            if record.levelno > logging.DEBUG or reporter.debug:
                entry = {
                    "name": "prefect.flow_runs",
                    "level": max(record.levelno, logging.INFO),
                    "message": log.line_of(record)[:MOST_CHARACTERS]
                    .encode(errors="replace")
                    .decode(),
                    "timestamp": datetime.fromtimestamp(record.created, UTC).isoformat(),
                }
                self._outbox.add(LOGS, {**entry, "flow_run_id": self._id})

        handler = logging.Handler()
        handler.emit = send  # type: ignore[method-assign]
        with reporter.handled_by(handler):
            try:
                yield
            except Exception as error:
                send(log.record_of(logging.DEBUG, log.traceback_of(error)))
                raise

    def subflow(self, name: str) -> "FlowRun":
        flow = f"oarlock-{name}"
        task = {"name": flow, "task_key": flow, "dynamic_key": _unique(), "flow_run_id": self._id}
        parent = self._outbox.add("/task_runs/", {**task, "state": {"type": "PENDING"}})
        child = self.begin(self._outbox, flow, name=name, parent_task_run_id=parent)
        child._parent = self
        return child

    def execute(self, run: Run) -> dict[str, Any]:
        """A job, with a subflow for each stage."""
        name, run.flow_run = run.name, lambda: self._outbox.id_of(self._id, ID_SECONDS)

        def as_subflow(stage: Stage) -> Stage:
            def subflow() -> dict[str, Any]:
                part[:] = _PERCENT[stage.__name__]
                return self.subflow(stage.__name__).call(stage)

            return subflow

        failure = None
        with self.progress_bar(name) as part:
            try:
                result = run.execute(as_subflow)
            except GateFailed as error:
                failure, result = error, error.result
        if result.scores:
            self.publish(name, result.scores, result.scores["intervals"], result.gate)
            self.ending = {"name": result.outcome, "message": log.printable(result.message)}
            self._emit(name, result)
        if failure:
            raise failure
        return asdict(result)

    def _emit(self, name: str, result: RunResult) -> None:
        if not (kind := _EVENTS.get(result.outcome)):
            return
        run = {
            "prefect.resource.id": f"prefect.flow-run.{self._id}",
            "prefect.resource.role": "flow-run",
        }
        facts = {"message": result.message, "version": result.version, "output": result.output}
        event = {
            "id": str(uuid.uuid4()),
            "occurred": datetime.now(UTC).isoformat(),
            "event": f"oarlock.model.{kind}",
            "resource": {
                "prefect.resource.id": f"oarlock.model.{name}",
                "prefect.resource.name": name,
            },
            "related": [run],
            "payload": {**facts, "scores": headlines(result.scores or {})},
        }
        self._outbox.add("/events", [event])

    @contextmanager
    def progress_bar(self, name: str) -> Iterator[list[float]]:
        """An artifact that follows the current phase, between two percentages that may move."""
        part, reached = [0.0, 100.0], 0.0
        bar = self._artifact(name, "progress", "progress", 0.0, None)

        def update(percent: float, text: str) -> None:
            nonlocal reached
            reached = max(reached, percent)
            shown = {"data": round(reached, 1), "description": log.markdown(text)}
            self._outbox.add(f"/artifacts/{bar}", shown, "PATCH")

        def follow() -> None:
            for phase in log.reporter().phases[:1] if self._outbox.is_empty else ():
                share = min(phase.done / phase.total, 1) if phase.total else 0
                update(part[0] + (part[1] - part[0]) * share, phase.line())

        ending = 0.0, "Stopped"
        try:
            with every(UPDATE_SECONDS, follow):
                yield part
            ending = 100.0, "Done"
        finally:
            update(*ending)

    def publish(
        self, name: str, scores: dict[str, Any], intervals: dict[str, Any], verdict: Any = None
    ) -> None:
        overall, labels = [], []
        for key, interval in intervals.items():
            if isinstance(interval, dict):
                labels += [
                    (f"{key}: {label}", scores[key][label]["f"], one)
                    for label, one in interval.items()
                ]
            elif key == "token_f" or not key.startswith("token_"):
                overall.append((key, scores[key], interval))
        rows = [
            f"| {log.markdown(key)} | {value:.4f} | {low:.4f} to {high:.4f} |"
            for key, value, (low, high) in [*overall, *labels][:MOST_ROWS]
        ]
        # Not a table artifact, whose cells one Prefect UI reads as Markdown and the other as text.
        table = "\n".join(["| Score | Value | 95% interval |", "|---|---|---|", *rows])
        self._artifact(name, "scores", "markdown", table, "Scores")
        if verdict:
            title = "Passed the gate" if verdict["passed"] else "Did not pass the gate"
            lines = [
                f"- {'✓' if c['passed'] else '✗'} {log.markdown(c['text'])}"
                for c in verdict["checks"]
            ]
            self._artifact(name, "gate", "markdown", "\n".join(lines), title)

    def _artifact(self, name: str, topic: str, kind: str, data: Any, title: str | None) -> str:
        """Prefect keeps the history of each key."""
        key = "-".join(["oarlock", *re.findall(r"[a-z0-9]+", name.lower()), topic])
        fields = {"key": key, "type": kind, "data": data, "description": title}
        return self._outbox.add("/artifacts/", {**fields, "flow_run_id": self._id})


def _unique() -> str:
    """A request that is sent twice, because its answer was lost, then creates one thing."""
    return uuid.uuid4().hex
