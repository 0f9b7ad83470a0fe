"""The weights that training changes, under names that are the same in every process."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy
from spacy.language import Language
from thinc.api import Model, PyTorchShim, torch2xp, xp2torch

from oarlock.errors import InputError
from oarlock.patches import internals


class Tensor(Protocol):
    """One array of trainable weights and its gradient, in a Thinc or a PyTorch layer."""

    @property
    def key(self) -> tuple[int, str]:
        """The tensor's key in Thinc's optimizer, which holds for this process only."""

    @property
    def scaler(self) -> Any:
        """The scaler of the gradient during backprop, or None outside mixed precision."""

    @property
    def weights(self) -> Any:
        """The live array, on the host or the device, to read or to change in place."""

    def keep_in(self, array: Any) -> None:
        """Make this array the live one."""

    def gradient(self) -> Any:
        """Return the live gradient, or None if there is none."""

    def bind_gradient(self, array: Any) -> None:
        """Make backprop add into this array, and the optimizer read it."""

    def clear_gradient(self) -> None:
        """Remove the gradient, as if the tensor had never had one."""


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


class _TorchTensor:
    """A PyTorch parameter as a `Tensor`.

    Arrays and tensors that share their memory are paired once, and not at each step.
    """

    def __init__(self, key: tuple[int, str], parameter: Any, scaler: Any) -> None:
        self.key = key
        self.parameter = parameter
        self.scaler = scaler
        self._weights: Any = None
        self._address = 0
        self._tensors: dict[int, Any] = {}
        self._arrays: dict[int, Any] = {}

    @property
    def weights(self) -> Any:
        if self._address != self.parameter.data_ptr() or self._weights is None:
            self._weights = torch2xp(self.parameter.data)
            self._address = self.parameter.data_ptr()
        return self._weights

    def keep_in(self, array: Any) -> None:
        self.parameter.data = xp2torch(array, device=self.parameter.device)
        self._weights = array
        self._address = self.parameter.data_ptr()

    def gradient(self) -> Any:
        if (tensor := self.parameter.grad) is None:
            return None
        return self._arrays[id(tensor)] if id(tensor) in self._arrays else torch2xp(tensor)

    def bind_gradient(self, array: Any) -> None:
        """Bind the gradient. The array and its tensor are kept for good, so bind only a few."""
        if id(array) not in self._tensors:
            tensor = self._tensors[id(array)] = xp2torch(array, device=self.parameter.device)
            self._arrays[id(tensor)] = array
        self.parameter.grad = self._tensors[id(array)]

    def clear_gradient(self) -> None:
        self.parameter.grad = None


def trained_pipes(nlp: Language, frozen: Iterable[str]) -> dict[str, Any]:
    """Return the trainable components that have a Thinc model and are not frozen, by name."""
    return {
        name: pipe
        for name, pipe in nlp.pipeline
        if name not in frozen
        and getattr(pipe, "is_trainable", False)
        and isinstance(getattr(pipe, "model", None), Model)
    }


def named_tensors(pipes: dict[str, Any]) -> dict[str, Tensor]:
    """Return the components' tensors, each named `component/position.layer/parameter`.

    A layer that is used twice is listed once.
    """
    tensors: dict[str, Tensor] = {}
    seen = set()
    for component, pipe in pipes.items():
        for position, node in enumerate(pipe.model.walk()):
            # Thinc's own id would not do, because a copy of a transformer keeps it.
            if id(node) not in seen:
                seen.add(id(node))
                for name, tensor in layer_tensors(component, node):
                    tensors[f"{component}/{position}.{node.name[:40]}/{name}"] = tensor
    return tensors


def layer_tensors(component: str, node: Model) -> Iterable[tuple[str, Tensor]]:
    """Yield the name and the tensor of each trainable parameter of one layer, made writeable."""
    for name in filter(node.has_param, node.param_names):
        # Weights that were loaded from disk can be read-only views of the file's bytes.
        weights: Any = node.get_param(name)
        if isinstance(weights, numpy.ndarray):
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
    """Return the tensors' gradient scalers, each once and in order."""
    return list(dict.fromkeys(tensor.scaler for tensor in tensors.values() if tensor.scaler))


def component_of(name: str) -> str:
    """Return the component that a name from `named_tensors` belongs to."""
    return name.partition("/")[0]
