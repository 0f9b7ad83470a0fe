"""Runs on clusters that are started for them, and on clusters that fail."""

import re
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
from distributed import Client, LocalCluster

import oarlock
from oarlock import ClusterError, InputError, spec
from oarlock.runtime.cluster import Cluster
from oarlock.runtime.workers import Gpus, addresses_of, slots_of
from support import clusters, commands
from support.commands import OARLOCK, background, wait_until
from support.jobs import write_job
from support.training import FAULTS, outcome, state

ON_LOOPBACK = {"interface": "lo"}


def test_only_faults_of_the_infrastructure_are_retried(monkeypatch):
    monkeypatch.setattr("oarlock.runtime.cluster.RETRY_SECONDS", 0)
    for error, expected in ((ClusterError, 3), (InputError, 1)):
        attempt = Mock(side_effect=error("no"))
        with Cluster(spec.ClusterOptions()) as cluster, pytest.raises(error):
            cluster.retrying(attempt, retries=2)
        assert attempt.call_count == expected


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_a_job_queue_gets_tls_and_holds_each_role_only_for_its_stage(tmp_path):
    settings = spec.ClusterOptions(
        kind="dask_jobqueue.local.LocalCluster", workers=2, options={**ON_LOOPBACK, "cores": 2}
    )
    with Cluster(settings, Gpus(1), shared=tmp_path) as cluster:
        cluster.connect()
        assert cluster.size() == 2 and not cluster._given.nthreads()
        client = cluster.client()
        assert client.scheduler.address.startswith("tls://127.0.0.1")
        assert list(slots_of(client, gpu=False).values()) == [2] and not slots_of(client, gpu=True)
        (key,) = tmp_path.glob(".oarlock-tls-*/key.pem")
        assert key.stat().st_mode & 0o077 == 0
        cluster.client(gpu=True)
        wait_until(lambda: set(slots_of(client, gpu=True)) == addresses_of(client))
        assert len(addresses_of(cluster.client())) == 1
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kind": "slrum"}, "Give local, slurm, kubernetes, or a Dask cluster class"),
        ({"kind": "os.system"}, "is not a Dask cluster class"),
        ({"kind": "slurm", "options": {**ON_LOOPBACK, "quue": "hunter2"}}, "argument 'quue'"),
    ],
)
def test_a_mistake_in_the_cluster_is_named_without_its_options(tmp_path, settings, message):
    with pytest.raises(InputError, match=message) as caught:
        oarlock.preprocess("data", tmp_path / "out", cluster=settings, workers=1)
    assert "hunter2" not in str(caught.value)


@pytest.mark.slow
def test_any_dask_cluster_class_runs_a_job(ner_config, annotated, undisturbed, tmp_path):
    cluster = {"kind": "distributed.LocalCluster", "workers": 2}
    job = write_job(tmp_path / "job.toml", ner_config, annotated, ranks=2, cluster=cluster)
    commands.oarlock("run", job)
    assert outcome(tmp_path / "out") == undisturbed
    assert "for CPU workers" not in commands.oarlock("run", job).stderr


@pytest.mark.slow
def test_the_manuals_way_to_turn_on_tls_works_and_keeps_others_out(ner_config, tmp_path):
    manual = (Path(__file__).parents[2] / "docs/deployment.md").read_text()
    steps = re.search(r"(?s)(openssl req.*?done)\n", manual)[1]
    lines = commands.run("bash", "-c", f"{steps}\nenv", cwd=tmp_path).stdout.splitlines()
    env = dict(line.split("=", 1) for line in lines if line.startswith("DASK_"))
    with clusters.scheduler(tmp_path / "s", protocol="tls", env=env) as scheduler:
        train = ["train", ner_config, "-o", tmp_path / "out", "--cluster", scheduler.address]
        with clusters.workers(scheduler.address, tmp_path / "w", "--workers", 1, env=env):
            commands.oarlock(*train, code=2)
            assert "Best dev score" in commands.oarlock(*train, env=env).stderr


@pytest.mark.slow
def test_after_a_kill_of_the_flow_and_of_the_scheduler_the_result_is_the_same(
    paced, annotated, undisturbed, tmp_path
):
    def reached(step):
        return (tmp_path / "out/model-last").exists() and state(tmp_path / "out")["step"] > step

    with (
        clusters.scheduler(tmp_path / "s1") as first,
        clusters.workers(first.address, tmp_path / "w1", "--workers", 2) as workers,
    ):
        keys = {"code": FAULTS, "ranks": 2, "cluster": {"address": first.address}}
        job = write_job(tmp_path / "job.toml", paced(0.4), annotated, **keys)
        with background(*OARLOCK, "run", job, log=tmp_path / "killed") as killed:
            wait_until(lambda: reached(5))
            killed.process.kill()
            wait_until(lambda: not workers.family("oarlock-rank"), 30)
        with background(*OARLOCK, "run", job, log=tmp_path / "log") as again:
            wait_until(lambda: reached(15))
            first.process.kill()
            again.wait_for("Retry 1 of 2")
            with (
                clusters.scheduler(tmp_path / "s2", port=int(first.address.rpartition(":")[2])),
                clusters.workers(first.address, tmp_path / "w2", "--workers", 2),
            ):
                assert again.process.wait(200) == 0, again.output
        wait_until(lambda: not workers.family(), 30)
    assert again.output.count("Resuming from step") == 2 and "Traceback" not in again.output
    assert outcome(tmp_path / "out") == undisturbed


@pytest.mark.slow
def test_an_adaptive_cluster_without_workers_is_made_to_grow(ner_config, annotated, tmp_path):
    quiet = {"dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=0, threads_per_worker=1, **quiet) as cluster:
        cluster.adapt(minimum=0, maximum=2)
        with Client(cluster, set_as_default=False) as client:
            assert oarlock.train(ner_config, tmp_path / "out", client=client).best_score > 0.7
