"""One flat buffer that sums every share's gradients, and what ranks must agree on besides."""

from collections.abc import Callable
from typing import Any

import numpy

from oarlock.collective.interface import Collective
from oarlock.errors import InputError
from oarlock.train.parsers import unseen_classes
from oarlock.train.tensors import Tensor

SIGNALS = ("save", "stop")


class Gradients:
    """The buffer holds gradients, a flag for each tensor and parser class, and signals."""

    def __init__(
        self, tensors: dict[str, Tensor], parsers: dict[str, Any], group: Collective, shares: int
    ) -> None:
        for name, tensor in tensors.items():
            if tensor.weights.dtype != numpy.float32:
                raise InputError(f"{name} is {tensor.weights.dtype}, and must be float32 to train.")
        self.names = list(tensors)
        self._tensors = list(tensors.values())
        self._parsers = list(parsers.values())
        self._shapes = [tensor.weights.shape for tensor in self._tensors]
        sizes = [tensor.weights.size for tensor in self._tensors] + [len(tensors)]
        sizes += [parser.moves.n_moves for parser in self._parsers] + [len(SIGNALS)]
        self._bounds = numpy.cumsum([0, *sizes]).tolist()
        self._reducer = group.reducer(self._bounds[-1], shares)
        self._views: dict[int, list[numpy.ndarray]] = {}
        self.live: set[int] = set()
        """Tensors that have had a gradient on any rank. Thinc's optimizer skips all others."""

    @property
    def shares(self) -> list[int]:
        return list(self._reducer.rows)

    def collect(self, share: int, backprops: list[Callable[[], None]]) -> None:
        """Run a share's backprops so that their gradients land in its row."""
        row = self._reducer.rows[share]
        row.fill(0)
        views = self._split(row)
        count = len(self._tensors)
        for index in self.live:
            self._tensors[index].bind_gradient(views[index])
        unseen = [set(unseen_classes(parser)) for parser in self._parsers]
        for backprop in backprops:
            backprop()
            # Classes met here count from the next step on, so that no share sees another's.
            for number, (parser, before) in enumerate(zip(self._parsers, unseen, strict=True)):
                if before:
                    views[count + 1 + number][list(before - unseen_classes(parser))] = 1
                    unseen_classes(parser).update(before)
        for index, tensor in enumerate(self._tensors):
            if (gradient := tensor.gradient()) is not None:
                if not numpy.may_share_memory(gradient, views[index]):
                    views[index][...] = gradient
                self.live.add(index)
        views[count][list(self.live)] = 1

    def allreduce(self, signals: set[str]) -> set[str]:
        """Leave the sum as every tensor's gradient. Returns the signals that any rank raised."""
        for row in self._reducer.rows.values():
            row[-len(SIGNALS) :] = [signal in signals for signal in SIGNALS]
        views = self._split(self._reducer.allreduce())
        count = len(self._tensors)
        self.live.update(numpy.flatnonzero(views[count]).tolist())
        for index in self.live:
            self._tensors[index].bind_gradient(views[index])
        for parser, met in zip(self._parsers, views[count + 1 : -1], strict=True):
            unseen_classes(parser).difference_update(numpy.flatnonzero(met).tolist())
        return {signal for signal, raised in zip(SIGNALS, views[-1], strict=True) if raised}

    def _split(self, row: numpy.ndarray) -> list[numpy.ndarray]:
        if id(row) not in self._views:
            views = [row[a:b] for a, b in zip(self._bounds, self._bounds[1:], strict=False)]
            views[: len(self._shapes)] = map(numpy.reshape, views, self._shapes)
            self._views[id(row)] = views
        return self._views[id(row)]
