"""Summing a transformer's gradients between GPUs, layer by layer, while its backprop goes on."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from oarlock.collective.interface import OverlappingReducer

BUCKET_FLOATS = 8_000_000


class Buckets:
    """Runs of PyTorch's tensors, the last first. Every rank begins their sums in that order."""

    def __init__(
        self, reducer: OverlappingReducer, parameters: dict[int, Any], bounds: list[int]
    ) -> None:
        """Divide the tensors into buckets, and hook each one's gradient.

        `parameters` has PyTorch's tensors by their numbers. Tensor n lies between `bounds[n]` and
        `bounds[n + 1]` in the gradient vector.
        """
        self.is_spoilt = False
        """A gradient has changed after its sum had begun, so all must be summed again."""
        self._reducer = reducer
        self._runs: list[range] = []
        for index in sorted(parameters, reverse=True):
            last = self._runs[-1] if self._runs else range(0)
            if last.start == index + 1 and bounds[last.stop] - bounds[last.start] < BUCKET_FLOATS:
                self._runs[-1] = range(index, last.stop)
            else:
                self._runs.append(range(index, index + 1))
            hook = partial(self._note, index, len(self._runs) - 1)
            parameters[index].register_post_accumulate_grad_hook(hook)
        reducer.divide([slice(bounds[run.start], bounds[run.stop]) for run in self._runs])
        self._awaited: list[set[int]] = []

    def note_restart(self) -> None:
        """Note that the share is computed from its start, which spoils any sum already begun."""
        self.is_spoilt = self._reducer.begun > 0

    @contextmanager
    def sending(self, bound: set[int]) -> Iterator[None]:
        """Begin each bucket's sum as soon as its gradients are complete, within the block.

        Use it for a step's last backprop. The `bound` tensors have their gradients in the vector
        itself.
        """
        self._awaited = [bound.intersection(run) for run in self._runs] if bound else []
        try:
            yield
        finally:
            self._awaited = []

    def _note(self, index: int, bucket: int, _: Any) -> None:
        if not self._awaited or self.is_spoilt:
            return
        if index not in self._awaited[bucket]:
            self.is_spoilt = True
            return
        self._awaited[bucket].remove(index)
        while self._reducer.begun < len(self._runs) and not self._awaited[self._reducer.begun]:
            self._reducer.begin_next()
