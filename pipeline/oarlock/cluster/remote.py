"""Joining a cluster that someone else runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from oarlock import progress
from oarlock.errors import ClusterError, InputError
from oarlock.storage.location import Location

if TYPE_CHECKING:
    from distributed import Client

CONNECT_SECONDS = 4
WORKER_SECONDS = 600


@contextmanager
def connect(address: str | None) -> Iterator["Client | None"]:
    """A client for the scheduler at an address, or None where there is no address."""
    if address is None:
        yield None
        return
    from distributed import Client

    try:
        with progress.phase(f"Connecting to {address}"):
            client = Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        cause = f"within {CONNECT_SECONDS} s" if isinstance(error, OSError) else f"({error})"
        raise InputError(
            f"No Dask scheduler answered at {address} {cause}. Check the address "
            "(tcp://HOST:PORT) and that the scheduler runs, or leave it out to use local workers."
        ) from None
    with client:
        yield client


def wait_for_workers(client: "Client") -> None:
    if client.nthreads():
        return
    with progress.phase(f"Waiting up to {WORKER_SECONDS} s for a worker to join the cluster"):
        try:
            client.wait_for_workers(1, timeout=WORKER_SECONDS)
        except TimeoutError:
            raise ClusterError("The cluster has no workers. Start some and run again.") from None


def check_visible(client: "Client", locations: list[Location]) -> None:
    """Refuse paths that a worker cannot see, and workers without Oarlock, before work starts."""
    wait_for_workers(client)

    # Nested, so that it travels by value to a worker that cannot import this module.
    def missing(urls: list[str]) -> list[str] | None:
        try:
            from oarlock.storage.location import Location
        except ImportError:
            return None
        return [str(Location(url)) for url in urls if not Location(url).exists()]

    answers = client.run(missing, [location.url for location in locations], on_error="ignore")
    for worker, unseen in answers.items():
        if unseen is None:
            raise InputError(f"Worker {worker} cannot import Oarlock. Install it there.")
        if unseen:
            raise InputError(
                f"Worker {worker} cannot see {unseen[0]}. Put inputs and outputs on storage "
                "that has the same path on every worker."
            )
