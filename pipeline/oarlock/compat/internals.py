"""Every private name of spaCy and Thinc that Oarlock depends on."""

from collections.abc import Callable
from typing import Any

from spacy.language import Language
from spacy.tokens import Doc
from spacy.training import Example
from thinc.api import Model

Forward = Callable[[Model, Any, bool], tuple[Any, Callable]]


def forward_of(model: Model) -> Forward:
    return model._func


def set_forward(model: Model, forward: Forward) -> None:
    model._func = forward


def wrap_forward(model: Model, wrapper: Callable[[Forward], Forward]) -> None:
    set_forward(model, wrapper(forward_of(model)))


def drop_gradient(model: Model, name: str) -> None:
    model._params._grads.pop((model.id, name), None)


def unseen_mask(step_model: Any) -> Any:
    """For each class of a parser, whether training has yet to meet it."""
    return step_model._class_mask == 0


def set_sparse_layer(backprop: Any, layer: Any) -> None:
    """Of a `SparseLinear` on the CPU: the layer to which its backprop gives the gradient."""
    backprop.model = layer


def torch_module(shim: Any) -> Any:
    return shim._model


def gradient_scaler(shim: Any) -> Any:
    """A PyTorch layer's scaler, or None unless it trains in mixed precision."""
    return shim._grad_scaler if shim._grad_scaler._enabled else None


def set_overflowed(scaler: Any, overflowed: bool) -> None:
    scaler._found_inf = overflowed


def scaler_state(scaler: Any) -> list[float]:
    return [float(scaler._scale), float(scaler._growth_tracker)]


def set_scaler_state(scaler: Any, state: list[float]) -> None:
    scaler._scale.fill_(state[0])
    scaler._growth_tracker.fill_(int(state[1]))


def sent_to_listener(listener: Any) -> tuple[Any, Callable | None]:
    """The outputs that a listener has been given for this batch, and their backprop."""
    return listener._outputs, listener._backprop


def set_listener_backprop(listener: Any, backprop: Callable) -> None:
    listener._backprop = backprop


def words_of(example: Example) -> tuple[list[str], list[str]]:
    """The predicted and the gold words, as they were when the example was made."""
    return example._cached_words_x, example._cached_words_y  # type: ignore[attr-defined]


def add_labels_of(parser: Any, docs: list[Doc]) -> None:
    parser._ensure_labels_are_added(docs)


def run_pipe(nlp: Language, name: str, pipe: Any, docs: list[Doc], batch_size: int) -> list[Doc]:
    """One component's predictions, as `Language.pipe` and `Language.update` get them."""
    from spacy.util import _pipe

    return list(_pipe(docs, pipe, name, nlp.default_error_handler, {"batch_size": batch_size}))
