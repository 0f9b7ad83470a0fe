"""`oarlock serve`: jobs and each of their stages as deployments, run by this process."""

import os
import shlex
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from oarlock import log, spec
from oarlock.errors import InputError
from oarlock.registry.layout import GATE_SET, FolderLayout
from oarlock.run.job import read_job
from oarlock.storage.location import Location
from oarlock.threads import every
from oarlock_flows.password import CLIENT_VARIABLE, SERVER_VARIABLE
from oarlock_flows.server import PrefectServer, check_answers, quieten, why_unusable

WATCH_SECONDS = 5.0


def serve_jobs(options: spec.Serve) -> None:
    """Check the jobs, create their deployments, and run them until the process is stopped."""
    jobs = _read(options)
    quieten()
    with PrefectServer(standing=True) as server:
        with log.phase("Checking the job"):
            from oarlock.run.opening import check_job

            for job in jobs.values():
                check_job(job)
        with log.phase("Starting Prefect"):
            server.configure()

            from prefect import serve

            from oarlock_flows import engine, unsent

            deployments = [
                one for file, job in jobs.items() for one in _deployments(job, file, options.cron)
            ]
            server.wait()
        if server.url is None:
            check_answers()
        unsent.send(is_embedded=server.url is not None)
        _announce(jobs.values(), server)
        engine.keep_polling()
        with every(WATCH_SECONDS, _Outages().check):
            serve(*deployments, print_starting_message=False)


def _read(options: spec.Serve) -> dict[str, spec.Job]:
    """Return each file's job. No two may have one name or one output."""
    jobs: dict[str, spec.Job] = {}
    for file in spec.as_list(options.job):
        job = read_job(file)
        if job.gpu_id is not None:
            raise InputError(
                f"{file}: a served job takes gpus, not gpu_id. CUDA_VISIBLE_DEVICES chooses them."
            )
        for other, earlier in jobs.items():
            for key in ("name", "output"):
                if getattr(job, key) == getattr(earlier, key):
                    raise InputError(
                        f"{other} and {file} have the same {key}, {getattr(job, key)}. Give each "
                        "its own."
                    )
        jobs[file] = replace(job, debug=job.debug or options.debug)
    return jobs


def _announce(jobs: Iterable[spec.Job], server: PrefectServer) -> None:
    """Say how to reach the server. The lines name where its password is, and never hold it."""
    names = (shlex.quote(f"oarlock/{job.name}") for job in jobs)
    commands = [f"prefect deployment run {name} --watch" for name in names]
    if server.url:
        exports = [f"export PREFECT_API_URL={server.url}"]
        if server.password_file:
            reading = f"cat {shlex.quote(str(server.password_file))}"
            exports.append(f'export {CLIENT_VARIABLE}="$({reading})"')
            where = f"Log in with the text of {server.password_file}"
        else:
            if os.environ.get(SERVER_VARIABLE):
                exports.append(f'export {CLIENT_VARIABLE}="${SERVER_VARIABLE}"')
            where = f"Log in with your {SERVER_VARIABLE}, which clients need in {CLIENT_VARIABLE}."
        log.info(f"Prefect's UI is at {server.url.removesuffix('/api')}\n{where}")
        commands = [*exports, *commands]
    log.info("\n  ".join(["Serving until Ctrl-C. Start a run with:", *commands]))


class _Outages:
    """Says when the server goes out, and when it is back."""

    def __init__(self) -> None:
        self._is_out = False

    def check(self) -> None:
        """Ask the server once."""
        fault = why_unusable()
        if fault and not self._is_out:
            log.warning(f"{fault} Runs that have begun go on, and others wait for it.")
        elif self._is_out and not fault:
            log.info("Prefect's server answers again.")
        self._is_out = bool(fault)


def _deployments(job: spec.Job, file: str, cron: str | None) -> list[Any]:
    from oarlock_flows import flows, stages

    layout = FolderLayout(Location.of(job.output))
    try:
        deployments = [_deployment(flows.pipeline, job, {}, cron)]
    except ValueError:
        raise InputError(
            f"{cron!r} is not a cron expression. '0 3 * * *' is 03:00 UTC daily."
        ) from None
    tuned = replace(read_job(file, spec.Tune), debug=job.debug)
    apart: dict[str, Any] = {"output": layout.stage_output("tuned").url}
    if job.mlflow:  # Its promotions must not move the alias of the job's own model.
        apart["mlflow"] = {"uri": job.mlflow.uri, "name": f"{job.mlflow.name or job.name}-tuned"}
    deployments.append(_deployment(flows.tune, tuned, apart))
    for name, own in _stage_parameters(job, layout).items():
        deployments.append(_deployment(getattr(stages, name), job, own))
    return deployments


def _deployment(flow: Any, job: spec.Job, own: dict[str, Any], cron: str | None = None) -> Any:
    from prefect.types.entrypoint import EntrypointType

    from oarlock_flows.path_lists import shortened

    parameters = {
        name: value
        for name, value in {**job.table(), **own}.items()
        if name in flow.parameters.properties and value is not None
    }
    return flow.to_deployment(
        job.name,
        cron=cron,
        parameters=shortened(parameters),
        concurrency_limit=1,
        entrypoint_type=EntrypointType.MODULE_PATH,
    )


def _stage_parameters(job: spec.Job, layout: FolderLayout) -> dict[str, dict[str, Any]]:
    """Return where each stage's deployment differs from the job. It has outputs of its own."""
    inputs, reading = job.data.inputs(), job.data.part(spec.Annotations).table()
    model = layout.current.url if job.gate else layout.best.url
    held_out = inputs.get("dev") or [layout.corpus(GATE_SET if job.gate else "dev").url]

    def own(name: str) -> str:
        return layout.stage_output(name).url

    return {
        "preprocess": {"inputs": inputs["train"], "output": own("corpus"), "reading": reading},
        "train": {
            "config": job.config or layout.config.url,
            "output": own("trained"),
            "train": layout.corpus("train").url,
            "dev": layout.corpus("dev").url,
        },
        "evaluate": {
            "model": model,
            "data": inputs.get("test") or held_out,
            "output": own(layout.metrics.name),
            "report": own(layout.report.name),
        },
        "annotate": {"model": model, "output": own("annotated")},
        "drift": {
            "folder": layout.root.url,
            "data": None,
            "code": None,
            "output": own("drift.json"),
            "report": own("drift.html"),
        },
        "promote": {"folder": layout.root.url},
        "rollback": {"folder": layout.root.url},
        "audit": {
            "data": inputs["train"],
            "test": inputs.get("test"),
            "output": own("audit"),
            "reading": reading,
        },
    }
