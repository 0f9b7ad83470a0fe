import os
import threading

from cupy.cuda import memory, runtime  # noqa: F401

_here = threading.local()


class Device:
    @property
    def pci_bus_id(self):
        """Ranks that are threads of one process count as having a device each."""
        return os.environ.get("CUDA_VISIBLE_DEVICES", str(threading.get_ident()))

    def use(self):
        pass


class Stream:
    _all = {}  # noqa: RUF012

    def __init__(self):
        self._work = None
        self._all[id(self)] = self

    @property
    def ptr(self):
        return id(self)

    @property
    def done(self):
        return self._work is None or not self._work.is_alive()

    def synchronize(self):
        assert self.done


class MemoryPool:
    def free_all_blocks(self):
        pass


def get_current_stream():
    if not hasattr(_here, "stream"):
        _here.stream = Stream()
    return _here.stream
