"""Training outlives its monitoring, and what is wrong with the machine is said plainly."""

import errno
import importlib
import inspect
import os
import shlex
import signal
import subprocess
import time
from contextlib import ExitStack

import pytest

from oarlock import OarlockError
from oarlock.model.config import blamed_on
from support.commands import OARLOCK, background, free_port, run, wait_until
from support.documents import unseen_file
from support.jobs import PREFECT, STAGES, answers, prefect_server, recorded_in, write_job
from support.marks import slow
from support.training import FAULTS, fault, outcome


@pytest.fixture
def held(ner_config, annotated, tmp_path):
    """A job that stands still at step 5, until the marker says "go on"."""
    marker = tmp_path / "marker"
    keys = {"code": FAULTS, "ranks": 2, "overrides": fault("wait", 0, 5, marker)}
    return write_job(tmp_path / "job.toml", ner_config, annotated, **keys), marker


def test_what_is_adjusted_in_prefect_is_still_there():
    from oarlock_flows import engine

    def takes(module, name):
        return inspect.signature(getattr(importlib.import_module(module), name)).parameters

    assert "raise_on_lease_renewal_failure" in takes("prefect.concurrency._leases", engine.LEASE[1])
    assert "consecutive" in takes("prefect.utilities.services", engine.POLLING[0][1])
    for module, name in (engine.LEASE, *engine.POLLING):
        assert inspect.getsource(importlib.import_module(module)).count(name) > 1


@pytest.mark.parametrize("number", [slow(signal.SIGKILL), slow(signal.SIGSTOP)])
def test_an_embedded_server_is_replaced_and_a_proxy_is_bypassed(
    held, undisturbed, tmp_path, number
):
    job, marker = held
    env = {"PREFECT_HOME": str(tmp_path / "home"), "HTTP_PROXY": f"http://127.0.0.1:{free_port()}"}
    env.update(NO_PROXY="", no_proxy="")
    with background(*OARLOCK, "run", job, log=tmp_path / "log", env=env) as running:
        wait_until(marker.exists)
        running.family("oarlock-prefect")[0].send_signal(number)
        marker.write_text("go on")
        assert running.process.wait(120) == 0, running.output
        wait_until(lambda: not running.family(), 5)
    assert "Starting it again" in running.output and "Traceback" not in running.output
    assert outcome(tmp_path / "out") == undisturbed
    assert recorded_in(tmp_path / "home") == ([("tiny", "COMPLETED")], STAGES)


@pytest.mark.slow
@pytest.mark.parametrize(("number", "code"), [(signal.SIGKILL, 3), (signal.SIGSTOP, 0)])
def test_a_run_finishes_its_model_without_its_server_and_ends_with_its_own_code(
    ner_config, annotated, undisturbed, tmp_path, number, code
):
    marker = tmp_path / "marker"
    keys = {"code": FAULTS, "ranks": 2, "overrides": fault("wait", 0, 5, marker)}
    gate = {"min_documents": 10_000 if code else 5}
    keys["data"] = {role: annotated[f"paths.{role}"] for role in ("train", "dev")}
    keys["data"]["test"] = unseen_file(tmp_path)
    job = write_job(tmp_path / "job.toml", ner_config, annotated, gate=gate, **keys)
    with (
        prefect_server(tmp_path / "server") as server,
        background(*OARLOCK, "run", job, "--json", log=tmp_path / "log", env=server.env) as running,
    ):
        wait_until(marker.exists)
        server.started.signal_all(number)
        marker.write_text("go on")
        wait_until((tmp_path / "out/report.html").exists)
        assert running.process.wait(60) == code, running.output
        wait_until(lambda: not running.family(), 5)
    assert outcome(tmp_path / "out") == undisturbed
    assert "has not heard how this run ended" in running.output
    assert "Traceback" not in running.output and '"model_best"' in running.output
    assert "prefect._internal" not in running.output


@pytest.mark.slow
def test_a_run_reports_its_end_to_a_server_that_comes_back(held, tmp_path):
    job, marker = held
    port = free_port()
    with ExitStack() as stack:
        with prefect_server(tmp_path / "server", port) as server:
            command = background(*OARLOCK, "run", job, log=tmp_path / "log", env=server.env)
            running = stack.enter_context(command)
            wait_until(marker.exists)
        running.wait_for("does not answer")
        with prefect_server(tmp_path / "server", port) as server:
            running.wait_for("answers again")
            marker.write_text("go on")
            assert running.process.wait(90) == 0, running.output
            (flow_run,) = server.find("flow_runs")
            assert flow_run["state_type"] == "COMPLETED"
            wait_until(lambda: server.stages(flow_run)[1:] == STAGES[1:], 30)
    assert "Traceback" not in running.output


@pytest.mark.slow
def test_a_served_run_outlives_a_long_outage_and_the_loss_of_its_lease(held, undisturbed, tmp_path):
    job, marker = held
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(
        "import sys\n"
        "if 'prefect.engine' in sys.orig_argv:\n"
        "    import prefect.concurrency._leases as leases\n"
        "    leases._RENEWAL_FRACTION = 0.01\n"
    )
    quick = {"PREFECT_CLIENT_MAX_RETRIES": "1", "PYTHONPATH": str(tmp_path / "site")}
    port = free_port()
    with ExitStack() as stack:
        with prefect_server(tmp_path / "server", port) as server:
            env = {**server.env, **quick}
            serving = stack.enter_context(
                background(*OARLOCK, "serve", job, log=tmp_path / "log", env=env)
            )
            wait_until(lambda: answers(f"{server.api}/deployments/name/oarlock-annotate/tiny"))
            run(*PREFECT, "deployment", "run", "oarlock/tiny", env=server.env)
            wait_until(marker.exists)
        serving.wait_for("Runs that have begun go on")
        time.sleep(20)  # Many polls and renewals fail.
        with prefect_server(tmp_path / "server", port) as server:
            marker.write_text("go on")
            wait_until(lambda: server.runs("tiny")[0]["state_type"] != "RUNNING")
            run(*PREFECT, "deployment", "run", "oarlock/tiny", "--watch", env=server.env)
            assert [one["state_type"] for one in server.runs("tiny")] == ["COMPLETED"] * 2
    assert outcome(tmp_path / "out") == undisturbed and "Traceback" not in serving.output


@pytest.mark.parametrize("ending", ["| true", "2>&1 | true", ">&-", "2>&-", "<&- >&- 2>&-"])
def test_a_command_works_when_nobody_reads(annotated, corpora, tmp_path, ending):
    export = ["export", corpora["paths.dev"], "-o", str(tmp_path / "a.jsonl"), "--json"]
    for words in (export, ["--help"]):
        command = f"set -o pipefail; {shlex.join([*OARLOCK, *words])} {ending}"
        said = run("bash", "-c", command).stderr
        assert "Traceback" not in said and "Error" not in said
    assert (tmp_path / "a.jsonl").exists()


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_result_that_cannot_be_printed_is_a_failure(corpora, tmp_path):
    command = [*OARLOCK, "export", corpora["paths.dev"], "-o", tmp_path / "a.jsonl", "--json"]
    with open("/dev/full", "w") as full:
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 1 and done.stderr.endswith("No space left on device.\n")


@pytest.mark.parametrize(
    ("cause", "message"),
    [
        (OSError(errno.ENOSPC, "No space", "/tmp/x"), r"disk is full \(at /tmp/x\)"),
        (OSError(errno.EMFILE, "Too many"), "ulimit"),
        (MemoryError(), "out of memory"),
        (ConnectionResetError("reset"), "A connection failed"),
    ],
)
def test_the_config_is_not_blamed_for_the_machine(cause, message):
    with pytest.raises(OarlockError, match=message) as caught, blamed_on("The config"):
        raise ValueError("wrapped by a library") from cause
    assert caught.value.exit_code == 1
