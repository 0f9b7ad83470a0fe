"""Joining a cluster that someone else runs."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from oarlock import progress
from oarlock.cluster import roles
from oarlock.errors import ClusterError, InputError
from oarlock.storage.location import Location

if TYPE_CHECKING:
    from distributed import Client

CONNECT_SECONDS = 4
WORKER_SECONDS = 600


@contextmanager
def connect(address: str | None, seconds: float = CONNECT_SECONDS) -> Iterator["Client | None"]:
    """A client for the scheduler at an address, or None where there is no address."""
    if address is None:
        yield None
        return
    from distributed import Client

    try:
        with progress.phase(f"Connecting to {address}"):
            client = Client(address, timeout=seconds, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        cause = f"within {seconds:.0f} s" if isinstance(error, OSError) else f"({error})"
        raise InputError(
            f"No Dask scheduler answered at {address} {cause}. Check the address "
            "(tcp://HOST:PORT) and that the scheduler runs, or leave it out to use local workers."
        ) from None
    with client:
        yield client


def wait_for_workers(
    client: "Client", gpu: bool = False, check: Callable[[], None] = lambda: None
) -> None:
    """Until there is one of a role. `check` may raise."""
    kind = "GPU worker" if gpu else "worker"
    with progress.phase(f"Waiting up to {WORKER_SECONDS} s for a {kind} to join") as wait:
        while not roles.slots(client, gpu):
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
