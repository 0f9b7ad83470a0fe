"""`oarlock worker`: this machine's cores or GPUs as workers of a scheduler elsewhere."""

import asyncio
import logging
import os
import socket
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import AsyncExitStack
from typing import Any

from distributed import Nanny, Security
from distributed.comm import get_address_host_port
from distributed.utils import get_ip, get_ip_interface

from oarlock import progress
from oarlock.cluster.local import NO_DASHBOARD, spawning_workers
from oarlock.cluster.roles import gpu_worker
from oarlock.errors import ClusterError, InputError, describe

JOIN_SECONDS = 120.0
LEAVE_SECONDS = 30.0


def serve_workers(
    address: str, cpus: int, devices: Sequence[str], security: Security | None = None
) -> None:
    """Until the scheduler closes. Each worker listens on the interface that leads to it."""
    kinds: list[dict[str, Any]] = [*[{}] * cpus, *map(gpu_worker, devices)]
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
        with progress.phase(f"Waiting up to {JOIN_SECONDS:.0f} s for the scheduler at {address}"):
            joined.wait()
        if not over.done():
            progress.say(
                f"{socket.gethostname()}: {cpus} CPU and {len(devices)} GPU worker(s) "
                f"have joined {address}."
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
            dashboard=False,
            dashboard_address=NO_DASHBOARD,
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
