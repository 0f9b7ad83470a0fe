"""Workers on this machine, started so that they leave their parent as they found it."""

import logging
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.machinery import ModuleSpec
from multiprocessing import resource_tracker

import dask
from distributed import Client, LocalCluster, Security, SpecCluster

from oarlock.cluster.child import close_children
from oarlock.cluster.cores import ONE_THREAD
from oarlock.cluster.roles import gpu_worker

LOOPBACK = "127.0.0.1"
NO_DASHBOARD = f"{LOOPBACK}:0"
"""Dask serves HTTP whether or not there is a dashboard, and by default on every interface."""


@contextmanager
def local_cluster(
    workers: int,
    devices: Sequence[str] = (),
    host: str = LOOPBACK,
    security: Security | None = None,
) -> Iterator[Client]:
    """Enter this on a thread of its own, which is left deaf to signals."""
    with (
        spawning_workers(),
        LocalCluster(
            n_workers=workers,
            threads_per_worker=1,
            host=host,
            security=security,
            dashboard_address=NO_DASHBOARD,
            worker_dashboard_address=NO_DASHBOARD,
            scheduler_kwargs={"dashboard": False},
            silence_logs=logging.CRITICAL,
            # The work is done by the workers' children, whose memory Dask does not see.
            memory_limit=0,
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        if devices:
            spec = cluster.new_spec
            for device in devices:
                options = {**spec["options"], **gpu_worker(device)}
                cluster.worker_spec[f"gpu-{device}"] = {**spec, "options": options}
            SpecCluster.scale(cluster, len(cluster.worker_spec))
            client.wait_for_workers(workers + len(devices), timeout=100)
        try:
            yield client
        finally:
            with suppress(Exception):
                client.run(close_children, on_error="ignore", callback_timeout=3)


@contextmanager
def spawning_workers() -> Iterator[None]:
    """The settings for workers that are started from this thread."""
    _shield_from_signals()
    spawn_with = {**ONE_THREAD, "MALLOC_TRIM_THRESHOLD_": None}
    settings = {
        "distributed.nanny.pre-spawn-environ": spawn_with,
        # Sampling stacks a hundred times a second takes the GIL from the task.
        "distributed.worker.profile.enabled": False,
        "distributed.admin.tick.interval": "200ms",
        "distributed.admin.system-monitor.interval": "10s",
        "distributed.admin.system-monitor.gil.enabled": False,
    }
    with _environment_restored(list(spawn_with)), _main_hidden(), dask.config.set(settings):
        yield


def _shield_from_signals() -> None:
    """Threads and processes inherit the mask, so only the parent reacts and shuts down in order."""
    if hasattr(signal, "pthread_sigmask"):
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR1})
        resource_tracker.ensure_running()  # Its start lifts the mask of the other two.
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})


@contextmanager
def _environment_restored(names: list[str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in [*names, "PYTHONHASHSEED"]}
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextmanager
def _main_hidden() -> Iterator[None]:
    """Stop `spawn` from running the user's script again in each worker. It needs no guard then."""
    main = sys.modules["__main__"]
    before = getattr(main, "__spec__", None)
    main.__spec__ = ModuleSpec("__main__", None)
    try:
        yield
    finally:
        main.__spec__ = before
