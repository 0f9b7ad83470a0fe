"""The stand-in, and every name that Oarlock takes from CuPy, against the real one, with no GPU."""

import inspect
import json
import re
import sys
from pathlib import Path

import numpy
import pytest

from oarlock.accel.cuda import kernels
from support.commands import run
from support.devices import STAND_IN, stand_in

SOURCE = Path(__file__).parents[2] / "pipeline"
ASK = """
import inspect, json, re, sys
import cupy, cupy.cuda.nccl

def parameters(name):
    found = cupy
    for part in name.split(".")[1:]:
        if found is cupy.cuda.Stream:  # Only an instance has a `ptr`.
            found = inspect.getattr_static(found.null, part)
        else:
            found = getattr(found, part)
    try:
        return list(inspect.signature(found).parameters)
    except (TypeError, ValueError):  # Cython puts the signature in the docstring.
        listed = re.match(r"[\\w.]+\\((.*?)\\)", found.__doc__ or "")
        each = listed[1].split(",") if listed else []
        return [one.split("=")[0].split()[-1] for one in each if one]

print(json.dumps({name: parameters(name) for name in sys.argv[1:]}))
"""
COMPILE = """
import sys
from cupy.cuda import nvrtc

program = nvrtc.createProgram(sys.argv[1], "kernels.cu", (), ())
nvrtc.compileProgram(program, [f"-arch={sys.argv[2]}"])
assert nvrtc.getCUBIN(program)
print(nvrtc.getProgramLog(program), nvrtc.getPTX(program).decode())
"""
LAUNCH = r'(?:launch|for_each_table)\(\s*"(\w+)"'


def stood_in_for(cupy):
    """Each public name of the stand-in, with its parameters."""
    import cupy.cuda.nccl

    found = {}
    for module in (
        cupy,
        cupy.random,
        cupy.cuda,
        cupy.cuda.nccl,
        cupy.cuda.runtime,
        cupy.cuda.memory,
        cupy.linalg,
    ):
        for name, value in vars(module).items():
            own = getattr(value, "__module__", "cupy").startswith("cupy")
            if name.startswith("_") or inspect.ismodule(value) or not own:
                continue
            members = vars(value).items() if inspect.isclass(value) else ()
            found[f"{module.__name__}.{name}"] = value
            found.update({f"{module.__name__}.{name}.{n}": v for n, v in members if n[0] != "_"})
    return {
        name: [one for one in inspect.signature(value).parameters if one not in ("args", "kwargs")]
        if inspect.isfunction(value) or name.endswith("Communicator")
        else []
        for name, value in found.items()
    }


def used_in_the_source():
    names = set()
    for file in SOURCE.rglob("*.py"):
        text = re.sub(r"(?m)^\s*(from|import) .*", "", file.read_text())
        names |= set(re.findall(r"\bcupy(?:\.[a-zA-Z]\w*)+", text))
        for module in ("nccl", "runtime"):
            names |= {f"cupy.cuda.{n}" for n in re.findall(rf"(?<![.\w]){module}\.\w+", text)}
    return names


def test_the_stand_in_has_every_name_that_the_source_uses(tmp_path):
    with stand_in(tmp_path) as cupy:
        assert STAND_IN in Path(cupy.__file__).parents
        assert used_in_the_source() - set(stood_in_for(cupy)) == {"cupy.cuda.runtime"}


@pytest.mark.parametrize(
    "mistake",
    [
        lambda device, host: device + host,
        lambda device, host: host + device,
        lambda device, host: host.__iadd__(device),
        lambda device, host: device * [1, 2, 3],
        lambda device, host: numpy.asarray(device),
        lambda device, host: numpy.concatenate([host, device]),
        lambda device, host: host.__setitem__(..., device),
        lambda device, host: device.__setitem__(..., host),
        lambda device, host: range(device.astype(int)[0]),
    ],
)
def test_the_stand_in_refuses_to_mix_host_and_device(tmp_path, mistake):
    with stand_in(tmp_path) as cupy, pytest.raises(TypeError):
        mistake(cupy.ones(3), numpy.ones(3))


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    """The environment of a process that has CuPy and NVRTC."""
    folder, packages = (
        tmp_path_factory.mktemp("real"),
        ["nvidia-nccl-cu12", "nvidia-cuda-nvrtc-cu12"],
    )
    run(
        sys.executable,
        "-m",
        "pip",
        "install",
        "-q",
        "--target",
        folder,
        "cupy-cuda12x>=14",
        *packages,
    )
    return {"PYTHONPATH": str(folder), "LD_LIBRARY_PATH": str(folder / "nvidia/cuda_nvrtc/lib")}


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_nvrtc_compiles_the_kernels(real, architecture):
    launched = {
        name for file in SOURCE.rglob("cuda/*.py") for name in re.findall(LAUNCH, file.read_text())
    }
    assert set(re.findall(r"__global__ void (\w+)", kernels.source())) == launched
    compiled = run(sys.executable, "-c", COMPILE, kernels.source(), architecture, env=real).stdout
    assert set(re.findall(r"\.entry (\w+)", compiled)) == launched and "warning" not in compiled


@pytest.mark.slow
def test_cupy_has_every_name_and_parameter_of_the_stand_in(real, tmp_path):
    with stand_in(tmp_path) as cupy:
        ours = stood_in_for(cupy)
    asked = run(sys.executable, "-c", ASK, *ours, env=real)
    theirs = json.loads(asked.stdout)
    assert len(ours) > 35
    for name, parameters in ours.items():
        assert [p.lstrip("*") for p in theirs[name][: len(parameters)]] == parameters, name
