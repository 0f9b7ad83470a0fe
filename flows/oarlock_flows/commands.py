"""What each command does with its options."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import oarlock
from oarlock.errors import InputError


def execute(command: str, options: dict[str, Any]) -> dict[str, Any]:
    """Returns the summary that `--json` prints."""
    if command == "run":
        return _run(options)
    if command == "serve":
        from oarlock_flows.job import read_job
        from oarlock_flows.running import serve_job

        serve_job(read_job(options["job"]), options.get("cron"))
        return {}
    if command == "export":
        return asdict(oarlock.export(**options))

    from oarlock.cluster.remote import connect

    with connect(options.pop("cluster", None)) as client:
        return asdict(getattr(oarlock, command)(**options, client=client))


def _run(options: dict[str, Any]) -> dict[str, Any]:
    from oarlock_flows.job import Data, make_job, read_job
    from oarlock_flows.running import run_job

    restart, dry_run = options.pop("restart", False), options.pop("dry_run", False)
    if "job" in options:
        table = read_job(options.pop("job")).model_dump(exclude_none=True)
    elif "train" in options and "output" in options:
        table = {"data": {}, "cluster": {}, "overrides": {}}
    else:
        raise InputError("Give a job file, or --train and --output. See `oarlock run --help`.")
    if "cluster" in options:
        table["cluster"]["address"] = options.pop("cluster")
    if "workers" in options:
        table["cluster"]["workers"] = options.pop("workers")
    table["overrides"].update(options.pop("overrides", {}))
    table["data"].update({name: options.pop(name) for name in Data.model_fields if name in options})
    job = make_job({**table, **options}, "The options").anchored(Path.cwd())
    return run_job(job, restart, dry_run)
