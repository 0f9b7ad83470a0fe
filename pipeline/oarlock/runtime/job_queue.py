"""The options of a job queue's jobs: the job file's, then the site's, then Oarlock's defaults."""

import re
from typing import Any

import dask

from oarlock.runtime.local import HTTP_ADDRESS
from oarlock.runtime.workers import offering_a_gpu

GIGABYTES_PER_CORE = 4
_QUIET_WORKER = ["--no-dashboard", "--dashboard-address", HTTP_ADDRESS]
_ASKS_FOR_GPU = re.compile(r"(?:^|\s)(?:--gpus|-G|--(?:gres|tres-per-task)[=\s]+\S*gpu)")
_GRES = re.compile(r"(?:^|\s)--gres[=\s]+(\S+)")
_FORMER_NAMES = {"worker_extra_args": "extra", "job_extra_directives": "job_extra"}
"""dask-jobqueue still reads these, and sites still have them in their files."""


class JobSettings:
    """What dask-jobqueue would use for a job if Oarlock gave it nothing of its own.

    An argument hides the site's setting of that name, so Oarlock has to add to what is here.
    """

    def __init__(self, job_class: Any, given: dict[str, Any]) -> None:
        self._given = given
        self._section = f"jobqueue.{given.get('config_name') or job_class.default_config_name()}"

    def get(self, name: str) -> Any:
        """Return the job file's value, or else the one in Dask's configuration, or else None."""
        value = self._given.get(name)
        if value is None:
            value = self._of_site(name)
        if not value and name in _FORMER_NAMES:
            return self.get(_FORMER_NAMES[name])
        return value

    def for_cluster(self, pages: dict[str, Any]) -> dict[str, Any]:
        """Return the arguments of the cluster's class, which also describe a job for CPUs.

        A job is one worker, whose threads each supervise a process. `pages` are the scheduler's
        options for HTTP, which only the job file can take off loopback.
        """
        cores = self.get("cores") or 1
        return {
            **self._given,
            "cores": cores,
            "memory": self.get("memory") or f"{GIGABYTES_PER_CORE * cores}GB",
            "processes": 1,
            "worker_extra_args": self._worker_arguments(),
            "scheduler_options": {
                **(self._of_site("scheduler_options") or {}),
                **pages,
                **self._given.get("scheduler_options", {}),
            },
        }

    def for_gpu(self, is_slurm: bool) -> dict[str, Any]:
        """Return the arguments that make a job one worker with one GPU."""
        options = {"processes": 1, "worker_extra_args": offering_a_gpu(self._worker_arguments())}
        if is_slurm:
            options["job_extra_directives"] = _asking_for_a_gpu(
                self.get("job_extra_directives") or []
            )
        return options

    def _of_site(self, name: str) -> Any:
        return dask.config.get(f"{self._section}.{name}", None)

    def _worker_arguments(self) -> list[str]:
        return [*_QUIET_WORKER, *map(str, self.get("worker_extra_args") or [])]


def _asking_for_a_gpu(directives: list[str]) -> list[str]:
    if any(map(_ASKS_FOR_GPU.search, directives)):
        return directives
    # Of two directives for --gres, only the last would count.
    others = _GRES.findall(" ".join(directives))
    return [*directives, f"--gres={','.join([*others, 'gpu:1'])}"]
