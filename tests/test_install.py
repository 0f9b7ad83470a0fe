"""The package as others install it."""

import json
import re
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


@pytest.mark.parametrize("cuda", ["12", "13"])
def test_a_cuda_extra_gives_pytorch_cupy_and_nccl_of_one_cuda(cuda, tmp_path):
    uv = environment(tmp_path / "tools", "uv") / "uv"
    extras = (
        "--extra",
        f"cuda{cuda}",
        "--extra",
        "transformers",
        "--python-platform",
        "x86_64-manylinux_2_28",
    )
    resolved = run(uv, "pip", "compile", "--no-header", ROOT / "pyproject.toml", *extras).stdout
    assert set(re.findall(r"(?:-cu|-cuda|cuda-toolkit==)(1\d)", resolved)) == {cuda}
    # PyTorch itself asks for this NCCL, so it is the one that it was built with.
    assert "torch" in re.search(rf"nvidia-nccl-cu{cuda}==.*((?:\n +#.*)+)", resolved)[1]
