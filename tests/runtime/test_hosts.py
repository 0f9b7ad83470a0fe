"""Several hosts on one machine: network namespaces on a bridge, each with its own /dev/shm."""

import shutil
import subprocess
import uuid
from contextlib import ExitStack

import pytest

import oarlock
from support import clusters, configs
from support.commands import OARLOCK, background, run, wait_until
from support.commands import oarlock as command
from support.training import FAULTS, outcome, state

pytestmark = pytest.mark.slow
OWN_MEMORY = ["sh", "-c", 'mount -t tmpfs tmpfs /dev/shm && exec "$@"', "sh"]


@pytest.fixture
def hosts():
    """The first is the bridge's, where the scheduler and the client run. None has a way out."""
    names = [f"oarlock-{uuid.uuid4().hex[:8]}" for _ in range(4)]
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", names[0]]).returncode:
        pytest.skip("needs iproute2, and the right to make network namespaces")
    try:
        hub = ["ip", "-n", names[0]]
        run(*hub, "link", "add", "hub", "type", "bridge")
        for number, name in enumerate(names):
            device = "eth0" if number else "hub"
            if number:
                run("ip", "netns", "add", name)
                run(
                    *hub,
                    "link",
                    "add",
                    f"to{number}",
                    "type",
                    "veth",
                    "peer",
                    device,
                    "netns",
                    name,
                )
                run(*hub, "link", "set", f"to{number}", "master", "hub", "up")
            run("ip", "-n", name, "address", "add", f"10.77.0.{number + 1}/24", "dev", device)
            for link in ("lo", device):
                run("ip", "-n", name, "link", "set", link, "up")
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], check=False)


def test_three_hosts_finish_with_the_undisturbed_result_after_a_link_is_cut(
    hosts, annotated, client, tmp_path
):
    pause = {"training.before_update": {"@callbacks": "pause", "seconds": 0.3}}
    configs.tiny(["ner"], annotated).to_disk(tmp_path / "undisturbed.cfg")
    configs.tiny(["ner"], annotated, pause).to_disk(tmp_path / "config.cfg")
    oarlock.train(tmp_path / "undisturbed.cfg", tmp_path / "undisturbed", ranks=3, client=client)
    hub, *others = (["ip", "netns", "exec", name, *OWN_MEMORY] for name in hosts)
    with ExitStack() as stack:
        address = stack.enter_context(
            clusters.scheduler(tmp_path / "s", "10.77.0.1", prefix=hub)
        ).address
        for number, host in enumerate(others):
            stack.enter_context(
                clusters.workers(address, tmp_path / f"w{number}", "--workers", 1, prefix=host)
            )
        train = [
            "train",
            tmp_path / "config.cfg",
            "-o",
            tmp_path / "out",
            "--code",
            FAULTS,
            "--ranks",
            3,
        ]
        job = stack.enter_context(
            background(*hub, *OARLOCK, *train, "--cluster", address, log=tmp_path / "log")
        )
        job.wait_for("Training on 3 workers. Gradients are summed over TCP")
        wait_until(lambda: state(tmp_path / "out")["step"] > 10)
        run("ip", "-n", hosts[0], "link", "set", "to2", "down")
        assert job.process.wait(400) == 0, job.output
    assert "Rank 1 on tcp://10.77.0.3" in job.output and "split into 3 parts" in job.output
    assert outcome(tmp_path / "out") == outcome(tmp_path / "undisturbed")


def test_a_path_that_a_worker_cannot_see_is_refused_before_work_starts(hosts, ner_config, tmp_path):
    (tmp_path / "private").mkdir()
    hiding = [
        "unshare",
        "-m",
        "sh",
        "-c",
        f'mount -t tmpfs tmpfs {tmp_path}/private && exec "$@"',
        "sh",
    ]
    with (
        clusters.scheduler(tmp_path / "s") as scheduler,
        clusters.workers(scheduler.address, tmp_path / "w", "--workers", 1, prefix=hiding),
    ):
        there = ["--cluster", scheduler.address]
        said = command("train", ner_config, "-o", tmp_path / "private/out", *there, code=2).stderr
        assert f"cannot see {tmp_path}/private/out" in said and "Reading" not in said
        assert (
            "is not the client's" in command("doctor", tmp_path / "private", *there, code=1).stderr
        )
