"""A week on real data through `serve`, in which Prefect, history and MLflow agree each day."""

import json
import shutil
import sys
from contextlib import contextmanager
from pathlib import Path

import httpx
import pandas
import pytest

import oarlock
from support import commands, topics
from support.commands import OARLOCK, background, free_port, run, wait_until
from support.jobs import answers, prefect_server
from support.training import weights

pytestmark = pytest.mark.slow
MLFLOW = Path(sys.executable).with_name("mlflow")
JOB = """
name = "{name}"
output = "{name}"
[data]
train = "data"
test = "test.jsonl"
corrections = "reviewed"
[overrides]
"training.max_steps" = 400
[gate]
margin = 0.15
[cluster]
workers = 1
[mlflow]
uri = "{uri}"
"""
DEPLOYED = """
import json, sys
from prefect.deployments import run_deployment

state = run_deployment(sys.argv[1], parameters=json.loads(sys.argv[2]), poll_interval=0.5).state
print(json.dumps([state.name, state.message]))
"""


@pytest.fixture
def mlflow(monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    pytest.importorskip("flask", reason="needs MLflow's server")
    return pytest.importorskip("mlflow")


@contextmanager
def mlflow_server(folder, port):
    stores = [
        "--backend-store-uri",
        f"sqlite:///{folder}/mlflow.db",
        "--artifacts-destination",
        folder / "artifacts",
    ]
    start = [MLFLOW, "server", "--host", "127.0.0.1", "--port", port, "--workers", 1, *stores]
    quiet = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with background(*start, log=folder / "mlflow.log", env=quiet):
        wait_until(lambda: answers(f"http://127.0.0.1:{port}/health"))
        yield


def runs_in(client, name):
    found = client.search_runs([client.get_experiment_by_name(name).experiment_id])
    return sorted(found, key=lambda one: one.info.start_time)


def test_a_search_is_sent_after_an_outage_with_its_trials_and_a_model_that_loads(
    mlflow, in_process, tmp_path, capsys, monkeypatch
):
    uri = f"http://127.0.0.1:{(port := free_port())}"
    train = topics.save(topics.records("class", 300, 1), tmp_path / "train.jsonl")
    job = {"train": train, "output": tmp_path / "out", "lang": "xx", "gate": {"min_documents": 10}}
    job |= {
        "mlflow": {"uri": uri, "name": "it's"},
        "tries": {"oarlock.solver": ["svm", "logistic"]},
    }
    assert oarlock.tune(**job).outcome == "Promoted"
    assert "The next run catches up" in capsys.readouterr().err
    with mlflow_server(tmp_path, port):
        result, _ = oarlock.tune(**job), oarlock.tune(**job)
        assert "catches up" not in capsys.readouterr().err
        client = mlflow.MlflowClient(uri, uri)
        runs = {one.info.run_name: one for one in runs_in(client, "it's")}
        winner = runs.pop("1.0.0")
        assert len(runs_in(client, "it's")) == 3
        assert {one.data.tags["mlflow.parentRunId"] for one in runs.values()} == {
            winner.info.run_id
        }
        assert {one.data.params["oarlock.solver"] for one in runs.values()} == {"svm", "logistic"}
        assert winner.data.metrics["test_cats_score"] == result.scores["cats_score"]
        assert winner.data.params["nlp.lang"] == "xx"
        assert "report.html" in [one.path for one in client.list_artifacts(winner.info.run_id)]
        monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
        model = mlflow.pyfunc.load_model("models:/it's@champion")

        (cats,) = model.predict(pandas.DataFrame({"text": [topics.CUES["B"][0]]}))["predictions"]
        assert max(cats, key=cats.get) == "B"


def test_a_week(mlflow, shared, tmp_path):
    source, out = shared / "data/prodigy_fashion_brands", tmp_path / "brands"
    lines = (source / "fashion_brands_training.jsonl").read_text().splitlines(keepends=True)
    shutil.copy(source / "fashion_brands_eval.jsonl", tmp_path / "test.jsonl")
    for folder in ("data", "reviewed"):
        (tmp_path / folder).mkdir()
    (tmp_path / "data/1.jsonl").write_text("".join(lines[:600]))
    uri = f"http://127.0.0.1:{(port := free_port())}"
    jobs = [tmp_path / "brands.toml", tmp_path / "other.toml"]
    for job in jobs:
        job.write_text(JOB.format(name=job.stem, uri=uri))

    def deployed(flow="oarlock", **parameters):
        said = run(
            sys.executable, "-c", DEPLOYED, f"{flow}/brands", json.dumps(parameters), env=server.env
        )
        return json.loads(said.stdout.splitlines()[-1])

    heard = []

    def last_event(name):
        wanted = {"filter": {"event": {"prefix": ["oarlock."]}, "order": "DESC"}}

        def newest():
            events = httpx.post(f"{server.api}/events/filter", json=wanted).json()["events"]
            return len(events) > len(heard) and events[0]

        heard.append(event := wait_until(newest, 30))
        assert event["event"] == f"oarlock.{name}"
        assert event["resource"]["prefect.resource.id"] == "oarlock.model.brands"
        return event["payload"]

    def agree(event, current, *verdicts):
        payload, client = last_event(event), mlflow.MlflowClient(uri, uri)
        rows = json.loads(commands.oarlock("history", out, "--json").stdout)["trainings"]
        tags = [one.data.tags for one in runs_in(client, "brands")]
        assert (
            [row["verdict"] for row in rows]
            == [one["oarlock.verdict"] for one in tags]
            == [*verdicts]
        )
        champion = client.get_model_version_by_alias("brands", "champion")
        (row,) = (row for row in rows if row["current"])
        assert (
            current
            == row["version"]
            == champion.tags["oarlock.version"]
            == payload.get("current", current)
        )
        assert row["message"] in champion.description.replace("\\", "")
        files = mlflow.artifacts.download_artifacts(champion.source, tracking_uri=uri)
        assert weights(Path(files) / "model.spacy") == weights(out / "model-current")
        assert mlflow.spacy.load_model(files).meta["version"] == current
        return payload, rows

    with (
        mlflow_server(tmp_path, port),
        prefect_server(tmp_path / "prefect.log") as server,
        background(*OARLOCK, "serve", *jobs, log=tmp_path / "serve.log", env=server.env) as serving,
    ):
        wait_until(lambda: answers(f"{server.api}/deployments/name/oarlock-audit/other"))
        assert deployed()[0] == "Promoted"
        payload, _ = agree("model.promoted", "1.0.0", *(told := ["promoted"]))
        assert Path(payload["report"]).exists()

        (tmp_path / "data/2.jsonl").write_text("".join(lines[600:1000]))
        assert deployed()[0] == "Promoted"
        agree("model.promoted", "2.0.0", *(told := [*told, "promoted"]))

        quick = {"training.max_steps": 400}
        assert deployed("oarlock-audit", to="prodigy", folds=2, overrides=quick)[0] == "Completed"
        review = (out / "stages/audit/review.jsonl").read_text().splitlines()
        first, second = map(json.loads, review[:2])
        assert {"_input_hash", "_task_hash"} <= first.keys() and "section" in first["meta"]
        fixes = [{**first, "spans": [], "answer": "accept"}, {**second, "answer": "reject"}]
        topics.save(fixes, tmp_path / "reviewed/tuesday.jsonl")
        assert deployed()[0] == "Promoted"
        assert "2 matched, 0 did not" in (out / "oarlock.log").read_text()
        agree("model.promoted", "3.0.0", *(told := [*told, "promoted"]))

        bad = tmp_path / "data/3.jsonl"
        bad.write_text("".join(lines[1000:1060]).replace("FASHION_BRAND", "FASHION_BRANDS")[:-50])
        state, message = deployed()
        payload, rows = agree("run.failed", "3.0.0", *(told := [*told, "failed"]))
        assert state == "Failed" and message == payload["message"] == rows[-1]["message"]
        assert str(bad) in message and "looks like FASHION_BRAND" in " ".join(payload["warnings"])

        bad.write_text("".join(lines[:1000]).replace("FASHION_BRAND", "NOISE") * 2)
        assert deployed()[0] == "Rejected"
        payload, rows = agree("model.rejected", "3.0.0", *told, "rejected")
        assert payload["version"] == "4.0.0" and rows[-1]["message"] in payload["message"]

        commands.oarlock("rollback", out, env=server.env)
        agree("model.rolled-back", "2.0.0", *told[:2], "rolled back", "failed", "rejected")
        assert "Version 3.0.0 was promoted by" in deployed("oarlock-promote", version="3")[1]
        agree("model.promoted", "3.0.0", *told, "rejected")

        (tmp_path / "same.jsonl").write_text("".join(lines[1000:]))
        assert deployed("oarlock-drift", data=str(tmp_path / "same.jsonl"))[0] == "Steady"
        last_event("data.steady")
        other = shared / "data/banking77/test.csv"
        assert deployed("oarlock-drift", data=str(other))[0] == "Drifted"
        agree("data.drifted", "3.0.0", *told, "rejected")

        (tmp_path / "test.jsonl").unlink()
        commands.oarlock("run", jobs[0], env=server.env, code=2)
        payload, _ = agree("run.failed", "3.0.0", *told, "rejected", "failed")
        assert "test.jsonl does not exist" in payload["message"]
        assert "Traceback" not in serving.output
