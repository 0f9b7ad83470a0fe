"""Dask's dashboard, which a scheduler in this process serves on loopback if it is asked for."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import TYPE_CHECKING

from oarlock import log
from oarlock.errors import InputError

if TYPE_CHECKING:
    from distributed import Client

_SETTINGS = {
    # Dask's own list has a proxy too, which would lead to the workers' ports.
    "distributed.scheduler.http.routes": [
        "distributed.http.scheduler.info",
        "distributed.http.statics",
    ],
    # By default, any web page that is open in the user's browser could read the dashboard.
    "distributed.scheduler.dashboard.bokeh-application.allow_websocket_origin": [
        "127.0.0.1:*",
        "localhost:*",
    ],
}


def check_installed() -> None:
    """Refuse `--dashboard` where Bokeh, which draws it, is missing."""
    if not find_spec("bokeh"):
        raise InputError("--dashboard needs Oarlock's extra `dashboard`. Install it.")


@contextmanager
def serving(is_wanted: bool) -> Iterator[None]:
    """Have a scheduler that starts in this block serve the dashboard's pages, if it is wanted."""
    import dask

    with dask.config.set(_SETTINGS if is_wanted else {}):
        yield


def announce(client: "Client") -> None:
    """Print the dashboard's address. It is on loopback, whatever address the scheduler has."""
    port = client.scheduler_info()["services"]["dashboard"]
    log.info(f"Dask's dashboard is at http://127.0.0.1:{port}/status")
