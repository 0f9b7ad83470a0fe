"""What CUDA offers on this machine. A child process asks, so that this one never starts CUDA."""

import os
import sys
from importlib.util import find_spec
from typing import Any

from oarlock.errors import InputError, describe
from oarlock.runtime.child import Child, Exited, Parent

PROBE_SECONDS = 120.0
VISIBLE = "CUDA_VISIBLE_DEVICES"
_INSTALL = "Install Oarlock's extra cuda12 or cuda13, whichever the driver supports."


def probe(with_torch: bool = False) -> dict[str, Any]:
    """Return the versions and the devices, and under "fault" why none is usable, if so."""
    with Child(__name__) as child:
        child.send(with_torch)
        found = child.answer(PROBE_SECONDS) or f"gave no answer in {PROBE_SECONDS:.0f} s"
    if isinstance(found, Exited | str):
        return {"devices": [], "fault": f"The process that loads CUDA {found}. Check the driver."}
    return found


def usable_devices() -> list[str]:
    """Return a value of CUDA_VISIBLE_DEVICES for each device, or raise if there is none."""
    found = probe()
    if found["fault"]:
        raise InputError(f"This machine has no usable GPU. {found['fault']}")
    return [device_name(index) for index in range(len(found["devices"]))]


def device_name(index: int) -> str:
    """Return the name by which a child can be given this process's device `index` alone."""
    listed = os.environ.get(VISIBLE)
    if listed is None:
        return str(index)
    names = [name.strip() for name in listed.split(",") if name.strip()]
    if index >= len(names):
        raise InputError(
            f"A worker offers more GPUs than its {VISIBLE} lists, which is {listed!r}. "
            "Lower its GPU resource, or start it with `oarlock worker ADDRESS --gpu`."
        )
    return names[index]


def main(parent: Parent) -> None:
    """In the child, send what `probe` returns."""
    found: dict[str, Any] = {"devices": []}
    found["fault"] = _look(found)
    if parent.receive() and not found["fault"] and find_spec("torch"):
        found["torch fault"] = _torch_fault(found)
    parent.send(found)


def _look(found: dict[str, Any]) -> str | None:
    """Note the versions and the devices in `found`. Return why none is usable, if so."""
    try:
        import cupy
    except ImportError as error:
        return f"CuPy does not load ({str(error).strip().splitlines()[0]}). {_INSTALL}"
    runtime = cupy.cuda.runtime
    found["cupy"] = cupy.__version__
    try:
        count = runtime.getDeviceCount()
        found["driver"] = runtime.driverGetVersion()
        for index in range(count):
            facts = runtime.getDeviceProperties(index)
            found["devices"].append(
                {"name": facts["name"].decode(), "memory": facts["totalGlobalMem"]}
            )
    except Exception as error:
        found["devices"].clear()
        count, cause = 0, f" ({describe(error)})"
    else:
        cause = ""
    if not count:
        return (
            f"CUDA finds no device{cause}. Check `nvidia-smi`, {VISIBLE}, "
            "and that the container or the job was given a GPU."
        )
    try:
        # Without this, Thinc would take CuPy for absent.
        import cupy.cublas
    except ImportError as error:
        return f"CuPy finds no cuBLAS ({error}). {_INSTALL}"
    if sys.platform == "linux":
        from cupy.cuda import nccl

        found["nccl"] = nccl.get_version() if nccl.available else None
    return None


def _torch_fault(found: dict[str, Any]) -> str | None:
    """Return why a transformer could not use the GPU that CuPy has found, if it could not."""
    import cupy

    try:
        import torch

        found["torch"] = f"{torch.__version__} for CUDA {torch.version.cuda}"
        theirs = cupy.cuda.runtime.runtimeGetVersion() // 1000
        if not torch.version.cuda:
            return f"PyTorch {torch.__version__} is built for CPUs. {_INSTALL}"
        if int(torch.version.cuda.split(".")[0]) != theirs:
            return f"PyTorch is {found['torch']}, and CuPy is for CUDA {theirs}. {_INSTALL}"
        float(torch.ones(2, device="cuda") @ torch.ones(2, device="cuda"))
    except Exception as error:
        return f"PyTorch cannot use the GPU ({describe(error).splitlines()[0]}). {_INSTALL}"
    return None
