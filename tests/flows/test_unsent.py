"""Reports that release 0.1.0 has left for a server that was out."""

import json
import uuid

import pytest

from oarlock import log
from oarlock.storage.fingerprint import fingerprint
from support.commands import free_port, wait_until
from support.jobs import prefect_server


def leave_report(home, server):
    flow, run = str(uuid.uuid4()), str(uuid.uuid4())
    line = {"name": "prefect.flow_runs", "level": 20, "timestamp": "2026-01-01T00:00:00Z"}
    requests = [
        [flow, "POST", "/flows/", {"name": "oarlock"}],
        [run, "POST", "/flow_runs/", {"name": "last night", "flow_id": flow}],
        ["", "POST", "/logs/", {**line, "message": "Best dev score", "flow_run_id": run}],
        ["", "POST", f"/flow_runs/{run}/set_state", {"state": {"type": "FAILED"}, "force": True}],
    ]
    (file := home / "oarlock-unsent" / server / "1.json").parent.mkdir(parents=True)
    file.write_text(json.dumps({"version": 1, "ids": {}, "requests": requests}))
    return file


def send(home, url):
    """Returns what was said."""
    from prefect.settings import PREFECT_API_URL, PREFECT_HOME, temporary_settings

    from oarlock_flows import unsent

    with temporary_settings({PREFECT_HOME: home, PREFECT_API_URL: url}), log.Reporter() as reporter:
        unsent.send(is_embedded=False)
    return " ".join(record.getMessage() for record in reporter.records)


@pytest.mark.slow
def test_a_report_is_sent_once_and_one_for_another_server_is_named(tmp_path):
    with prefect_server(tmp_path / "server") as server:
        own, other = (leave_report(tmp_path, one) for one in (fingerprint(server.api), "embedded"))
        # A server that has just started may find its SQLite locked, and the report then stays.
        wait_until(lambda: str(own) not in send(tmp_path, server.api))
        said = send(tmp_path, server.api)
        assert str(other) in said and str(own) not in said
        (run,) = server.find("flow_runs")
        assert (run["name"], run["state_type"]) == ("last night", "FAILED")
        assert server.log(run) == "20 Best dev score"
    assert other.exists() and not own.exists()


def test_a_report_that_cannot_be_sent_is_kept_and_named(tmp_path):
    url = f"http://127.0.0.1:{free_port()}/api"
    file = leave_report(tmp_path, fingerprint(url))
    before = json.loads(file.read_text())
    assert str(file) in send(tmp_path, url)
    assert json.loads(file.read_text()) == before
