"""`oarlock run` and `oarlock serve`: a job as a flow run, and as a deployment."""

import os
import shlex
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from oarlock import progress
from oarlock.errors import InputError
from oarlock.formats.sources import find_sources
from oarlock_flows.job import Job
from oarlock_flows.loading import without_collections
from oarlock_flows.sections import Annotations
from oarlock_flows.server import PrefectServer

if TYPE_CHECKING:
    from distributed import Client


def _parameters(job: Job) -> dict[str, Any]:
    return job.model_dump(exclude={"name", "gpu_id"}, exclude_none=True)


def _stage_parameters(job: Job) -> dict[str, dict[str, Any]]:
    """Defaults for each stage's own deployment. They write beside the pipeline, never over it."""
    whole, inputs = _parameters(job), job.data.inputs()
    common: dict[str, Any] = {
        name: whole[name] for name in ("code", "cluster", "retries") if name in whole
    }
    alone = f"{job.output}/stages"
    model = {"model": f"{job.output}/model-{'current' if job.gate else 'best'}", "gpus": job.gpus}
    recipe = (
        "ranks",
        "gpus",
        "batch_scale",
        "overrides",
        "checkpoint_every",
        "stall_timeout",
        "keep",
    )
    found: dict[str, dict[str, Any]] = {
        "preprocess": {
            "inputs": inputs["train"],
            "output": f"{alone}/corpus",
            "config": job.config,
            "reading": job.data.model_dump(
                include=set(Annotations.model_fields), exclude_none=True
            ),
        },
        "train": {
            "config": job.config or f"{job.output}/config.cfg",
            "output": f"{alone}/trained",
            **{role: f"{job.output}/corpus/{role}" for role in ("train", "dev")},
            **{name: whole.get(name) for name in recipe},
        },
        "evaluate": {
            **model,
            "data": inputs.get("test") or inputs.get("dev") or [f"{job.output}/corpus/dev"],
            "output": f"{alone}/metrics.json",
            "report": f"{alone}/report.html",
        },
        "annotate": {**model, "output": f"{alone}/annotated"},
    }
    return {
        stage: {**common, **{name: value for name, value in own.items() if value is not None}}
        for stage, own in found.items()
    }


def _quieten_prefect() -> None:
    """Progress is on stderr already, and Prefect's log would repeat it there."""
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")


def run_job(job: Job, restart: bool, dry_run: bool, client: "Client | None") -> dict[str, Any]:
    for inputs in job.data.inputs().values():
        find_sources(inputs)
    _quieten_prefect()
    with PrefectServer() as server:
        with progress.phase("Checking the job"):
            with without_collections():
                from oarlock_flows.session import Session

            session = Session(job, restart, dry_run)
        with session.opened(client):
            server.configure()

            with without_collections():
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
    if job.gpu_id is not None:
        raise InputError("A served job takes gpus, not gpu_id. CUDA_VISIBLE_DEVICES chooses them.")
    _quieten_prefect()
    with PrefectServer(standing=True) as server:
        with progress.phase("Checking the job"):
            from oarlock_flows.session import Session

            Session(job)
        server.configure()

        from prefect import serve
        from prefect.types.entrypoint import EntrypointType

        from oarlock_flows import stages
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
        others = [
            getattr(stages, stage).to_deployment(
                job.name,
                parameters=parameters,
                concurrency_limit=1,
                entrypoint_type=EntrypointType.MODULE_PATH,
            )
            for stage, parameters in _stage_parameters(job).items()
        ]
        server.wait()
        prefix = f"PREFECT_API_URL={server.url} " if server.url else ""
        if server.url:
            progress.say(f"Prefect's UI is at {server.url.removesuffix('/api')}")
        target = shlex.quote(f"oarlock/{job.name}")
        progress.say(
            f"Serving until Ctrl-C. Start a run with:\n"
            f"  {prefix}prefect deployment run {target} --watch"
        )
        serve(deployment, *others, print_starting_message=False)  # type: ignore[arg-type]
