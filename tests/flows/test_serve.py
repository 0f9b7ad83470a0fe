"""Deployments, against a real Prefect server."""

import json
import re
import shutil
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest

from support import clusters, configs, documents
from support.commands import OARLOCK, background, run, wait_until
from support.jobs import PREFECT, SERVE, STAGES, answers, as_printed, prefect_server, write_job
from support.training import FAULTS

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with prefect_server(tmp_path_factory.mktemp("server") / "log") as started:
        yield started


@contextmanager
def served(server, job, name, *options):
    with background(
        *OARLOCK, "serve", job, *options, log=job.parent / "serve", env=server.env
    ) as serving:
        wait_until(lambda: answers(f"{server.api}/deployments/name/oarlock-annotate/{name}"))
        yield serving


def start(server, deployment, *watch, code=0, **parameters):
    given = [
        word
        for name, value in parameters.items()
        for word in ("--param", f"{name}={json.dumps(value, default=str)}")
    ]
    return run(*PREFECT, "deployment", "run", deployment, *given, *watch, env=server.env, code=code)


def test_a_deployment_run_trains_a_model_and_publishes_what_it_found(
    server, ner_config, annotated, tmp_path
):
    (tmp_path / "code.py").write_text(
        "import os, warnings\nif os.getenv('OARLOCK_RANK') == '1':\n    warnings.warn('afar')\n"
    )
    keys = {"gate": {"min_documents": 5}, "code": "code.py", "ranks": 2, "cluster": {"workers": 2}}
    job = write_job(tmp_path / "job.toml", ner_config, annotated, name="served", **keys)
    with served(server, job, "served") as serving:
        start(server, "oarlock/served", "--watch", overrides={"training.max_steps": 30})
        assert "Traceback" not in serving.output
    (flow_run,) = server.find("flow_runs")
    assert (flow_run["name"], flow_run["state_name"]) == ("served", "Promoted")
    wait_until(lambda: server.stages(flow_run) == STAGES, 20)
    log = server.log(flow_run)
    assert "at step 30" in log and re.search(r"(?m)^30 \[rank 1\].*afar", log)
    assert "elapsed" not in log
    assert json.loads((tmp_path / "out/metrics.json").read_text())["ents_f"] > 0.7
    artifacts = {one["key"]: one for one in server.find("artifacts")}
    assert artifacts["oarlock-served-progress"]["data"] == 100
    assert artifacts["oarlock-served-gate"]["description"] == "Passed the gate"
    assert (tmp_path / "out/report.html").as_uri() in artifacts["oarlock-served-report"]["data"]
    assert r"| ents\_per\_type: PER |" in artifacts["oarlock-served-scores"]["data"]
    for deployment in (deployments := server.find("deployments")):
        schema = deployment["parameter_openapi_schema"]
        for section in (schema, *(defined := schema.get("definitions", {})).values()):
            for one in section["properties"].values():
                named = defined.get(one.get("$ref", "").rpartition("/")[2], one)
                assert named.get("description"), one
    assert len(deployments) == 10


@pytest.mark.slow
def test_a_schedule_fires_twice_and_the_second_run_reuses_the_first(
    server, ner_config, annotated, tmp_path
):
    (tmp_path / "data").mkdir()
    shutil.copy(annotated["paths.train"], tmp_path / "data/old.spacy")
    data, gate = (
        {"train": "data", "dev": annotated["paths.dev"]},
        {"min_documents": 5, "margin": 0.3},
    )
    job = write_job(
        tmp_path / "job.toml", ner_config, annotated, name="nightly", data=data, gate=gate
    )

    def ended(count):
        runs = [one for one in server.runs("nightly") if one["end_time"]]
        return len(runs) >= count and runs

    with served(server, job, "nightly", "--cron", "* * * * *"):
        first, second, *_ = wait_until(lambda: ended(2), 400)
        documents.save(documents.make(30, seed=77), tmp_path / "data/new.spacy")
        third = wait_until(lambda: ended(3), 200)[2]
        wait_until(lambda: "against the current model" in server.log(third), 20)
    assert {one["state_type"] for one in (first, second, third)} == {"COMPLETED"}
    print(f"seconds: {first['total_run_time']:.1f}, then unchanged {second['total_run_time']:.1f}")
    assert "Nothing has changed" in server.log(second) and "Training on" not in server.log(second)
    assert "Changed: the train data" in server.log(third)
    trace = json.loads((tmp_path / "out/corpus/train/_partitions.json").read_text())
    (reading,) = (stage for stage in trace if stage["name"] == "Reading")
    assert (
        sum(one["units"] for one in reading["partitions"])
        == (tmp_path / "data/new.spacy").stat().st_size
    )


@pytest.mark.slow
@pytest.mark.parametrize("own_cluster", [True, False])
def test_a_cancelled_run_leaves_no_rank(server, annotated, tmp_path, own_cluster):
    endless = {
        "training.max_steps": 10**6,
        "training.before_update": {"@callbacks": "pause", "seconds": 0.2},
    }
    configs.tiny(["ner"], annotated, endless).to_disk(tmp_path / "config.cfg")
    name = f"endless-{own_cluster}"
    with (
        clusters.scheduler(tmp_path / "s") as scheduler,
        clusters.workers(scheduler.address, tmp_path / "w", "--workers", 2) as workers,
    ):
        cluster = {"workers": 2} if own_cluster else {"address": scheduler.address}
        job = write_job(
            tmp_path / "job.toml",
            "config.cfg",
            annotated,
            name=name,
            code=FAULTS,
            ranks=2,
            cluster=cluster,
        )
        with served(server, job, name) as serving:
            start(server, f"oarlock/{name}")
            wait_until((tmp_path / "out/model-last").exists)
            ranks = (serving if own_cluster else workers).family("oarlock-rank")
            dask = serving.family("--multiprocessing-fork") if own_cluster else []
            assert len(ranks) == 2
            run(*PREFECT, "flow-run", "cancel", server.runs(name)[0]["id"], env=server.env)
            began = time.monotonic()
            wait_until(lambda: not any(process.is_running() for process in ranks + dask), 60)
            print(f"gone after {time.monotonic() - began:.1f} s")
            wait_until(lambda: server.runs(name)[0]["state_type"] == "CANCELLED")


@pytest.mark.slow
def test_cancel_in_prefect_stops_a_plain_run(server, paced, annotated, tmp_path):
    keys = {"name": "plain", "code": FAULTS, "overrides": {"training.max_steps": 10**6}}
    job = write_job(tmp_path / "job.toml", paced(0.1), annotated, **keys)

    def flow_run():
        return server.find("flow_runs", flow_runs={"name": {"any_": ["plain"]}})[0]

    with background(*OARLOCK, "run", job, log=tmp_path / "log", env=server.env) as running:
        wait_until((tmp_path / "out/model-last").exists)
        run(*PREFECT, "flow-run", "cancel", flow_run()["id"], env=server.env)
        assert running.process.wait(60) == 75, running.output
        wait_until(lambda: not running.family(), 5)
    assert "cancelled in Prefect" in running.output and "Traceback" not in running.output
    assert re.search(r"with step \d+ saved", running.output)
    assert flow_run()["state_type"] == "CANCELLED"


@pytest.mark.slow
@pytest.mark.parametrize("how", ["run", "serve"])
def test_a_job_with_7000_paths_has_a_flow_run_that_warns_of_rejected_records(
    server, ner_config, annotated, tmp_path, how
):
    folder = tmp_path / ("a folder with a long name " * 3).strip()
    folder.mkdir()
    files = [folder / f"{number}.jsonl" for number in range(7000)]
    for number, file in enumerate(files):
        file.write_text(json.dumps({"text": f"Ann has {number}", "label": [[0, 3, "PER"]]}) + "\n")
    files[5].write_text(files[5].read_text() + "{broken\n")
    data = {"train": files, "dev": annotated["paths.dev"]}
    keys = {"name": f"many-{how}", "data": data, "overrides": {"training.max_steps": 2}}
    job = write_job(tmp_path / "job.toml", ner_config, annotated, **keys)
    assert job.stat().st_size > 512 << 10
    if how == "run":
        run(*OARLOCK, "run", job, env=server.env)
    else:
        with served(server, job, "many-serve"):
            start(server, "oarlock/many-serve", "--watch")
    (flow_run,) = server.find("flow_runs", flow_runs={"name": {"any_": [f"many-{how}"]}})
    assert flow_run["state_type"] == "COMPLETED"
    assert json.loads((tmp_path / "out/corpus/train/_manifest.json").read_text())["docs"] == 7000
    assert re.search(r"(?m)^30 .*/5\.jsonl, line 2", server.log(flow_run))


@pytest.mark.slow
def test_the_standard_way_deploys_the_pipeline_and_each_stage(
    server, ner_config, annotated, tmp_path
):
    run(*PREFECT, "work-pool", "create", "oarlock", "--type", "process", env=server.env)
    shutil.copy(ROOT / "deploy/prefect.yaml", tmp_path)
    run(*PREFECT, "--no-prompt", "deploy", "--all", env=server.env, cwd=tmp_path)
    data = {role: annotated[f"paths.{role}"] for role in ("train", "dev")}
    model, out = tmp_path / "trained/model-best", tmp_path
    with background(
        *PREFECT, "worker", "start", "--pool", "oarlock", log=tmp_path / "worker", env=server.env
    ):
        start(
            server, "oarlock/default", "--watch", output=out / "out", config=ner_config, data=data
        )
        start(
            server,
            "oarlock-preprocess/default",
            "--watch",
            inputs=[data["train"]],
            output=out / "corpus",
        )
        start(
            server,
            "oarlock-train/default",
            "--watch",
            config=ner_config,
            output=model.parent,
            train=out / "corpus",
        )
        start(
            server,
            "oarlock-evaluate/default",
            "--watch",
            model=model,
            data=[data["dev"]],
            output=out / "m.json",
        )
        start(
            server,
            "oarlock-annotate/default",
            "--watch",
            model=model,
            inputs=[data["dev"]],
            output=out / "new",
        )
        start(server, "oarlock/default", "--watch", code=1, output="out", data=data)
        assert "worker's temporary folder" in server.runs("default")[-1]["state"]["message"]
        start(
            server,
            "oarlock/default",
            "--watch",
            code=1,
            output=out / "bad",
            data={"train": "nowhere"},
        )
    for metrics in (out / "out/metrics.json", out / "m.json"):
        assert json.loads(metrics.read_text())["ents_f"] > 0.7
    assert json.loads((out / "new/_manifest.json").read_text())["docs"] == 40
    failed = server.runs("default")[-1]
    assert "nowhere does not exist" in failed["state"]["message"] and "Retry" not in server.log(
        failed
    )


@pytest.mark.slow
def test_with_no_server_configured_serve_starts_one_with_a_ui(ner_config, annotated, tmp_path):
    job = write_job(tmp_path / "job.toml", ner_config, annotated)
    home = {"HOME": str(tmp_path / "me"), "PREFECT_HOME": str(tmp_path / "me/.prefect")}
    with background(*SERVE, job, "--cron", "0 3 * * *", log=tmp_path / "log", env=home) as serving:
        serving.wait_for("deployment run")
        api = re.search(r"PREFECT_API_URL=(\S+)", serving.output)[1]
        auth = tuple((tmp_path / "me/.prefect/oarlock-password").read_text().split(":"))
        named = f"{api}/deployments/name"
        wait_until(lambda: httpx.get(f"{named}/oarlock-audit/tiny", auth=auth).is_success)
        deployment = httpx.get(f"{named}/oarlock/tiny", auth=auth).json()
        assert deployment["schedules"][0]["schedule"]["cron"] == "0 3 * * *"
        assert "<html" in httpx.get(api.removesuffix("api"), follow_redirects=True).text
        tutorial = (ROOT / "docs/tutorial.md").read_text().replace("http://127.0.0.1:4200/api", api)
        tutorial = tutorial.replace("night() { ", "")
        for flow in ("oarlock", "oarlock-train", "oarlock-evaluate"):
            as_printed(tutorial.replace("oarlock/harbour", f"{flow}/tiny"), env=home)
        serving.process.terminate()
        serving.process.wait(60)
        wait_until(lambda: not serving.family(), 10)
    assert (tmp_path / "out/metrics.json").exists() and (
        tmp_path / "out/stages/report.html"
    ).exists()
