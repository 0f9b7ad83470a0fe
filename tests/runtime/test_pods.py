"""The pods that the job file and a site's settings describe, before Kubernetes is sent them."""

import dask
import pytest

from oarlock import InputError

pods = pytest.importorskip("oarlock.runtime.pods")
GPU = {"nvidia.com/gpu": "1"}
MIG = {"nvidia.com/mig-1g.5gb": "1"}


def custom(**worker):
    """A DaskCluster whose workers have a sidecar in front."""
    containers = [
        {"name": "proxy", "image": "proxy"},
        {"name": "worker", "image": "ours", **worker},
    ]
    return {
        "metadata": {"name": "custom"},
        "spec": {
            "scheduler": {"spec": {"containers": [{"name": "scheduler", "image": "ours"}]}},
            "worker": {"replicas": 3, "spec": {"containers": containers, "hostIPC": True}},
        },
    }


def containers(options, gpu_options):
    """Those of a CPU worker and of a GPU worker."""
    cluster = pods.cluster_resource(options)
    groups = cluster["spec"]["worker"], pods.gpu_group(cluster, gpu_options)
    return [group["spec"]["containers"][-1] for group in groups]


@pytest.mark.parametrize(
    ("common", "own", "expected"),
    [
        ({}, {}, {"limits": GPU}),
        ({}, {"requests": {"memory": "32Gi"}}, {"requests": {"memory": "32Gi"}, "limits": GPU}),
        ({}, {"limits": {"memory": "32Gi"}}, {"limits": {"memory": "32Gi", **GPU}}),
        ({}, {"limits": MIG}, {"limits": MIG}),
        ({}, {"requests": MIG}, {"requests": MIG, "limits": MIG}),
        ({"requests": {"nvidia.com/gpu": 0}}, {}, {"requests": GPU, "limits": GPU}),
        (
            {"requests": {"cpu": "500m"}, "limits": {"cpu": 1, "memory": "4Gi"}},
            {"requests": {"memory": "32G"}},
            {
                "requests": {"cpu": "500m", "memory": "32G"},
                "limits": {"cpu": 1, "memory": "32G", **GPU},
            },
        ),
        (
            {"requests": {"cpu": "2"}},
            {"limits": {"cpu": "0.5"}},
            {"requests": {"cpu": "0.5"}, "limits": {"cpu": "0.5", **GPU}},
        ),
    ],
)
def test_a_gpu_pods_resources_add_to_the_common_ones_and_keep_the_gpu(common, own, expected):
    cpu, gpu = containers({"image": "ours", "resources": common}, {"resources": own})
    assert gpu["resources"] == expected
    assert cpu["resources"] == common


@pytest.mark.parametrize(
    ("worker", "expected"),
    [
        ({"args": ["dask-worker"]}, ["dask", "worker", "--resources", "GPU=1"]),
        ({"command": ["dask", "worker"]}, ["dask", "worker", "--resources", "GPU=1"]),
        ({"args": ["start", "--resources", "disk=1"]}, ["start", "--resources", "GPU=1,disk=1"]),
        ({"command": ["start", "--resources=disk=1"]}, ["start", "--resources=GPU=1,disk=1"]),
        (
            {"args": ["sh", "-c", "dask worker --resources 'a=1 b=2'"]},
            ["sh", "-c", "dask worker --resources 'GPU=1,a=1 b=2'"],
        ),
        (
            {"command": ["sh", "-c"], "args": ["prepare && dask worker -v"]},
            ["sh", "-c", "prepare && dask worker --resources GPU=1 -v"],
        ),
    ],
)
def test_a_custom_command_offers_the_gpu_to_dask(worker, expected):
    cpu, gpu = containers({"custom_cluster_spec": custom(**worker)}, {})
    assert [*gpu.get("command", []), *gpu["args"]] == expected
    assert "GPU" not in str(cpu)


def test_gpu_options_change_only_what_they_name():
    secret = {"name": "KEY", "valueFrom": {"secretKeyRef": {"name": "s3", "key": "KEY"}}}
    given = custom(args=["dask", "worker"], env=[secret, {"name": "LEVEL", "value": "1"}])
    cluster = pods.cluster_resource({"custom_cluster_spec": given})
    changes = {"image": "cuda", "env": {"LEVEL": "2"}, "worker_command": "dask worker --no-nanny"}
    pod = pods.gpu_group(cluster, changes)["spec"]
    sidecar, worker = pod["containers"]
    assert pod["hostIPC"]
    assert sidecar == {"name": "proxy", "image": "proxy"}
    assert worker["image"] == "cuda"
    assert worker["env"] == [secret, {"name": "LEVEL", "value": "2"}]
    assert worker["args"][:3] == ["dask", "worker", "--no-nanny"]
    assert worker["args"][-2:] == ["--resources", "GPU=1"]


@pytest.mark.parametrize("name", ["custom_cluster_spec", "custom_spec"])
def test_gpu_workers_can_have_a_spec_of_their_own(name):
    own = custom(image="cuda", args=["dask-worker"])
    given = own if name == "custom_cluster_spec" else own["spec"]["worker"]
    cpu, gpu = containers({"image": "ours"}, {name: given})
    assert (cpu["image"], gpu["image"]) == ("ours", "cuda")
    assert gpu["resources"] == {"limits": GPU}


def test_the_sites_settings_reach_the_pods_of_both_roles():
    site = {"image": "site", "env": {"PROXY": "p"}, "resources": {"requests": {"cpu": "2"}}}
    with dask.config.set({f"kubernetes.{key}": value for key, value in site.items()}):
        for container in containers({}, {}):
            assert container["image"] == "site"
            assert container["env"] == [{"name": "PROXY", "value": "p"}]
            assert container["resources"]["requests"] == {"cpu": "2"}
        assert [one["image"] for one in containers({"image": "ours"}, {})] == ["ours"] * 2


def test_the_job_file_changes_the_sites_custom_spec():
    with dask.config.set({"kubernetes.custom-cluster-spec": custom(workingDir="/data")}):
        for container in containers({"image": "newer"}, {}):
            assert (container["image"], container["workingDir"]) == ("newer", "/data")
        spec = pods.cluster_resource({"idle_timeout": 9, "scheduler_service_type": "NodePort"})[
            "spec"
        ]
    assert (spec["idleTimeout"], spec["scheduler"]["service"]["type"]) == (9, "NodePort")


@pytest.mark.parametrize(
    ("options", "gpu_options", "message"),
    [
        ({}, {}, "image is missing"),
        ({"custom_cluster_spec": "nowhere.yaml"}, {}, "nowhere.yaml.*Give a DaskCluster"),
        ({"custom_cluster_spec": {"spec": {}}}, {}, "'scheduler'.*Give a DaskCluster"),
        ({"image": "ours"}, {"imag": "cuda"}, "cannot set imag .* image, env"),
        ({"image": "ours"}, {"resources": {"memory": "8Gi"}}, "have no memory. Write them as"),
        (
            {"image": "ours"},
            {"resources": {"requests": {"cpu": 2}, "limits": {"cpu": 1}}},
            "request for cpu is above its limit",
        ),
    ],
)
def test_a_mistake_is_refused_with_its_remedy(options, gpu_options, message):
    with pytest.raises(InputError, match=message):
        containers(options, gpu_options)
