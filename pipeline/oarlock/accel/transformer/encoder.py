"""Spans of wordpieces through a Hugging Face model, with little or no padding.

For BERT and its close kin, all spans lie end to end, and only attention takes them apart. Any
other model is called once for each group of spans of similar length.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.nn import functional

from oarlock.accel.shared.masks import draw_mask
from oarlock.accel.transformer.products import Products

GPU_PADDING = 1024
CPU_PADDING = 48
"""A further group of spans costs each device about as much time as this many padded wordpieces."""

_BERT_LAYER = (
    *(f"attention.self.{name}" for name in ("query", "key", "value", "dropout")),
    *(f"attention.output.{name}" for name in ("dense", "dropout", "LayerNorm")),
    *(f"intermediate.{name}" for name in ("dense", "intermediate_act_fn")),
    *(f"output.{name}" for name in ("dense", "dropout", "LayerNorm")),
)
_DISTILBERT_LAYER = (
    *(f"attention.{name}" for name in ("q_lin", "k_lin", "v_lin", "dropout", "out_lin")),
    *(None, "sa_layer_norm", "ffn.lin1", "ffn.activation", "ffn.lin2", "ffn.dropout"),
    "output_layer_norm",
)
_BERTS = ("BertModel", "ElectraModel", "DistilBertModel")
_ROBERTAS = ("RobertaModel", "XLMRobertaModel", "CamembertModel")
"""These number their positions from after the id of padding."""


@dataclass(frozen=True)
class _Layer:
    """The model's own modules, in the order in which they run."""

    query: Any
    key: Any
    value: Any
    attention_dropout: Any
    mix: Any
    mix_dropout: Any
    mix_norm: Any
    widen: Any
    activation: Any
    narrow: Any
    dropout: Any
    norm: Any


def _layers_of(module: Any) -> list[_Layer]:
    """Return the model's layers, or none unless it is known to be just these and its embeddings."""
    kind = type(module)
    config = module.config
    if (
        not kind.__module__.startswith("transformers.models.")
        or kind.__name__ not in _BERTS + _ROBERTAS
        or _is_checkpointing(module)
        or getattr(config, "is_decoder", False)
        or getattr(config, "position_embedding_type", "absolute") != "absolute"
    ):
        return []
    if kind.__name__ == "DistilBertModel":
        layers, parts = module.transformer.layer, _DISTILBERT_LAYER
    else:
        layers, parts = module.encoder.layer, _BERT_LAYER
    return [_modules_of(layer, parts) for layer in layers]


def _modules_of(layer: Any, paths: Sequence[str | None]) -> _Layer:
    """Look up a layer's modules by their dotted paths. None stands for one that it lacks."""
    modules = [attrgetter(path)(layer) if path else None for path in paths]
    return _Layer(*modules)


def _is_checkpointing(module: Any) -> bool:
    """Say whether the model computes its activations again in the backprop, to save memory."""
    if hasattr(module, "is_activation_checkpointing"):
        return module.is_activation_checkpointing
    # Older releases of transformers have only this name, which newer ones deprecate.
    return module.is_gradient_checkpointing


def groups_of(lengths: list[int], padding: int) -> list[tuple[int, int]]:
    """Return how many spans each group takes, and their padded length.

    `lengths` are in falling order. A group is padded by at most `padding` wordpieces in all.
    """
    groups: list[tuple[int, int]] = []
    room = 0
    for length in lengths:
        if not groups or groups[-1][1] - length > room:
            groups.append((0, length))
            room = padding
        count, longest = groups[-1]
        groups[-1] = count + 1, longest
        room -= longest - length
    return groups


class _Layout:
    """Spans end to end, the longest first, and the way to their padded groups and back."""

    def __init__(self, spans: list[numpy.ndarray], padding: int, device: Any) -> None:
        given = numpy.array([len(span) for span in spans])
        order = numpy.argsort(-given, kind="stable")
        self.lengths = lengths = given[order]
        self.groups = groups_of(lengths.tolist(), padding)
        widths = numpy.repeat([width for _, width in self.groups], [n for n, _ in self.groups])
        starts = lengths.cumsum() - lengths
        positions = _counting_to(widths)
        is_real = positions < lengths.repeat(widths)
        self._is_padded = not is_real.all()
        ids = numpy.concatenate([spans[index] for index in order])
        as_given = starts[order.argsort()].repeat(given) + _counting_to(given)
        padded = starts.repeat(widths) + positions * is_real
        columns = ids, positions[is_real], as_given, padded, numpy.flatnonzero(is_real), is_real
        # They go to the device in one copy, for which the host does not wait.
        table = torch.from_numpy(numpy.concatenate(columns)).to(device, non_blocking=True)
        parts = table.split([len(column) for column in columns])
        self.ids, self.positions, self._as_given, self._padded, self._real, is_real = parts
        self.masks = self._split(is_real.bool()) if self._is_padded else [None] * len(self.groups)

    def apart(self, rows: Tensor) -> list[Tensor]:
        """Return an array of (spans, places, ...) for each group. Padding repeats a real row."""
        return self._split(rows.index_select(0, self._padded) if self._is_padded else rows)

    def together(self, groups: list[Tensor]) -> Tensor:
        """Return the groups' rows end to end, without their padding."""
        flat = [group.flatten(0, 1) for group in groups]
        rows = torch.cat(flat) if len(flat) > 1 else flat[0]
        return rows.index_select(0, self._real) if self._is_padded else rows

    def as_given(self, rows: Tensor) -> Tensor:
        """Return the rows in the order in which the spans were given."""
        return rows.index_select(0, self._as_given)

    def _split(self, rows: Tensor) -> list[Any]:
        parts = rows.split([count * width for count, width in self.groups])
        return [part.unflatten(0, shape) for part, shape in zip(parts, self.groups, strict=True)]


def _counting_to(ends: numpy.ndarray) -> numpy.ndarray:
    """Return the ranges from 0 up to each of `ends`, one after another."""
    return numpy.arange(ends.sum()) - (ends.cumsum() - ends).repeat(ends)


class Encoder:
    """A function that runs a Hugging Face model on spans of wordpiece ids."""

    def __init__(self, module: Any, products: Products, on_gpu: bool) -> None:
        self._linear = products
        self._module = module
        self._on_gpu = on_gpu
        self._layers = _layers_of(module)
        self._device = module.device

    def __call__(self, spans: list[numpy.ndarray]) -> Tensor:
        """Return the last hidden state of each wordpiece, in the order given."""
        padding = GPU_PADDING if self._on_gpu else CPU_PADDING
        if self._layers and not (self._on_gpu or self._module.training):
            padding = 0
        layout = _Layout(spans, padding, self._device)
        return layout.as_given(self._packed(layout) if self._layers else self._grouped(layout))

    def _grouped(self, layout: _Layout) -> Tensor:
        """Call the model itself, once for each padded group."""
        states = []
        padding = getattr(self._module.config, "pad_token_id", None)
        for ids, mask in zip(layout.apart(layout.ids), layout.masks, strict=True):
            is_real = torch.ones_like(ids) if mask is None else mask.long()
            if mask is not None and padding is not None:
                ids = ids.masked_fill(~mask, padding)
            states.append(self._module(input_ids=ids, attention_mask=is_real).last_hidden_state)
        return layout.together(states)

    def _packed(self, layout: _Layout) -> Tensor:
        """Run the model's layers on all the spans end to end."""
        hidden = self._embedded(layout)
        for layer in self._layers:
            projected = self._linear(hidden, [layer.query, layer.key, layer.value])
            rate = layer.attention_dropout.p if self._module.training else 0.0
            mixed = self._linear(self._attended(projected, layout, rate), [layer.mix])
            hidden = layer.mix_norm(self._dropped(mixed, layer.mix_dropout) + hidden)
            widened = self._linear(hidden, [layer.widen], layer.activation)
            narrowed = self._linear(widened, [layer.narrow])
            hidden = layer.norm(self._dropped(narrowed, layer.dropout) + hidden)
        return hidden

    def _embedded(self, layout: _Layout) -> Tensor:
        tables = self._module.embeddings
        positions = layout.positions
        words = tables.word_embeddings
        if type(self._module).__name__ in _ROBERTAS:
            # A text may hold the padding's own token, which is not counted.
            is_counted = layout.ids != words.padding_idx
            counted = is_counted.cumsum(0)
            span_starts = torch.arange(len(is_counted), device=self._device) - positions
            counted_before_span = (counted - is_counted.long())[span_starts]
            positions = (counted - counted_before_span) * is_counted + words.padding_idx
        # A sparse gradient is added to the rows that it touches, with no new table of zeros.
        is_sparse = not self._on_gpu and words.weight.grad is not None
        hidden = functional.embedding(layout.ids, words.weight, words.padding_idx, sparse=is_sparse)
        if hasattr(tables, "token_type_embeddings"):
            hidden = hidden + tables.token_type_embeddings.weight[0]
        hidden = tables.LayerNorm(hidden + tables.position_embeddings(positions))
        project: Callable = getattr(self._module, "embeddings_project", lambda rows: rows)
        return project(self._dropped(hidden, tables.dropout))

    def _attended(self, projected: Tensor, layout: _Layout, rate: float) -> Tensor:
        """Return the attention's output, from each wordpiece's queries, keys and values."""
        heads, width = self._module.config.num_attention_heads, projected.shape[1] // 3
        if not (self._on_gpu or rate or projected.requires_grad or projected.itemsize != 4):
            from oarlock.accel.cpu import attention

            if attention.fits(len(projected), width // heads):
                output = torch.empty(len(projected), width)
                attention.attend(projected.numpy(), layout.lengths, heads, output.numpy())
                return output
        groups = zip(
            layout.apart(projected.unflatten(1, (3, heads, -1))), layout.masks, strict=True
        )
        return layout.together([self._attend(*group, rate) for group in groups]).flatten(1)

    def _attend(self, group: Tensor, mask: Tensor | None, rate: float) -> Tensor:
        """Turn (spans, places, 3, heads, width) into (spans, places, heads, width) by attention."""
        query, key, value = group.permute(2, 0, 3, 1, 4).unbind()
        seen = None if mask is None else mask[:, None, None]
        if self._on_gpu or not rate:
            attended = functional.scaled_dot_product_attention(query, key, value, seen, rate)
            return attended.transpose(1, 2)
        scores = (query * query.shape[3] ** -0.5 @ key.transpose(2, 3)).float()
        if seen is not None:
            scores = scores.masked_fill(~seen, -torch.inf)
        weights = scores.softmax(3)
        return ((weights * _mask_for(weights, rate)) @ value).transpose(1, 2)

    def _dropped(self, rows: Tensor, dropout: Any) -> Tensor:
        if not (dropout and dropout.p and self._module.training):
            return rows
        if self._on_gpu:
            return functional.dropout(rows, dropout.p)
        return rows * _mask_for(rows, dropout.p)


def _mask_for(values: Tensor, rate: float) -> Tensor:
    """Return a dropout mask for a tensor on a CPU, where PyTorch takes twenty times as long."""
    return torch.from_numpy(draw_mask(tuple(values.shape), rate))
