"""The Dask task that runs one rank as a child process, and relays between it and the driver."""

import queue
import time
from dataclasses import dataclass
from typing import Any

from distributed import Variable, get_client, get_worker

from oarlock.cluster import roles
from oarlock.cluster.child import Child, Exited, Printed
from oarlock.cluster.task import cancellation

POLL_SECONDS = 0.5
HEARTBEAT_SECONDS = 60.0
"""A rank is ended when its driver has been silent for this long."""


@dataclass(frozen=True)
class Program:
    module: str
    """Its `main` runs in each rank's process."""
    work: bytes
    """Pickled. A worker that had to open it would import spaCy."""
    gpu: bool


def supervise(program: Program, rank: int, address: str, channel: str) -> None:
    worker = get_worker()

    def tell(event: dict[str, Any]) -> None:
        worker.log_event(channel, {**event, "rank": rank})

    if worker.address != address:
        tell({"kind": "exited", "how": f"could not be placed on {address}"})
        return
    cancelled = cancellation()
    control = Variable(channel, client=get_client())
    orders: dict[str, Any] = {}
    heard, polled = time.monotonic(), 0.0
    with (
        roles.claimed(program.gpu) as device,
        Child(program.module, {"OARLOCK_RANK": str(rank), **device}) as child,
    ):
        child.send((program.work, rank, worker.ip))
        while not cancelled() and time.monotonic() - heard < HEARTBEAT_SECONDS:
            try:
                message = child.messages.get(timeout=0.2)
            except queue.Empty:
                message = None
            if isinstance(message, Exited):
                tell({"kind": "exited", "how": message.how})
                return
            if isinstance(message, Printed):
                tell({"kind": "printed", "line": message.line})
            elif message is not None:
                tell(message)
            if time.monotonic() - polled > POLL_SECONDS:
                polled = time.monotonic()
                try:
                    latest = control.get(timeout=10)
                except (TimeoutError, OSError):
                    continue
                if latest.get("over"):
                    return
                if "addresses" in latest and "addresses" not in orders:
                    child.send(latest["addresses"])
                if "stop" in latest and "stop" not in orders:
                    child.send("stop")
                heard = heard if latest == orders else polled
                orders = latest
