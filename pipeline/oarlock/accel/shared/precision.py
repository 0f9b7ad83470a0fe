"""`--precision bf16`: the matrix products of PyTorch's layers in bfloat16. Weights stay float32."""

import timeit
from collections.abc import Callable
from typing import Any

from thinc.api import PyTorchShim

from oarlock import log
from oarlock.accel import Target
from oarlock.accel.shared.nodes import nodes_of
from oarlock.errors import InputError
from oarlock.patches import internals


def lower_precision(target: Target) -> None:
    """Run the pipeline's PyTorch layers in bfloat16, and warn if that is slower here."""
    all_shims = [shim for node in nodes_of(target.nlp) for shim in node.shims]
    shims = [shim for shim in all_shims if isinstance(shim, PyTorchShim)]
    if not shims:
        raise InputError(
            "--precision bf16 applies to transformers, and this pipeline has none. Leave it out."
        )
    if target.training and any(map(internals.gradient_scaler, shims)):
        raise InputError(
            "The config has mixed_precision on. Turn it off, or leave out --precision."
        )
    target.is_in_bf16 = True
    for shim in shims:
        module = internals.torch_module(shim)
        # Thinc turns autocast off around the module, so it must be turned on inside.
        module.forward = _in_bf16(module.forward, shim.device.type)
    if not _is_bf16_faster(shims[0].device):
        log.warning("This processor has no fast bfloat16, so --precision bf16 will be slower.")


def _in_bf16(forward: Callable, device: str) -> Callable:
    """Wrap a module's `forward`, so that it computes in bfloat16 and returns float32."""
    import torch

    def widened(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value.float() if value.dtype == torch.bfloat16 else value
        if isinstance(value, dict):
            for name in value:
                value[name] = widened(value[name])
        if type(value) in (list, tuple):
            return type(value)(map(widened, value))
        return value

    def call(*args: Any, **kwargs: Any) -> Any:
        with torch.autocast(device, torch.bfloat16):
            return widened(forward(*args, **kwargs))

    return call


def _is_bf16_faster(device: Any) -> bool:
    import torch

    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)

    def seconds(dtype: Any) -> float:
        square = torch.ones((256, 256), dtype=dtype)
        return min(timeit.repeat(lambda: square @ square, number=1, repeat=5))

    return seconds(torch.bfloat16) < seconds(torch.float32)
