"""`report.html`: one page about one model, which needs no other file and no network."""

import base64
import hashlib
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib.resources import files
from typing import Any

from jinja2 import Environment, FunctionLoader, StrictUndefined

from oarlock import log
from oarlock.corpus.manifest import Corpus
from oarlock.evaluate.evaluation import Evaluation
from oarlock.evaluate.mistakes import shortened
from oarlock.model.config import without_secrets
from oarlock.registry.changes import Changes
from oarlock.registry.history import LearningCurve
from oarlock.report import charts, tables
from oarlock.report.distillation import DistillationSummary
from oarlock.report.search import SearchSummary
from oarlock.runtime.cluster import Timeline
from oarlock.storage import owned
from oarlock.storage.location import Location


@dataclass(frozen=True)
class Report:
    """Everything that the page about one model shows."""

    title: str
    evaluation: Evaluation
    corpora: dict[str, Corpus]
    scored_on: str
    learning_curve: LearningCurve | None
    timeline: Timeline
    gate: dict[str, Any] | None = None
    search: SearchSummary | None = None
    changes: Changes | None = None
    """How a run's data differs from the last training's."""
    distillation: DistillationSummary | None = None


def write_report(report: Report, output: Location) -> None:
    """Write the page about one model. Secrets are left out of the config that it shows."""
    evaluation, learning_curve = report.evaluation, report.learning_curve
    curves = []
    if learning_curve and len(learning_curve.evaluations) > 1:
        curves = charts.learning_curves(learning_curve, evaluation.weights)
    write_page(
        "model.html",
        output,
        title=report.title,
        report=report,
        evaluation=evaluation,
        name_of=tables.name_of,
        curves=curves,
        search_curves=charts.search_curves(report.search, learning_curve) if report.search else [],
        timeline=charts.timeline_chart(report.timeline),
        label_tables=tables.label_tables(evaluation),
        matrices=tables.matrices(evaluation.mistakes),
        mistakes=evaluation.mistakes.sample(),
        config=without_secrets(evaluation.about["config"]),
    )


def write_page(template: str, output: Location, **values: Any) -> None:
    """Write a page from the template of this name, which extends `base.html`."""
    environment = Environment(
        loader=FunctionLoader(_source),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        points=lambda value: f"{100 * value:.1f}",
        number=lambda value: f"{value:,}",
        short=lambda text, most=60: shortened(str(text), most),
        duration=log.duration,
    )
    script = _source("page.js")
    with log.phase("Writing the report"), owned.replacing(output) as stream:
        page = environment.get_template(template).render(
            style=_source("page.css"),
            script=script,
            script_digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
            date=datetime.now(UTC).strftime("%Y-%m-%d %H:%M UTC"),
            **values,
        )
        stream.write(page.encode(errors="replace"))
    log.info(f"Wrote {output}")


def _source(name: str) -> str:
    return files(__package__).joinpath(name).read_text("utf-8")
