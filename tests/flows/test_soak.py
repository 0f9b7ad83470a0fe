"""Thirty runs, each with one fault at a random moment."""

import os
import random
import shutil
import signal
import time
from contextlib import ExitStack, suppress

import psutil
import pytest

from support import clusters, commands
from support.commands import OARLOCK, background, wait_until
from support.jobs import prefect_server, write_job
from support.store import Store
from support.training import FAULTS, outcome

pytestmark = pytest.mark.slow
DEADLINE_SECONDS = 240
FAULTS_OF = [
    *(
        (victim, number)
        for victim in ("rank", "worker", "scheduler", "embedded", "prefect", "s3")
        for number in ("SIGKILL", "SIGSTOP")
    ),
    ("disk", "output"),
    ("disk", "everything"),
    ("job", "SIGKILL"),
]
IMPATIENT = """
import oarlock.runtime.workers, oarlock.storage.outages
oarlock.runtime.workers.ANSWER_SECONDS = oarlock.storage.outages.PATIENCE_SECONDS = 8
"""
ENDINGS = {
    "rank": "oarlock-rank",
    "worker": "--multiprocessing-fork",
    "embedded": "oarlock-prefect",
}


class Scene(ExitStack):
    """What one run depends on, which can be set up again after the fault."""

    def __init__(self, victim, kind, folder):
        super().__init__()
        self.victim, self.kind, self.folder = victim, kind, folder
        self.output, self.keys = folder / "out", {}
        self.env = {"DASK_DISTRIBUTED__SCHEDULER__WORKER_TTL": "15s"}
        if victim in ("disk", "s3") and (os.geteuid() or not shutil.which("weed")):
            pytest.skip("needs SeaweedFS on the PATH, and the right to mount")
        if victim == "disk":
            (disk := folder / "disk").mkdir()
            commands.run("mount", "-t", "tmpfs", "-o", "size=48m", "tmpfs", disk)
            self.callback(commands.run, "umount", "-l", disk)
            self.output = disk / "out"
            if kind == "everything":
                self.env.update(TMPDIR=str(disk), PREFECT_HOME=str(disk / "prefect"))
        if victim == "s3":
            (folder / "store").mkdir()
            self.store, self.output = Store(folder / "store", self), "s3://bucket/out"
            self.env.update(self.store.env, FSSPEC_S3_CONFIG_KWARGS='{"read_timeout": 4}')
        self.parts = self.enter_context(ExitStack())
        self.server = None

    def start(self):
        self.parts.close()
        enter = self.parts.enter_context
        (self.folder / "disk/filler").unlink(missing_ok=True)
        if self.victim == "scheduler":
            self.server = enter(clusters.scheduler(self.folder / "s"))
            enter(clusters.workers(self.server.address, self.folder / "w", "--workers", 2))
            self.keys["cluster"] = {"address": self.server.address}
        elif self.victim == "prefect":
            server = enter(prefect_server(self.folder / "p"))
            self.server = server.started
            self.env.update(server.env)
        elif self.victim == "s3":
            if self.server:
                self.server.signal_all(signal.SIGCONT)
            if not self.server or self.server.process.poll() is not None:
                self.store.start()
            self.server = self.store.server

    def strike(self, run, draw):
        """Says whether there was anything to strike."""
        if self.victim == "disk":
            with suppress(OSError), open(self.folder / "disk/filler", "wb", 0) as filler:
                while filler.write(bytes(1 << 16)):
                    pass
        elif self.victim == "job":
            run.process.kill()
        elif self.server:
            self.server.signal_all(getattr(signal, self.kind))
        else:
            with suppress(psutil.Error, IndexError):
                draw.choice(run.family(ENDINGS[self.victim])).send_signal(
                    getattr(signal, self.kind)
                )
                return True
            return False
        return True


@pytest.mark.parametrize("seed", range(30))
def test_a_fault_costs_no_weights_and_leaves_no_process(
    seed, paced, annotated, undisturbed, tmp_path
):
    draw, code = random.Random(seed), tmp_path / "code.py"
    code.write_text(FAULTS.read_text() + IMPATIENT)
    with Scene(*FAULTS_OF[seed % len(FAULTS_OF)], tmp_path) as scene:

        def command():
            scene.start()
            keys = {"code": code, "ranks": 2, "retries": 0, "stall_timeout": 8, **scene.keys}
            job = write_job(
                tmp_path / "job.toml", paced(0.15), annotated, output=scene.output, **keys
            )
            return "run", job

        with background(*OARLOCK, *command(), log=tmp_path / "log", env=scene.env) as run:
            # The steps take six seconds, and what comes before them about as long.
            run.wait_for(draw.choice(["tokens", "Training on"]))
            time.sleep(draw.uniform(0, 6))
            wait_until(lambda: scene.strike(run, draw))
            assert run.process.poll() is None or scene.victim == "job", "it came too late"
            began = time.monotonic()
            ending = run.process.wait(DEADLINE_SECONDS)
            print(
                f"{scene.victim} {scene.kind}: exit {ending} after {time.monotonic() - began:.0f} s"
            )
            wait_until(lambda: not run.family(), 30)
        assert "Traceback" not in run.output and "usable spaCy config" not in run.output, run.output
        commands.oarlock(*command(), env=scene.env, timeout=DEADLINE_SECONDS)
        if scene.victim == "s3":
            scene.store.system.get("bucket/out", str(tmp_path / "copy"), recursive=True)
        assert outcome(tmp_path / "copy" if scene.victim == "s3" else scene.output) == undisturbed
