"""The Prefect server of a run: the configured one, or else an embedded one on loopback."""

import os
import secrets
import signal
import socket
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import getproxies

import psutil

from oarlock import log
from oarlock.errors import OarlockError
from oarlock.runtime.child import Child, Exited, Parent, without_collections
from oarlock.runtime.signals import on_stop_signals
from oarlock.threads import every

START_SECONDS = 300.0
MOST_RESTARTS = 2
"""In a row, of a server that does not come up."""
USUAL_PORT = 4200


class PrefectServer(ExitStack):
    """Begins to start at once, so that other work can overlap it. Use before importing Prefect."""

    def __init__(self, standing: bool = False) -> None:
        """A standing server has a UI and runs schedules. Any other only records one run."""
        super().__init__()
        self.url: str | None = None
        """Of the embedded server, once `configure` has found that there is one."""
        self.password: str | None = None
        self.home = ""
        self.takes_logs = True
        """Prefect's settings, as the embedded server's process has read them."""
        self._standing = standing
        self._settings = {"PREFECT_SERVER_API_HOST": "127.0.0.1", "PREFECT_UI_API_URL": "/api"}
        if not standing:
            self._settings.update(
                PREFECT_SERVER_API_AUTH_STRING=f"oarlock:{secrets.token_hex(16)}",
                PREFECT_SERVER_REGISTER_BLOCKS_ON_START="false",
                PREFECT_SERVER_CSRF_PROTECTION_ENABLED="false",
                PREFECT_UI_ENABLED="false",
            )
        self._is_ready = False
        self._fault: str | None = None
        self._restarts = 0
        self._child: Child | None = None
        if not os.environ.get("PREFECT_API_URL"):
            self._start(USUAL_PORT if standing else 0)
            self.callback(self._stop)

    @property
    def is_starting(self) -> bool:
        return bool(self.url) and not self._is_ready and not self._fault

    def configure(self) -> None:
        """Point this process's Prefect at the server."""
        if self._child is None:
            return
        answer = self._child.answer(START_SECONDS)
        if not isinstance(answer, tuple):
            raise OarlockError(f"The embedded Prefect server {answer or 'did not start in time.'}")
        self.url, self.password, self.home, self.takes_logs = answer
        if self.url:
            self._child.send("go")
            os.environ["PREFECT_API_URL"] = self.url
            if self.password:
                os.environ["PREFECT_API_AUTH_STRING"] = self.password
            self.enter_context(every(0.1, self._watch))

    def wait(self) -> None:
        with log.phase("Starting an embedded Prefect server"):
            while self.is_starting:
                time.sleep(0.05)
        if self._fault:
            raise OarlockError(self._fault)

    def _start(self, port: int) -> None:
        # With an address in its environment, it would take that for another server's.
        self._child = Child(__name__, {**self._settings, "PREFECT_API_URL": ""})
        self._child.send((self._standing, port))
        self._began, self._is_ready = time.monotonic(), False

    def _stop(self) -> None:
        if self._child:
            self._child.close()

    def _watch(self) -> None:
        """A server that has died, or that a signal has stopped, is replaced."""
        assert self._child and self.url
        if self._fault:
            return
        message, cause = self._child.answer(0), None
        self._is_ready |= message == "ready"
        with suppress(psutil.Error):
            if psutil.Process(self._child.pid).status() == psutil.STATUS_STOPPED:
                cause = "was stopped"
        if not self._is_ready and time.monotonic() - self._began > START_SECONDS:
            cause = f"did not start in {START_SECONDS:.0f} s"
        if not isinstance(message, Exited) and not cause:
            return
        self._child.close()
        self._restarts = 1 if self._is_ready else self._restarts + 1
        if self._restarts > MOST_RESTARTS:
            self._fault = f"The embedded Prefect server {cause or message.how}."
            log.debug(f"It {cause or message}")
            log.warning(f"{self._fault} Check that PREFECT_HOME can be written. --debug says more.")
            return
        log.warning(f"the embedded Prefect server {cause or message.how}. Starting it again.")
        self._start(urlsplit(self.url).port or 0)
        self._child.send("go")


def bypass_proxies() -> None:
    """HTTP clients send even a request for loopback to a proxy, unless they are told not to."""
    proxies = getproxies()
    if proxies.keys() - {"no"} and (given := proxies.get("no", "")) != "*":
        hosts = ",".join(dict.fromkeys(filter(None, [*given.split(","), "127.0.0.1", "localhost"])))
        os.environ.update(no_proxy=hosts, NO_PROXY=hosts)
        for scheme in proxies.keys() - {"no"}:  # These would hide those of macOS or Windows.
            os.environ.setdefault(f"{scheme}_proxy", proxies[scheme])


def main(parent: Parent) -> None:
    """In the embedded server's process. If it is needed, it sends its address and settings."""
    # SLURM and systemd signal every process of a job, and the run has yet to record its end.
    on_stop_signals(signal.SIG_IGN)
    standing, port = parent.receive()
    del os.environ["PREFECT_API_URL"]

    with without_collections():
        from prefect.settings import get_current_settings

    settings = get_current_settings()
    if settings.api.url:
        parent.send((None, None, "", True))
        return
    listener, secret = _listen(port), settings.server.api.auth_string
    url = f"http://127.0.0.1:{listener.getsockname()[1]}/api"
    parent.send(
        (
            url,
            secret and secret.get_secret_value(),
            str(settings.home),
            settings.logging.to_api.enabled,
        )
    )

    with without_collections():
        import locket
        import uvicorn
        from prefect.server.api.server import create_app

        app = create_app(ephemeral=not standing, webserver_only=not standing, final=True)
    # Only now is the database touched: a run that fails its checks kills this process.
    parent.receive()
    Path(settings.home).mkdir(0o700, parents=True, exist_ok=True)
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
