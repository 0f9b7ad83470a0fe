"""The collective for ranks on one host: vectors in a mapped file, and TCP only to keep in step."""

import mmap
import os
import tempfile
from contextlib import suppress

import numpy

from oarlock.collective.interface import Collective, Reducer, portion
from oarlock.collective.tcp import TcpCollective, add_in_order, slice_of

_LINE = 16
"""Floats in a cache line. Rows start on one, so that two ranks never write to the same."""


class SharedCollective(TcpCollective):
    """Falls back to TCP if a rank cannot map the file, as on another host or a small /dev/shm."""

    name = "shared memory"

    def reducer(self, length: int, shares: int) -> Reducer:
        stride = (length // _LINE + 1) * _LINE
        memory = self._map(4 * stride * (shares + 1)) if self.size > 1 else None
        if memory is None:
            self.name = TcpCollective.name
            return super().reducer(length, shares)
        table = numpy.frombuffer(memory, "float32").reshape(shares + 1, stride)
        return _SharedReducer(self, table[:, :length])

    def _map(self, size: int) -> mmap.mmap | None:
        path = self.broadcast(_create(size).encode() if self.rank == 0 else b"").decode()
        memory = None
        try:
            with suppress(OSError, ValueError), open(path, "r+b") as file:
                memory = mmap.mmap(file.fileno(), size)
            mapped = self.allgather(b"yes" if memory is not None else b"")
        finally:
            # The mapping outlives the name, and so nothing is left behind by a kill.
            with suppress(OSError):
                os.unlink(path)
        return memory if all(mapped) else None


def _create(size: int) -> str:
    """The path of a new file of zeros, or nothing if there is no room for it."""
    path = ""
    try:
        folder = "/dev/shm" if os.path.isdir("/dev/shm") else None
        handle, path = tempfile.mkstemp(prefix="oarlock-", dir=folder)
        with open(handle, "wb") as file:
            file.truncate(size)
            # Without this, a full /dev/shm would show as a bus error at the first write.
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(handle, 0, size)
    except OSError:
        if path:
            os.unlink(path)
        return ""
    return path


class _SharedReducer:
    def __init__(self, group: Collective, table: numpy.ndarray) -> None:
        shares, length = len(table) - 1, table.shape[1]
        self.rows = {share: table[share] for share in portion(shares, group.rank, group.size)}
        self._group = group
        self._table = table
        self._mine = slice_of(length, group.rank, group.size)
        self._total = numpy.zeros(length, "float32")

    def allreduce(self) -> numpy.ndarray:
        self._group.barrier()
        add_in_order(list(self._table[:-1, self._mine]), self._table[-1, self._mine])
        self._group.barrier()
        self._total[:] = self._table[-1]
        return self._total
