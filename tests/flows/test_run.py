"""`oarlock run`, as a user types it."""

import json
import os
import pty
import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest
import spacy

from support import commands
from support.commands import EXAMPLE, OARLOCK, background, free_port, oarlock, wait_until
from support.jobs import STAGES, recorded_in, write_job
from support.marks import slow

TRAIN = ["--train", EXAMPLE / "train.conll", "--dev", EXAMPLE / "dev.conll"]


def test_the_example_trains_a_model_and_records_each_stage(tmp_path):
    home = {"PREFECT_HOME": str(tmp_path / "prefect")}
    done = oarlock(
        "run", EXAMPLE / "job.toml", "-o", tmp_path / "out", "--workers", 2, "--json", env=home
    )
    summary, metrics = (
        json.loads(done.stdout),
        json.loads((tmp_path / "out/metrics.json").read_text()),
    )
    assert summary["scores"] == metrics and 0.85 < metrics["ents_f"] < 0.99
    assert summary["ranks"] == 2 and summary["data"]["test"]["docs"] == 150
    assert "left" in done.stderr and "\x1b" not in done.stderr
    log = (tmp_path / "out/oarlock.log").read_text()
    assert all(line in log for line in done.stderr.splitlines()) and "Warning" not in done.stderr
    assert spacy.load(tmp_path / "out/model-best").pipe_names == ["tok2vec", "ner"]
    assert recorded_in(tmp_path / "prefect") == ([("harbour", "COMPLETED")], STAGES)


@pytest.fixture
def mistakes(tmp_path):
    (tmp_path / "empty.conll").write_text("\n\n")
    (tmp_path / "syntax.cfg").write_text("[nlp\nlang = en\n")
    (tmp_path / "factory.cfg").write_text(
        '[nlp]\nlang = "en"\npipeline = ["x"]\n[components]\n[components.x]\nfactory = "nope"\n'
    )
    (tmp_path / "job.toml").write_text('output = "out"\n\n[data]\ntrain = "a"\ndve = "b"\n')
    (tmp_path / "theirs/model-best").mkdir(parents=True)
    (tmp_path / "theirs/model-best/meta.json").write_text("{}")
    return tmp_path


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--train", "nowhere.conll"], "nowhere.conll does not exist"),
        (["--train", "empty.conll"], "empty.conll is empty"),
        slow([*TRAIN, "--config", "syntax.cfg"], "syntax.cfg is not a usable spaCy config"),
        ([*TRAIN, "--config", "factory.cfg"], "Can't find factory for 'nope'"),
        slow([*TRAIN, "--cluster", f"tcp://127.0.0.1:{free_port()}"], "No Dask scheduler answered"),
        ([*TRAIN, "-o", "theirs"], "model-best was not written by Oarlock"),
        slow([*TRAIN, "--lang", "zz"], "cannot tokenize 'zz'"),
        ([*TRAIN, "--ranks", "0"], "--ranks must be 1 or more"),
        (["job.toml"], "job.toml, line 5: data.dve is not a setting"),
    ],
)
def test_a_mistake_ends_in_one_message_before_anything_is_written(mistakes, arguments, message):
    before = sorted(mistakes.rglob("*"))
    said = oarlock("run", "-o", "out", *arguments, code=2, cwd=mistakes).stderr
    assert message in said and said.count("Error:") == 1
    assert sorted(mistakes.rglob("*")) == before


@pytest.mark.slow
def test_a_failure_inside_the_flow_is_one_message_too(tmp_path):
    (tmp_path / "plain.txt").write_text("".join(f"Line number {n}.\n" for n in range(100)))
    said = oarlock("run", "--train", tmp_path / "plain.txt", "-o", tmp_path / "out", code=2).stderr
    assert said.count("no labels to learn from") == 1


@pytest.mark.slow
def test_a_run_goes_on_where_the_embedded_server_cannot_start(ner_config, annotated, tmp_path):
    job = write_job(tmp_path / "job.toml", ner_config, annotated)
    (tmp_path / "home/prefect.db").mkdir(parents=True)
    said = oarlock("run", job, env={"PREFECT_HOME": str(tmp_path / "home")}).stderr
    assert "goes on without Prefect" in said and (tmp_path / "out/report.html").exists()


@pytest.mark.parametrize("moment", ["Checking the job", slow("Training:")])
def test_ctrl_c_leaves_no_process_and_nothing_listens_beyond_loopback(tmp_path, moment):
    command = ["run", *TRAIN, "-o", tmp_path / "out", "--training.patience", 0, "--ranks", 2]
    with background(*OARLOCK, *command, log=tmp_path / "log") as job:
        if moment == "Training:":
            job.wait_for(moment)
            links = []
            for process in job.family():
                with suppress(psutil.NoSuchProcess):  # Those that preprocessed end about now.
                    links += process.net_connections()
            hosts = {link.laddr.ip for link in links} | {
                link.raddr.ip for link in links if link.raddr
            }
            assert hosts == {"127.0.0.1"} and psutil.CONN_LISTEN in {link.status for link in links}
        else:
            wait_until(lambda: len(job.family()) > 1)
        os.killpg(job.process.pid, signal.SIGINT)
        assert job.process.wait(60) == 75, job.output
        wait_until(lambda: not job.family(), 5)
        assert "Traceback" not in job.output and "same command resumes" in job.output


@pytest.mark.parametrize("name", ["SIGUSR1", "SIGTERM"])
@pytest.mark.slow
def test_a_signal_to_every_process_of_a_run_saves_and_is_recorded(tmp_path, name):
    command = ["run", *TRAIN, "-o", tmp_path / "out", "--training.patience", 0, "--workers", 1]
    with background(*OARLOCK, *command, log=tmp_path / "log") as job:
        job.wait_for("Training:")
        job.signal_all(getattr(signal, name))
        assert job.process.wait(60) == 75, job.output
        assert "Stopped by" in job.output and "Error" not in job.output


@pytest.mark.slow
def test_a_terminal_gets_a_bar_that_is_redrawn(ner_config, tmp_path):
    master, slave = pty.openpty()
    command = [*OARLOCK, "train", ner_config, "-o", tmp_path, "--training.max_steps", "5000"]
    command += ["--training.eval_frequency", "5000"]
    with subprocess.Popen(command, stderr=slave, env={**os.environ, "COLUMNS": "100"}) as process:
        os.close(slave)
        shown = b""
        with open(master, "rb", buffering=0) as terminal, suppress(OSError):
            while more := terminal.read(4096):
                shown += more
                if shown.count(b"\rTraining: |") > 1 and b" left" in shown:
                    process.terminate()
                    terminal.read()
    assert process.returncode == 75, shown


def test_debug_shows_the_traceback_of_a_worker(annotated, tmp_path):
    spacy.blank("en").to_disk(tmp_path / "model")
    (tmp_path / "model/tokenizer").write_text("damaged")
    command = ["evaluate", tmp_path / "model", annotated["paths.dev"], "--workers", 1]
    assert "does not load" in oarlock(*command, code=2).stderr
    said = commands.run(*OARLOCK, *command, "--debug", code=2).stderr
    client, worker = said.split("In a worker's process:")
    assert "oarlock_flows/cli.py" in client and "spacy/language.py" in worker


def test_help_and_import_load_nothing_heavy():
    script = (
        "import sys, oarlock, oarlock_flows.cli\n"
        "heavy = {'spacy', 'dask', 'distributed', 'prefect', 'pyarrow', 'pydantic', 'numpy'}\n"
        "print(sorted(heavy & set(sys.modules)))"
    )
    assert commands.run(sys.executable, "-c", script).stdout == "[]\n"
    assert "preprocess" in oarlock("--help").stdout


def test_the_processes_that_compute_do_not_load_dask():
    modules = "preprocess.stage", "evaluate.tasks", "runtime.process", "train.rank.loop"
    script = "".join(f"import oarlock.{name}\n" for name in modules)
    script += "import sys\nprint('distributed' in sys.modules)"
    assert commands.run(sys.executable, "-c", script).stdout == "False\n"


@pytest.mark.slow
def test_a_script_without_a_main_guard_can_train(ner_config, tmp_path):
    script = f"import oarlock\nprint('once')\noarlock.train({str(ner_config)!r}, 'out', ranks=2)\n"
    (tmp_path / "script.py").write_text(script)
    assert commands.run(sys.executable, "script.py", cwd=tmp_path).stdout == "once\n"
