"""CPU and GPU workers: a worker has the GPU role if it carries the `GPU` resource."""

import itertools
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from oarlock.cluster.cuda import VISIBLE, device_name, usable_devices
from oarlock.errors import ClusterError, InputError

if TYPE_CHECKING:
    from distributed import Client

RESOURCE = "GPU"
ANSWER_SECONDS = 60
_HAS_DEVICE = "OARLOCK_HAS_DEVICE"


@dataclass(frozen=True)
class Gpus:
    """What the user asked for."""

    count: int = 0
    first: int = 0

    @classmethod
    def of(cls, gpus: int | None, gpu_id: int | None) -> "Gpus":
        """`gpu_id` is spaCy's, for which -1 means none."""
        if gpus is not None and gpu_id is not None:
            raise InputError("Give --gpus or --gpu-id, not both.")
        if gpus is not None and gpus < 0:
            raise InputError(f"--gpus must be 0 or more, not {gpus}.")
        return cls(1, gpu_id) if gpu_id is not None and gpu_id >= 0 else cls(gpus or 0)

    def unless(self, dry_run: bool) -> "Gpus":
        """A dry run takes none, so that it can be made where there is a network and no GPU."""
        return Gpus() if dry_run else self

    def local_devices(self) -> list[str]:
        if not self.count:
            return []
        devices = usable_devices()
        if self.first + self.count > len(devices):
            asked = f"--gpu-id {self.first}" if self.first else f"--gpus {self.count}"
            raise InputError(f"{asked} needs more than this machine's {len(devices)} GPU(s).")
        return devices[self.first : self.first + self.count]


def slots(client: "Client", gpu: bool) -> dict[str, int]:
    """How many tasks of a role each worker can run. GPU workers do CPU work if no other can."""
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


def addresses(client: "Client") -> set[str]:
    return set(_workers(client))


def _workers(client: "Client") -> dict[str, Any]:
    # Not `scheduler_info`, which hides a failure behind the answer that it had before.
    with suppress(OSError, AttributeError, RuntimeError):
        if client.status == "running":
            asked = client.scheduler.identity
            return client.sync(asked, n_workers=-1, callback_timeout=ANSWER_SECONDS)["workers"]
    raise ClusterError("The Dask scheduler is gone. The same command resumes.")


def placement(gpu: bool, workers: list[str]) -> dict[str, Any]:
    """Arguments of `Client.submit`. A hard pin would wait for ever if its worker died."""
    return {
        "workers": workers or None,
        "allow_other_workers": bool(workers),
        "resources": {RESOURCE: 1} if gpu else None,
    }


def gpu_worker(device: str) -> dict[str, Any]:
    """Arguments of a `Nanny` whose worker has this device alone."""
    return {"resources": {RESOURCE: 1}, "env": {VISIBLE: device}}


_taken: set[int] = set()
_lock = threading.Lock()


@contextmanager
def claimed(gpu: bool) -> Iterator[dict[str, str]]:
    """The environment for a task's child: with `gpu`, a device that no other task here holds."""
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
    """Whether this process is a child that was given a GPU."""
    return _HAS_DEVICE in os.environ
