"""The weights that training changes, under names that are the same in every process."""

import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy
from spacy.language import Language
from thinc.api import Model, PyTorchShim, torch2xp, xp2torch

from oarlock.compat import internals
from oarlock.errors import InputError
from oarlock.model.device import module_of, on_host


class Tensor(Protocol):
    @property
    def key(self) -> tuple[int, str]:
        """Its key in Thinc's optimizer, which holds for this process only."""

    @property
    def scaler(self) -> Any:
        """In mixed precision, what scales its gradient during backprop. Otherwise None."""

    @property
    def weights(self) -> Any:
        """The live array, on the host or the device, to read or to change in place."""

    def keep_in(self, array: Any) -> None:
        """Make this array the live one."""

    def gradient(self) -> Any: ...

    def bind_gradient(self, array: Any) -> None:
        """Make backprop add into this array, and the optimizer read it."""

    def clear_gradient(self) -> None:
        """Make it as if the tensor had never had one."""


@dataclass(frozen=True)
class _ThincTensor:
    node: Model
    name: str
    scaler: None = None

    @property
    def key(self) -> tuple[int, str]:
        return self.node.id, self.name

    @property
    def weights(self) -> Any:
        return self.node.get_param(self.name)

    def keep_in(self, array: Any) -> None:
        self.node.set_param(self.name, array)

    def gradient(self) -> Any:
        return self.node.get_grad(self.name) if self.node.has_grad(self.name) else None

    def bind_gradient(self, array: Any) -> None:
        self.node.set_grad(self.name, array)

    def clear_gradient(self) -> None:
        internals.drop_gradient(self.node, self.name)


@dataclass(frozen=True)
class _TorchTensor:
    key: tuple[int, str]
    parameter: Any
    scaler: Any

    @property
    def weights(self) -> Any:
        return torch2xp(self.parameter.data)

    def keep_in(self, array: Any) -> None:
        self.parameter.data = xp2torch(array, device=self.parameter.device)

    def gradient(self) -> Any:
        return None if self.parameter.grad is None else torch2xp(self.parameter.grad)

    def bind_gradient(self, array: Any) -> None:
        self.parameter.grad = xp2torch(array, device=self.parameter.device)

    def clear_gradient(self) -> None:
        self.parameter.grad = None


def trained_pipes(nlp: Language, frozen: Iterable[str]) -> dict[str, Any]:
    return {
        name: pipe
        for name, pipe in nlp.pipeline
        if name not in frozen
        and getattr(pipe, "is_trainable", False)
        and isinstance(getattr(pipe, "model", None), Model)
    }


def named_tensors(pipes: dict[str, Any]) -> dict[str, Tensor]:
    """Named `component/position.layer/parameter`. A layer that is used twice is listed once."""
    tensors: dict[str, Tensor] = {}
    seen = set()
    for component, pipe in pipes.items():
        for position, node in enumerate(pipe.model.walk()):
            if node.id not in seen:
                seen.add(node.id)
                for name, tensor in _tensors_of(component, node):
                    tensors[f"{component}/{position}.{node.name[:40]}/{name}"] = tensor
    return tensors


def _tensors_of(component: str, node: Model) -> Iterable[tuple[str, Tensor]]:
    for name in filter(node.has_param, node.param_names):
        # Weights that were loaded from disk can be read-only views of the file's bytes.
        weights: Any = node.get_param(name)
        if module_of(weights) is numpy:
            weights = numpy.require(weights, requirements=["C", "W"])
        node.set_param(name, weights)
        yield name, _ThincTensor(node, name)
    for index, shim in enumerate(node.shims):
        if not isinstance(shim, PyTorchShim):
            raise InputError(
                f"{component} wraps a {type(shim).__name__}, and Oarlock trains only Thinc and "
                "PyTorch layers. Freeze it, or train with spaCy alone."
            )
        scaler = internals.gradient_scaler(shim)
        for name, parameter in internals.torch_module(shim).named_parameters():
            if parameter.requires_grad:
                yield f"{index}.{name}", _TorchTensor((shim.id, name), parameter, scaler)


def scalers_of(tensors: dict[str, Tensor]) -> list[Any]:
    return list(dict.fromkeys(tensor.scaler for tensor in tensors.values() if tensor.scaler))


def component_of(name: str) -> str:
    return name.partition("/")[0]


def checksums(tensors: dict[str, Tensor]) -> dict[str, int]:
    """Of each component's weights."""
    sums: dict[str, int] = {}
    for name, tensor in tensors.items():
        component = component_of(name)
        sums[component] = zlib.crc32(
            numpy.ascontiguousarray(on_host(tensor.weights)).data, sums.get(component, 0)
        )
    return sums
