"""`oarlock run` and `oarlock serve`: a job as a flow run, and as a deployment."""

import os
import shlex
from dataclasses import replace
from typing import Any

from oarlock import log, spec
from oarlock.api import run_of
from oarlock.errors import InputError, describe
from oarlock.formats.sources import find_sources
from oarlock.results import RunResult, TuneResult
from oarlock.run.job import read_job
from oarlock.runtime.child import without_collections
from oarlock.spec import NOT_PARAMETERS
from oarlock.storage.location import Location
from oarlock.threads import every
from oarlock_flows.server import PrefectServer, bypass_proxies

PATIENCE_SECONDS = 20.0
"""How long a finished run waits for a server that is out."""
WATCH_SECONDS = 5.0


def run_job(job: spec.Job) -> RunResult:
    log.info(f"Running {job.name or 'the job'}, with its output in {Location.of(job.output)}")
    for inputs in job.data.inputs().values():
        find_sources(inputs)
    with PrefectServer() as server:
        with log.phase("Checking the job"):
            with without_collections():
                import oarlock.tune.stage  # noqa: F401
                from oarlock_flows.flow_run import FlowRun
                from oarlock_flows.outbox import Outbox

            run = run_of(job)
        with run.opened():
            if os.environ.get("PREFECT_API_URL"):
                _check_answers()
            given = {
                name: value for name, value in job.table().items() if name not in NOT_PARAMETERS
            }
            named = {"name": job.name} if job.name else {}
            with Outbox(PATIENCE_SECONDS, server) as outbox:
                flow, result = (
                    ("oarlock-tune", TuneResult)
                    if isinstance(job, spec.Tune)
                    else ("oarlock", RunResult)
                )
                current = FlowRun.begin(outbox, flow, parameters=given, **named)
                return result(**current.call(lambda: current.execute(run)))


def serve_job(options: spec.Serve) -> None:
    job = read_job(options.job)
    job = replace(job, debug=job.debug or options.debug)
    if job.gpu_id is not None:
        raise InputError("A served job takes gpus, not gpu_id. CUDA_VISIBLE_DEVICES chooses them.")
    # Progress is on stderr already, and Prefect's log would repeat it there.
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    bypass_proxies()
    with PrefectServer(standing=True) as server:
        with log.phase("Checking the job"):
            from oarlock.run.stages import Run

            Run(job)
        with log.phase("Starting an embedded Prefect server"):
            server.configure()

        from prefect import serve

        from oarlock_flows import engine, flows, stages

        try:
            deployments = [_deployment(flows.pipeline, job, {}, options.cron)]
        except ValueError:
            raise InputError(
                f"{options.cron!r} is not a cron expression. '0 3 * * *' is 03:00 UTC daily."
            ) from None
        tuned = replace(read_job(options.job, spec.Tune), debug=job.debug)
        deployments.append(_deployment(flows.tune, tuned, {"output": f"{job.output}/stages/tuned"}))
        for name, own in _stage_parameters(job).items():
            deployments.append(_deployment(getattr(stages, name), job, own))
        server.wait() if server.url else _check_answers()
        prefix = f"PREFECT_API_URL={server.url} " if server.url else ""
        if server.url:
            log.info(f"Prefect's UI is at {server.url.removesuffix('/api')}")
            if server.password:
                prefix += 'PREFECT_API_AUTH_STRING="$PREFECT_SERVER_API_AUTH_STRING" '
            else:
                log.warning(
                    "the Prefect server has no password, so any user of this machine can run code "
                    "as you. Set PREFECT_SERVER_API_AUTH_STRING to NAME:PASSWORD."
                )
        log.info(
            f"Serving until Ctrl-C. Start a run with:\n"
            f"  {prefix}prefect deployment run {shlex.quote(f'oarlock/{job.name}')} --watch"
        )
        engine.keep_polling()
        with every(WATCH_SECONDS, _Watch()):
            serve(*deployments, print_starting_message=False)


def _fault() -> str | None:
    """Why the server cannot be used, if it cannot."""
    from oarlock_flows.outbox import connected

    with connected() as client:
        where = f"The Prefect server at {Location(str(client.api_url))}"
        try:
            client.request("POST", "/flows/count", json={})
        except Exception as error:
            if getattr(getattr(error, "response", None), "status_code", 0) == 401:
                return f"{where} wants a password. Set PREFECT_API_AUTH_STRING to it."
            return f"{where} does not answer ({describe(error).splitlines()[0]})."
    return None


def _check_answers() -> None:
    with log.phase("Connecting to Prefect"):
        if fault := _fault():
            raise InputError(f"{fault} Without PREFECT_API_URL, an embedded server is used.")


class _Watch:
    """Says when the server is out, and gives it what runs could not tell it in that time."""

    is_out = False

    def __call__(self) -> None:
        from oarlock_flows.outbox import Outbox, unsent

        if (fault := _fault()) and not self.is_out:
            log.warning(f"{fault} Runs that have begun go on, and others wait for it.")
        elif self.is_out and not fault:
            log.info("Prefect's server answers again.")
        self.is_out = bool(fault)
        if not fault and unsent(None):
            with Outbox(PATIENCE_SECONDS):
                pass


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
        "audit": {
            "data": inputs["train"],
            "test": inputs.get("test"),
            "output": f"{alone}/audit",
            "reading": job.data.part(spec.Annotations).table(),
        },
    }
