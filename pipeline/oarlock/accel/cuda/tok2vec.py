"""The update of a shared tok2vec on a GPU. spaCy's waits for the device once for each document."""

from functools import partial, reduce
from operator import add
from typing import Any

from spacy.pipeline import Tok2Vec
from spacy.pipeline.tok2vec import Tok2VecListener
from spacy.training import Example
from thinc.api import set_dropout_rate

from oarlock.accel import Accelerator, Target
from oarlock.accel.shared.nodes import is_on_gpu, split_rows


def _update(pipe: Any, examples: list[Example], drop: float, sgd: None, losses: Any) -> None:
    """Run the tok2vec and hand its listeners their backprops, as `Tok2Vec.update` does."""
    docs = [example.x for example in examples]
    gradients = []
    set_dropout_rate(pipe.model, drop)
    vectors, backprop = pipe.model.begin_update(docs)
    losses.setdefault(pipe.name, 0.0)

    def keep(d_docs: list[Any]) -> list[Any]:
        flat = pipe.model.ops.flatten(d_docs)
        gradients.append(flat)
        losses[pipe.name] += (flat * flat).sum()
        return d_docs

    def finish(d_docs: list[Any]) -> Any:
        keep(d_docs)
        return backprop(split_rows(reduce(add, gradients), list(map(len, vectors))))

    batch = Tok2VecListener.get_batch_id(docs)
    listeners = pipe.listeners
    for listener in listeners:
        listener.receive(batch, vectors, finish if listener is listeners[-1] else keep)


def _tok2vecs_on_gpu(target: Target) -> list[str]:
    pipes = target.training.pipes if target.training else {}
    return [name for name, pipe in pipes.items() if type(pipe) is Tok2Vec and is_on_gpu(pipe.model)]


def _take_over(target: Target, name: str) -> None:
    assert target.training
    target.training.updates[name] = partial(_update, target.training.pipes[name])


UPDATES = Accelerator("tok2vec updates", _tok2vecs_on_gpu, _take_over, on_device=True)
