"""Only NCCL's work is ever pending. All else is done when its call returns."""

from cupy._array import counts

_all = {}


class Event:
    def __init__(self, block=False, disable_timing=False):
        self._is_recorded = False

    def record(self, stream=None):
        self._is_recorded = True


class Stream:
    def __init__(self, null=False, non_blocking=False):
        self._work = None
        self._waited = False

    @property
    def ptr(self):
        _all[id(self)] = self
        return id(self)

    @property
    def done(self):
        return self._work is None or not self._work.is_alive()

    def synchronize(self):
        counts["waits"] += 1
        assert self.done

    def wait_event(self, event):
        self._waited = event._is_recorded
