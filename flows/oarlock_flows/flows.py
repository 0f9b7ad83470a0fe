"""The Prefect flow `oarlock`, with a subflow for each stage.

Stages are subflows because their states reach the server before they return. A task's are sent
in the background, and a server that stops with the run would lose them.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from prefect import flow
from prefect.runtime import deployment

from oarlock.api import CHECKPOINT_SECONDS, KEPT_TRAININGS, STALL_SECONDS
from oarlock.errors import GateFailed
from oarlock.storage.location import Location
from oarlock_flows.clusters import with_retries
from oarlock_flows.job import RETRIES, make_job
from oarlock_flows.reporting import Bar, publish_scores, publish_verdict, reported
from oarlock_flows.sections import Cluster, Data, Gate
from oarlock_flows.session import Session

_session: ContextVar[Session | None] = ContextVar("session", default=None)


@contextmanager
def using(session: Session) -> Iterator[None]:
    """Have the flow work in a session that is open already."""
    token = _session.set(session)
    try:
        yield
    finally:
        _session.reset(token)


def _stage(work: Callable[[Session], dict[str, Any]]) -> dict[str, Any]:
    session = _session.get()
    assert session
    return reported(lambda: work(session))


@flow(name="oarlock-preprocess", flow_run_name="preprocess", persist_result=False)
def preprocess() -> dict[str, Any]:
    """Annotation files to Parquet corpora."""
    return _stage(Session.preprocess)


@flow(name="oarlock-train", flow_run_name="train", persist_result=False)
def train() -> dict[str, Any]:
    """Data-parallel training, from the last checkpoint if there is one."""
    return _stage(Session.train)


@flow(name="oarlock-evaluate", flow_run_name="evaluate", persist_result=False)
def evaluate() -> dict[str, Any]:
    """The best model's scores on the test set, or else on the dev set; the gate; the report."""
    return _stage(Session.evaluate)


@flow(name="oarlock", persist_result=False)
def pipeline(
    output: str,
    data: Data,
    config: str | None = None,
    base: str | None = None,
    code: str | None = None,
    ranks: int | None = None,
    gpus: int | None = None,
    batch_scale: float = 1,
    overrides: dict[str, Any] | None = None,
    gate: Gate | None = None,
    cluster: Cluster | None = None,
    max_time: float | None = None,
    checkpoint_every: float = CHECKPOINT_SECONDS,
    stall_timeout: float = STALL_SECONDS,
    keep: int = KEPT_TRAININGS,
    retries: int = RETRIES,
    restart: bool = False,
) -> dict[str, Any]:
    """Preprocess, train and evaluate a spaCy pipeline.

    Args:
        output: The folder for corpora, models and metrics.
        data: The annotated data, and how to read it.
        config: A spaCy config. If unset, one is made for the annotations found.
        base: A model to fine-tune, in place of a config.
        code: A Python file that registers custom functions.
        ranks: How many shares each batch is split into.
        gpus: How many GPUs train and predict. If unset, CPUs do.
        batch_scale: Multiplies the config's batch size, which changes the recipe.
        overrides: spaCy's dotted overrides, such as {"training.max_steps": 2000}.
        gate: What a model must reach to become model-current.
        cluster: Where the work runs.
        max_time: Seconds after which training saves and stops.
        checkpoint_every: Seconds between checkpoints, besides those at each evaluation.
        stall_timeout: Seconds after which a rank that does not move is replaced.
        keep: How many trainings stay in the output folder.
        retries: How often to try again after losing the cluster or the storage.
        restart: Train afresh, even if this training can be resumed or reused.
    """
    given = {name: value for name, value in locals().items() if value is not None}
    del given["restart"]

    def work() -> dict[str, Any]:
        if session := _session.get():
            return _run(session)
        name = None if deployment.name == "default" else deployment.name
        session = Session(make_job({**given, "name": name}, "The flow's parameters"), restart)
        with session.opened(), using(session):
            return _run(session)

    return reported(work)


def _run(session: Session) -> dict[str, Any]:
    job = session.job
    name = job.name or Location.of(job.output).name
    with Bar(name) as bar:
        summary = with_retries(lambda again: _attempt(session, bar, again), job.retries)
    if scores := summary.get("scores"):
        publish_scores(name, scores, scores["intervals"])
    if verdict := summary.get("gate"):
        publish_verdict(name, verdict)
        if not verdict["passed"]:
            first = next(check["text"] for check in verdict["checks"] if not check["passed"])
            raise GateFailed(f"The model was not promoted. {first}", summary)
    return summary


def _attempt(session: Session, bar: Bar, again: bool) -> dict[str, Any]:
    if again:
        session.connect(again=True)
    bar.part = 0, 5
    summary = {"output": str(Location.of(session.job.output)), "data": preprocess()}
    bar.part = 5, 95
    summary.update(train())
    bar.part = 95, 100
    return summary if session.options.dry_run else {**summary, **evaluate()}
