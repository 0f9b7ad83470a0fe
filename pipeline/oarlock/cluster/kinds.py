"""Dask's cluster classes, each behind one function that sets the number of workers of each role."""

import importlib
import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from distributed import LocalCluster, Security

from oarlock.cluster.local import NO_DASHBOARD
from oarlock.cluster.roles import RESOURCE
from oarlock.errors import InputError
from oarlock.storage.location import unique_name

Scale = Callable[[int | None, int], None]
"""Takes the number of CPU and of GPU workers. May be called again, to replace lost ones."""

_NAMED = {
    "slurm": "dask_jobqueue.SLURMCluster",
    "kubernetes": "dask_kubernetes.operator.KubeCluster",
}
_QUIET_WORKER = ["--no-dashboard", "--dashboard-address", NO_DASHBOARD]
_WITH_GPU = ["--resources", f"{RESOURCE}=1"]


@dataclass(frozen=True)
class Request:
    kind: str
    options: dict[str, Any]
    gpu_options: dict[str, Any]


def cluster_class(kind: str) -> type:
    module, _, name = _NAMED.get(kind, kind).rpartition(".")
    try:
        found = getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        remedy = (
            f"Install Oarlock's extra {kind}."
            if kind in _NAMED
            else "Give local, slurm, kubernetes, or a Dask cluster class as package.Class."
        )
        raise InputError(f"cluster.kind {kind!r} cannot be loaded ({error}). {remedy}") from None
    if not (inspect.isclass(found) and hasattr(found, "scheduler_address")):
        raise InputError(f"cluster.kind {kind!r} is not a Dask cluster class.")
    return found


def start(request: Request, keys: Callable[[], Security]) -> tuple[Any, Scale]:
    """A cluster without workers, where the class allows that."""
    made = cluster_class(request.kind)
    if hasattr(made, "job_cls"):
        return _job_queue(made, request, keys)
    if made.__name__ == "KubeCluster":
        return _kubernetes(made, request)
    return _other(made, request, keys)


def _job_queue(made: Any, request: Request, keys: Callable[[], Security]) -> tuple[Any, Scale]:
    """A job is one worker, each of whose threads supervises a process."""
    options = {"cores": 1, **request.options, "processes": 1}
    options.setdefault("memory", f"{4 * options['cores']}GB")
    options["security"] = options.get("security") or keys()
    options["worker_extra_args"] = [*_QUIET_WORKER, *options.get("worker_extra_args", [])]
    quiet = {"dashboard": False, "dashboard_address": NO_DASHBOARD}
    options["scheduler_options"] = {**quiet, **options.get("scheduler_options", {})}
    cluster = made(**options)
    cpu_job = cluster.new_spec
    changed = {**cpu_job["options"], **request.gpu_options}
    changed["worker_extra_args"] = [*changed["worker_extra_args"], *_WITH_GPU]
    if made.__name__ == "SLURMCluster":
        directives = changed.get("job_extra_directives", [])
        if not any("gpu" in directive for directive in directives):
            changed["job_extra_directives"] = [*directives, "--gres=gpu:1"]

    def scale(cpus: int | None, gpus: int) -> None:
        jobs = math.ceil((cpus or 0) / options["cores"])
        cluster.worker_spec = {
            **{f"cpu-{number}": cpu_job for number in range(jobs)},
            **{f"gpu-{number}": {**cpu_job, "options": changed} for number in range(gpus)},
        }
        # Unlike `scale`, this waits for the submissions, and raises if one is refused.
        cluster.sync(cluster.scale_down, [])

    return cluster, scale


def _kubernetes(made: Any, request: Request) -> tuple[Any, Scale]:
    if not request.options.keys() & {"image", "custom_cluster_spec"}:
        raise InputError("cluster.options.image is missing. Build one from deploy/Dockerfile.")
    command = ["dask", "worker", "--nthreads", "1", "--memory-limit", "0"]
    defaults = {"name": f"oarlock-{unique_name()[:8]}", "worker_command": command, "quiet": True}
    cluster = made(**{**defaults, **request.options, "n_workers": 0})
    gpu_group = {
        "resources": {"limits": {"nvidia.com/gpu": "1"}},
        "worker_command": [*command, *_WITH_GPU],
        **request.gpu_options,
    }
    has_group = False

    def scale(cpus: int | None, gpus: int) -> None:
        nonlocal has_group
        cluster.scale(cpus or 0)
        if gpus and not has_group:
            cluster.add_worker_group("gpu", n_workers=gpus, **gpu_group)
            has_group = True
        elif has_group:
            cluster.scale(gpus, worker_group="gpu")

    return cluster, scale


def _other(made: type, request: Request, keys: Callable[[], Security]) -> tuple[Any, Scale]:
    """All its workers are of one kind. For GPUs, the options must give them the resource."""
    options, stays_here = dict(request.options), False
    if issubclass(made, LocalCluster):
        quiet = {"dashboard_address": NO_DASHBOARD, "worker_dashboard_address": NO_DASHBOARD}
        options = {"n_workers": 0, "threads_per_worker": 1, **quiet, **options}
        stays_here = not options.keys() & {"host", "ip", "interface"}
    if "security" in inspect.signature(made).parameters and not stays_here:
        options.setdefault("security", keys())
    cluster = made(**options)

    def scale(cpus: int | None, gpus: int) -> None:
        if count := gpus or cpus:
            cluster.scale(count)

    return cluster, scale
