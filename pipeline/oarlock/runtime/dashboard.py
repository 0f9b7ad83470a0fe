"""Dask's dashboard, which a scheduler in this process serves on loopback if it is asked for."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from typing import TYPE_CHECKING

from oarlock import log
from oarlock.errors import InputError

if TYPE_CHECKING:
    from distributed import Client

USUAL_PORT = 8787
_ROUTES = ["distributed.http.scheduler.info", "distributed.http.statics"]
"""Dask's own list has a proxy too, which would lead to the workers' ports."""


def check_installed() -> None:
    """Refuse `--dashboard` where Bokeh, which draws it, is missing."""
    if not find_spec("bokeh"):
        raise InputError("--dashboard needs Oarlock's extra `dashboard`. Install it.")


@contextmanager
def serving(is_wanted: bool) -> Iterator[str]:
    """Give the HTTP address for a scheduler that starts in this block, which is on loopback."""
    import dask

    if not is_wanted:
        yield "127.0.0.1:0"
        return
    port = _free_port()
    # By default, any web page that is open in the user's browser could read the dashboard.
    origins = [f"127.0.0.1:{port}", f"localhost:{port}"]
    settings = {
        "distributed.scheduler.http.routes": _ROUTES,
        "distributed.scheduler.dashboard.bokeh-application.allow_websocket_origin": origins,
    }
    with dask.config.set(settings):
        yield f"127.0.0.1:{port}"


def _free_port() -> int:
    with suppress(OSError), socket.create_server(("127.0.0.1", USUAL_PORT)):
        return USUAL_PORT
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def announce(client: "Client") -> None:
    """Print the dashboard's address. It is on loopback, whatever address the scheduler has."""
    port = client.scheduler_info()["services"]["dashboard"]
    log.info(f"Dask's dashboard is at http://127.0.0.1:{port}/status")
