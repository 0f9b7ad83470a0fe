"""A LocalCluster that listens on loopback only and leaves its parent as it found it."""

import logging
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.machinery import ModuleSpec
from multiprocessing import resource_tracker

import dask
from distributed import Client, LocalCluster

from oarlock.cluster.child import close_children
from oarlock.cluster.cores import ONE_THREAD


@contextmanager
def local_cluster(workers: int) -> Iterator[Client]:
    """Enter this on a thread of its own, which is left deaf to signals."""
    _shield_from_signals()
    spawn_with = {**ONE_THREAD, "MALLOC_TRIM_THRESHOLD_": None}
    settings = {
        "distributed.nanny.pre-spawn-environ": spawn_with,
        # Sampling stacks a hundred times a second takes the GIL from the task.
        "distributed.worker.profile.enabled": False,
        "distributed.admin.tick.interval": "200ms",
        "distributed.admin.system-monitor.gil.enabled": False,
    }
    with (
        _environment_restored(list(spawn_with)),
        _main_hidden(),
        dask.config.set(settings),
        LocalCluster(
            n_workers=workers,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
            silence_logs=logging.CRITICAL,
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        try:
            yield client
        finally:
            with suppress(Exception):
                client.run(close_children, on_error="ignore", callback_timeout=3)


def _shield_from_signals() -> None:
    """Threads and processes inherit the mask, so only the parent reacts and shuts down in order."""
    if hasattr(signal, "pthread_sigmask"):
        resource_tracker.ensure_running()  # Its start would lift the mask again.
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM, signal.SIGUSR1})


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
