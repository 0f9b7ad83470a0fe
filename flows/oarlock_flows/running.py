"""`oarlock run` and `oarlock serve`: a job as a flow run, and as a deployment."""

import os
import shlex
from contextlib import suppress
from typing import Any

from oarlock import progress
from oarlock.errors import InputError
from oarlock.formats.sources import find_sources
from oarlock_flows.job import Job
from oarlock_flows.server import PrefectServer


def _parameters(job: Job) -> dict[str, Any]:
    return job.model_dump(exclude={"name"}, exclude_none=True)


def _quieten_prefect() -> None:
    """Progress is on stderr already, and Prefect's log would repeat it there."""
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")


def run_job(job: Job, restart: bool, dry_run: bool) -> dict[str, Any]:
    for inputs in job.data.inputs().values():
        find_sources(inputs)
    _quieten_prefect()
    with PrefectServer() as server:
        with progress.phase("Checking the job"):
            from oarlock_flows.session import Session

            session = Session(job, restart, dry_run)
        with session.opened():
            server.configure()

            from prefect.logging.handlers import APILogHandler

            from oarlock_flows import flows

            server.wait()
            named = (
                flows.pipeline.with_options(flow_run_name=_literal(job.name))
                if job.name
                else flows.pipeline
            )
            try:
                with flows.using(session):
                    return named(**_parameters(job), restart=restart)
            finally:
                with suppress(Exception):
                    APILogHandler().flush()


def _literal(name: str) -> str:
    """Prefect reads a run's name as a template."""
    return name.replace("{", "{{").replace("}", "}}")


def serve_job(job: Job, cron: str | None) -> None:
    _quieten_prefect()
    with PrefectServer(standing=True) as server:
        with progress.phase("Checking the job"):
            from oarlock_flows.session import Session

            Session(job)
        server.configure()

        from prefect import serve
        from prefect.types.entrypoint import EntrypointType

        from oarlock_flows.flows import pipeline

        assert job.name
        try:
            deployment = pipeline.to_deployment(
                job.name,
                cron=cron,
                parameters=_parameters(job),
                concurrency_limit=1,
                entrypoint_type=EntrypointType.MODULE_PATH,
            )
        except ValueError:
            raise InputError(
                f"{cron!r} is not a cron expression. '0 3 * * *' is 03:00 UTC daily."
            ) from None
        server.wait()
        prefix = f"PREFECT_API_URL={server.url} " if server.url else ""
        if server.url:
            progress.say(f"Prefect's UI is at {server.url.removesuffix('/api')}")
        target = shlex.quote(f"oarlock/{job.name}")
        progress.say(
            f"Serving until Ctrl-C. Start a run with:\n"
            f"  {prefix}prefect deployment run {target} --watch"
        )
        serve(deployment, print_starting_message=False)  # type: ignore[arg-type]
