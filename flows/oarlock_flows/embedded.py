"""The main function of an embedded Prefect server's process."""

import signal
import socket
from pathlib import Path
from typing import Any

from oarlock.runtime.child import Parent
from oarlock.runtime.signals import on_stop_signals
from oarlock_flows.loading import without_collections

USUAL_PORT = 4200


def main(parent: Parent) -> None:
    """Sends the settings by which to reach the server, or None if one is configured already."""
    # SLURM and systemd signal every process of a job, and the run has yet to record its end.
    on_stop_signals(signal.SIG_IGN)
    standing = parent.receive()

    from prefect.settings import get_current_settings

    settings = get_current_settings()
    if settings.api.url:
        parent.send(None)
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
