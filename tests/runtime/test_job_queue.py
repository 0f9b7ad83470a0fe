"""The scripts that are submitted to a job queue, under a site's own dask-jobqueue settings."""

import sys
from unittest import mock

import dask
import pytest

from oarlock.runtime import managed
from oarlock.runtime.cluster import Cluster
from oarlock.runtime.keys import make_keys
from oarlock.runtime.workers import Gpus, slots_of
from oarlock.spec import ClusterOptions

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
SITE = {
    "cores": 32,
    "memory": "120GB",
    "job-extra-directives": ["--qos=long"],
    "worker-extra-args": ["--lifetime", "55m"],
}


def configured(section, settings):
    """Dask's configuration, as a site's `jobqueue.yaml` would make it."""
    import dask_jobqueue  # noqa: F401  (adds its defaults)

    given = {**dask.config.get("jobqueue.slurm"), "interface": "lo", **settings}
    return dask.config.set({f"jobqueue.{section}": given})


@pytest.fixture
def scripts(tmp_path):
    """Gives the script of each job for some CPU cores and one GPU. Nothing is submitted."""

    def write(site, workers=1, **tables):
        settings = ClusterOptions(kind="slurm", workers=workers, **tables)
        with configured(settings.options.get("config_name", "slurm"), site):
            cluster, scale = managed.start_cluster(settings, lambda *_: make_keys(tmp_path))
            with cluster, mock.patch.object(cluster, "sync"):
                scale(workers, 1)
                jobs, cluster.worker_spec = cluster.worker_spec, {}
            return {
                name: job["cls"]("tls://x:1", name=name, **job["options"]).job_script()
                for name, job in jobs.items()
            }

    return write


def test_a_job_asks_for_a_gpu_only_in_the_gpu_role(scripts):
    found = scripts({}, 6, options={"cores": 4, "queue": "cpu"}, gpu_options={"queue": "gpu"})
    assert list(found) == ["cpu-0", "cpu-1", "gpu-0"]
    for wanted in ("--gres=gpu:1", "-p gpu", "--resources GPU=1"):
        assert wanted in found["gpu-0"] and wanted not in found["cpu-0"]
    assert all("--tls-key" in script for script in found.values())


@pytest.mark.parametrize("options", [{}, {"config_name": "our-site"}])
def test_the_sites_settings_reach_the_jobs_of_both_roles(scripts, options):
    found = scripts(SITE, 40, options=options)
    assert list(found) == ["cpu-0", "cpu-1", "gpu-0"]
    for script in found.values():
        for wanted in ("--cpus-per-task=32\n", "--mem=112G\n", "--qos=long\n", "--lifetime 55m"):
            assert wanted in script
    assert "--gres=gpu:1\n" in found["gpu-0"]


@pytest.mark.filterwarnings("ignore:.*has been renamed")
def test_settings_under_their_former_names_count_too(scripts):
    script = scripts({"job-extra": ["--qos=long"], "extra": ["--lifetime", "55m"]})["gpu-0"]
    assert "--qos=long\n" in script
    assert "--lifetime 55m" in script


@pytest.mark.parametrize(
    ("site", "options", "cores", "memory"),
    [
        ({}, {}, 1, "4G"),
        ({"cores": 8}, {}, 8, "30G"),
        ({"memory": "16GiB"}, {}, 1, "16G"),
        (SITE, {"cores": 2}, 2, "112G"),
        (SITE, {"memory": "16GiB"}, 32, "16G"),
    ],
)
def test_the_job_file_wins_over_the_site_and_the_site_over_the_defaults(
    scripts, site, options, cores, memory
):
    script = scripts(site, options=options)["cpu-0"]
    assert f"--cpus-per-task={cores}\n#SBATCH --mem={memory}\n" in script


def test_a_job_is_one_worker_with_its_pages_on_loopback_whatever_else_is_set(scripts):
    gpu_options = {"processes": 2, "worker_extra_args": ["--lifetime", "5m"]}
    found = scripts({**SITE, "processes": 4}, gpu_options=gpu_options)
    assert "--lifetime 5m" in found["gpu-0"]
    for script in found.values():
        assert "--nthreads 32" in script
        assert "--dashboard-address 127.0.0.1:0" in script


@pytest.mark.parametrize(
    ("directives", "last"),
    [
        (["--partition=gpu"], "--gres=gpu:1"),
        (["--constraint=gpu80"], "--gres=gpu:1"),
        (["--gres=nvme:1"], "--gres=nvme:1,gpu:1"),
        (["--qos=long --gres nvme:1"], "--gres=nvme:1,gpu:1"),
        (["--gres=nvme:1,gpu:a100:1"], "--gres=nvme:1,gpu:a100:1"),
        (["--gpus-per-task=1"], "--gpus-per-task=1"),
        (["-G 1"], "-G 1"),
    ],
)
def test_a_gpu_is_added_only_to_directives_that_ask_for_none(scripts, directives, last):
    script = scripts({"job-extra-directives": directives})["gpu-0"]
    assert [line for line in script.splitlines() if "#SBATCH" in line][-1] == f"#SBATCH {last}"


@pytest.mark.slow
def test_real_workers_have_the_sites_cores_resources_scheduler_and_folder(tmp_path):
    site = {
        "cores": 3,
        "worker-extra-args": ["--resources", "licence=2,disk=1"],
        "scheduler-options": {"idle_timeout": "1h", "dashboard_address": "127.0.0.2:0"},
        "shared-temp-directory": str(tmp_path / "scratch"),
    }
    settings = ClusterOptions(kind="dask_jobqueue.local.LocalCluster", workers=3)
    with configured("local", site), Cluster(settings, Gpus(1), shared=tmp_path) as cluster:
        cluster.connect()
        client = cluster.client(gpu=True)
        (address,) = slots_of(client, gpu=True)
        worker = client.scheduler_info()["workers"][address]
        assert worker["nthreads"] == 3
        assert worker["resources"] == {"GPU": 1, "licence": 2, "disk": 1}
        assert client.cluster.scheduler.idle_timeout == 3600
        assert client.cluster.scheduler.http_server.address == "127.0.0.1"
        assert list(tmp_path.glob("scratch/.oarlock-tls-*/key.pem"))
    assert not list((tmp_path / "scratch").iterdir())
