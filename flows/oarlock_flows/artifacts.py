"""What a flow run shows in Prefect: its log, its state and its artifacts."""

import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from prefect import artifacts, get_run_logger
from prefect.states import Failed

from oarlock import log
from oarlock.errors import OarlockError, describe
from oarlock.threads import every

UPDATE_SECONDS = 5.0
MOST_ROWS = 300


def reported(work: Callable[[], dict[str, Any]]) -> Any:
    """Log the work's progress. Its failure is a state: for an exception there is a traceback."""
    logger, reporter = get_run_logger(), log.reporter()

    class ToPrefect(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if record.levelno > logging.DEBUG or reporter.debug:
                logger.log(max(record.levelno, logging.INFO), "%s", log.line_of(record))

    with reporter.handled_by(ToPrefect()):
        try:
            return work()
        except OarlockError as error:
            if reporter.debug:
                logger.error("%s", log.traceback_of(error))
            return Failed(message=str(error), data=error)


def plain(text: str) -> str:
    """Text that Markdown shows as it is."""
    return re.sub(r"[\\`*_\[\]<>|~&#!@]|:(?=/)|(?<=www)\.", r"\\\g<0>", " ".join(text.split()))


def _key(name: str, kind: str) -> str:
    """Prefect keeps the history of each key."""
    return "-".join(["oarlock", *re.findall(r"[a-z0-9]+", name.lower()), kind])


@contextmanager
def _optional() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log.warning(f"an artifact did not reach Prefect ({describe(error)}).")


@contextmanager
def progress_bar(name: str) -> Iterator[list[float]]:
    """A progress artifact that follows the current phase, between two percentages that may move."""
    part, bar, reached = [0.0, 100.0], None, 0.0
    with _optional():
        bar = artifacts.create_progress_artifact(0.0, _key(name, "progress"))

    def update(percent: float, text: str) -> None:
        nonlocal reached
        reached = max(reached, percent)
        with suppress(Exception):
            artifacts.update_progress_artifact(bar, round(reached, 1), plain(text))  # type: ignore[arg-type]

    def follow() -> None:
        for phase in log.reporter().phases[:1]:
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
    name: str, scores: dict[str, Any], intervals: dict[str, Any], verdict: Any = None
) -> None:
    overall, labels = [], []
    for key, interval in intervals.items():
        if isinstance(interval, dict):
            labels += [
                (f"{key}: {label}", scores[key][label]["f"], one) for label, one in interval.items()
            ]
        elif not key.startswith("token_"):
            overall.append((key, scores[key], interval))
    rows = [
        f"| {plain(key)} | {value:.4f} | {low:.4f} to {high:.4f} |"
        for key, value, (low, high) in [*overall, *labels][:MOST_ROWS]
    ]
    # Not a table artifact, whose cells one Prefect UI reads as Markdown and the other as text.
    table = "\n".join(["| Score | Value | 95% interval |", "|---|---|---|", *rows])
    with _optional():
        artifacts.create_markdown_artifact(table, _key(name, "scores"), "Scores")
    if not verdict:
        return
    title = "Passed the gate" if verdict["passed"] else "Did not pass the gate"
    lines = [
        f"- {'✓' if check['passed'] else '✗'} {plain(check['text'])}" for check in verdict["checks"]
    ]
    with _optional():
        artifacts.create_markdown_artifact("\n".join(lines), _key(name, "gate"), title)
