"""From a job's `[cluster]` to its workers, and trying again when they are lost."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from oarlock import progress
from oarlock.errors import ClusterError, InputError
from oarlock.runtime.cluster import Pool
from oarlock.runtime.workers import CONNECT_SECONDS, Gpus, connect
from oarlock.storage.location import Location
from oarlock_flows.sections import Cluster

if TYPE_CHECKING:
    from distributed import Client

T = TypeVar("T")

RETRY_SECONDS = 5.0
RECONNECT_SECONDS = 60.0


@contextmanager
def pool_for(
    settings: Cluster, gpus: Gpus, output: Location, again: bool, client: "Client | None" = None
) -> Iterator[Pool]:
    """`again`: the cluster has answered before, so its address is not to blame."""
    with ExitStack() as stack:
        if settings.kind != "local":
            from oarlock.runtime.managed import Request, managed_pool

            request = Request(settings.kind, settings.options, settings.gpu_options)
            shared = output.parent.path if output.is_local else Path.cwd()
            yield stack.enter_context(
                managed_pool(request, settings.workers, gpus, settings.wait, shared)
            )
            return
        try:
            seconds = RECONNECT_SECONDS if again else CONNECT_SECONDS
            client = client or stack.enter_context(connect(settings.address, seconds))
        except InputError as error:
            raise (ClusterError(str(error)) if again else error) from None
        yield stack.enter_context(Pool(client, settings.workers, gpus))


def with_retries(attempt: Callable[[bool], T], retries: int) -> T:
    """`attempt` is told whether it is a retry. Only a fault of the infrastructure gets one."""
    for number in range(retries):
        try:
            return attempt(number > 0)
        except ClusterError as error:
            pause = min(RETRY_SECONDS * 4**number, 300)
            progress.say(f"Warning: {error}\nRetry {number + 1} of {retries} in {pause:.0f} s.")
            with progress.phase("Waiting to retry"):
                time.sleep(pause)
    return attempt(retries > 0)
