"""The package as others install it."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from support.commands import EXAMPLE, run

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[1]


def environment(folder, requirement):
    run(sys.executable, "-m", "venv", folder)
    run(folder / "bin/pip", "install", "--quiet", requirement, timeout=1200)
    return folder / "bin"


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_main_job_runs_outside_the_checkout(source, tmp_path):
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", tmp_path, ROOT)
        (requirement,) = tmp_path.glob("*.whl")
    programs = environment(tmp_path / "with", requirement)
    shutil.copytree(EXAMPLE, tmp_path / "example")
    run(programs / "oarlock", "run", "example/job.toml", "-o", "out", cwd=tmp_path)
    assert json.loads((tmp_path / "out/metrics.json").read_text())["ents_f"] > 0.85

    run(
        programs / "pip",
        "uninstall",
        "--yes",
        "oarlock",
        "prefect",
        "dask",
        "distributed",
        "pyarrow",
    )
    script = (
        "import importlib.util, spacy\n"
        "assert importlib.util.find_spec('oarlock') is None\n"
        "doc = spacy.load('out/model-best')('Berth 4 is held for Bralen Star until 10:00 .')\n"
        "print([entity.label_ for entity in doc.ents])"
    )
    assert run(programs / "python", "-c", script, cwd=tmp_path).stdout == "['VESSEL']\n"
