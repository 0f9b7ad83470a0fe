"""The Thinc layers around the encoder: documents to wordpieces' states, and those to tokens'."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy
import torch
from spacy.tokens import Doc
from spacy_transformers import Transformer
from spacy_transformers.layers.trfs2arrays import forward as pool_each
from thinc.api import Model, Ragged, torch2xp, xp2torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from oarlock.accel import Target
from oarlock.accel.shared.nodes import is_on_gpu, kind_of, nodes_of, split_rows
from oarlock.accel.transformer.encoder import Encoder
from oarlock.accel.transformer.products import Products
from oarlock.accel.transformer.wordpieces import Wordpieces, WordpieceTokenizer
from oarlock.patches import internals

CPU_WORDPIECES = 1536
"""A CPU encodes this many at once: enough for fast products, and few enough for the cache."""
GPU_WORDPIECES = 32_768
"""A GPU encodes this many at once, unless their activations would fill a quarter of its memory."""
BYTES_PER_UNIT = 80
"""In prediction, a wordpiece's activations take this much for each unit of the model's width."""
# cuDNN's attention builds a plan for each new shape, and nearly every batch has one.
_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def take_over(target: Target, node: Any) -> None:
    """Replace the code that runs this transformer, its component, and the pooling of its output."""
    internals.set_forward(node, _Transformer(target, node))
    for other in nodes_of(target.nlp):
        if internals.forward_of(other) is pool_each:
            internals.set_forward(other, _pool)
    for name, pipe in target.nlp.pipeline:
        if isinstance(pipe, Transformer) and pipe.model is node:
            target.runners[name] = partial(_annotate, pipe)
            target.scratch.append(internals.TRANSFORMER_DATA)
    if target.training:
        target.training.merges_sub_batches = True


def _annotate(pipe: Transformer, docs: list[Doc]) -> None:
    pipe.set_annotations(docs, pipe.predict(docs))


@dataclass(frozen=True, slots=True)
class _DocStates:
    """A stand-in for spacy-transformers' `TransformerData`."""

    states: Any
    """The hidden states of the whole batch. The last row is zeros."""
    rows: numpy.ndarray
    counts: numpy.ndarray


class _BatchStates:
    """A stand-in for `FullTransformerBatch`. A gradient comes back as one array for the batch."""

    def __init__(self, states: Any, docs: list[Wordpieces]) -> None:
        self.doc_data = []
        start = 0
        for doc in docs:
            rows = doc.places + start
            counts = doc.counts
            if not len(rows):
                # In a document without wordpieces, each token gets the row of zeros.
                rows = numpy.full(len(counts), len(states) - 1, "int32")
                counts = counts + 1
            self.doc_data.append(_DocStates(states, rows, counts))
            start += len(doc)

    def unsplit_by_doc(self, gradients: list[Any]) -> Any:
        return gradients[0][0] if gradients else None


class _Transformer:
    """The forward function of a `TransformerModel`."""

    def __init__(self, target: Target, node: Any) -> None:
        self._target = target
        self._shim = node.layers[0].shims[0]
        self._piecer = WordpieceTokenizer(
            node.tokenizer, node.attrs["get_spans"], bool(target.training)
        )
        self._products = Products(None if is_on_gpu(node) else partial(_gemm, node))
        self._encoder = Encoder(node.transformer, self._products, is_on_gpu(node))
        self._at_once = CPU_WORDPIECES
        if is_on_gpu(node):
            _, memory = node.ops.xp.cuda.Device().mem_info
            fitting = memory // (4 * BYTES_PER_UNIT * node.transformer.config.hidden_size)
            self._at_once = min(GPU_WORDPIECES, fitting)

    def __call__(self, node: Any, docs: list[Doc], is_train: bool) -> tuple[Any, Callable]:
        module = node.transformer
        scaler = internals.gradient_scaler(self._shim)
        if module.training != is_train:
            module.train(is_train)
        if self._target.training:
            self._products.forget_weights()
        wordpieces: list[Wordpieces] = []

        def spans() -> Iterator[numpy.ndarray]:
            for doc in self._piecer(docs):
                wordpieces.append(doc)
                yield from filter(len, doc.spans)

        device = module.device
        with torch.set_grad_enabled(is_train), self._precision(device), sdpa_kernel(_ATTENTION):
            parts = [self._encoder(batch).float() for batch in _batched(spans(), self._at_once)]
            width = parts[0].shape[1] if parts else node.get_dim("nO")
            states = torch.cat([*parts, torch.zeros((1, width), device=device)])

        def backprop(d_states: Any) -> list[Doc]:
            if d_states is not None and states.requires_grad:
                gradient = xp2torch(d_states, device=device)
                states.backward(scaler.scale(gradient) if scaler else gradient)
                if scaler:
                    scaler.unscale([p.grad for p in module.parameters() if p.grad is not None])
            return docs

        return _BatchStates(torch2xp(states), wordpieces), backprop

    def _precision(self, device: Any) -> Any:
        if self._target.is_in_bf16:
            return torch.autocast(device.type, torch.bfloat16)
        is_half = device.type == "cuda" and internals.has_mixed_precision(self._shim)
        return torch.autocast(device.type, enabled=is_half)


def _gemm(node: Any, *matrices: Any, **options: Any) -> Any:
    """Multiply by the layer's present operations, which another accelerator may have replaced."""
    return node.ops.gemm(*matrices, **options)


def _batched(spans: Iterable[numpy.ndarray], most: int) -> Iterator[list[numpy.ndarray]]:
    """Yield the spans in batches of at most `most` wordpieces. A longer span is its own batch."""
    batch: list[numpy.ndarray] = []
    size = 0
    for span in spans:
        if batch and size + len(span) > most:
            yield batch
            batch = []
            size = 0
        batch.append(span)
        size += len(span)
    if batch:
        yield batch


def _pool(model: Model, docs: list[Any], is_train: bool) -> tuple[Any, Callable]:
    """Run `trfs2arrays`. Only a frozen transformer's documents can come from several batches."""
    ops: Any = model.ops
    ours = [doc for doc in docs if isinstance(doc, _DocStates)]
    if not ours:
        return pool_each(model, docs, is_train)
    batches = {id(doc.states): doc.states for doc in ours}
    starts = dict(zip(batches, numpy.cumsum([0, *map(len, batches.values())]), strict=False))
    states = ours[0].states if len(batches) == 1 else ops.xp.concatenate(list(batches.values()))
    rows = ops.asarray1i(numpy.concatenate([doc.rows + starts[id(doc.states)] for doc in ours]))
    counts = numpy.concatenate([doc.counts for doc in ours])
    pooled, backprop_pooling = _pooled(model.layers[0], states[rows], counts, is_train)

    def backprop(d_docs: list[Any]) -> list[Any]:
        d_states = ops.alloc2f(*states.shape)
        ops.scatter_add(d_states, rows, backprop_pooling(ops.xp.concatenate(d_docs)))
        d_states[-1] = 0
        d_states *= model.attrs["grad_factor"]
        return [SimpleNamespace(tensors=(d_states,))]

    # For a batch of empty documents, the component itself has answered.
    lengths = [len(doc.counts) if isinstance(doc, _DocStates) else 0 for doc in docs]
    return split_rows(pooled, lengths), backprop


def _pooled(pooling: Model, rows: Any, counts: Any, is_train: bool) -> tuple[Any, Callable]:
    """Return each token's pooled vector, and the backprop. `counts` says how many rows each has."""
    ops: Any = pooling.ops
    if kind_of(pooling) != "reduce_mean" or not is_on_gpu(pooling):
        pooled, backprop = pooling(Ragged(rows, ops.asarray1i(counts)), is_train)
        return pooled, lambda d_pooled: backprop(d_pooled).dataXd
    # Thinc's kernel adds up all the counts before each token's, and waits to check them.
    tokens = ops.asarray1i(numpy.arange(len(counts)).repeat(counts))
    shares = ops.asarray2f(1 / counts.repeat(counts)[:, None])
    means = ops.alloc2f(len(counts), rows.shape[1])
    ops.scatter_add(means, tokens, rows * shares)
    return means, lambda d_means: d_means[tokens] * shares
