"""The Prefect server of a run: the configured one, or else an embedded one on loopback."""

import gc
import os
import secrets
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from oarlock import log
from oarlock.errors import InputError, OarlockError
from oarlock.runtime.child import Child, Exited, Parent
from oarlock.runtime.signals import on_stop_signals
from oarlock.storage.location import Location

START_SECONDS = 300.0
USUAL_PORT = 4200


class PrefectServer:
    """Begins to start at once, so that other work can overlap it. Use before importing Prefect."""

    def __init__(self, standing: bool = False) -> None:
        """A standing server has a UI and runs schedules. Any other only records one run."""
        self.url: str | None = None
        """Of the embedded server, once `configure` has found that there is one."""
        self._child: Child | None = None
        self._secret = None if standing else f"oarlock:{secrets.token_hex(16)}"
        if not os.environ.get("PREFECT_API_URL"):
            settings = {"PREFECT_SERVER_API_HOST": "127.0.0.1", "PREFECT_UI_API_URL": "/api"}
            if self._secret:
                settings.update(
                    PREFECT_SERVER_API_AUTH_STRING=self._secret,
                    PREFECT_SERVER_REGISTER_BLOCKS_ON_START="false",
                    PREFECT_UI_ENABLED="false",
                )
            self._child = Child(__name__, settings)
            self._child.send(standing)

    def configure(self) -> None:
        """Point this process's Prefect at the server."""
        if self._child is not None:
            self.url = self._answer(self._child)
        if self._child is not None and self.url:
            self._child.send("go")
            os.environ["PREFECT_API_URL"] = self.url
            if self._secret:
                os.environ["PREFECT_API_AUTH_STRING"] = self._secret

    def wait(self) -> None:
        if self._child is not None and self.url:
            self._answer(self._child)
            return
        from prefect import get_client

        with log.phase("Connecting to Prefect"), get_client(sync_client=True) as client:
            if error := client.api_healthcheck():
                raise InputError(
                    f"The Prefect server at {Location(str(client.api_url))} does not answer "
                    f"({error}). Start it, or unset PREFECT_API_URL to use an embedded one."
                )

    def _answer(self, child: Child) -> Any:
        with log.phase("Starting an embedded Prefect server"):
            if (message := child.answer(START_SECONDS)) is None:
                raise OarlockError(f"Prefect's server did not start in {START_SECONDS:.0f} s.")
        if isinstance(message, Exited):
            raise OarlockError(f"The embedded Prefect server {message}")
        return message

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._child is not None:
            self._child.close()


@contextmanager
def without_collections() -> Iterator[None]:
    """Loading Prefect makes many lasting objects, which Python would keep searching for garbage."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def main(parent: Parent) -> None:
    """In the embedded server's process. Sends its address, or nothing if one is configured."""
    # SLURM and systemd signal every process of a job, and the run has yet to record its end.
    on_stop_signals(signal.SIG_IGN)
    standing = parent.receive()

    from prefect.settings import get_current_settings

    settings = get_current_settings()
    if settings.api.url:
        parent.send("")
        return
    listener = _listen(USUAL_PORT if standing else 0)
    parent.send(f"http://127.0.0.1:{listener.getsockname()[1]}/api")

    with without_collections():
        import locket
        import uvicorn
        from prefect.server.api.server import create_app

        app = create_app(ephemeral=not standing, webserver_only=not standing, final=True)
    # Only now is the database touched: a run that fails its checks kills this process.
    parent.receive()
    Path(settings.home).mkdir(parents=True, exist_ok=True)
    migrating = locket.lock_file(Path(settings.home) / "oarlock-start.lock")

    class Server(uvicorn.Server):
        def handle_exit(self, *_: Any) -> None:
            """It ends with its parent."""

        async def startup(self, sockets: Any = None) -> None:
            with migrating:
                await super().startup(sockets)
            if self.started:
                parent.send("ready")

    Server(uvicorn.Config(app, log_level="error", lifespan="on")).run([listener])


def _listen(port: int) -> socket.socket:
    try:
        return socket.create_server(("127.0.0.1", port))
    except OSError:
        return socket.create_server(("127.0.0.1", 0))
