"""Ranks meet in a folder. As with NCCL, a sum waits for ever for a peer, until it is aborted."""

import ctypes
import os
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import numpy

from cupy.cuda import stream as _stream

available = True
NCCL_FLOAT32, NCCL_SUM = 7, 0


class NcclError(RuntimeError):
    pass


def get_version():
    return 23000


def get_unique_id():
    return tempfile.mkdtemp(dir=os.environ["STAND_IN_FOLDER"]).encode()


class NcclCommunicator:
    def __init__(self, ndev, commId, rank):
        self._folder, self._size, self._rank = Path(commId.decode()), ndev, rank
        self._turn = 0
        self._aborted = False
        self._gather(b"")

    def allReduce(self, sendbuf, recvbuf, count, datatype, op, stream):
        assert (datatype, op) == (NCCL_FLOAT32, NCCL_SUM)

        queue = _stream._all[stream]
        before = queue._work
        assert queue._waited, "a sum was begun that need not wait for what fills its vector"
        queue._waited = False

        def kernel():
            if before:
                before.join()
            if parts := self._gather(ctypes.string_at(sendbuf, 4 * count)):
                total = sum(numpy.frombuffer(part, "float32") for part in parts)
                ctypes.memmove(recvbuf, total.ctypes.data, 4 * count)

        queue._work = threading.Thread(target=kernel, daemon=True)
        queue._work.start()

    def check_async_error(self):
        assert not self._aborted

    def abort(self):
        self._aborted = True

    def _gather(self, data):
        """None once aborted. The folder goes with its test, which a sum's thread may outlive."""
        with suppress(FileNotFoundError):
            return self._exchange(data)

    def _exchange(self, data):
        self._turn += 1
        files = [self._folder / f"{self._turn}-{rank}" for rank in range(self._size)]
        (draft := self._folder / f"draft-{self._rank}").write_bytes(data)
        draft.rename(files[self._rank])
        while not all(file.exists() for file in files):
            if self._aborted or not self._folder.exists():
                return None
            time.sleep(0.001)
        (self._folder / f"{self._turn - 1}-{self._rank}").unlink(missing_ok=True)
        return [file.read_bytes() for file in files]
