"""The collective between GPUs. It needs nothing but CuPy and NumPy.

Vectors stay on the device. Messages, and the agreement on whether NCCL works, go over TCP.
"""

import os
import socket
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import cupy

from oarlock.collective.connections import CollectiveError, Connections
from oarlock.collective.interface import Reducer, portion
from oarlock.collective.shared import SharedCollective

START_SECONDS = 90.0
SUM_SECONDS = 300.0
"""All ranks have arrived when a sum begins, so this is for the transfer alone."""
SPIN_SECONDS = 0.005
_PENDING, _READY = b"pending", b"ready"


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


class NcclCollective(StagedCollective):
    """Stages through the host where NCCL cannot serve, and gives the reason in its name."""

    def __init__(self, connections: Connections) -> None:
        super().__init__(connections)
        self._communicator: Any = None
        self._lock = threading.Lock()
        self._obstacle = (self._obstacle_to_start() or self._start()) if self.size > 1 else None
        self.name = StagedCollective.name if self._obstacle else "NCCL"

    def reducer(self, length: int, shares: int) -> Reducer:
        if not self._obstacle:
            return _NcclReducer(self, length, portion(shares, self.rank, self.size))
        staged = super().reducer(length, shares)
        self.name = f"{self.name}, because {self._obstacle}"
        return staged

    def abort(self) -> None:
        with self._lock:
            communicator, self._communicator = self._communicator, None
            super().abort()
            if communicator is not None:
                with suppress(Exception):
                    communicator.abort()

    def sum_in_place(self, vector: Any) -> None:
        if self.size == 1:
            return
        nccl, stream = _nccl(), cupy.cuda.get_current_stream()
        try:
            # A rank that is late or dead is then named by TCP, and no kernel spins for it.
            self.barrier()
            if vector.size:
                pointer = vector.data.ptr
                self._live().allReduce(
                    pointer, pointer, vector.size, nccl.NCCL_FLOAT32, nccl.NCCL_SUM, stream.ptr
                )
                self._wait(stream)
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
        """By polling, because a synchronisation could be neither timed out nor aborted."""
        began, seconds = time.monotonic(), min(SUM_SECONDS, self._connections.deadline_seconds)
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
        if not all(self.allgather(b"yes" if _nccl() else b"")):
            return "a rank has no NCCL, which exists only for Linux"
        bus = cupy.cuda.Device().pci_bus_id
        devices = self.allgather(f"{socket.gethostname()} {bus}".encode())
        allowed = self.allgather(os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE", "").encode())
        if len(set(devices)) < self.size and set(allowed) != {b"1"}:
            return "two ranks share a GPU"
        return None

    def _start(self) -> str | None:
        """Returns why it failed on any rank. The constructor blocks, and cannot be aborted."""
        nccl, device, made = _nccl(), cupy.cuda.Device(), Future[Any]()
        name = b""
        with suppress(nccl.NcclError):
            name = nccl.get_unique_id() if self.rank == 0 else b""
        if not (name := self.broadcast(name)):
            return "NCCL found no network interface (set NCCL_SOCKET_IFNAME)"

        def construct() -> None:
            try:
                device.use()  # Each thread has its own current device.
                made.set_result(nccl.NcclCommunicator(self.size, name, self.rank))
            except Exception as error:
                made.set_exception(error)

        threading.Thread(target=construct, daemon=True).start()
        deadline = time.monotonic() + START_SECONDS
        while True:
            states = set(self.allgather(self._state(made, deadline)))
            if faults := sorted(states - {_PENDING, _READY}):
                if made.done() and not made.exception():
                    with suppress(nccl.NcclError):
                        made.result().abort()
                return faults[0].decode()
            if states == {_READY}:
                self._communicator = made.result()
                return None

    def _state(self, made: Future[Any], deadline: float) -> bytes:
        try:
            made.result(timeout=0.05)
        except TimeoutError:
            if time.monotonic() < deadline:
                return _PENDING
            return f"NCCL did not start in {START_SECONDS:.0f} s on rank {self.rank}".encode()
        except Exception as error:
            return f"NCCL did not start on rank {self.rank} ({error})".encode()
        return _READY


def _nccl() -> Any:
    """CuPy's NCCL module, or None."""
    with suppress(ImportError):
        from cupy.cuda import nccl

        return nccl if nccl.available else None
    return None


class _NcclReducer:
    """NCCL chooses the order of the sum over ranks. Every rank gets the same bytes."""

    def __init__(self, collective: NcclCollective, length: int, shares: range) -> None:
        self.rows = {share: cupy.zeros(length, "float32") for share in shares}
        self._collective = collective

    def allreduce(self) -> Any:
        total, *others = self.rows.values()
        for row in others:
            total += row
        self._collective.sum_in_place(total)
        return total
