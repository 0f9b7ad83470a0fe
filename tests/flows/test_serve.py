"""A served job, against a real Prefect server."""

import json
import re
import sys
from contextlib import suppress

import httpx
import pytest

import oarlock_flows  # noqa: F401  (turns the server's telemetry off)
from support.commands import OARLOCK, background, free_port, run, wait_until

PREFECT = [sys.executable, "-m", "prefect"]


@pytest.fixture
def job(ner_config, annotated, tmp_path):
    lines = ['name = "tiny"', 'output = "out"', f"config = {json.dumps(str(ner_config))}", "[data]"]
    lines += [f"{role} = {json.dumps(annotated[f'paths.{role}'])}" for role in ("train", "dev")]
    (tmp_path / "job.toml").write_text("\n".join(lines))
    return tmp_path / "job.toml"


def answers(url):
    with suppress(httpx.HTTPError):
        return httpx.get(url).is_success


def test_a_deployment_run_trains_a_model(job, tmp_path):
    port = free_port()
    api = f"http://127.0.0.1:{port}/api"
    env = {"PREFECT_API_URL": api, "PREFECT_RUNNER_POLL_FREQUENCY": "1"}
    start = [*PREFECT, "server", "start", "--host", "127.0.0.1", "--port", port]
    with background(*start, log=tmp_path / "server", env=env):
        wait_until(lambda: answers(f"{api}/health"))
        with background(*OARLOCK, "serve", job, log=tmp_path / "serve", env=env) as serving:
            wait_until(lambda: answers(f"{api}/deployments/name/oarlock/tiny"))
            steps = 'overrides={"training.max_steps": 30}'
            run(*PREFECT, "deployment", "run", "oarlock/tiny", "-p", steps, "--watch", env=env)
            assert "Traceback" not in serving.output
            runs = httpx.post(f"{api}/flow_runs/filter", json={"sort": "START_TIME_ASC"}).json()
            logs = httpx.post(f"{api}/logs/filter", json={}).json()
    assert [(one["name"], one["state_type"]) for one in runs[-3:]] == [
        (stage, "COMPLETED") for stage in ("preprocess", "train", "evaluate")
    ]
    assert any("at step 30" in log["message"] for log in logs)
    assert json.loads((tmp_path / "out/metrics.json").read_text())["ents_f"] > 0.7


@pytest.mark.slow
def test_with_no_server_configured_serve_starts_one_with_a_ui(job, tmp_path):
    with background(*OARLOCK, "serve", job, "--cron", "0 3 * * *", log=tmp_path / "log") as serving:
        serving.wait_for("deployment run")
        api = re.search(r"PREFECT_API_URL=(\S+)", serving.output)[1]
        wait_until(lambda: answers(f"{api}/deployments/name/oarlock/tiny"))
        deployment = httpx.get(f"{api}/deployments/name/oarlock/tiny").json()
        assert deployment["schedules"][0]["schedule"]["cron"] == "0 3 * * *"
        assert "<html" in httpx.get(api.removesuffix("api"), follow_redirects=True).text
        run(*PREFECT, "deployment", "run", "oarlock/tiny", "--watch", env={"PREFECT_API_URL": api})
        serving.process.terminate()
        serving.process.wait(60)
        wait_until(lambda: not serving.family(), 10)
    assert (tmp_path / "out/metrics.json").exists()
