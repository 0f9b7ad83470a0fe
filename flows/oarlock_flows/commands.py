"""What each command does with its options."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import oarlock
from oarlock.errors import InputError

if TYPE_CHECKING:
    from oarlock_flows.job import Job

Summary = dict[str, Any]


def execute(command: str, options: dict[str, Any]) -> Summary | None:
    """Returns the summary that `--json` prints."""
    if command == "export":
        return asdict(oarlock.export(**options))
    if command == "run":
        return _run(options)
    if command == "serve":
        from oarlock_flows.job import read_job
        from oarlock_flows.running import serve_job

        serve_job(read_job(options["job"]), options.get("cron"))
        return None
    if command == "worker":
        _worker(**options)
        return None

    from oarlock.runtime.workers import connect

    def work(client: Any) -> Summary:
        if command != "doctor":
            return asdict(getattr(oarlock, command)(**options, client=client))
        from oarlock.doctor import doctor

        return doctor(options.get("folders", []), options.get("workers"), client)

    address = options.pop("cluster", None)
    gpus = bool(options.get("gpus")) or options.get("gpu_id", -1) >= 0
    gpus &= not options.get("dry_run")
    return _in_allocation(work, gpus, connect(address) if address else None)


def _in_allocation(
    work: Callable[[Any], Summary], gpus: bool, own: AbstractContextManager | None
) -> Summary | None:
    """Under `srun`, the first task works, on the others unless it has a cluster of its `own`."""
    from oarlock.runtime.slurm import SlurmTask

    task = SlurmTask.current()
    if task and task.number:
        if own is None:
            task.serve(gpus)
        return None
    with own or (task.lead(gpus) if task else nullcontext()) as client:
        return work(client)


def _worker(address: str, gpu: bool = False, workers: int | None = None) -> None:
    from oarlock.runtime.child import usable_cores
    from oarlock.runtime.cuda import usable_devices
    from oarlock.runtime.local import serve_workers

    if workers is not None and workers < 1:
        raise InputError(f"The number of workers must be 1 or more, not {workers}.")
    if gpu:
        serve_workers(address, 0, usable_devices()[:workers])
    else:
        serve_workers(address, workers or usable_cores(), [])


def _run(options: dict[str, Any]) -> Summary | None:
    from oarlock.runtime.workers import Gpus
    from oarlock_flows.running import run_job

    restart, dry_run = options.pop("restart", False), options.pop("dry_run", False)
    job = _job(options)
    has_own = job.cluster.address or job.cluster.kind != "local"
    return _in_allocation(
        lambda client: run_job(job, restart, dry_run, client),
        Gpus.of(job.gpus, job.gpu_id).unless(dry_run).count > 0,
        nullcontext() if has_own else None,
    )


def _job(options: dict[str, Any]) -> "Job":
    from oarlock_flows.job import make_job, read_job
    from oarlock_flows.sections import Data

    if "job" in options:
        table = read_job(options.pop("job")).model_dump(exclude_none=True)
    elif "train" in options and "output" in options:
        table = {"data": {}, "cluster": {}, "overrides": {}}
    else:
        raise InputError("Give a job file, or --train and --output. See `oarlock run --help`.")
    if "cluster" in options:
        table["cluster"] = {
            "address": options.pop("cluster"),
            "workers": table["cluster"].get("workers"),
        }
    if "workers" in options:
        table["cluster"]["workers"] = options.pop("workers")
    if options.keys() & {"gpus", "gpu_id"}:
        table.update(gpus=None, gpu_id=None)
    table["overrides"].update(options.pop("overrides", {}))
    table["data"].update({name: options.pop(name) for name in Data.model_fields if name in options})
    return make_job({**table, **options}, "The options").anchored(Path.cwd())
