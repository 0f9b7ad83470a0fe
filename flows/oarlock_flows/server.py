"""The Prefect server of a run: the configured one, or else an embedded one on loopback."""

import logging
import os
import signal
import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import getproxies

import psutil

from oarlock import log
from oarlock.errors import InputError, OarlockError, describe
from oarlock.patches.imports import collect_seldom
from oarlock.runtime.child import Child, Exited, Parent, name_process, without_collections
from oarlock.runtime.signals import on_stop_signals
from oarlock.storage.location import Location
from oarlock.threads import every
from oarlock_flows import password

START_SECONDS = 300.0
MOST_RESTARTS = 2
"""In a row, of a server that does not come up."""
USUAL_PORT = 4200
REQUEST_SECONDS = 5.0
_FOR_ONE_RUN = {
    "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false",
    "PREFECT_SERVER_CSRF_PROTECTION_ENABLED": "false",
    "PREFECT_UI_ENABLED": "false",
    # The database may be a standing server's too, whose automations are that server's to run.
    "PREFECT_SERVER_SERVICES_TRIGGERS_ENABLED": "false",
    # It ends with the run, so it cannot keep events back for a later batch.
    "PREFECT_SERVER_SERVICES_EVENT_PERSISTER_BATCH_SIZE": "1",
}


@dataclass(frozen=True)
class _Access:
    """What the embedded server tells its parent: where it is, and what lets a client in."""

    url: str
    password: str = field(repr=False)
    password_file: Path | None


class PrefectServer(ExitStack):
    """The server that a command reports to. It must be made before Prefect is imported.

    An embedded one begins to start at once, so that other work can overlap that.
    """

    def __init__(self, standing: bool = False) -> None:
        """A standing server has a UI and runs schedules. Any other only records one run."""
        super().__init__()
        self.url: str | None = None
        """Of the embedded server, once `configure` has found that there is one."""
        self.password_file: Path | None = None
        """Has the password of a standing embedded server, unless the user has configured one."""
        self._standing = standing
        self._settings = {"PREFECT_SERVER_API_HOST": "127.0.0.1", "PREFECT_UI_API_URL": "/api"}
        if not standing:
            self._settings.update(_FOR_ONE_RUN)
            self._settings[password.SERVER_VARIABLE] = password.new_password()
        self._is_ready = False
        self._fault: str | None = None
        self._restarts = 0
        self._child: Child | None = None
        if not os.environ.get("PREFECT_API_URL"):
            self._start(USUAL_PORT if standing else 0)
            self.callback(self._stop)

    def configure(self) -> None:
        """Point this process's Prefect at the server."""
        bypass_proxies()
        if self._child is None:
            return
        answer = self._child.answer(START_SECONDS)
        if answer == "configured":
            return
        if isinstance(answer, InputError):
            raise answer
        if not isinstance(answer, _Access):
            raise OarlockError(f"The embedded Prefect server {answer or 'did not start in time.'}")
        self.url, self.password_file = answer.url, answer.password_file
        # A server that replaces this one must let in the same clients.
        self._settings[password.SERVER_VARIABLE] = answer.password
        self._child.send("go")
        os.environ["PREFECT_API_URL"] = self.url
        os.environ[password.CLIENT_VARIABLE] = answer.password
        self.enter_context(every(0.05, self._watch))

    def wait(self) -> None:
        """Wait until an embedded server answers, or raise if it cannot be started."""
        while self.url and not self._is_ready and not self._fault:
            time.sleep(0.01)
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
        if message == "ready":
            self._is_ready = True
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


def quieten() -> None:
    """Keep Prefect's own log off the console, here and in the runs that start from here."""
    # In an outage, the handler "debug" would print every event that could not be sent.
    for handler in ("CONSOLE", "DEBUG"):
        os.environ.setdefault(f"PREFECT_LOGGING_HANDLERS_{handler}_LEVEL", "CRITICAL")
    # These have no handler, and would say "Still processing items" whenever they are drained.
    for worker in ("EventsWorker", "APILogWorker"):
        logging.getLogger(worker).setLevel(logging.ERROR)


@contextmanager
def connected() -> Iterator[Any]:
    """Give a client of Prefect's that does not retry, and waits only briefly for an answer."""
    from prefect.client.orchestration import get_client
    from prefect.settings import PREFECT_CLIENT_MAX_RETRIES, temporary_settings

    with (
        temporary_settings({PREFECT_CLIENT_MAX_RETRIES: 0}),
        get_client({"timeout": REQUEST_SECONDS}, sync_client=True) as client,
    ):
        yield client


def why_unusable() -> str | None:
    """Return why the configured server cannot be used, if it cannot."""
    with connected() as client:
        where = f"The Prefect server at {Location(str(client.api_url))}"
        try:
            client.request("POST", "/flows/count", json={})
        except Exception as error:
            if getattr(getattr(error, "response", None), "status_code", 0) == 401:
                return f"{where} wants a password. Set PREFECT_API_AUTH_STRING to it."
            return f"{where} does not answer ({describe(error).splitlines()[0]})."
    return None


def check_answers() -> None:
    """Refuse to begin with a configured server that cannot be used."""
    if fault := why_unusable():
        raise InputError(f"{fault} Without PREFECT_API_URL, an embedded server is used.")


def bypass_proxies() -> None:
    """Keep HTTP clients from sending a request for loopback to a proxy, as they would."""
    proxies = getproxies()
    if proxies.keys() - {"no"} and (given := proxies.get("no", "")) != "*":
        hosts = ",".join(dict.fromkeys(filter(None, [*given.split(","), "127.0.0.1", "localhost"])))
        os.environ.update(no_proxy=hosts, NO_PROXY=hosts)
        for scheme in proxies.keys() - {"no"}:  # These would hide those of macOS or Windows.
            os.environ.setdefault(f"{scheme}_proxy", proxies[scheme])


def main(parent: Parent) -> None:
    """Be the embedded server, and send how to reach it, unless a profile names another."""
    name_process("oarlock-prefect")
    collect_seldom()
    # SLURM and systemd signal every process of a job, and the run has yet to record its end.
    on_stop_signals(signal.SIG_IGN)
    standing, port = parent.receive()
    del os.environ["PREFECT_API_URL"]

    with without_collections():
        from prefect.settings import get_current_settings

    settings = get_current_settings()
    if settings.api.url:
        parent.send("configured")
        return
    try:
        secret, file = _require_password(settings)
    except InputError as error:
        parent.send(error)
        return
    listener = _listen(port)
    parent.send(_Access(f"http://127.0.0.1:{listener.getsockname()[1]}/api", secret, file))

    with without_collections():
        import locket
        import uvicorn
        from prefect.server.api.server import create_app

        app = create_app(ephemeral=not standing, final=True)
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


def _require_password(settings: Any) -> tuple[str, Path | None]:
    """Have this process's server ask for a password. Return it, and its file if it has one."""
    from prefect.context import refresh_global_settings_context

    if configured := settings.server.api.auth_string:
        return configured.get_secret_value(), None
    file = Path(settings.home).absolute() / password.FILE_NAME
    secret = password.kept_password(file)
    # Temporary settings would not reach every thread and request, and websockets read them anew.
    os.environ[password.SERVER_VARIABLE] = secret
    refresh_global_settings_context()
    return secret, file


def _listen(port: int) -> socket.socket:
    try:
        return socket.create_server(("127.0.0.1", port))
    except OSError:
        return socket.create_server(("127.0.0.1", 0))
