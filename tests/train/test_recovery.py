"""Real kills and stops, after which the result is the undisturbed one, byte for byte."""

import os
import random
import shutil
import signal
import subprocess
import threading
import time
from contextlib import contextmanager, suppress

import psutil
import pytest
import spacy
import thinc.compat
from distributed import Client, LocalCluster

import oarlock
from oarlock.storage.fingerprint import folder_fingerprint
from oarlock.storage.location import Location
from support import commands, configs
from support.commands import OARLOCK, background, wait_until
from support.marks import slow
from support.training import FAULTS, fault, outcome, state

RANK = "oarlock-rank"


@pytest.fixture
def config(corpora, tmp_path):
    def write(*changes):
        configs.tiny(["ner"], corpora, *changes).to_disk(tmp_path / "config.cfg")
        return tmp_path / "config.cfg"

    return write


def command(config, output, *more):
    return ["train", config, "-o", output, "--code", FAULTS, "--ranks", 2, "--workers", 2, *more]


@pytest.mark.parametrize(
    ("kind", "rank", "report"),
    [
        ("kill", 0, ["Rank 0 on tls://", "killed by signal 9"]),
        slow("kill", 1, ["Rank 1 on tls://", "killed by signal 9"]),
        slow("stop", 1, ["Rank 1 on tls://", "has not moved", "while training", "Python stack"]),
        slow("hang", 0, ["Rank 0 on tls://", "at step 25", "in hang_in_custom_code"]),
    ],
)
def test_a_lost_rank_is_reported_and_replaced(
    client, config, undisturbed, tmp_path, capsys, kind, rank, report
):
    file = config(fault(kind, rank, 25, tmp_path / "marker"))
    oarlock.train(
        file, tmp_path / "out", code=FAULTS, ranks=2, workers=2, client=client, stall_timeout=7
    )
    said = capsys.readouterr().err
    assert all(part in said for part in [*report, "Going on from step 21"]), said
    assert outcome(tmp_path / "out") == undisturbed
    assert not psutil.pid_exists(int((tmp_path / "marker").read_text()))


@pytest.mark.slow
def test_survivors_go_on_alone_and_take_in_a_replacement(config, undisturbed, tmp_path):
    file = config({"training.before_update": {"@callbacks": "pause", "seconds": 0.4}})
    with (
        LocalCluster(
            n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0", processes=True
        ) as cluster,
        Client(cluster, set_as_default=False) as watcher,
    ):
        address = cluster.scheduler_address
        worker = [OARLOCK[0], "-m", "dask", "worker", address, "--nthreads", 1, "--no-nanny"]
        worker += ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--no-dashboard"]
        with (
            background(*worker, log=tmp_path / "a"),
            background(*worker, log=tmp_path / "b") as doomed,
        ):
            watcher.wait_for_workers(2, timeout=60)
            train = command(file, tmp_path / "out", "--cluster", address)
            with background(*OARLOCK, *train, log=tmp_path / "log") as job:
                job.wait_for("Training on 2 workers")
                doomed.process.kill()
                job.wait_for("Training on 1 worker, with each batch split into 2 parts")
                assert not doomed.family()
                with background(*worker, log=tmp_path / "c"):
                    assert job.process.wait(180) == 0, job.output
    assert "A worker has joined" in job.output and job.output.count("Training on 2 workers") == 2
    assert outcome(tmp_path / "out") == undisturbed


@pytest.mark.parametrize(
    "how", ["SIGTERM to all", slow("SIGUSR1"), slow("Ctrl-C"), slow("kill -9")]
)
def test_a_stopped_job_leaves_no_process_and_resumes(config, undisturbed, tmp_path, how):
    marker = tmp_path / "marker"
    train = command(config(fault("wait", 1, 25, marker)), tmp_path / "out")
    with background(*OARLOCK, *train, log=tmp_path / "log") as job:
        wait_until(lambda: marker.exists() and (tmp_path / "out/model-last").exists())
        wait_until(lambda: state(tmp_path / "out")["step"] == 21)
        if how == "SIGTERM to all":
            job.signal_all(signal.SIGTERM)
        elif how == "SIGUSR1":
            job.process.send_signal(signal.SIGUSR1)
            job.wait_for("Saving after this step")
        elif how == "Ctrl-C":
            os.killpg(job.process.pid, signal.SIGINT)
        else:
            job.process.kill()
        saves = how.startswith("SIG")
        if saves:
            marker.write_text("go on")
        assert job.process.wait(60) == (-9 if how == "kill -9" else 75), job.output
        wait_until(lambda: not job.family(), 30)
        assert "Traceback" not in job.output
    step = state(tmp_path / "out")["step"]
    assert step in ((26, 27) if saves else (21,))
    assert f"Resuming from step {step}" in commands.oarlock(*train).stderr
    assert outcome(tmp_path / "out") == undisturbed


@pytest.mark.slow
def test_a_save_that_is_cut_off_leaves_the_last_checkpoint_whole(config, undisturbed, tmp_path):
    marker = tmp_path / "marker"
    train = command(config(fault("wait, then hang in a save", 0, 25, marker)), tmp_path / "out")
    with background(*OARLOCK, *train, log=tmp_path / "log") as job:
        wait_until(lambda: marker.exists() and (tmp_path / "out/model-last").exists())
        job.process.terminate()
        job.wait_for("Saving after this step")
        marker.write_text("go on")
        wait_until(lambda: marker.read_text() == "saving")
        job.process.kill()  # Prefect does this 30 s after its SIGTERM.
        wait_until(lambda: not job.family(), 40)
    assert spacy.load(tmp_path / "out/model-last").pipe_names == ["tok2vec", "ner"]
    assert "Resuming from step 21" in commands.oarlock(*train).stderr
    assert outcome(tmp_path / "out") == undisturbed


@pytest.mark.slow
def test_pytorch_being_installed_changes_no_weight(config, undisturbed, tmp_path):
    # The process that trained `undisturbed` has PyTorch, and the ranks of this command have none.
    assert thinc.compat.has_torch
    (tmp_path / "code.py").write_text("import thinc.compat\nassert not thinc.compat.has_torch\n")
    train = ["train", config(), "-o", tmp_path / "out", "--code", tmp_path / "code.py"]
    commands.oarlock(*train, "--ranks", 2)
    assert outcome(tmp_path / "out") == undisturbed


@pytest.mark.slow
def test_max_time_saves_and_the_same_call_resumes(client, config, tmp_path):
    file = config({"training.max_steps": 10**7, "training.eval_frequency": 10**6})
    steps = []
    for _ in range(2):
        with pytest.raises(oarlock.Interrupted, match="--max-time"):
            oarlock.train(
                file,
                tmp_path / "out",
                ranks=1,
                workers=1,
                client=client,
                max_time=25,
                checkpoint_every=1,
            )
        steps.append(state(tmp_path / "out")["step"])
    assert 1 < steps[0] < steps[1]


@pytest.mark.slow
def test_old_ranks_that_wake_after_a_takeover_change_nothing(config, undisturbed, tmp_path):
    marker = tmp_path / "marker"
    file = config(fault("wait", 1, 25, marker))
    with background(*OARLOCK, *command(file, tmp_path / "out"), log=tmp_path / "log") as old:
        wait_until(marker.exists)
        old.signal_all(signal.SIGSTOP)
        # A stopped holder cannot renew its lease. This stands in for the wait until it runs out.
        max((tmp_path / "out/_oarlock").glob("lease-*")).write_text('{"released": true}')
        commands.oarlock(*command(file, tmp_path / "out"))
        committed = state(tmp_path / "out")
        marker.write_text("go on")
        old.signal_all(signal.SIGCONT)
        assert old.process.wait(120) == 1
        assert "Another run has taken over" in old.output
    assert state(tmp_path / "out") == committed
    assert outcome(tmp_path / "out") == undisturbed


@contextmanager
def small_disk(folder):
    folder.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=20m", "tmpfs", folder]
    if not shutil.which("mount") or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("needs the right to mount a small file system")
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def shows_its_models(output):
    with suppress(OSError):
        shown = [folder_fingerprint(Location.of(output / f"model-{r}")) for r in ("best", "last")]
        saved = [state(output)[role]["digest"] for role in ("best", "last")]
        return shown == saved and not (output / "_oarlock/swap").exists()
    return False


@pytest.mark.slow
def test_a_full_disk_leaves_the_last_checkpoint_whole(config, undisturbed, tmp_path):
    marker = tmp_path / "marker"
    with small_disk(tmp_path / "disk") as disk:
        train = command(config(fault("wait", 1, 25, marker)), disk / "out")
        with background(*OARLOCK, *train, log=tmp_path / "log") as job:
            wait_until(lambda: marker.exists() and state(disk / "out")["step"] == 21)
            wait_until(lambda: shows_its_models(disk / "out"))
            (disk / "filler").write_bytes(bytes(shutil.disk_usage(disk).free - 50_000))
            marker.write_text("go on")
            assert job.process.wait(120) == 1
        assert "disk was full" in job.output and "Traceback" not in job.output
        assert state(disk / "out")["step"] == 21 and spacy.load(disk / "out/model-last")
        (disk / "filler").unlink()
        commands.oarlock(*train)
        assert outcome(disk / "out") == undisturbed


@contextmanager
def always_whole(model):
    """Fails if the model's folder is ever seen with files missing."""
    seen, over = set(), threading.Event()

    def look():
        while not over.wait(0.002):
            with suppress(FileNotFoundError):
                identity = model.stat().st_ino, model.stat().st_ctime_ns
                files = [
                    (f.name, f.stat().st_size > 0) for f in sorted(model.rglob("*")) if f.is_file()
                ]
                if identity == (model.stat().st_ino, model.stat().st_ctime_ns):
                    seen.add(tuple(files))

    watcher = threading.Thread(target=look)
    watcher.start()
    try:
        yield
    finally:
        over.set()
        watcher.join()
    assert len(seen) == 1


def frozen_in_a_save(ranks, output):
    """Stops the ranks, and leaves them stopped only if a model or checkpoint is half written."""
    for _ in range(200):
        if any(output.glob("trainings/*/.*")):
            with suppress(psutil.NoSuchProcess):
                for rank in ranks:
                    rank.suspend()
                if ranks and any(output.glob("trainings/*/.*")):
                    return True
            for rank in filter(psutil.Process.is_running, ranks):
                rank.resume()
    return False


@pytest.mark.slow
def test_kills_at_twenty_moments_change_no_byte(config, tmp_path):
    file = config({"training.max_steps": 2100, "training.eval_frequency": 30})
    commands.oarlock(*command(file, tmp_path / "undisturbed"))
    draw, output = random.Random(0), tmp_path / "out"
    victims = [("rank", "worker", "job")[number % 3] for number in range(20)]
    with always_whole(output / "model-last"):
        while victims:
            with background(*OARLOCK, *command(file, output), log=tmp_path / "log") as job:
                while victims:
                    reached = state(output)["step"] if (output / "trainings").exists() else 0
                    wait_until(
                        lambda reached=reached: (
                            (output / "model-last").exists() and state(output)["step"] > reached
                        )
                    )
                    ranks = job.family(RANK)
                    everyone = job.family()
                    if len(victims) % 2:
                        time.sleep(draw.uniform(0, 0.3))  # A random moment, not a wait.
                    else:
                        while not frozen_in_a_save(ranks := job.family(RANK), output):
                            assert job.process.poll() is None
                    try:
                        rank = draw.choice(ranks)
                        targets = {"rank": [rank], "worker": [job.worker_of(rank)], "job": everyone}
                    except (IndexError, ValueError, psutil.NoSuchProcess):
                        job.signal_all(signal.SIGCONT)
                        continue  # The group is forming again, to take in a restarted worker.
                    for process in targets[victim := victims.pop()]:
                        with suppress(psutil.NoSuchProcess):
                            process.kill()
                    job.signal_all(signal.SIGCONT)
                    if victim == "job":
                        break
                    wait_until(lambda ranks=ranks: not set(ranks) & set(job.family(RANK)))
        assert not state(output)["finished"]
        commands.oarlock(*command(file, output))
    assert outcome(output) == outcome(tmp_path / "undisturbed")
