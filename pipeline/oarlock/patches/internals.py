"""Every private name of spaCy and Thinc that Oarlock depends on."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from spacy.language import Language
from spacy.pipeline._parser_internals import arc_eager  # type: ignore[attr-defined]
from spacy.pipeline._parser_internals.ner import BiluoPushDown
from spacy.tokens import Doc, _retokenize
from spacy.training import Example
from thinc.api import Model
from thinc.backends import context_pools

from oarlock.patches.special_cases import without_special_cases

Forward = Callable[[Model, Any, bool], tuple[Any, Callable]]
TRANSFORMER_DATA = ("._.", "trf_data", None, None)
"""The key of `doc._.trf_data` in `doc.user_data`."""
set_token_attrs: Callable[[Any, dict[int, Any]], None] = _retokenize.set_token_attrs
"""It gives a token the attributes of an attribute ruler's rule."""


def forward_of(model: Model) -> Forward:
    """Return the function that runs a layer."""
    return model._func


def set_forward(model: Model, forward: Forward) -> None:
    """Replace the function that runs a layer."""
    model._func = forward


def wrap_forward(model: Model, wrapper: Callable[[Forward], Forward]) -> None:
    """Replace the function that runs a layer with what `wrapper` makes of it."""
    set_forward(model, wrapper(forward_of(model)))


def drop_gradient(model: Model, name: str) -> None:
    """Remove a parameter's gradient, as if it had never had one."""
    model._params._grads.pop((model.id, name), None)


def unseen_mask(step_model: Any) -> Any:
    """Return, for each class of a parser, whether training has yet to meet it."""
    return step_model._class_mask == 0


def set_sparse_layer(backprop: Any, layer: Any) -> None:
    """Set the layer to which the backprop of a `SparseLinear` on a CPU gives its gradient."""
    backprop.model = layer


def torch_module(shim: Any) -> Any:
    """Return the PyTorch module that a shim wraps."""
    return shim._model


def set_torch_module(shim: Any, module: Any) -> None:
    """Replace the PyTorch module that a shim wraps."""
    shim._model = module


def has_mixed_precision(shim: Any) -> bool:
    """Say whether a PyTorch shim is set to compute in mixed precision."""
    return shim._mixed_precision


@contextmanager
def full_precision(shim: Any) -> Iterator[None]:
    """Turn off a PyTorch shim's mixed precision and gradient scaling within this block."""
    before = shim._mixed_precision, shim._grad_scaler._enabled
    shim._mixed_precision = shim._grad_scaler._enabled = False
    try:
        yield
    finally:
        shim._mixed_precision, shim._grad_scaler._enabled = before


def memory_pools() -> list[Any]:
    """Return the CuPy memory pools that Thinc has made, which take their memory from PyTorch."""
    return list(context_pools.get().values())


def gradient_scaler(shim: Any) -> Any:
    """Return a PyTorch layer's scaler, or None unless it trains in mixed precision."""
    return shim._grad_scaler if shim._grad_scaler._enabled else None


def set_overflowed(scaler: Any, overflowed: bool) -> None:
    """Tell a gradient scaler whether this step's gradients have overflowed."""
    scaler._found_inf = overflowed


def scaler_state(scaler: Any) -> list[float]:
    """Return a gradient scaler's scale, and its count of steps towards a larger one."""
    return [float(scaler._scale), float(scaler._growth_tracker)]


def set_scaler_state(scaler: Any, state: list[float]) -> None:
    """Restore what `scaler_state` has returned."""
    scaler._scale.fill_(state[0])
    scaler._growth_tracker.fill_(int(state[1]))


def sent_to_listener(listener: Any) -> tuple[Any, Callable | None]:
    """Return the outputs that a listener has been given for this batch, and their backprop."""
    state, prefix = _state_of(listener)
    return getattr(state, f"{prefix}outputs", None), getattr(state, f"{prefix}backprop", None)


def set_listener_backprop(listener: Any, backprop: Callable) -> None:
    """Replace the backprop that a listener calls for this batch."""
    state, prefix = _state_of(listener)
    setattr(state, f"{prefix}backprop", backprop)


def clear_listener(listener: Any) -> None:
    """Make a listener forget its batch, with the outputs and their backprop."""
    state, prefix = _state_of(listener)
    for name in ("batch_id", "outputs", "backprop"):
        if hasattr(state, prefix + name):
            setattr(state, prefix + name, None)


def _state_of(listener: Any) -> tuple[Any, str]:
    """Return the object that holds a listener's batch, and the prefix of its attributes.

    A listener of spacy-curated-transformers keeps the batch in an object of its own.
    """
    if "_state" in listener.attrs:
        return listener.attrs["_state"], ""
    return listener, "_"


def words_of(example: Example) -> tuple[list[str], list[str]]:
    """Return the predicted and the gold words, as they were when the example was made."""
    return example._cached_words_x, example._cached_words_y  # type: ignore[attr-defined]


def add_labels_of(parser: Any, docs: list[Doc]) -> None:
    """Have a parser add any labels that are already set on these documents."""
    parser._ensure_labels_are_added(docs)


def has_other_objectives(parser: Any) -> bool:
    """Say whether a parser's update also trains further tasks."""
    return bool(parser._multitasks)


def sentence_starts_for_parser(example: Example) -> list[bool | None]:
    """Return for each predicted token whether the parser's oracle takes it to start a sentence."""
    return arc_eager._get_aligned_sent_starts(example)


def entity_moves(labels: list[str]) -> dict[Any, Any]:
    """Return an NER's moves for these labels, as its `initialize` takes them."""
    return BiluoPushDown.get_actions(entity_types=labels)


def run_pipe(nlp: Language, name: str, pipe: Any, docs: list[Doc], batch_size: int) -> list[Doc]:
    """Return one component's predictions, as `Language.pipe` and `Language.update` get them."""
    from spacy.util import _pipe

    return list(_pipe(docs, pipe, name, nlp.default_error_handler, {"batch_size": batch_size}))


def init_config(**choices: Any) -> Any:
    """Return the config that spaCy's `init_config` makes, without importing PyTorch.

    spaCy would import it only to learn whether spacy-transformers is installed.
    """
    module: Any = import_module("spacy.cli.init_config")
    if module.has_spacy_transformers.__module__ == module.__name__:
        module.has_spacy_transformers = lambda: find_spec("spacy_transformers") is not None
    with without_special_cases():
        return module.init_config(**choices)


def floret_rows(vectors: Any, word: str) -> list[int]:
    """Return the rows of a floret table whose mean is a word's vector."""
    size = vectors.shape[0]
    ngrams = vectors._get_ngrams(word)
    return [code % size for ngram in ngrams for code in vectors._get_ngram_hashes(ngram)]
