"""Reports that Oarlock 0.1.0 has left in `PREFECT_HOME/oarlock-unsent` while a server was out.

Each file has requests to Prefect's API, as `[alias, method, path, body]`. In later requests, an
alias stands for the id of what its request has created. `ids` has those that were known by then.
"""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import httpx
from prefect.settings import get_current_settings

from oarlock import log
from oarlock.errors import describe
from oarlock.storage.fingerprint import fingerprint
from oarlock.storage.location import Location
from oarlock_flows.server import connected

FORMAT_VERSION = 1
_ID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")


def send(is_embedded: bool) -> None:
    """Send the reports that are for the server in use, once. Name any that remain."""
    settings = get_current_settings()
    folder, url = settings.home / "oarlock-unsent", settings.api.url
    server = "embedded" if is_embedded or not url else fingerprint(url)
    for file in sorted((folder / server).glob("*.json")):
        try:
            _send_file(file)
        except Exception as error:
            log.debug(f"{file} was not sent: {describe(error)}")
    if left := sorted(folder.glob("*/*.json")):
        log.warning(
            "these reports of earlier runs are for another Prefect server, or could not be sent. "
            f"Run once against their server, or delete them: {', '.join(map(str, left))}"
        )


def _send_file(file: Path) -> None:
    stored = json.loads(file.read_bytes())
    requests, ids = stored["requests"], stored["ids"]
    if stored["version"] > FORMAT_VERSION:
        return
    file.unlink()  # Of two runs that start together, only one gets past this.
    try:
        with log.phase("Sending an earlier run's report to Prefect"), connected() as client:
            while requests:
                _send_request(client, requests[0], ids)
                del requests[0]
    finally:
        if requests:
            Location.of(file).write(json.dumps(stored).encode())
    log.info("Prefect has been told how an earlier run ended.")


def _send_request(client: Any, request: list[Any], ids: dict[str, str]) -> None:
    alias, *rest = request
    text = _ID.sub(lambda found: ids.get(found[0], found[0]), json.dumps(rest))
    method, path, body = json.loads(text)
    try:
        response = client.request(method, path, json=[body] if path == "/logs/" else body)
    except httpx.HTTPStatusError as error:
        if error.response.status_code not in (404, 409, 422):
            raise
        log.warning(f"Prefect has refused part of an earlier run's report, at {path}.")
        return
    with suppress(ValueError, LookupError, TypeError):  # Not every request creates something.
        ids[alias] = response.json()["id"]
