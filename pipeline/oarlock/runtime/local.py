"""Starting Dask here: a local cluster, and workers for a scheduler elsewhere."""

import asyncio
import gc
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import AsyncExitStack, ExitStack, contextmanager, suppress
from importlib.machinery import ModuleSpec
from multiprocessing import resource_tracker
from typing import Any

import dask
from distributed import Client, LocalCluster, Nanny, Security, SpecCluster
from distributed.comm import get_address_host_port
from distributed.utils import get_ip, get_ip_interface

from oarlock import log, spec
from oarlock.errors import ClusterError, InputError, describe
from oarlock.runtime import dashboard, forks
from oarlock.runtime.child import ONE_THREAD, close_children, usable_cores, wake_when_orphaned
from oarlock.runtime.cuda import usable_devices
from oarlock.runtime.keys import make_keys
from oarlock.runtime.workers import gpu_worker

LOOPBACK = "127.0.0.1"
HTTP_ADDRESS = f"{LOOPBACK}:0"
"""A free port on loopback. Dask serves HTTP whether or not there is a dashboard.

By default it does so on every interface.
"""
JOIN_SECONDS = 120.0
LEAVE_SECONDS = 30.0

_spawners: list[threading.Thread] = []
_spawn_settings = ExitStack()
_spawning_lock = threading.Lock()


class _WithoutDashboard(Nanny):
    """LocalCluster gives a dashboard to any worker with an address, and Bokeh is slow to import."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **{**kwargs, "dashboard": False})


@contextmanager
def local_cluster(
    workers: int,
    devices: Sequence[str] = (),
    host: str = LOOPBACK,
    security: Security | None = None,
    has_dashboard: bool = False,
) -> Iterator[Client]:
    """Run a cluster here. Enter this on a thread of its own, which is left deaf to signals.

    Loopback is open to the machine's other users, so even there a connection needs the key.
    """
    with (
        spawning_workers(),
        dashboard.serving(has_dashboard) as http_address,
        LocalCluster(
            n_workers=workers,
            threads_per_worker=1,
            host=host,
            security=security or make_keys(),
            preload=[__name__],
            env=forks.variables(),
            worker_class=_WithoutDashboard,
            dashboard_address=http_address,
            worker_dashboard_address=HTTP_ADDRESS,
            scheduler_kwargs={"dashboard": has_dashboard},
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


def dask_setup(worker: object) -> None:
    """Dask calls this in each worker that preloads this module."""
    wake_when_orphaned()
    gc.freeze()  # Python would search all that is imported for garbage when the worker ends.


@contextmanager
def spawning_workers() -> Iterator[None]:
    """Hold the settings for workers that are started from this thread."""
    _shield_from_signals()
    # They hold for the whole process, so they stay until the last of several clusters has closed.
    with _spawning_lock:
        if not _spawners:
            spawn_with = {**ONE_THREAD, "MALLOC_TRIM_THRESHOLD_": None}
            settings = {
                "distributed.nanny.pre-spawn-environ": spawn_with,
                # These pages would show the tasks and the logs to anyone, with no key.
                "distributed.scheduler.http.routes": [],
                # Sampling stacks a hundred times a second takes the GIL from the task.
                "distributed.worker.profile.enabled": False,
                "distributed.admin.tick.interval": "200ms",
                "distributed.admin.system-monitor.interval": "10s",
                "distributed.admin.system-monitor.gil.enabled": False,
            }
            _spawn_settings.enter_context(_environment_restored(list(spawn_with)))
            _spawn_settings.enter_context(_main_hidden())
            _spawn_settings.enter_context(dask.config.set(settings))
        _spawners.append(threading.current_thread())
    try:
        yield
    finally:
        with _spawning_lock:
            _spawners.pop()
            if not _spawners:
                _spawn_settings.close()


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
    main.__spec__ = ModuleSpec("oarlock.runtime.worker_main", None)
    try:
        yield
    finally:
        main.__spec__ = before


def offer_workers(options: spec.Worker) -> None:
    """Offer this machine's cores or GPUs to a scheduler, as `oarlock worker` does."""
    if options.gpu:
        serve_workers(options.address, 0, usable_devices()[: options.workers])
    else:
        serve_workers(options.address, options.workers or usable_cores(), [])


def serve_workers(
    address: str, cpus: int, devices: Sequence[str], security: Security | None = None
) -> None:
    """Run workers until the scheduler closes. Each listens on the interface that leads to it."""
    kinds: list[dict[str, Any]] = [{} for _ in range(cpus)]
    kinds += map(gpu_worker, devices)
    stop, joined, over = threading.Event(), threading.Event(), Future[None]()

    def serve() -> None:
        try:
            with spawning_workers():
                asyncio.run(_serve(address, kinds, security, joined, stop))
            over.set_result(None)
        except BaseException as error:
            over.set_exception(error)
        joined.set()

    thread = threading.Thread(target=serve, daemon=True)
    thread.start()
    try:
        with log.phase(f"Waiting up to {JOIN_SECONDS:.0f} s for the scheduler at {address}"):
            joined.wait()
        if not over.done():
            log.info(
                f"The workers of {socket.gethostname()} have joined {address}: "
                f"{cpus} for CPUs and {len(devices)} for GPUs."
            )
        over.result()
    except (ValueError, TypeError) as error:
        raise InputError(
            f"{address} cannot be used ({error}). Give tcp://HOST:PORT, or tls://HOST:PORT "
            "with the certificates in Dask's configuration."
        ) from None
    except (OSError, RuntimeError) as error:
        raise ClusterError(
            f"The workers could not join {address} ({describe(error)}). "
            "Check the address, and that the scheduler runs."
        ) from None
    finally:
        stop.set()
        thread.join(LEAVE_SECONDS if joined.is_set() else 0)


async def _serve(
    address: str,
    kinds: list[dict[str, Any]],
    security: Security | None,
    joined: threading.Event,
    stop: threading.Event,
) -> None:
    logging.getLogger("distributed").setLevel(logging.CRITICAL)
    # Left to itself, Dask would listen on every interface.
    interface = os.environ.get("OARLOCK_INTERFACE")
    host = get_ip_interface(interface) if interface else get_ip(*get_address_host_port(address))
    nannies = [
        Nanny(
            address,
            host=host,
            nthreads=1,
            memory_limit=0,
            security=security,
            death_timeout=JOIN_SECONDS,
            preload=[__name__],
            dashboard=False,
            dashboard_address=HTTP_ADDRESS,
            silence_logs=logging.CRITICAL,
            **kind,
        )
        for kind in kinds
    ]
    async with AsyncExitStack() as stack:
        await asyncio.gather(*map(stack.enter_async_context, nannies))
        joined.set()
        ended = asyncio.gather(*(nanny.finished() for nanny in nannies))
        while not ended.done() and not stop.is_set():
            await asyncio.wait([ended], timeout=0.2)
