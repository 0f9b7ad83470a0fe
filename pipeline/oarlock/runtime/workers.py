"""A cluster's workers: those with the `GPU` resource have the GPU role, and others the CPU role."""

import itertools
import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from oarlock import log, spec
from oarlock.errors import ClusterError, InputError
from oarlock.runtime.cuda import VISIBLE, device_name, usable_devices
from oarlock.storage.location import Location, unique_name
from oarlock.threads import every

if TYPE_CHECKING:
    from distributed import Client

RESOURCE = "GPU"
_RESOURCES = re.compile(r"""--resources[=\s\0]+['"]?""")
_WORKER_IN_SCRIPT = re.compile(r"\bdask +worker\b")
ANSWER_SECONDS = 60
_HAS_DEVICE = "OARLOCK_HAS_DEVICE"
CONNECT_SECONDS = 4
RECONNECT_SECONDS = 60
WATCH_SECONDS = 10
WORKER_SECONDS = 600


@dataclass(frozen=True)
class Gpus:
    """The GPUs that the user has asked for: how many, and the number of the first."""

    count: int = 0
    first: int = 0

    @classmethod
    def of(cls, options: spec.Command) -> "Gpus":
        """Return the GPUs that a command's options ask for.

        A dry run takes none, so that it can be made where there is a network and no GPU.
        """
        asked = options.part(spec.TrainingOptions)
        if asked.gpus is not None and asked.gpu_id is not None:
            raise InputError("Give --gpus or --gpu-id, not both.")
        if asked.dry_run:
            return cls()
        if asked.gpu_id is not None and asked.gpu_id >= 0:
            return cls(1, asked.gpu_id)
        return cls(asked.gpus or 0)

    def local_devices(self) -> list[str]:
        """Return the names of these GPUs on this machine, or refuse if it has too few."""
        if not self.count:
            return []
        devices = usable_devices()
        if self.first + self.count > len(devices):
            asked = f"--gpu-id {self.first}" if self.first else f"--gpus {self.count}"
            raise InputError(
                f"{asked} needs more than this machine's {log.plural(len(devices), 'GPU')}."
            )
        return devices[self.first : self.first + self.count]


def offering_a_gpu(words: list[str]) -> list[str]:
    """Return the words of a worker's command, with a GPU added to the resources that it offers.

    A word may be a piece of shell script. Of two `--resources`, only the last would count.
    """
    line, offer = "\0".join(words), f"{RESOURCE}=1"
    line, found = _RESOURCES.subn(rf"\g<0>{offer},", line)
    if not found:
        line, found = _WORKER_IN_SCRIPT.subn(rf"\g<0> --resources {offer}", line)
    return line.split("\0") if found else [*words, "--resources", offer]


def slots_of(client: "Client", gpu: bool) -> dict[str, int]:
    """Return how many tasks of a role each worker can run.

    GPU workers do CPU work only if there is no other worker.
    """
    workers = _workers(client)
    threads = {address: worker["nthreads"] for address, worker in workers.items()}
    devices = {
        address: min(count, threads[address])
        for address, worker in workers.items()
        if (count := int(worker["resources"].get(RESOURCE, 0)))
    }
    if gpu:
        return devices
    return {address: n for address, n in threads.items() if address not in devices} or threads


def addresses_of(client: "Client") -> set[str]:
    """Return the addresses of the cluster's workers, or raise if its scheduler is gone."""
    return set(_workers(client))


def _workers(client: "Client") -> dict[str, Any]:
    # Not `scheduler_info`, which hides a failure behind the answer that it had before.
    with suppress(OSError, AttributeError, RuntimeError):
        if client.status == "running":
            asked = client.scheduler.identity
            return client.sync(asked, n_workers=-1, callback_timeout=ANSWER_SECONDS)["workers"]
    raise ClusterError("The Dask scheduler is gone. The same command resumes.")


def placement(gpu: bool, workers: list[str]) -> dict[str, Any]:
    """Return the arguments of `Client.submit`. `workers` are only preferred, since they may die.

    Dask would loosen a GPU task's resource along with them, and then send it to a CPU worker, where
    it would wait for ever. So such a task has no preference.
    """
    if gpu:
        return {"resources": {RESOURCE: 1}}
    return {"workers": workers or None, "allow_other_workers": bool(workers)}


def gpu_worker(device: str) -> dict[str, Any]:
    """Return the arguments of a `Nanny` whose worker has this device alone."""
    return {"resources": {RESOURCE: 1}, "env": {VISIBLE: device}}


_taken: set[int] = set()
_lock = threading.Lock()


@contextmanager
def claimed(gpu: bool) -> Iterator[dict[str, str]]:
    """Give the environment for a task's child. With `gpu`, it has a device to itself."""
    if not gpu:
        yield {}
        return
    with _lock:
        index = next(index for index in itertools.count() if index not in _taken)
        _taken.add(index)
    try:
        yield {VISIBLE: device_name(index), _HAS_DEVICE: "1"}
    finally:
        _taken.discard(index)


def has_device() -> bool:
    """Say whether this process is a child that was given a GPU."""
    return _HAS_DEVICE in os.environ


@contextmanager
def connect(address: str, again: bool) -> Iterator["Client"]:
    """Give a client of a running scheduler. One that is reached `again` gets more time."""
    from distributed import Client

    seconds = RECONNECT_SECONDS if again else CONNECT_SECONDS
    try:
        with log.phase(f"Connecting to {address}"):
            client = Client(address, timeout=seconds, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        cause = f"within {seconds:.0f} s" if isinstance(error, OSError) else f"({error})"
        raise (ClusterError if again else InputError)(
            f"No Dask scheduler answered at {address} {cause}. Check the address "
            "(tcp://HOST:PORT) and that the scheduler runs, or leave it out to use local workers."
        ) from None

    def watch() -> None:
        """Most of Dask's calls would wait for ever for a scheduler that hangs."""
        try:
            _workers(client)
        except ClusterError:
            with suppress(Exception):
                client.close(timeout=1)

    with client, every(WATCH_SECONDS, watch):
        yield client


@contextmanager
def asking_for(client: "Client", gpu: bool) -> Iterator[None]:
    """Keep a task of a role waiting, because an adaptive cluster grows only for one."""
    waiting = client.submit(int, key=f"oarlock-wants-{unique_name()}", **placement(gpu, []))
    try:
        yield
    finally:
        waiting.release()


def wait_for_workers(
    client: "Client", gpu: bool = False, check: Callable[[], None] = lambda: None
) -> None:
    """Wait until there is a worker of a role. `check` is called meanwhile, and may raise."""
    if slots_of(client, gpu):
        return
    kind = "GPU worker" if gpu else "worker"
    name = f"Waiting up to {WORKER_SECONDS} s for a {kind} to join"
    with asking_for(client, gpu), log.phase(name) as wait:
        while not slots_of(client, gpu):
            if wait.elapsed > WORKER_SECONDS:
                raise ClusterError(f"The cluster has no {kind}s. Start some and run again.")
            check()
            time.sleep(0.2)


def check_visible(client: "Client", locations: list[Location]) -> None:
    """Refuse paths that a worker cannot see, and workers without Oarlock, before work starts."""
    wait_for_workers(client)

    # Nested, so that it travels by value to a worker that cannot import this module.
    async def missing(urls: list[str]) -> list[str] | None:
        import asyncio

        try:
            from oarlock.storage.location import unseen
        except ImportError:
            return None
        # On the worker's own thread, slow storage would stop its heartbeat.
        return await asyncio.to_thread(unseen, urls)

    answers = client.run(missing, [location.url for location in locations], on_error="ignore")
    for worker, unseen in answers.items():
        if unseen is None:
            raise InputError(f"Worker {worker} cannot import Oarlock. Install it there.")
        if unseen:
            raise InputError(
                f"Worker {worker} cannot see {unseen[0]}. Put inputs and outputs on storage "
                "that has the same address on every worker, and give each the credentials."
            )


def cancellation() -> Callable[[], bool]:
    """Return a test of whether the current task is unwanted. Dask never stops a running one."""
    from distributed import get_worker

    worker = get_worker()
    key = worker.get_current_task()

    def cancelled() -> bool:
        task = worker.state.tasks.get(key)
        closing = worker.status.name in ("closing", "closed", "failed")
        return closing or task is None or task.state == "cancelled"

    return cancelled
