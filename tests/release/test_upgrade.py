"""The released code itself, from git, makes folders and deployments that this code takes over."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from release.record import call_installed
from support import commands, documents
from support.commands import EXAMPLE, OARLOCK, background, run, wait_until
from support.jobs import PREFECT, STAGES, answers, prefect_server, write_job
from support.training import FAULTS, fault, outcome, weights

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=["f56cb66", "b8784d2"])
def release(request, tmp_path_factory):
    """Its source folder."""
    folder, root = tmp_path_factory.mktemp("release"), Path(__file__).parents[2]
    archive = ["git", "archive", "-o", folder / "a.tar", request.param]
    if subprocess.run(archive, cwd=root).returncode:
        pytest.skip("needs the repository's history")
    shutil.unpack_archive(folder / "a.tar", folder)
    call_installed(folder / "pipeline", "0.1.0")
    found = run(sys.executable, "-c", "import oarlock; print(oarlock.__file__)", env=using(folder))
    assert found.stdout.startswith(str(folder))
    return folder


def using(release):
    paths = release / "pipeline", release / "flows", os.environ["PYTHONPATH"]
    return {"PYTHONPATH": os.pathsep.join(map(str, paths))}


def test_its_generated_config_and_model_are_reused(release, tmp_path):
    file = documents.save(documents.make(200, seed=1), tmp_path / "all.spacy")
    command = ["run", "--train", file, "-o", tmp_path / "out", "--training.max_steps", 4, "--json"]
    before = json.loads(commands.oarlock(*command, env=using(release)).stdout)
    models, done = outcome(tmp_path / "out"), commands.oarlock(*command)
    after = json.loads(done.stdout)
    assert after["reused"] and after["outcome"] == "Unchanged"
    assert after["scores"]["ents_f"] == before["scores"]["ents_f"]
    assert outcome(tmp_path / "out") == models


def test_its_gated_folder_is_found_unchanged(release, tmp_path):
    command = ["run", EXAMPLE / "job.toml", "-o", tmp_path / "out", "--json"]
    before = json.loads(commands.oarlock(*command, env=using(release)).stdout)
    current = weights(tmp_path / "out/model-current")
    after = json.loads(commands.oarlock(*command).stdout)
    assert after["reused"] and after["outcome"] == "Unchanged"
    assert after["gate"] == before["gate"]
    assert weights(tmp_path / "out/model-current") == current


def test_its_interrupted_training_resumes(release, ner_config, annotated, tmp_path):
    marker = tmp_path / "marker"
    keys = {"code": FAULTS, "ranks": 2, "overrides": fault("wait", 0, 15, marker)}
    job = write_job(tmp_path / "job.toml", ner_config, annotated, **keys)
    with background(*OARLOCK, "run", job, log=tmp_path / "log", env=using(release)):
        wait_until(marker.exists)
    done = commands.oarlock("run", job, "--json")
    assert "Resuming from step 11" in done.stderr
    assert json.loads(done.stdout)["scores"]["ents_f"] > 0.7


def test_its_table_is_reused(release, corpora, tmp_path):
    (tmp_path / "script.py").write_text(
        "import oarlock\n"
        "def copy(batch):\n"
        "    print('called')\n"
        "    return batch.select(['text'])\n"
        f"print(oarlock.map(copy, {corpora['paths.train']!r}, 'table', version='1').rows)\n"
    )
    first = run(sys.executable, "script.py", cwd=tmp_path, env=using(release)).stdout
    assert first.startswith("called") and first.endswith("120\n")
    assert run(sys.executable, "script.py", cwd=tmp_path).stdout == "120\n"


def test_its_deployments_run(release, ner_config, annotated, tmp_path):
    data = {role: annotated[f"paths.{role}"] for role in ("train", "dev")}
    job = write_job(tmp_path / "job.toml", ner_config, annotated, gate={"min_documents": 5})
    with prefect_server(tmp_path / "server") as server:
        old = {**server.env, **using(release)}
        with background(*OARLOCK, "serve", job, log=tmp_path / "serve", env=old):
            wait_until(lambda: answers(f"{server.api}/deployments/name/oarlock-annotate/tiny"))
        run(*PREFECT, "work-pool", "create", "oarlock", "--type", "process", env=old)
        shutil.copy(release / "deploy/prefect.yaml", tmp_path)
        run(*PREFECT, "--no-prompt", "deploy", "--all", env=old, cwd=tmp_path)

        # With the parameters that the release stored.
        for flow in ("oarlock", "oarlock-preprocess", "oarlock-train", "oarlock-evaluate"):
            said = run(*PREFECT, "deployment", "run", f"{flow}/tiny", env=server.env).stdout
            run(*PREFECT, "flow-run", "execute", re.search(r"UUID: (\S+)", said)[1], env=server.env)
        assert [one["state_type"] for one in server.runs("tiny")] == ["COMPLETED"] * 4

        given = json.dumps(
            {"output": str(tmp_path / "pooled"), "config": str(ner_config), "data": data}
        )
        worker = [*PREFECT, "worker", "start", "--pool", "oarlock"]
        with background(*worker, log=tmp_path / "worker", env=server.env, cwd=tmp_path):
            start = [*PREFECT, "deployment", "run", "oarlock/default", "--params", given, "--watch"]
            run(*start, env=server.env)
        # In the releases, the stages were subflows, so this code has done the work.
        for name in ("tiny", "default"):
            wait_until(lambda name=name: server.stages(server.runs(name)[0]) == STAGES, 20)
    for output in ("out", "out/stages", "pooled"):
        assert json.loads((tmp_path / output / "metrics.json").read_text())["ents_f"] > 0.7
