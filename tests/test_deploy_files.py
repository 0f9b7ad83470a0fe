"""The files in deploy/ and the example project, each checked by the program that reads it."""

import inspect
import json
import os
import re
import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest
import yaml

from oarlock.run.job import read_job
from oarlock.runtime import managed
from oarlock.runtime.local import make_keys
from oarlock.spec import Cluster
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


def test_a_slurm_job_asks_for_a_gpu_only_in_the_gpu_role(tmp_path):
    options = {"interface": "lo", "cores": 4, "queue": "cpu"}
    cluster, scale = managed.start_cluster(
        Cluster(kind="slurm", workers=6, options=options, gpu_options={"queue": "gpu"}),
        lambda: make_keys(tmp_path),
    )
    with cluster, mock.patch.object(cluster, "sync"):  # Nothing is submitted.
        scale(6, 1)
        specs, cluster.worker_spec = cluster.worker_spec, {}
        scripts = {
            n: s["cls"]("tls://x:1", name=n, **s["options"]).job_script() for n, s in specs.items()
        }
    assert list(scripts) == ["cpu-0", "cpu-1", "gpu-0"]
    for wanted in ("--gres=gpu:1", "-p gpu", "--resources GPU=1"):
        assert wanted in scripts["gpu-0"] and wanted not in scripts["cpu-0"]
    assert all("--tls-key" in script and "--nworkers" not in script for script in scripts.values())


@pytest.mark.slow
def test_the_kubernetes_files_fit_the_schemas():
    validator = pytest.importorskip("kubernetes_validate")
    for manifest in manifests():
        validator.validate(manifest, validator.latest_version(), strict=True)
    with pytest.raises(validator.ValidationError):
        validator.validate({**manifest, "specc": {}}, validator.latest_version(), strict=True)


@pytest.mark.slow
def test_kubecluster_takes_the_calls_and_its_specs_fit_the_operators_schemas(kubernetes_job):
    operator = pytest.importorskip("dask_kubernetes.operator")
    jsonschema = pytest.importorskip("jsonschema")
    made = mock.create_autospec(operator.KubeCluster)
    cluster, scale = managed._kubernetes(made, kubernetes_job.cluster)
    for counts in ((4, 0), (0, 2), (0, 2)):
        scale(*counts)
    assert cluster.scale.mock_calls[:2] == [mock.call(4), mock.call(0)]
    assert cluster.scale.mock_calls[-1] == mock.call(2, worker_group="gpu")
    assert set(made.call_args.kwargs) <= set(inspect.signature(operator.KubeCluster).parameters)

    def built(maker, arguments):
        return maker(
            **{k: v for k, v in arguments.items() if k in inspect.signature(maker).parameters}
        )

    (group,) = cluster.add_worker_group.call_args_list
    specs = {
        "daskcluster": built(operator.make_cluster_spec, made.call_args.kwargs),
        "daskworkergroup": {
            "spec": {
                "cluster": "x",
                "worker": built(
                    operator.make_worker_spec, {**made.call_args.kwargs, **group.kwargs}
                ),
            }
        },
    }
    for name, spec in specs.items():
        (file,) = Path(operator.__file__).parent.glob(f"deployment/**/crds/{name}.yaml")
        (version,) = yaml.safe_load(file.read_text())["spec"]["versions"]
        jsonschema.validate(without_nulls(spec), version["schema"]["openAPIV3Schema"])
    assert "nvidia.com/gpu" in json.dumps(specs["daskworkergroup"]) and "GPU=1" in json.dumps(
        specs["daskworkergroup"]
    )


def without_nulls(value):
    """As Kubernetes prunes them."""
    if isinstance(value, dict):
        return {key: without_nulls(inner) for key, inner in value.items() if inner is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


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
        f"import {modules}, oarlock_flows.stages, oarlock.evaluate.report",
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
