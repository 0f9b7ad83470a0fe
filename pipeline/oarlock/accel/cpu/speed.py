"""Faster ways through spaCy's usual layers on a CPU, with the same results to float32 rounding.

Only the function that runs a layer is exchanged. Its weights, and what is saved, stay spaCy's.
"""

from typing import Any

from spacy.language import Language
from thinc.api import Model, NumpyOps

from oarlock.accel.cpu import bag_of_words, dropout, embedding, maxout
from oarlock.compat import internals


def speed_up(nlp: Language) -> None:
    faster = [
        (maxout.fits, maxout.forward),
        (dropout.fits, dropout.forward),
        (embedding.is_table, embedding.look_up),
        (embedding.is_of_word_types, embedding.embed_each_type_once),
        (bag_of_words.fits, bag_of_words.forward),
    ]
    models = [getattr(pipe, "model", None) for _, pipe in nlp.pipeline]
    nodes = {node.id: node for model in models if isinstance(model, Model) for node in model.walk()}
    # All are matched first, since a layer that has been changed no longer matches.
    matches = [(n, ours) for n in nodes.values() for fits, ours in faster if _on_cpu(n) and fits(n)]
    for node, forward in matches:
        internals.set_forward(node, forward)


def _on_cpu(node: Any) -> bool:
    return all(isinstance(inner.ops, NumpyOps) for inner in node.walk())
