"""A cluster that is started for one job, with only the workers that the stage at hand needs."""

import asyncio
import importlib
import inspect
import math
import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from distributed import Client, LocalCluster, Security

from oarlock import log, spec
from oarlock.errors import ClusterError, InputError, OarlockError, describe
from oarlock.runtime import dashboard
from oarlock.runtime.job_queue import JobSettings
from oarlock.runtime.keys import make_keys
from oarlock.runtime.local import HTTP_ADDRESS
from oarlock.runtime.workers import Gpus, slots_of
from oarlock.threads import every

Scale = Callable[[int | None, int], None]
"""Takes the number of CPU and of GPU workers. May be called again, to replace lost ones."""
Keys = Callable[[str | None], Security]
"""Makes the cluster's key, in the given folder or else in the usual one."""

_NAMED = {
    "slurm": "dask_jobqueue.SLURMCluster",
    "kubernetes": "dask_kubernetes.operator.KubeCluster",
}
START_SECONDS = 600.0
STRAGGLER_SECONDS = 30.0
"""After the first worker, the rest are awaited this long. They can still join later."""
REPLACE_SECONDS = 10.0


def cluster_class(kind: str) -> type:
    """Return the Dask cluster class that `cluster.kind` names."""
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


def start_cluster(
    settings: spec.ClusterOptions, keys: Keys, has_dashboard: bool = False
) -> tuple[Any, Scale]:
    """Start a cluster, without workers if its class allows that. Return it, and how to scale it."""
    made = cluster_class(settings.kind)
    if hasattr(made, "job_cls"):
        with dashboard.serving(has_dashboard) as http_address:
            pages = {"dashboard": has_dashboard, "dashboard_address": http_address}
            return _job_queue(made, settings, keys, pages)
    if has_dashboard:
        raise InputError(
            f"--dashboard is for local workers and job queues. Leave it out, and ask "
            f"{settings.kind} for its own dashboard in [cluster.options]."
        )
    if made.__name__ == "KubeCluster":
        return _kubernetes(made, settings)
    return _other(made, settings, keys)


def _job_queue(
    made: Any, settings: spec.ClusterOptions, keys: Keys, pages: dict[str, Any]
) -> tuple[Any, Scale]:
    """Start a job queue's cluster, in which each role has a job of its own kind."""
    for_cpus = JobSettings(made.job_cls, settings.options)
    for_gpus = JobSettings(made.job_cls, {**settings.options, **settings.gpu_options})
    options = for_cpus.for_cluster(pages)
    options["security"] = options.get("security") or keys(for_cpus.get("shared_temp_directory"))
    is_slurm = made.job_cls.submit_command == "sbatch"
    differences = {**settings.gpu_options, **for_gpus.for_gpu(is_slurm)}
    cluster = made(**options)
    cpu_job = cluster.new_spec
    changed = {**cpu_job["options"], **differences}

    def scale(cpus: int | None, gpus: int) -> None:
        jobs = math.ceil((cpus or 0) / options["cores"])
        cluster.worker_spec = {
            **{f"cpu-{number}": cpu_job for number in range(jobs)},
            **{f"gpu-{number}": {**cpu_job, "options": changed} for number in range(gpus)},
        }
        # Unlike `scale`, this waits for the submissions, and raises if one is refused.
        cluster.sync(cluster.scale_down, [])

    return cluster, scale


def _kubernetes(made: Any, settings: spec.ClusterOptions) -> tuple[Any, Scale]:
    from oarlock.runtime import pods

    resource = pods.cluster_resource(settings.options)
    gpu_group = pods.gpu_group(resource, settings.gpu_options)
    options = {"quiet": True, **settings.options, "n_workers": 0, "custom_cluster_spec": resource}
    cluster = _with_deadline(made, min(settings.wait, START_SECONDS))(**options)
    has_group = False

    def scale(cpus: int | None, gpus: int) -> None:
        nonlocal has_group
        cluster.scale(cpus or 0)
        if gpus and not has_group:
            cluster.add_worker_group("gpu", custom_spec={**gpu_group, "replicas": gpus})
            has_group = True
        elif has_group:
            cluster.scale(gpus, worker_group="gpu")

    return cluster, scale


def _with_deadline(made: Any, seconds: float) -> Any:
    """Return a KubeCluster that does not wait for ever for a pod that cannot start."""

    class KubeCluster(made):
        async def _start(self) -> None:
            try:
                async with asyncio.timeout(seconds) as deadline:
                    await super()._start()
            except TimeoutError:
                with suppress(Exception):
                    await asyncio.wait_for(self._close(), STRAGGLER_SECONDS)
                if not deadline.expired():
                    raise
                raise ClusterError(
                    f"The scheduler's pod was not ready after {log.duration(seconds)}. Check "
                    "cluster.options.image, the Dask operator, and `kubectl get events`."
                ) from None

    return KubeCluster


def _other(made: type, settings: spec.ClusterOptions, keys: Keys) -> tuple[Any, Scale]:
    """Start a cluster whose workers are of one kind. For GPUs, its options give the resource."""
    if settings.gpu_options:
        raise InputError(f"{settings.kind} has one kind of worker. Leave out cluster.gpu_options.")
    options = dict(settings.options)
    if issubclass(made, LocalCluster):
        quiet = {"dashboard_address": HTTP_ADDRESS, "worker_dashboard_address": HTTP_ADDRESS}
        options = {"n_workers": 0, "threads_per_worker": 1, **quiet, **options}
    is_decided = options.keys() & {"security", "protocol"}
    if "security" in inspect.signature(made).parameters and not is_decided:
        options["security"] = make_keys() if issubclass(made, LocalCluster) else keys(None)
    cluster = made(**options)

    def scale(cpus: int | None, gpus: int) -> None:
        if count := gpus or cpus:
            cluster.scale(count)

    return cluster, scale


@contextmanager
def managed_cluster(
    settings: spec.ClusterOptions, gpus: Gpus, shared: Path, has_dashboard: bool = False
) -> Iterator[tuple[Client, Callable[[bool], None]]]:
    """Start a cluster. Give its client, and a function that gets the GPU or the CPU workers.

    `shared` is a folder that the workers see, in which the cluster's key lies while it runs.
    """
    with ExitStack() as stack:

        def keys(chosen: str | None) -> Security:
            parent = Path(os.path.expandvars(chosen)).expanduser().absolute() if chosen else shared
            parent.mkdir(parents=True, exist_ok=True)
            folder = tempfile.TemporaryDirectory(prefix=".oarlock-tls-", dir=parent)
            return make_keys(Path(stack.enter_context(folder)))

        with log.phase(f"Starting a {settings.kind} cluster"), _blamed_on(settings):
            cluster, scale = start_cluster(settings, keys, has_dashboard)
            stack.callback(_close, cluster)
            client = stack.enter_context(Client(cluster, set_as_default=False))
        scaler = _Scaler(client, settings, scale, gpus.count)
        stack.enter_context(every(REPLACE_SECONDS, scaler.replace_lost))
        yield client, scaler.get


def _close(cluster: object) -> None:
    with log.phase("Giving the cluster's workers back"), suppress(Exception):
        cluster.close()  # type: ignore[attr-defined]


@contextmanager
def _blamed_on(settings: spec.ClusterOptions) -> Iterator[None]:
    try:
        yield
    except OarlockError:
        raise
    except Exception as error:
        lines = [line for line in describe(error).splitlines() if line.strip()]
        # The lines between quote the options, in which a user may have put a secret.
        cause = lines[0]
        if not isinstance(error, ValueError):
            cause = " ".join(dict.fromkeys([lines[0], *lines[-2:]]))
        message = f"The {settings.kind} cluster could not be started or scaled: {cause}"
        if isinstance(error, ConnectionError | TimeoutError):
            raise ClusterError(message) from None
        raise InputError(f"{message}\nCheck [cluster.options] and [cluster.gpu_options].") from None


class _Scaler:
    """Keeps the workers of one role at the number that was asked for."""

    def __init__(
        self, client: Client, settings: spec.ClusterOptions, scale: Scale, gpus: int
    ) -> None:
        self._client = client
        self._settings = settings
        self._scale = scale
        self._gpus = gpus
        self._gpu: bool | None = None
        self._scaling = threading.Lock()

    def get(self, gpu: bool) -> None:
        """Wait for the workers of a role. Once GPUs are held, they also do the CPU work."""
        gpu = gpu or bool(self._gpu)
        if gpu == self._gpu and slots_of(self._client, gpu):
            return
        self._gpu = gpu
        wanted = self._gpus if gpu else self._settings.workers
        deadline = self._settings.wait
        name = f"Waiting up to {log.duration(deadline)} for {'GPU' if gpu else 'CPU'} workers"
        with log.phase(name, wanted, "workers") as shown:
            with _blamed_on(self._settings):
                self._apply()
            while shown.elapsed < deadline:
                shown.done = sum(slots_of(self._client, gpu).values())
                if shown.done >= (wanted or 1):
                    break
                if shown.done:
                    deadline = min(deadline, shown.elapsed + STRAGGLER_SECONDS)
                time.sleep(0.25)
            if not shown.done:
                raise ClusterError(
                    f"No worker of the {self._settings.kind} cluster has joined. Look at the queue "
                    "and at the workers' own logs, or raise cluster.wait."
                )

    def _apply(self) -> None:
        with self._scaling:
            if self._gpu:
                self._scale(0, self._gpus)
            elif self._gpu is not None:
                self._scale(self._settings.workers, 0)

    def replace_lost(self) -> None:
        """Ask again for workers that have gone, such as jobs at their time limit."""
        with suppress(Exception):
            self._apply()
