"""The files in deploy/ and the example project, each checked by the program that reads it."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
import yaml

from oarlock.run.job import read_job
from support.commands import EXAMPLE, run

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


@pytest.mark.slow
def test_compose_accepts_the_file_and_publishes_only_on_loopback(tmp_path):
    if not shutil.which("docker-compose"):
        pytest.skip("needs docker-compose on the PATH")
    command = [
        "docker-compose",
        "-f",
        DEPLOY / "compose.yaml",
        "--profile",
        "gpu",
        "config",
        "--format",
        "json",
    ]
    services = json.loads(
        run(*command, env={"POSTGRES_PASSWORD": "x", "OARLOCK_DATA": str(tmp_path)}).stdout
    )["services"]
    assert len(services) == 6
    assert [port["host_ip"] for one in services.values() for port in one.get("ports", ())] == [
        "127.0.0.1"
    ]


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
