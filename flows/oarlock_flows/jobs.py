"""`oarlock run` and `oarlock serve`: a job as a flow run, and as a deployment."""

import os
import shlex
from contextlib import suppress
from dataclasses import replace
from typing import Any

from oarlock import log, spec
from oarlock.errors import InputError
from oarlock.formats.sources import find_sources
from oarlock.results import RunResult
from oarlock.run.job import read_job
from oarlock_flows.server import PrefectServer, without_collections


def run_job(job: spec.Job) -> RunResult:
    for inputs in job.data.inputs().values():
        find_sources(inputs)
    _quieten_prefect()
    with PrefectServer() as server:
        with log.phase("Checking the job"):
            with without_collections():
                from oarlock.run.stages import Run

            run = Run(job)
        with run.opened():
            server.configure()

            with without_collections():
                from prefect.logging.handlers import APILogHandler

                from oarlock_flows.flows import opened_run, pipeline

            server.wait()
            opened_run.set(run)
            # Prefect reads a run's name as a template.
            name = job.name and job.name.replace("{", "{{").replace("}", "}}")
            try:
                named = pipeline.with_options(flow_run_name=name)
                return RunResult(**named(**_parameters(pipeline, job.table())))
            finally:
                with suppress(Exception):
                    APILogHandler().flush()


def serve_job(options: spec.Serve) -> None:
    job = read_job(options.job)
    job = replace(job, debug=job.debug or options.debug)
    if job.gpu_id is not None:
        raise InputError("A served job takes gpus, not gpu_id. CUDA_VISIBLE_DEVICES chooses them.")
    _quieten_prefect()
    with PrefectServer(standing=True) as server:
        with log.phase("Checking the job"):
            from oarlock.run.stages import Run

            Run(job)
        server.configure()

        from prefect import serve

        from oarlock_flows import flows, stages

        try:
            deployments = [_deployment(flows.pipeline, job, {}, options.cron)]
        except ValueError:
            raise InputError(
                f"{options.cron!r} is not a cron expression. '0 3 * * *' is 03:00 UTC daily."
            ) from None
        for name, own in _stage_parameters(job).items():
            deployments.append(_deployment(getattr(stages, name), job, own))
        server.wait()
        prefix = f"PREFECT_API_URL={server.url} " if server.url else ""
        if server.url:
            log.info(f"Prefect's UI is at {server.url.removesuffix('/api')}")
        log.info(
            f"Serving until Ctrl-C. Start a run with:\n"
            f"  {prefix}prefect deployment run {shlex.quote(f'oarlock/{job.name}')} --watch"
        )
        serve(*deployments, print_starting_message=False)


def _quieten_prefect() -> None:
    """Progress is on stderr already, and Prefect's log would repeat it there."""
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")


def _parameters(flow: Any, table: dict[str, Any]) -> dict[str, Any]:
    taken = flow.parameters.properties
    return {name: value for name, value in table.items() if name in taken and value is not None}


def _deployment(flow: Any, job: spec.Job, own: dict[str, Any], cron: str | None = None) -> Any:
    from prefect.types.entrypoint import EntrypointType

    return flow.to_deployment(
        job.name,
        cron=cron,
        parameters=_parameters(flow, {**job.table(), **own}),
        concurrency_limit=1,
        entrypoint_type=EntrypointType.MODULE_PATH,
    )


def _stage_parameters(job: spec.Job) -> dict[str, dict[str, Any]]:
    """Where each stage's deployment differs from the job. It writes beside the job's outputs."""
    inputs, alone = job.data.inputs(), f"{job.output}/stages"
    model = f"{job.output}/model-{'current' if job.gate else 'best'}"
    return {
        "preprocess": {
            "inputs": inputs["train"],
            "output": f"{alone}/corpus",
            "reading": job.data.part(spec.Annotations).table(),
        },
        "train": {
            "config": job.config or f"{job.output}/config.cfg",
            "output": f"{alone}/trained",
            **{role: f"{job.output}/corpus/{role}" for role in ("train", "dev")},
        },
        "evaluate": {
            "model": model,
            "data": inputs.get("test") or inputs.get("dev") or [f"{job.output}/corpus/dev"],
            "output": f"{alone}/metrics.json",
            "report": f"{alone}/report.html",
        },
        "annotate": {"model": model, "output": f"{alone}/annotated"},
    }
