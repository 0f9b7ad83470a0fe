"""The weights that training changes, under names that are the same in every process."""

import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy
from spacy.language import Language
from thinc.api import Model, PyTorchShim

from oarlock.errors import InputError
from oarlock.train import internals


class Tensor(Protocol):
    @property
    def key(self) -> tuple[int, str]:
        """Its key in Thinc's optimizer, which holds for this process only."""

    @property
    def weights(self) -> numpy.ndarray:
        """The live array, to read or to change in place."""

    def gradient(self) -> numpy.ndarray | None: ...

    def bind_gradient(self, array: numpy.ndarray) -> None:
        """Make backprop add into this array, and the optimizer read it."""

    def clear_gradient(self) -> None:
        """Make it as if the tensor had never had one."""


@dataclass(frozen=True)
class _ThincTensor:
    node: Model
    name: str

    @property
    def key(self) -> tuple[int, str]:
        return self.node.id, self.name

    @property
    def weights(self) -> Any:
        return self.node.get_param(self.name)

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

    @property
    def weights(self) -> numpy.ndarray:
        return self.parameter.data.numpy()

    def gradient(self) -> numpy.ndarray | None:
        return None if self.parameter.grad is None else self.parameter.grad.numpy()

    def bind_gradient(self, array: numpy.ndarray) -> None:
        import torch

        self.parameter.grad = torch.from_numpy(array)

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
        weights: Any = numpy.require(node.get_param(name), requirements=["C", "W"])
        node.set_param(name, weights)
        yield name, _ThincTensor(node, name)
    for index, shim in enumerate(node.shims):
        if not isinstance(shim, PyTorchShim):
            raise InputError(
                f"{component} wraps a {type(shim).__name__}, and Oarlock trains only Thinc and "
                "PyTorch layers. Freeze it, or train with spaCy alone."
            )
        if internals.uses_gradient_scaler(shim):
            raise InputError(f"{component} has mixed_precision on, which needs a GPU. Turn it off.")
        for name, parameter in internals.torch_module(shim).named_parameters():
            if parameter.requires_grad:
                yield f"{index}.{name}", _TorchTensor((shim.id, name), parameter)


def component_of(name: str) -> str:
    return name.partition("/")[0]


def checksums(tensors: dict[str, Tensor]) -> dict[str, int]:
    """Of each component's weights."""
    sums: dict[str, int] = {}
    for name, tensor in tensors.items():
        component = component_of(name)
        sums[component] = zlib.crc32(
            numpy.ascontiguousarray(tensor.weights).data, sums.get(component, 0)
        )
    return sums
