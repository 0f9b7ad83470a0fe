"""The Prefect flow `oarlock`, with a subflow for each stage.

Stages are subflows because their states reach the server before they return. A task's are sent
in the background, and a server that stops with the run would lose them.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from prefect import flow, get_run_logger
from prefect.states import Failed

from oarlock import progress
from oarlock.errors import OarlockError
from oarlock.train import CHECKPOINT_SECONDS, STALL_SECONDS
from oarlock_flows.job import Cluster, Data, make_job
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


def _failed(error: OarlockError) -> Any:
    """A state and not an exception, for which Prefect would log a traceback."""
    return Failed(message=str(error), data=error)


def _stage(work: Callable[[Session], dict[str, Any]]) -> dict[str, Any]:
    session, logger = _session.get(), get_run_logger()
    assert session
    try:
        with progress.listening(lambda line: logger.info("%s", line)):
            return work(session)
    except OarlockError as error:
        return _failed(error)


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
    """The best model's scores on the test set, or else on the dev set."""
    return _stage(Session.evaluate)


@flow(name="oarlock", persist_result=False)
def pipeline(
    output: str,
    data: Data,
    config: str | None = None,
    base: str | None = None,
    code: str | None = None,
    ranks: int | None = None,
    overrides: dict[str, Any] | None = None,
    cluster: Cluster | None = None,
    max_time: float | None = None,
    checkpoint_every: float = CHECKPOINT_SECONDS,
    stall_timeout: float = STALL_SECONDS,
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
        overrides: spaCy's dotted overrides, such as {"training.max_steps": 2000}.
        cluster: Where the work runs.
        max_time: Seconds after which training saves and stops.
        checkpoint_every: Seconds between checkpoints, besides those at each evaluation.
        stall_timeout: Seconds after which a rank that does not move is replaced.
        restart: Train afresh, even if this training can be resumed or reused.
    """
    given = {name: value for name, value in locals().items() if value is not None}
    del given["restart"]
    try:
        if session := _session.get():
            return _stages(session)
        session = Session(make_job(given, "The flow's parameters"), restart)
        with session.opened(), using(session):
            return _stages(session)
    except OarlockError as error:
        return _failed(error)


def _stages(session: Session) -> dict[str, Any]:
    summary = {"output": session.job.output, "data": preprocess(), **train()}
    return summary if session.options.dry_run else {**summary, "scores": evaluate()}
