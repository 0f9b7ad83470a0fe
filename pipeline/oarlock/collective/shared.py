"""The collective for ranks on one host: vectors in a mapped file, and messages over TCP."""

import mmap
import os
import platform
import tempfile
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy

from oarlock.collective.interface import Collective, Reducer, portion
from oarlock.collective.tcp import TcpCollective, add_in_order, slice_of

_CACHE_LINE = 16
"""The floats in a cache line. Each row starts on a new line, so two ranks never write to one."""
_WRITES_ARE_SEEN_IN_ORDER = platform.machine() == "x86_64"
"""Other processors need a system call between one rank's writes and another's reads."""


class SharedCollective(TcpCollective):
    """A collective that sums in shared memory.

    It falls back to TCP if a rank cannot map the file, as on another host or with a small /dev/shm.
    """

    name = "shared memory"
    _arrivals: Any = None
    """For each rank, a count of the barriers that it has come to, once there is shared memory."""

    def reducer(self, length: int, shares: int) -> Reducer:
        """Return a reducer in shared memory or, if the ranks cannot share any, over TCP."""
        stride = (length // _CACHE_LINE + 1) * _CACHE_LINE
        if (table := self._common(stride * (shares + 1))) is None:
            return super().reducer(length, shares)
        if (
            _WRITES_ARE_SEEN_IN_ORDER
            and (lines := self._common(self.size * _CACHE_LINE)) is not None
        ):
            self._arrivals = lines.view("int32")[::_CACHE_LINE]
        return _SharedReducer(self, table.reshape(shares + 1, stride), length)

    def barrier(self) -> None:
        """Wait until every rank has called this. A step has several, so they avoid the sockets."""
        if (arrivals := self._arrivals) is None:
            super().barrier()
            return
        peers, before = self._connections.peers, arrivals[self.rank]
        arrivals[self.rank] = (before + 1) % 4  # No rank is ever more than one ahead.
        self._connections.wait_for(lambda: [peer for peer in peers if arrivals[peer] == before])

    def common(self, length: int) -> numpy.ndarray | None:
        """Return an array of float32 zeros that all ranks share, or None if they cannot."""
        return self._common(length) if self.name == SharedCollective.name else None

    def _common(self, length: int) -> numpy.ndarray | None:
        if self.size == 1:
            return numpy.zeros(length, "float32")
        memory = self._map(4 * length)
        return None if memory is None else numpy.frombuffer(memory, "float32")

    def _map(self, size: int) -> mmap.mmap | None:
        """Map one new file on every rank. Return None on all of them if any cannot."""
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
    """Return the path of a new file of zeros, or an empty string if there is no room for it."""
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
    """A reducer over a shared table, with a row for each share and a last row for their sum."""

    def __init__(self, collective: Collective, padded: numpy.ndarray, length: int) -> None:
        shares = len(padded) - 1
        table = padded[:, :length]
        self.rows = {
            share: table[share] for share in portion(shares, collective.rank, collective.size)
        }
        self._collective = collective
        self._table = table
        self._padded = padded
        self._mine = slice_of(length, collective.rank, collective.size)
        self._sum = table[-1]

    def allreduce(self) -> numpy.ndarray:
        own = next(iter(self.rows.values()))
        if len(self._table) > 2:  # A lone share is its own sum.
            self._collective.barrier()
            add_in_order(list(self._table[:-1, self._mine]), self._sum[self._mine])
            self._collective.barrier()
            own[:] = self._sum
        return own

    def drain(self, add_up: Callable[[numpy.ndarray, int, int], None]) -> numpy.ndarray:
        """Return the sum, in an array that is only to be read. The rows are left at zero.

        `add_up(table, start, stop)` moves the sum of those columns into the table's last row.
        """
        self._collective.barrier()
        add_up(self._padded, self._mine.start, self._mine.stop)
        self._collective.barrier()
        return self._sum
