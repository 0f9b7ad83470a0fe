"""The files in deploy/ and the example project, each checked by the program that reads it."""

import json
import os
import re
import shutil
import sys
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest
import yaml
from distributed import Client

from oarlock.run.job import read_job
from support.commands import EXAMPLE, background, free_port, run, wait_until
from support.jobs import PREFECT, answers

ROOT = Path(__file__).parents[1]
DEPLOY = ROOT / "deploy"


def manifests():
    return [
        one
        for file in DEPLOY.glob("kubernetes/*.yaml")
        for one in yaml.safe_load_all(file.read_text())
    ]


@pytest.fixture
def kubernetes_job(tmp_path):
    (text,) = (one["data"]["job.toml"] for one in manifests() if one["kind"] == "ConfigMap")
    (tmp_path / "job.toml").write_text(text)
    return read_job(str(tmp_path / "job.toml"))


def test_the_job_files_are_valid(kubernetes_job):
    assert kubernetes_job.cluster.kind == "kubernetes"
    assert read_job(str(DEPLOY / "slurm/job.toml")).cluster.gpu_options["queue"] == "gpu"


@pytest.mark.slow
def test_the_kubernetes_files_fit_the_schemas():
    validator = pytest.importorskip("kubernetes_validate")
    for manifest in manifests():
        validator.validate(manifest, validator.latest_version(), strict=True)
    with pytest.raises(validator.ValidationError):
        validator.validate({**manifest, "specc": {}}, validator.latest_version(), strict=True)


@pytest.fixture
def services(tmp_path):
    """Those of the compose file, as Compose reads it."""
    if not shutil.which("docker-compose"):
        pytest.skip("needs docker-compose on the PATH")
    command = ["docker-compose", "-f", DEPLOY / "compose.yaml", "--profile", "gpu", "config"]
    env = {"POSTGRES_PASSWORD": "x", "OARLOCK_DATA": str(tmp_path)}
    return json.loads(run(*command, "--format", "json", env=env).stdout)["services"]


@pytest.mark.slow
def test_compose_accepts_the_file_and_publishes_only_on_loopback(services):
    assert len(services) == 7
    assert [port["host_ip"] for one in services.values() for port in one.get("ports", ())] == [
        "127.0.0.1"
    ]


@pytest.mark.slow
def test_the_compose_services_train_and_let_in_nobody_without_their_keys(
    services, ner_config, annotated, tmp_path
):
    """Their commands run as local processes, on loopback and with SQLite."""
    keys, prefect_port, dask_port = tmp_path / "keys", free_port(), free_port()
    api, scheduler = f"http://127.0.0.1:{prefect_port}/api", f"127.0.0.1:{dask_port}"
    changes = {
        "$$": "$",
        "/keys": str(keys),
        "/etc/prefect.yaml": shutil.copy(DEPLOY / "prefect.yaml", tmp_path),
        "--host 0.0.0.0": f"--host 127.0.0.1 --port {prefect_port}",
        "http://prefect:4200/api": api,
        "/tmp/prefect-ui": str(tmp_path / "ui"),
        "scheduler:8786": scheduler,
    }

    def local(text):
        for there, here in changes.items():
            text = text.replace(there, here)
        return text

    def start(name, *more):
        given = services[name]["environment"]
        env = {key: local(value) for key, value in given.items() if "DATABASE" not in key}
        env["PREFECT_HOME"] = str(tmp_path / f"{name}-home")
        env["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        command = [*map(local, services[name]["command"]), *more]
        log = tmp_path / f"{name}.log"
        return stack.enter_context(background(*command, log=log, env=env, cwd=tmp_path))

    keys.mkdir()
    with ExitStack() as stack:
        assert start("keys").process.wait(60) == 0
        made = {file: file.read_text() for file in keys.iterdir()}
        assert start("keys").process.wait(60) == 0
        assert made == {file: file.read_text() for file in keys.iterdir()}
        assert not any(file.stat().st_mode & 0o077 for file in made)
        start("prefect")
        start("scheduler", "--host", "127.0.0.1", "--port", dask_port).wait_for("Scheduler at")
        start("cpu-workers", "--workers", 1).wait_for("have joined")
        wait_until(lambda: answers(f"{api}/health"))
        assert httpx.post(f"{api}/deployments/filter", json={}).status_code == 401
        with pytest.raises(OSError):
            Client(f"tcp://{scheduler}", timeout=1, set_as_default=False)
        start("prefect-worker").wait_for("started!")
        parameters = {
            "output": str(tmp_path / "out"),
            "config": str(ner_config),
            "data": {role: annotated[f"paths.{role}"] for role in ("train", "dev")},
            "cluster": {"address": f"tls://{scheduler}"},
        }
        env = {"PREFECT_API_URL": api, "PREFECT_API_AUTH_STRING": made[keys / "password"].strip()}
        arguments = ["oarlock/default", "--watch", "--params", json.dumps(parameters)]
        run(*PREFECT, "deployment", "run", *arguments, env=env)
    assert json.loads((tmp_path / "out/metrics.json").read_text())["ents_f"] > 0.7


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "modules"),
    [
        ("Dockerfile", "s3fs, asyncpg, dask_kubernetes"),
        ("Dockerfile.cuda", "cupy.cublas, cupy.cuda.nccl"),
    ],
)
def test_a_dockerfiles_install_step_works_on_the_files_that_it_copies(tmp_path, name, modules):
    text = (DEPLOY / name).read_text()
    (tmp_path / "src").mkdir()
    for *sources, target in map(str.split, re.findall(r"(?m)^COPY (.*)", text)):
        run("cp", "-r", *sources, f"{tmp_path}{target}", cwd=ROOT)
    step = (
        re.search(r"(?m)^RUN (python .*)", text)[1]
        .replace("/opt/", f"{tmp_path}/")
        .replace("/src", f"{tmp_path}/src")
    )
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    run(
        "sh",
        "-c",
        step,
        env={"EXTRAS": re.search(r"ARG EXTRAS=(.*)", text)[1], "PATH": path},
        timeout=1800,
    )
    programs = tmp_path / "oarlock/bin"
    run(
        programs / "python",
        "-c",
        f"import {modules}, oarlock_flows.stages, oarlock.report",
    )
    assert "preprocess" in run(programs / "oarlock", "--help").stdout and "\nUSER 1000\n" in text
    shutil.rmtree(tmp_path / "oarlock")


@pytest.mark.slow
def test_the_example_is_a_spacy_project(tmp_path):
    shutil.copytree(EXAMPLE, tmp_path / "examples/harbour")
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    run(
        sys.executable,
        "-m",
        "spacy",
        "project",
        "run",
        "all",
        tmp_path / "examples/harbour",
        env={"PATH": path},
    )
    work = tmp_path / "runs/harbour-project"
    assert json.loads((work / "metrics.json").read_text())["ents_f"] > 0.8
    assert "Dev scores" in (work / "report.html").read_text()
