"""A cluster from the tasks of one `srun`: the first runs the command, and the others serve it."""

import os
import re
import shutil
import socket
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from oarlock import log
from oarlock.errors import ClusterError
from oarlock.runtime import dashboard
from oarlock.runtime.cuda import usable_devices
from oarlock.runtime.signals import on_stop_signals
from oarlock.runtime.workers import addresses_of
from oarlock.storage.location import Location

if TYPE_CHECKING:
    from distributed import Client

MEETING_SECONDS = 180.0
_ADDRESS = "address"


@dataclass(frozen=True)
class SlurmTask:
    """This process, as one of the tasks that an `srun` has started."""

    number: int
    tasks: int
    folder: Path
    """Where the tasks meet. The working directory has to be shared."""

    @classmethod
    def current(cls) -> "SlurmTask | None":
        """Return this task, or None unless `srun` has started it together with others."""
        environ = os.environ
        if int(environ.get("SLURM_STEP_NUM_TASKS", 1)) < 2 or "SLURM_PROCID" not in environ:
            return None
        step = "-".join(
            environ.get(f"SLURM_{n}", "0") for n in ("JOB_ID", "RESTART_COUNT", "STEP_ID")
        )
        number, tasks = int(environ["SLURM_PROCID"]), int(environ["SLURM_STEP_NUM_TASKS"])
        return cls(number, tasks, Path.cwd() / f".oarlock-slurm-{step}")

    def serve(self, gpus: bool) -> None:
        """In every task but the first, offer workers until the first has finished."""
        from oarlock.runtime.keys import keys_in
        from oarlock.runtime.local import serve_workers

        # SLURM warns every task. The first has the ranks save, for which it needs these workers.
        on_stop_signals(lambda *_: None)
        devices = _devices() if gpus else []
        with log.phase(f"Task {self.number} is waiting for the first") as wait:
            while _ADDRESS not in Location.of(self.folder).names():
                if wait.elapsed > MEETING_SECONDS:
                    raise ClusterError(
                        f"{self.folder} did not appear in {MEETING_SECONDS:.0f} s. "
                        "Run srun from a folder that all the nodes share."
                    )
                time.sleep(0.2)
        (self.folder / f"task-{self.number}-{_cores() + len(devices)}").touch()
        address = (self.folder / _ADDRESS).read_text()
        serve_workers(address, _cores(), devices, keys_in(self.folder))

    @contextmanager
    def lead(self, gpus: bool, has_dashboard: bool = False) -> Iterator["Client"]:
        """In the first task, run the scheduler, and give its client once the others have joined."""
        from oarlock.runtime.keys import make_keys
        from oarlock.runtime.local import local_cluster

        devices = _devices() if gpus else []
        if has_dashboard:
            dashboard.check_installed()
        with ExitStack() as stack:
            self.folder.mkdir(mode=0o700)
            stack.callback(shutil.rmtree, self.folder, ignore_errors=True)
            cluster = local_cluster(
                _cores(), devices, _host(), make_keys(self.folder), has_dashboard
            )
            with log.phase("Starting the scheduler"), ThreadPoolExecutor(1) as thread:
                client = thread.submit(stack.enter_context, cluster).result()
            Location.of(self.folder / _ADDRESS).write(client.scheduler.address.encode())
            if has_dashboard:
                dashboard.announce(client)
            self._gather(client, _cores() + len(devices))
            yield client

    def _gather(self, client: "Client", own: int) -> None:
        with log.phase(f"Waiting for the workers of {self.tasks} SLURM tasks") as wait:
            while wait.elapsed < MEETING_SECONDS:
                offered = [int(file.name.rpartition("-")[2]) for file in self.folder.glob("task-*")]
                present = len(addresses_of(client))
                if len(offered) == self.tasks - 1 and present >= own + sum(offered):
                    log.info(
                        f"{present} workers of {self.tasks} SLURM tasks have joined, over TLS."
                    )
                    return
                time.sleep(0.2)
        log.warning(
            f"going on with {present} workers, as some tasks have not joined. They need "
            f"to see {self.folder} and to reach {client.scheduler.address} (OARLOCK_INTERFACE)."
        )


def _tasks_on_node() -> int:
    """SLURM writes the counts as in `2(x3),1`."""
    listed = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", "1"))
    counts = [int(count) for count, times in listed for _ in range(int(times or 1))]
    return counts[min(int(os.environ.get("SLURM_NODEID", 0)), len(counts) - 1)]


def _cores() -> int:
    on_node = int(os.environ.get("SLURM_CPUS_ON_NODE", 1))
    return int(os.environ.get("SLURM_CPUS_PER_TASK", 0)) or max(on_node // _tasks_on_node(), 1)


def _devices() -> list[str]:
    """Return this task's GPUs. Unless each was given its own, a node's tasks divide them."""
    devices = usable_devices()
    if "SLURM_GPUS_PER_TASK" in os.environ:
        return devices
    return devices[int(os.environ.get("SLURM_LOCALID", 0)) :: _tasks_on_node()]


def _host() -> str:
    from distributed.utils import get_ip_interface

    if interface := os.environ.get("OARLOCK_INTERFACE"):
        return get_ip_interface(interface)
    if os.environ.get("SLURM_STEP_NUM_NODES", "1") == "1":
        return "127.0.0.1"
    named = socket.gethostbyname(socket.gethostname())
    # Debian gives a machine's own name a loopback address.
    return os.environ.get("SLURM_LAUNCH_NODE_IPADDR", named) if named.startswith("127.") else named
