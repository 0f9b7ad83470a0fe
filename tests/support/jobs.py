"""Job files, and a Prefect server to run them on."""

import json
import os
import re
import sqlite3
import sys
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import httpx

import oarlock_flows  # noqa: F401  (turns the server's telemetry off)
from support.commands import background, free_port, run, wait_until

PREFECT = [sys.executable, "-m", "prefect"]
SERVE = [
    sys.executable,
    "-c",
    "from oarlock_flows import cli, server; server.USUAL_PORT = 0; raise SystemExit(cli.main())",
    "serve",
]
"""`oarlock serve`, whose own server leaves port 4200 to the developer's."""
STAGES = [(name, "COMPLETED") for name in ("preprocess", "train", "evaluate")]


def _toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(k)} = {_toml(v)}" for k, v in value.items()) + "}"
    return json.dumps(value, default=str)


def write_job(file, config, annotated, **keys):
    data = {role: annotated[f"paths.{role}"] for role in ("train", "dev")}
    table = {"name": "tiny", "output": "out", "config": config, "data": data, **keys}
    file.write_text("".join(f"{key} = {_toml(value)}\n" for key, value in table.items()))
    return file


def answers(url):
    with suppress(httpx.HTTPError):
        return httpx.get(url).is_success


def as_printed(text, env=None):
    """Start a run with the lines that `oarlock serve` has printed, pasted into another shell."""
    lines = re.search(r"(?s)export PREFECT_API_URL.*?--watch", text)[0]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    run("sh", "-ec", lines, env={**(env or {}), "PATH": path})


def recorded_in(home):
    """The flow runs and the task runs that an embedded server has stored, with their states."""
    with closing(sqlite3.connect(home / "prefect.db")) as database:
        flows, tasks = (
            database.execute(f"select name, state_type from {table} order by start_time").fetchall()
            for table in ("flow_run", "task_run")
        )
    return flows, [(name.partition("-")[0], state) for name, state in tasks]


class Server:
    def __init__(self, port):
        self.port = port
        self.api = f"http://127.0.0.1:{port}/api"
        self.env = {
            "PREFECT_API_URL": self.api,
            "PREFECT_RUNNER_POLL_FREQUENCY": "1",
            "PREFECT_WORKER_QUERY_SECONDS": "1",
        }

    def find(self, what, **query):
        return httpx.post(f"{self.api}/{what}/filter", json=query, timeout=30).json()

    def runs(self, deployment):
        """Those that have started, in order."""
        wanted = {
            "deployments": {"name": {"any_": [deployment]}},
            "sort": "EXPECTED_START_TIME_ASC",
        }
        return [run for run in self.find("flow_runs", **wanted) if run["start_time"]]

    def stages(self, run):
        """The name and state of each of a flow run's tasks, in order."""
        wanted = {"flow_runs": {"id": {"any_": [run["id"]]}}, "sort": "EXPECTED_START_TIME_ASC"}
        found = self.find("task_runs", **wanted)
        return [(one["name"].partition("-")[0], one["state_type"]) for one in found]

    def log(self, run):
        wanted = {"logs": {"flow_run_id": {"any_": [run["id"]]}}}
        return "\n".join(f"{one['level']} {one['message']}" for one in self.find("logs", **wanted))


@contextmanager
def prefect_server(log, port=None):
    server = Server(port := port or free_port())
    start = [*PREFECT, "server", "start", "--host", "127.0.0.1", "--port", port]
    own = {"PREFECT_UI_API_URL": server.api, "PREFECT_HOME": f"{log}-home"}
    with background(*start, log=log, env={**server.env, **own}) as server.started:
        wait_until(lambda: answers(f"{server.api}/health"))
        yield server
