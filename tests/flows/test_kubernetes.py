"""Against Kubernetes' real API server and the real Dask operator. The test plays the kubelet."""

import json
import shutil
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import pytest
import yaml

from support import commands
from support.commands import OARLOCK, background, free_port, wait_until
from support.jobs import write_job

pytestmark = pytest.mark.slow
TOKEN = "token-of-the-test"


class Kubernetes:
    def __init__(self, folder, stack):
        self.folder, self._stack, self.commands = folder, stack, {}
        etcd, peer, port = (free_port() for _ in range(3))
        store, peers = f"http://127.0.0.1:{etcd}", f"http://127.0.0.1:{peer}"
        urls = [f"--{name}-client-urls={store}" for name in ("listen", "advertise")]
        urls += [f"--listen-peer-urls={peers}", f"--initial-advertise-peer-urls={peers}"]
        self.start("etcd", "etcd", f"--initial-cluster=default={peers}", *urls)
        commands.run("openssl", "genrsa", "-out", folder / "key")
        (folder / "tokens").write_text(f"{TOKEN},test,1,system:masters\n")
        flags = {
            "etcd-servers": store,
            "bind-address": "127.0.0.1",
            "advertise-address": "192.0.2.1",
            "endpoint-reconciler-type": "none",
            "secure-port": port,
            "cert-dir": folder,
            "token-auth-file": folder / "tokens",
            "service-account-issuer": "test",
            "service-account-key-file": folder / "key",
            "service-account-signing-key-file": folder / "key",
            "disable-admission-plugins": "ServiceAccount",
        }
        self.start("api", "kube-apiserver", *(f"--{name}={value}" for name, value in flags.items()))
        server = f"https://127.0.0.1:{port}"
        headers = {"Authorization": f"Bearer {TOKEN}"}
        self.api = httpx.Client(base_url=server, headers=headers, verify=False, trust_env=False)
        wait_until(self._is_ready)
        context = {"cluster": "it", "user": "it", "namespace": "default"}
        config = {
            "current-context": "it",
            "clusters": [
                {"name": "it", "cluster": {"server": server, "insecure-skip-tls-verify": True}}
            ],
            "users": [{"name": "it", "user": {"token": TOKEN}}],
            "contexts": [{"name": "it", "context": context}],
        }
        (folder / "kubeconfig").write_text(json.dumps(config))
        self.env = {"KUBECONFIG": str(folder / "kubeconfig")}

    def _is_ready(self):
        with suppress(httpx.HTTPError):
            return self.api.get("/readyz").is_success

    def start(self, name, *command, env=None):
        started = background(*command, log=self.folder / f"{name}.log", cwd=self.folder, env=env)
        return self._stack.enter_context(started)

    def items(self, kind):
        group = "api/v1" if kind in ("pods", "services") else "apis/kubernetes.dask.org/v1"
        group = "apis/apps/v1" if kind == "deployments" else group
        return self.api.get(f"/{group}/namespaces/default/{kind}").json()["items"]

    def _pod(self, labels):
        """The pod of the deployment that the operator has made with these labels, if it has."""
        for one in self.items("deployments"):
            template = one["spec"]["template"]
            if labels.items() <= template["metadata"]["labels"].items():
                return template
        return None

    def _run_pod(self, name, labels, *more, **env):
        pod = wait_until(lambda: self._pod(labels))
        (container,) = pod["spec"]["containers"]
        program, *words = (word.replace("0.0.0.0", "127.0.0.1") for word in container["args"])
        return pod, self.start(
            name, Path(sys.executable).with_name(program), *words, *more, env=env
        )

    def run_scheduler(self):
        """Run the scheduler's pod of the only cluster. Return the cluster's name and address."""
        (cluster,) = wait_until(lambda: self.items("daskclusters"))
        name, port, pages = cluster["metadata"]["name"], free_port(), free_port()
        labels = {"dask.org/cluster-name": name, "dask.org/component": "scheduler"}
        here = ["--port", port, "--dashboard-address", f"127.0.0.1:{pages}"]
        pod, scheduler = self._run_pod(name, labels, *here)
        scheduler.wait_for("Scheduler at")
        assert httpx.get(f"http://127.0.0.1:{pages}/health").is_success
        # The service leads to this machine, and the pod is ready.
        service = f"/api/v1/namespaces/default/services/{name}-scheduler"
        merge = {"Content-Type": "application/merge-patch+json"}
        ports = [{"name": "tcp-comm", "port": port}, {"name": "http-dashboard", "port": pages}]
        wait_until(lambda: self.api.get(service).is_success)
        for path, change in (
            (service, {"spec": {"type": "LoadBalancer", "ports": ports}}),
            (f"{service}/status", {"status": {"loadBalancer": {"ingress": [{"ip": "127.0.0.1"}]}}}),
        ):
            self.api.patch(path, content=json.dumps(change), headers=merge).raise_for_status()
        pods = "/api/v1/namespaces/default/pods"
        pod["metadata"]["name"] = name
        self.api.post(pods, json=pod).raise_for_status()
        conditions = [{"type": kind, "status": "True"} for kind in ("Ready", "ContainersReady")]
        ready = json.dumps({"status": {"phase": "Running", "conditions": conditions}})
        self.api.patch(f"{pods}/{name}/status", content=ready, headers=merge)
        return name, f"tcp://127.0.0.1:{port}"

    def run_worker(self, group, address):
        """Run a pod of a worker group, and return it."""
        here = ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0"]
        labels = {"dask.org/workergroup-name": group}
        pod, _ = self._run_pod(group, labels, *here, DASK_SCHEDULER_ADDRESS=address)
        return pod


@pytest.fixture(scope="module")
def kubernetes(tmp_path_factory):
    operator = pytest.importorskip("dask_kubernetes.operator")
    if not all(map(shutil.which, ("etcd", "kube-apiserver"))):
        pytest.skip("needs etcd and kube-apiserver on the PATH")
    with ExitStack() as stack:
        started = Kubernetes(tmp_path_factory.mktemp("kubernetes"), stack)
        for file in Path(operator.__file__).parent.glob("deployment/**/crds/*.yaml"):
            path = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
            started.api.post(path, json=yaml.safe_load(file.read_text())).raise_for_status()
        kopf = [sys.executable, "-m", "kopf", "run", "-m", "dask_kubernetes.operator.controller"]
        started.start("operator", *kopf, "--all-namespaces", "--standalone", env=started.env)
        yield started


def job_on(tmp_path, ner_config, annotated, wait):
    cluster = {"kind": "kubernetes", "workers": 1, "wait": wait, "options": {"image": "oarlock"}}
    return write_job(tmp_path / "job.toml", ner_config, annotated, cluster=cluster)


def test_a_pod_that_never_starts_ends_the_wait_and_leaves_nothing(
    kubernetes, ner_config, annotated, tmp_path
):
    job = job_on(tmp_path, ner_config, annotated, wait=15)
    with background(*OARLOCK, "run", job, log=tmp_path / "log", env=kubernetes.env) as run:
        wait_until(lambda: kubernetes.items("daskclusters"))
        assert run.process.wait(90) == 1
    assert "pod was not ready after 0:15" in run.output and "Traceback" not in run.output
    wait_until(lambda: not kubernetes.items("daskclusters"), 30)


def test_the_commands_of_the_pods_make_a_cluster_that_trains(
    kubernetes, ner_config, annotated, tmp_path
):
    job = job_on(tmp_path, ner_config, annotated, wait=100)
    with background(*OARLOCK, "run", job, log=tmp_path / "log", env=kubernetes.env) as run:
        name, address = kubernetes.run_scheduler()
        kubernetes.run_worker(f"{name}-default", address)
        assert run.process.wait(200) == 0, run.output
    assert json.loads((tmp_path / "out/metrics.json").read_text())["ents_f"] > 0.7
    wait_until(lambda: not kubernetes.items("daskclusters"), 30)


def test_a_gpu_pod_has_the_custom_spec_its_gpu_and_the_memory_that_it_asks_for(
    kubernetes, tmp_path
):
    from dask_kubernetes.operator import make_cluster_spec

    resource = make_cluster_spec("custom", image="ours", n_workers=0, env={"REGION": "north"})
    resource["metadata"]["labels"] = {"team": "nlp"}
    worker = resource["spec"]["worker"]["spec"]
    worker["tolerations"] = [{"key": "batch", "operator": "Exists"}]
    worker["volumes"] = [{"name": "data", "emptyDir": {}}]
    worker["containers"][0]["volumeMounts"] = [{"name": "data", "mountPath": "/data"}]
    (tmp_path / "cluster.yaml").write_text(yaml.safe_dump(resource))
    settings = {
        "kind": "kubernetes",
        "workers": 1,
        "options": {"custom_cluster_spec": str(tmp_path / "cluster.yaml")},
        "gpu_options": {"resources": {"requests": {"memory": "32Gi"}}},
    }
    script = (
        "from oarlock.runtime.cluster import Cluster, Gpus, slots_of, spec\n"
        f"with Cluster(spec.ClusterOptions(**{settings!r}), Gpus(1)) as cluster:\n"
        "    cluster.connect()\n"
        "    print('GPUs:', sum(slots_of(cluster.client(gpu=True), gpu=True).values()))\n"
    )
    with background(sys.executable, "-c", script, log=tmp_path / "log", env=kubernetes.env) as run:
        _, address = kubernetes.run_scheduler()
        pod = kubernetes.run_worker("custom-gpu", address)
        assert run.process.wait(200) == 0, run.output
    (container,) = pod["spec"]["containers"]
    assert (container["image"], container["resources"]) == (
        "ours",
        {"limits": {"nvidia.com/gpu": "1"}, "requests": {"memory": "32Gi"}},
    )
    assert {"name": "REGION", "value": "north"} in container["env"]
    assert container["volumeMounts"] == worker["containers"][0]["volumeMounts"]
    assert pod["spec"]["tolerations"] == worker["tolerations"]
    assert pod["metadata"]["labels"]["team"] == "nlp"
    assert "GPUs: 1" in run.output
    wait_until(lambda: not kubernetes.items("daskclusters"), 30)
