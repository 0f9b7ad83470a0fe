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
        # Sums have a stream of their own, so that a backprop can go on beside them.
        self._stream = cupy.cuda.Stream(non_blocking=True)
        self._obstacle = (self._obstacle_to_start() or self._start()) if self.size > 1 else None
        self.name = StagedCollective.name if self._obstacle else "NCCL"

    def reducer(self, length: int, shares: int) -> Reducer:
        if not self._obstacle:
            mine = portion(shares, self.rank, self.size)
            return _NcclReducer(self, length, mine) if self.size > 1 else _LoneReducer(length, mine)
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

    def begin_sum(self, vector: Any, total: Any) -> None:
        """It starts when the device has done all that it has been given so far."""
        with self._aborting():
            self._queue_sum(self._live(), vector, total)

    def finish_sums(self) -> None:
        with self._aborting():
            self.barrier()  # A rank that is late or dead is named here.
            self._wait(self._stream)

    def _queue_sum(self, communicator: Any, vector: Any, total: Any) -> None:
        nccl, written = _nccl(), cupy.cuda.Event(disable_timing=True)
        written.record()
        self._stream.wait_event(written)
        arrays = vector.data.ptr, total.data.ptr, vector.size
        communicator.allReduce(*arrays, nccl.NCCL_FLOAT32, nccl.NCCL_SUM, self._stream.ptr)

    @contextmanager
    def _aborting(self) -> Iterator[None]:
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
        """Returns why it failed on any rank. Many faults show only at the first sum."""
        nccl, name = _nccl(), b""
        made: list[Any] = []
        if interface := _interface_of(self._connections.host):
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
        with suppress(nccl.NcclError):
            name = nccl.get_unique_id() if self.rank == 0 else b""
        if not (name := self.broadcast(name)):
            return "NCCL found no network interface (set NCCL_SOCKET_IFNAME)"

        def try_a_sum() -> None:
            ones, total = cupy.ones(TRIAL_FLOATS, "float32"), cupy.zeros(TRIAL_FLOATS, "float32")
            self._queue_sum(made[0], ones, total)
            while not self._stream.done:
                with self._lock:
                    made[0].check_async_error()
                time.sleep(0.001)
            if not (total == self.size).all():
                raise ArithmeticError("its first sum was wrong")

        fault = self._on_all_ranks(
            lambda: made.append(nccl.NcclCommunicator(self.size, name, self.rank))
        ) or self._on_all_ranks(try_a_sum)
        if not fault:
            self._communicator = made[0]
        elif made:
            with self._lock, suppress(nccl.NcclError):
                made.pop().abort()
        return fault

    def _on_all_ranks(self, work: Callable[[], None]) -> str | None:
        """On a thread, because these calls of NCCL block and cannot be timed out."""
        device, outcome = cupy.cuda.Device(), Future[None]()

        def run() -> None:
            try:
                device.use()  # Each thread has its own current device.
                work()
                outcome.set_result(None)
            except Exception as error:
                outcome.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        deadline = time.monotonic() + START_SECONDS
        while (states := set(self.allgather(self._state(outcome, deadline)))) != {_READY}:
            if faults := sorted(states - {_PENDING, _READY}):
                return faults[0].decode()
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


def _interface_of(host: str) -> str | None:
    """Left to itself, NCCL would listen on an interface of its own choice."""
    having = (n for n, own in psutil.net_if_addrs().items() if host in (a.address for a in own))
    return os.environ.get("OARLOCK_INTERFACE") or next(having, None)


class _LoneReducer:
    def __init__(self, length: int, shares: range) -> None:
        self.rows = {share: cupy.zeros(length, "float32") for share in shares}

    def allreduce(self) -> Any:
        first, *others = self.rows.values()
        for row in others:
            first += row
            row.fill(0)
        return first


class _NcclReducer(_LoneReducer):
    """NCCL chooses the order of the sum over ranks. Every rank gets the same bytes."""

    def __init__(self, collective: NcclCollective, length: int, shares: range) -> None:
        super().__init__(length, shares)
        self.begun = 0
        self._collective = collective
        self._total = cupy.zeros(length, "float32")
        self.divide([])

    def divide(self, parts: list[slice]) -> None:
        ends = [
            0,
            *sorted(at for part in parts for at in (part.start, part.stop)),
            self._total.size,
        ]
        gaps = map(slice, ends[::2], ends[1::2])
        self._parts = [*parts, *(gap for gap in gaps if gap.start < gap.stop)]

    def begin_next(self) -> None:
        part, self.begun = self._parts[self.begun], self.begun + 1
        self._collective.begin_sum(next(iter(self.rows.values()))[part], self._total[part])

    def allreduce(self) -> Any:
        super().allreduce()
        # Before the ranks meet: a peer that frees memory waits for the sums that it has begun.
        while self.begun < len(self._parts):
            self.begin_next()
        self.begun = 0
        self._collective.finish_sums()
        return self._total
