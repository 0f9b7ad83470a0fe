"""Requests to Prefect's API, which a thread sends in order. The work never waits for the server.

What the server has not taken when the run ends is kept in Prefect's home, for the next to send.
"""

import json
import re
import threading
import time
import uuid
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import copy_context
from itertools import islice, takewhile
from pathlib import Path
from typing import Any, NamedTuple, Self

import httpx

from oarlock import log
from oarlock.errors import OarlockError, describe
from oarlock.storage.fingerprint import fingerprint
from oarlock.storage.location import Location
from oarlock_flows.server import PrefectServer, bypass_proxies

FORMAT_VERSION = 1
REQUEST_SECONDS = 10.0
PAUSE_SECONDS = 0.5
MOST_TRIES = 4
"""Of a request that fails in the server. It may be the request's fault, and others are waiting."""
LOGS = "/logs/"
_OUTAGES = (408, 429, 502, 503, 504)
_ID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")


class Request(NamedTuple):
    alias: str
    """Stands, in later requests, for the id of what this one creates."""
    method: str
    path: str
    body: Any


@contextmanager
def connected(server: PrefectServer | None = None) -> Iterator[Any]:
    """A run's own server needs none of Prefect's client, which takes over a second to load."""
    bypass_proxies()
    if server and server.url:
        auth = tuple((server.password or ":").split(":", 1))
        hooks = {"response": [httpx.Response.raise_for_status]}
        own: Any = {"auth": auth, "event_hooks": hooks, "trust_env": False}
        with httpx.Client(base_url=server.url, timeout=REQUEST_SECONDS, **own) as plain:
            yield plain
        return
    from prefect.client.orchestration import get_client
    from prefect.settings import PREFECT_CLIENT_MAX_RETRIES, temporary_settings

    with (
        temporary_settings({PREFECT_CLIENT_MAX_RETRIES: 0}),
        get_client({"timeout": REQUEST_SECONDS}, sync_client=True) as client,
    ):
        yield client


class Outbox:
    def __init__(self, patience: float, server: PrefectServer | None = None) -> None:
        """At its end, it waits for as long as the server has not been out for `patience` s."""
        self._patience = patience
        self._server = server
        self._waiting: deque[Request] = deque()
        self._ids: dict[str, str] = {}
        self._answered = time.monotonic()
        self._failures = 0
        self._is_out = self._has_lost = self._is_closed = False
        self._added = threading.Event()
        self._is_set_up = False

    @property
    def is_empty(self) -> bool:
        return not self._waiting

    @property
    def is_for_own_server(self) -> bool:
        return bool(self._server and (self._server.url or not self._is_set_up))

    def add(self, path: str, body: Any, method: str = "POST") -> str:
        self._waiting.append(request := Request(str(uuid.uuid4()), method, path, body))
        self._added.set()
        return request.alias

    def id_of(self, alias: str, seconds: float) -> str | None:
        """The server's id for what a request creates, once it has answered. Any other id stays."""
        began = time.monotonic()
        with log.phase("Waiting for Prefect to record the run"):
            while any(request.alias == alias for request in self._waiting.copy()):
                if not self._is_patient(began, seconds):
                    return None
                time.sleep(0.02)
        return self._ids.get(alias, alias)

    def __enter__(self) -> Self:
        threading.Thread(target=copy_context().run, args=[self._work], daemon=True).start()
        return self

    def _set_up(self) -> None:
        try:
            if self._server:
                self._server.configure()
        except OarlockError as error:
            log.warning(f"{error} The run goes on, and is reported by the next.")
            self._is_closed = True
        for file in () if self._is_closed else reversed(unsent(self._server)):
            with suppress(OSError, ValueError):
                if (stored := json.loads(file.read_bytes()))["version"] <= FORMAT_VERSION:
                    file.unlink()  # Of two runs that start together, it fails for one.
                    self._ids.update(stored["ids"])
                    self._waiting.extendleft(Request(*one) for one in reversed(stored["requests"]))

    def _is_patient(self, began: float, seconds: float) -> bool:
        waited = time.monotonic() - max(began, self._answered)
        return not self._is_closed and (not self._is_set_up or waited < seconds)

    def __exit__(self, *_: object) -> None:
        try:
            self.flush()
        finally:
            self._is_closed = True
            if self._waiting:
                self._store()

    def flush(self) -> bool:
        """Says whether all has been sent."""
        began = time.monotonic()
        with log.phase("Reporting to Prefect"):
            while (self._waiting or not self._is_set_up) and self._is_patient(
                began, self._patience
            ):
                time.sleep(0.02)
        if self._waiting:
            self._patience = 0
        return not self._waiting

    def _store(self) -> None:
        requests = list(self._waiting.copy())
        stored = {"version": FORMAT_VERSION, "ids": self._ids.copy(), "requests": requests}
        file = Location.of(_folder(self._server) / f"{time.time_ns()}.json")
        try:
            file.write(json.dumps(stored).encode())
            log.warning("Prefect has not heard how this run ended. The next run will tell it.")
        except OSError as error:
            log.warning(f"Prefect has not heard how this run ended ({error.strerror}).")

    def _work(self) -> None:
        try:
            self._set_up()
        finally:
            self._answered, self._is_set_up = time.monotonic(), True
        while not self._is_closed:
            if self._server and self._server.is_starting:
                self._answered = time.monotonic()
                time.sleep(0.05)
                continue
            try:
                with connected(self._server) as client:
                    self._send_all(client)
            except Exception as error:
                self._failures += 1
                is_lasting = isinstance(error, httpx.TimeoutException) or self._failures > 5
                if is_lasting and not self._is_out and not self._is_closed:
                    self._is_out = True
                    log.warning(
                        f"Prefect's server does not answer ({type(error).__name__}). "
                        "The work goes on, and is reported when the server is back."
                    )
                time.sleep(PAUSE_SECONDS)

    def _send_all(self, client: Any) -> None:
        while not self._is_closed:
            self._added.clear()
            if not self._waiting:
                self._added.wait(PAUSE_SECONDS)
                continue
            first = self._waiting[0]
            logs = list(takewhile(lambda one: one.path == LOGS, islice(self._waiting.copy(), 200)))
            if not logs or _settings(self._server)[2]:
                self._send(
                    client, first._replace(body=[one.body for one in logs]) if logs else first
                )
            for _ in range(len(logs) or 1):
                self._waiting.popleft()
            self._answered, self._failures = time.monotonic(), 0
            if self._is_out:
                self._is_out = False
                log.info("Prefect's server answers again.")

    def _send(self, client: Any, request: Request) -> None:
        """Raises if the server is out."""
        text = _ID.sub(lambda found: self._ids.get(found[0], found[0]), json.dumps(request[1:]))
        method, path, body = json.loads(text)
        for tries in range(1, MOST_TRIES + 1):
            try:
                response = client.request(method, path, json=body)
                break
            except httpx.HTTPStatusError as error:
                if (status := error.response.status_code) in _OUTAGES:
                    raise
                # 403 is also the answer to a CSRF token from before a restart.
                if (status >= 500 or status == 403) and tries < MOST_TRIES:
                    time.sleep(PAUSE_SECONDS)
                    continue
                if not self._has_lost:
                    self._has_lost = True
                    cause = describe(error).splitlines()[0]
                    log.warning(f"Prefect's record of this run is not whole ({cause}).")
                return
        with suppress(ValueError, LookupError, TypeError):
            self._ids[request.alias] = response.json()["id"]


def unsent(server: PrefectServer | None) -> list[Path]:
    return sorted(_folder(server).glob("*.json"))


def _folder(server: PrefectServer | None) -> Path:
    home, name, _ = _settings(server)
    return Path(home) / "oarlock-unsent" / name


def _settings(server: PrefectServer | None) -> tuple[Any, str, bool]:
    """Prefect's home, a name for the server's database, and whether logs are sent there."""
    if server and server.url:
        return server.home, "embedded", server.takes_logs
    from prefect.settings import get_current_settings

    found = get_current_settings()
    name = fingerprint(found.api.url) if found.api.url else "embedded"
    return found.home, name, found.logging.to_api.enabled
