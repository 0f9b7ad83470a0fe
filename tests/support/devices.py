"""Putting the stand-in for CuPy in reach."""

import importlib
import shutil
import sys
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

STAND_IN = Path(__file__).with_name("stand_in")
needs_compiler = pytest.mark.skipif(not shutil.which("c++"), reason="runs CUDA C through c++")


def environment(folder):
    return {"PYTHONPATH": str(STAND_IN), "STAND_IN_FOLDER": str(folder)}


@contextmanager
def stand_in(folder):
    """For this process, and for the children that Oarlock starts from it."""

    def ours():
        prefixes = ("cupy", "oarlock.collective.nccl")
        return {
            name: sys.modules.pop(name) for name in list(sys.modules) if name.startswith(prefixes)
        }

    before = ours()
    # A communicator that waits for a rank that never comes gives up when its folder goes.
    with pytest.MonkeyPatch.context() as patch, TemporaryDirectory(dir=folder) as own:
        patch.syspath_prepend(STAND_IN)
        patch.setenv("STAND_IN_FOLDER", own)
        for name in ("CUDA_VISIBLE_DEVICES", "NCCL_SOCKET_IFNAME"):
            patch.setenv(name, "")  # So that it is put back, whatever sets it.
            patch.delenv(name)
        try:
            yield importlib.import_module("cupy")
        finally:
            ours()
            sys.modules.update(before)
