"""Both ways of using SLURM, on a real one that the test starts on this machine's loopback."""

import os
import shutil
import socket
import sys
from pathlib import Path

import pytest

from support import commands
from support.commands import background, free_port, run, wait_until
from support.jobs import write_job
from support.training import FAULTS, outcome

pytestmark = pytest.mark.slow
SCRIPT = Path(__file__).parents[2] / "deploy/slurm/oarlock.sbatch"
SETTINGS = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthInfo=socket={folder}/munge
SlurmUser=root
StateSaveLocation={folder}
SlurmdSpoolDir={folder}
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/node.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=2
MpiDefault=none
ReturnToService=2
NodeName={host} NodeAddr=127.0.0.1 CPUs=8 RealMemory=64000
PartitionName=main Nodes=ALL Default=YES State=UP
"""


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    """The environment in which SLURM's commands reach it."""
    if not all(map(shutil.which, ("slurmctld", "slurmd", "munged"))) or os.geteuid():
        pytest.skip("needs Debian's slurm-wlm, and root")
    folder, host = tmp_path_factory.mktemp("slurm"), socket.gethostname().partition(".")[0]
    (folder / "slurm.conf").write_text(
        SETTINGS.format(folder=folder, host=host, ports=[free_port(), free_port()])
    )
    (folder / "key").write_bytes(os.urandom(64))
    (folder / "key").chmod(0o600)
    munge = [
        f"--{name}={folder}/{file}"
        for name, file in (
            ("key-file", "key"),
            ("socket", "munge"),
            ("pid-file", "munge.pid"),
            ("seed-file", "seed"),
        )
    ]
    env = {
        "SLURM_CONF": str(folder / "slurm.conf"),
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    }
    with background("munged", "--foreground", "--force", *munge, log=folder / "munge.log"):
        wait_until((folder / "munge").exists)
        with (
            background("slurmctld", "-D", log=folder / "controller.log", env=env),
            background("slurmd", "-D", log=folder / "node.log", env=env),
        ):
            wait_until(lambda: "idle" in run("sinfo", env=env).stdout)
            yield env
            run("scancel", "--user", "root", env=env)


def queue(env):
    return run("squeue", "--noheader", "--format", "%i %T", env=env).stdout.split()


def test_a_run_submits_its_workers_and_gives_them_back(
    slurm, ner_config, annotated, undisturbed, tmp_path
):
    options = {"interface": "lo", "walltime": "00:10:00", "log_directory": tmp_path / "logs"}
    cluster = {"kind": "slurm", "workers": 2, "options": options}
    job = write_job(tmp_path / "job.toml", ner_config, annotated, ranks=2, cluster=cluster)
    assert "Training on 2 workers" in commands.oarlock("run", job, env=slurm).stderr
    assert outcome(tmp_path / "out") == undisturbed
    logs = [file.read_text() for file in (tmp_path / "logs").glob("*.err")]
    assert len(logs) == 2 and all("tls://127.0.0.1" in log for log in logs)
    wait_until(lambda: not queue(slurm), 30)

    cluster["options"]["queue"] = "nowhere"
    job = write_job(job, ner_config, annotated, output="other", cluster=cluster)
    assert "nvalid partition" in commands.oarlock("run", job, env=slurm, code=2).stderr


def test_one_job_forms_its_own_cluster_and_requeues_itself_at_the_time_limit(
    slurm, paced, annotated, undisturbed, tmp_path
):
    # The 40 steps must outlast the 80 seconds within which the signal comes, on any machine.
    job = write_job(tmp_path / "job.toml", paced(2.5), annotated, code=FAULTS, ranks=2)
    limits = [
        "--nodes=1",
        "--ntasks-per-node=2",
        "--cpus-per-task=1",
        "--time=3",
        "--signal=USR1@100",
    ]
    submitted = run("sbatch", "--parsable", *limits, SCRIPT, job, env=slurm, cwd=tmp_path)
    number = submitted.stdout.strip()
    wait_until(lambda: "RUNNING" in queue(slurm))
    # On its way there, the job is also SIGNALING and COMPLETING.
    wait_until(lambda: queue(slurm) in ([], [number, "PENDING"]), 300)
    log = tmp_path / f"oarlock-{number}.log"
    assert queue(slurm) == [number, "PENDING"], log.read_text()
    # SLURM holds a requeued job back for two minutes, and revokes one that restarts in a second.
    run("scontrol", "update", f"JobId={number}", "StartTime=now+5", "TimeLimit=20", env=slurm)
    wait_until(lambda: not queue(slurm), 400)
    said = log.read_text()
    assert "2 workers of 2 SLURM tasks have joined, over TLS" in said and "Traceback" not in said
    assert "Stopped by" in said and "Resuming from step" in said and "Wrote" in said, said
    assert outcome(tmp_path / "out") == undisturbed and not list(tmp_path.glob(".oarlock-slurm-*"))
