"""spacy-transformers' layers without their padding and their work for each document.

The code is the same on both devices. It is imported only for a pipeline that has a transformer.
"""

import sys
from typing import Any

from oarlock.accel import Accelerator, Target
from oarlock.accel.shared.nodes import nodes_of
from oarlock.patches import internals
from oarlock.patches.corrections import is_builtin

_KNOWN = ("thinc.", "spacy.", "spacy_legacy.", "spacy_transformers.", "oarlock.")


def _transformers(target: Target) -> list[Any]:
    """Return the transformer layers that can be taken over.

    There are none if anything but spaCy's own pooling may read `doc._.trf_data`, or save it.
    """
    if "spacy_transformers" not in sys.modules or not is_builtin(target.nlp):
        return []
    from spacy.pipeline import EntityLinker
    from spacy_transformers.annotation_setters import null_annotation_setter as nothing
    from spacy_transformers.layers import TransformerModel

    pipes = [pipe for _, pipe in target.nlp.pipeline]
    nodes = nodes_of(target.nlp)
    modules = (getattr(internals.forward_of(node), "__module__", None) or "" for node in nodes)
    if (
        any(getattr(pipe, "set_extra_annotations", nothing) is not nothing for pipe in pipes)
        or any(isinstance(pipe, EntityLinker) for pipe in pipes)
        or not all(module.startswith(_KNOWN) for module in modules)
    ):
        return []
    return [node for node in nodes if type(node) is TransformerModel and _is_plain(node)]


def _is_plain(node: Any) -> bool:
    """Say whether a transformer is in float32, with a fast tokenizer of the usual kind."""
    tokenizer = node.tokenizer
    if not getattr(tokenizer, "is_fast", False):
        return False
    backend = tokenizer.backend_tokenizer
    # A step that is written in Python has the name of its base class, and cannot be copied.
    steps = {type(step).__name__ for step in (backend.normalizer, backend.pre_tokenizer)}
    return (
        steps.isdisjoint({"Normalizer", "PreTokenizer"})
        and tokenizer.padding_side == "right"
        and not any(tokenizer("a", return_token_type_ids=True)["token_type_ids"])
        and str(node.transformer.dtype) == "torch.float32"
    )


def _take_over(target: Target, node: Any) -> None:
    from oarlock.accel.transformer.layers import take_over

    take_over(target, node)


def _saved_in_training(target: Target) -> list[Any]:
    """Return the shims that hold the transformers' weights, if a training is to copy them."""
    if not target.training or target.training.is_too_large_to_copy:
        return []
    return [node.layers[0].shims[0] for node in _transformers(target)]


def _save_later(target: Target, shim: Any) -> None:
    assert target.training
    target.training.saved_later.append(shim)


TRANSFORMER = Accelerator("transformer", _transformers, _take_over, on_device=True)
SAVING = Accelerator("saving in the background", _saved_in_training, _save_later)
