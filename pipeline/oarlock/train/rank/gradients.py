"""One flat buffer that sums every share's gradients, and what ranks must agree on besides."""

from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Any

import numpy

from oarlock.collective.interface import Collective, OverlappingReducer
from oarlock.errors import InputError
from oarlock.model.device import beside, module_of, on_host
from oarlock.patches import internals
from oarlock.patches.corrections import unseen_classes
from oarlock.patches.tensors import Tensor, scalers_of
from oarlock.train.rank.buckets import Buckets

SIGNALS = ("save", "stop", "scored", "spoilt")


class Gradients:
    """The buffer holds gradients, then flags: for each tensor, parser class, scaler and signal."""

    def __init__(
        self,
        tensors: dict[str, Tensor],
        parsers: dict[str, Any],
        collective: Collective,
        shares: int,
    ) -> None:
        for name, tensor in tensors.items():
            if tensor.weights.dtype != numpy.float32:
                raise InputError(f"{name} is {tensor.weights.dtype}, and must be float32 to train.")
        self._tensors = list(tensors.values())
        self._parsers = list(parsers.values())
        self._scalers = scalers_of(tensors)
        self._shapes = [tensor.weights.shape for tensor in self._tensors]
        self._bounds = [0, *accumulate(int(tensor.weights.size) for tensor in self._tensors)]
        flags = [len(tensors), *(parser.moves.n_moves for parser in self._parsers)]
        flag_bounds = [0, *accumulate([*flags, len(self._scalers), len(SIGNALS)])]
        self._flags = numpy.zeros(flag_bounds[-1], "float32")
        self._has_gradient, *self._met, self._overflowed, self._signals = (
            self._flags[a:b] for a, b in pairwise(flag_bounds)
        )
        self._is_alone = collective.size == 1
        self._reducer: Any = collective.reducer(self._bounds[-1] + len(self._flags), shares)
        self._views: dict[int, list[Any]] = {}
        self._xp = module_of(next(iter(self._reducer.rows.values())))
        # These cannot be summed in the buffer itself: they are on the host while it is on a GPU,
        # or a scaler would divide what earlier backprops have left there once more.
        self._apart = {
            index
            for index, tensor in enumerate(self._tensors)
            if tensor.scaler or module_of(tensor.weights) is not self._xp
        }
        self._buckets: Buckets | None = None
        if isinstance(self._reducer, OverlappingReducer):
            parameters = {
                index: tensor.parameter
                for index, tensor in enumerate(self._tensors)
                if hasattr(tensor, "parameter") and index not in self._apart
            }
            self._buckets = Buckets(self._reducer, parameters, self._bounds)
        self.drain: Any = None
        """A function that adds up the rows in the ranks' common memory, if none changes the sum."""
        self.live: set[int] = set()
        """Tensors that have had a gradient on any rank. Thinc's optimizer skips all others."""

    @property
    def shares(self) -> list[int]:
        """The numbers of the shares that this rank computes."""
        return list(self._reducer.rows)

    def collect(self, share: int, backprops: list[Callable[[], None]]) -> None:
        """Run a share's backprops so that their gradients land in its row. It may be repeated."""
        row = self._reducer.rows[share]
        if not self.drain:
            row.fill(0)
        views = self._split(row)
        bound = self.live - self._apart
        for index, tensor in enumerate(self._tensors):
            if index in bound:
                tensor.bind_gradient(views[index])
            else:
                tensor.clear_gradient()
        # Several shares' rows must be added up first, so only a lone one is summed early.
        buckets = self._buckets if len(self._reducer.rows) == 1 else None
        if buckets:
            buckets.note_restart()
        for backprop in backprops:
            if buckets and backprop is backprops[-1]:
                with buckets.sending(bound):
                    self._run(backprop)
            else:
                self._run(backprop)
            for index in self._apart:
                if (gradient := self._tensors[index].gradient()) is not None:
                    views[index] += beside(row, gradient)
                    self._tensors[index].clear_gradient()
                    self.live.add(index)
        for index, tensor in enumerate(self._tensors):
            if (gradient := tensor.gradient()) is not None:
                if gradient is not views[index]:
                    views[index][...] = gradient
                self.live.add(index)

    def allreduce(self, signals: set[str]) -> set[str]:
        """Leave the sum as every tensor's gradient, and return the signals of all ranks."""
        self._has_gradient[list(self.live)] = 1
        self._overflowed[:] = [scaler.found_inf for scaler in self._scalers]
        if self._buckets and self._buckets.is_spoilt:
            signals = signals | {"spoilt"}
        self._signals[:] = [signal in signals for signal in SIGNALS]
        views = self._split(self._sum())
        self.live.update(numpy.flatnonzero(self._has_gradient).tolist())
        for index in self.live:
            tensor, view = self._tensors[index], views[index]
            tensor.bind_gradient(beside(tensor.weights, view) if index in self._apart else view)
        for parser, met in zip(self._parsers, self._met, strict=True):
            unseen_classes(parser).difference_update(numpy.flatnonzero(met).tolist())
        for scaler, overflowed in zip(self._scalers, self._overflowed, strict=True):
            internals.set_overflowed(scaler, bool(overflowed))
        raised = {signal for signal, count in zip(SIGNALS, self._signals, strict=True) if count}
        self._flags.fill(0)
        return raised

    def _sum(self) -> Any:
        """Return the sum of all shares' rows, and leave the sum of the flags in `_flags`.

        A rank that is alone keeps its flags on the host, and so need not wait for a GPU.
        """
        first = next(iter(self._reducer.rows.values()))
        flags = slice(self._bounds[-1], None)
        if not self._is_alone:
            first[flags] = beside(first, self._flags)
        total = self._reducer.drain(self.drain) if self.drain else self._reducer.allreduce()
        if not self._is_alone:
            self._flags[:] = on_host(total[flags])
        return self._reducer.allreduce() if self._signals[SIGNALS.index("spoilt")] else total

    def _run(self, backprop: Callable[[], None]) -> None:
        """Run a backprop, and flag the parser classes that it meets for the first time.

        They count as seen only from the next step on, so that no share sees another's.
        """
        unseen = [set(unseen_classes(parser)) for parser in self._parsers]
        try:
            backprop()
        finally:
            for parser, before, met in zip(self._parsers, unseen, self._met, strict=True):
                if before:
                    met[list(before - unseen_classes(parser))] = 1
                    unseen_classes(parser).update(before)

    def _split(self, row: Any) -> list[Any]:
        if id(row) not in self._views:
            placed = zip(pairwise(self._bounds), self._shapes, strict=True)
            self._views[id(row)] = [row[a:b].reshape(shape) for (a, b), shape in placed]
        return self._views[id(row)]
