"""The collective between GPUs. It needs nothing but CuPy, NumPy and psutil.

Vectors stay on the device. Messages, and the agreement on whether NCCL works, go over TCP.
"""

import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any

import cupy
import psutil

from oarlock.collective.connections import CollectiveError, Connections
from oarlock.collective.interface import Reducer, portion
from oarlock.collective.shared import SharedCollective

START_SECONDS = 90.0
SUM_SECONDS = 300.0
"""All ranks have arrived when a sum begins, so this is for the transfer alone."""
SPIN_SECONDS = 0.005
TRIAL_FLOATS = 1 << 20
_PENDING, _READY = b"pending", b"ready"


class StagedCollective(SharedCollective):
    """A collective that copies vectors from the GPU to the host, and sums them there."""

    def reducer(self, length: int, shares: int) -> Reducer:
        """Return a reducer whose rows are on the GPU, and whose sums are made on the host."""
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


class NcclCollective(StagedCollective):
    """A collective that sums with NCCL.

    Where NCCL cannot be used, it stages the sums through the host, and gives the reason in its
    name.
    """

    def __init__(self, connections: Connections) -> None:
        super().__init__(connections)
        self._communicator: Any = None
        self._lock = threading.Lock()
        # Sums have a stream of their own, so that a backprop can go on beside them.
        self._stream = cupy.cuda.Stream(non_blocking=True)
        self._obstacle: str | None = None
        if self.size > 1:
            self._obstacle = self._obstacle_to_start() or self._start()
        self.name = StagedCollective.name if self._obstacle else "NCCL"

    def reducer(self, length: int, shares: int) -> Reducer:
        """Return a reducer that sums on the GPUs or, if NCCL cannot be used, on the host."""
        if not self._obstacle:
            mine = portion(shares, self.rank, self.size)
            return _NcclReducer(self, length, mine) if self.size > 1 else _LoneReducer(length, mine)
        staged = super().reducer(length, shares)
        self.name = f"{self.name}, because {self._obstacle}"
        return staged

    def abort(self) -> None:
        """Close the group and abort NCCL's communicator, from any thread."""
        with self._lock:
            communicator, self._communicator = self._communicator, None
            super().abort()
            if communicator is not None:
                with suppress(Exception):
                    communicator.abort()

    def begin_sum(self, vector: Any, total: Any) -> None:
        """Queue the sum of `vector` over all ranks into `total`.

        The sum starts when the device has done all that it has been given so far.
        """
        with self._aborting():
            self._queue_sum(self._live(), vector, total)

    def finish_sums(self) -> None:
        """Wait for the other ranks, and then for every sum that has been begun."""
        with self._aborting():
            self.barrier()  # A rank that is late or dead is named here.
            self._wait(self._stream)

    def _queue_sum(self, communicator: Any, vector: Any, total: Any) -> None:
        nccl = _nccl()
        written = cupy.cuda.Event(disable_timing=True)
        written.record()
        self._stream.wait_event(written)
        arrays = vector.data.ptr, total.data.ptr, vector.size
        communicator.allReduce(*arrays, nccl.NCCL_FLOAT32, nccl.NCCL_SUM, self._stream.ptr)

    @contextmanager
    def _aborting(self) -> Iterator[None]:
        """Abort the group if NCCL, CUDA or a peer fails in the block."""
        nccl = _nccl()
        try:
            yield
        except CollectiveError:
            self.abort()
            raise
        except (nccl.NcclError, cupy.cuda.runtime.CUDARuntimeError) as error:
            self.abort()
            raise CollectiveError(f"NCCL failed on rank {self.rank}: {error}") from None

    def _live(self) -> Any:
        if self._communicator is None:
            raise CollectiveError(f"Rank {self.rank} has aborted its group.")
        return self._communicator

    def _wait(self, stream: Any) -> None:
        """Poll until the stream is done, as a synchronisation cannot be timed out or aborted."""
        began = time.monotonic()
        seconds = min(SUM_SECONDS, self._connections.deadline_seconds)
        while not stream.done:
            if (waited := time.monotonic() - began) < SPIN_SECONDS:
                continue
            with self._lock:
                self._live().check_async_error()
            self._connections.check_peers()
            if waited > seconds:
                raise CollectiveError(
                    f"NCCL did not finish a sum on rank {self.rank} in {seconds:.0f} s. "
                    "NCCL_DEBUG=INFO on the workers shows where it waits."
                )
            time.sleep(0.0002)
        with self._lock:
            self._live().check_async_error()

    def _obstacle_to_start(self) -> str | None:
        """Return the reason why NCCL need not even be tried, or None."""
        if not all(self.allgather(b"yes" if _nccl() else b"")):
            return "a rank has no NCCL, which exists only for Linux"
        bus = cupy.cuda.Device().pci_bus_id
        devices = self.allgather(f"{socket.gethostname()} {bus}".encode())
        allowed = self.allgather(os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE", "").encode())
        if len(set(devices)) < self.size and set(allowed) != {b"1"}:
            return "two ranks share a GPU"
        return None

    def _start(self) -> str | None:
        """Start NCCL, and return why that failed on any rank, or None if it works.

        A trial sum is part of the start, because many faults show only at the first sum.
        """
        nccl = _nccl()
        made: list[Any] = []
        if interface := _interface_of(self._connections.host):
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
        group_id = b""
        if self.rank == 0:
            with suppress(nccl.NcclError):
                group_id = nccl.get_unique_id()
        group_id = self.broadcast(group_id)
        if not group_id:
            return "NCCL found no network interface (set NCCL_SOCKET_IFNAME)"

        def connect() -> None:
            made.append(nccl.NcclCommunicator(self.size, group_id, self.rank))

        def try_a_sum() -> None:
            ones = cupy.ones(TRIAL_FLOATS, "float32")
            total = cupy.zeros(TRIAL_FLOATS, "float32")
            self._queue_sum(made[0], ones, total)
            while not self._stream.done:
                with self._lock:
                    made[0].check_async_error()
                time.sleep(0.001)
            if not (total == self.size).all():
                raise ArithmeticError("its first sum was wrong")

        fault = self._on_all_ranks(connect) or self._on_all_ranks(try_a_sum)
        if not fault:
            self._communicator = made[0]
        elif made:
            with self._lock, suppress(nccl.NcclError):
                made.pop().abort()
        return fault

    def _on_all_ranks(self, work: Callable[[], None]) -> str | None:
        """Do the work on every rank, and return a fault that any of them had, or None.

        The work runs on a thread, because these calls of NCCL block and cannot be timed out.
        """
        device = cupy.cuda.Device()
        outcome: Future[None] = Future()

        def run() -> None:
            try:
                device.use()  # Each thread has its own current device.
                work()
                outcome.set_result(None)
            except Exception as error:
                outcome.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        deadline = time.monotonic() + START_SECONDS
        while True:
            states = set(self.allgather(self._state(outcome, deadline)))
            if states == {_READY}:
                return None
            if faults := sorted(states - {_PENDING, _READY}):
                return faults[0].decode()

    def _state(self, outcome: Future[Any], deadline: float) -> bytes:
        """Return `_READY`, `_PENDING` or a description of this rank's fault."""
        try:
            outcome.result(timeout=0.05)
        except TimeoutError:
            if time.monotonic() < deadline:
                return _PENDING
            return f"NCCL did not start in {START_SECONDS:.0f} s on rank {self.rank}".encode()
        except Exception as error:
            return f"NCCL did not start on rank {self.rank} ({error})".encode()
        return _READY


def _nccl() -> Any:
    """Return CuPy's NCCL module, or None if NCCL is not available."""
    with suppress(ImportError):
        from cupy.cuda import nccl

        return nccl if nccl.available else None
    return None


def _interface_of(host: str) -> str | None:
    """Return the network interface for NCCL, which would otherwise choose one by itself.

    It is the one that `OARLOCK_INTERFACE` names, or else the one that has the host's address.
    """
    if chosen := os.environ.get("OARLOCK_INTERFACE"):
        return chosen
    for name, addresses in psutil.net_if_addrs().items():
        if any(entry.address == host for entry in addresses):
            return name
    return None


class _LoneReducer:
    """A reducer that sums only this rank's own rows."""

    def __init__(self, length: int, shares: range) -> None:
        self.rows = {share: cupy.zeros(length, "float32") for share in shares}

    def allreduce(self) -> Any:
        first, *others = self.rows.values()
        for row in others:
            first += row
            row.fill(0)
        return first


class _NcclReducer(_LoneReducer):
    """A reducer in which NCCL chooses the order of the sum. Every rank gets the same bytes."""

    def __init__(self, collective: NcclCollective, length: int, shares: range) -> None:
        super().__init__(length, shares)
        self.begun = 0
        self._collective = collective
        self._total = cupy.zeros(length, "float32")
        self.divide([])

    def divide(self, parts: list[slice]) -> None:
        """Name the parts in the order of their sums. What lies between them is summed last."""
        part_edges = sorted(edge for part in parts for edge in (part.start, part.stop))
        edges = [0, *part_edges, self._total.size]
        gaps = map(slice, edges[::2], edges[1::2])
        self._parts = [*parts, *(gap for gap in gaps if gap.start < gap.stop)]

    def begin_next(self) -> None:
        part = self._parts[self.begun]
        self.begun += 1
        first_row = next(iter(self.rows.values()))
        self._collective.begin_sum(first_row[part], self._total[part])

    def allreduce(self) -> Any:
        super().allreduce()
        # All sums begin before the ranks meet, because a peer that frees memory waits for the
        # sums that it has begun.
        while self.begun < len(self._parts):
            self.begin_next()
        self.begun = 0
        self._collective.finish_sums()
        return self._total
