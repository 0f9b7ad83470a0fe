"""The Prefect server of a run: the configured one, or else an embedded one on loopback."""

import os
import queue
import secrets
from typing import Any, Self

from oarlock import progress
from oarlock.errors import InputError, OarlockError
from oarlock.runtime.child import Child, Exited, Printed
from oarlock.storage.location import Location

START_SECONDS = 300.0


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
            self._child = Child("oarlock_flows.embedded", settings)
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

        with progress.phase("Connecting to Prefect"), get_client(sync_client=True) as client:
            if error := client.api_healthcheck():
                raise InputError(
                    f"The Prefect server at {Location(str(client.api_url))} does not answer "
                    f"({error}). Start it, or unset PREFECT_API_URL to use an embedded one."
                )

    def _answer(self, child: Child) -> Any:
        with progress.phase("Starting an embedded Prefect server"):
            try:
                while isinstance(message := child.messages.get(timeout=START_SECONDS), Printed):
                    pass
            except queue.Empty:
                raise OarlockError(
                    f"Prefect's server did not start in {START_SECONDS:.0f} s."
                ) from None
        if isinstance(message, Exited):
            raise OarlockError(f"The embedded Prefect server {message}")
        return message

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._child is not None:
            self._child.close()
