"""Hugging Face encoders, mended where spacy-transformers cannot run them as they are published.

What is mended is saved with the model, so plain spaCy runs it too.
"""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from spacy.language import Language

_POSITION_TABLES = ("position_embeddings", "embed_positions", "positions_embed", "wpe")
_DRAWING = ("normal_", "trunc_normal_", "uniform_", "kaiming_uniform_", "xavier_uniform_")


def mend_encoders(nlp: "Language") -> None:
    """Mend each encoder of a pipeline: now if it has its weights, or else when it gets them."""
    if "spacy_transformers" not in sys.modules:
        return
    from spacy_transformers.layers import TransformerModel
    from thinc.api import Model

    models = (getattr(pipe, "model", None) for _, pipe in nlp.components)
    nodes = (node for model in models if isinstance(model, Model) for node in model.walk())
    for node in nodes:
        if not isinstance(node, TransformerModel):
            continue
        if node.transformer is None:
            node.attrs["set_transformer"] = partial(_set_mended, node.attrs["set_transformer"])
        else:
            _mend(node.transformer, node.tokenizer)


def without_random_weights(is_wanted: bool) -> AbstractContextManager[Any]:
    """Have PyTorch draw no first weights on this thread, because saved ones will replace them."""
    if not is_wanted or not find_spec("torch"):
        return nullcontext()
    import torch

    class Skipping(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            if getattr(func, "__name__", "") in _DRAWING:
                tensor = args[0] if args else kwargs["tensor"]
                if isinstance(tensor, torch.nn.Parameter):  # A buffer may not have been saved.
                    return tensor
            return func(*args, **(kwargs or {}))

    return Skipping()


def _set_mended(set_transformer: Callable, node: Any, loaded: Any) -> None:
    _mend(loaded.transformer, loaded.tokenizer)
    node.attrs["set_transformer"] = set_transformer
    set_transformer(node, loaded)


def _mend(module: Any, tokenizer: Any) -> None:
    """Make the weights float32, as Thinc's layers are, and cut spans where the positions end."""
    if any(
        weights.is_floating_point() and weights.itemsize != 4 for weights in module.parameters()
    ):
        module.float()
        # A saved model is built again in the type that its config names.
        for part in module.modules():
            if hasattr(getattr(part, "config", None), "dtype"):
                part.config.dtype = module.dtype
    if positions := _positions(module):
        tokenizer.model_max_length = min(tokenizer.model_max_length, positions)


def _positions(module: Any) -> int | None:
    """Return the most wordpieces that a model takes, or None if it has no table of positions."""
    for name, table in module.named_modules():
        if name.rpartition(".")[2] in _POSITION_TABLES and hasattr(table, "weight"):
            rows = len(table.weight)
            # RoBERTa and its kin number their positions from after the id of padding.
            if getattr(table, "padding_idx", None) is not None:
                rows -= table.padding_idx + 1
            return min(rows, getattr(module.config, "max_position_embeddings", rows))
    return None
