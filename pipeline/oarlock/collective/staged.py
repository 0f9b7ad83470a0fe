"""The collective for GPUs that NCCL cannot serve: vectors are summed on the host."""

from typing import Any

import cupy

from oarlock.collective.interface import Reducer
from oarlock.collective.shared import SharedCollective


class StagedCollective(SharedCollective):
    def reducer(self, length: int, shares: int) -> Reducer:
        on_host = super().reducer(length, shares)
        self.name = f"{self.name}, staged through the host"
        return _StagedReducer(on_host, length)


class _StagedReducer:
    def __init__(self, on_host: Reducer, length: int) -> None:
        self.rows = {share: cupy.zeros(length, "float32") for share in on_host.rows}
        self._on_host = on_host

    def allreduce(self) -> Any:
        for share, row in self.rows.items():
            row.get(out=self._on_host.rows[share])
        total = next(iter(self.rows.values()))
        total.set(self._on_host.allreduce())
        return total
