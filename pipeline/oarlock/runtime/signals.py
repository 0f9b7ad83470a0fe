"""Requests to save and stop: SIGTERM, SIGUSR1, and the end of `--max-time`."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from oarlock import log
from oarlock.errors import Interrupted


def on_stop_signals(handler: Any) -> dict[int, Any]:
    """Set the handler of both signals, and return the earlier ones. Windows has no SIGUSR1."""
    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name)]
    return {number: signal.signal(number, handler) for number in numbers}


@contextmanager
def stop_requests(began: float, max_time: float | None) -> Iterator[Callable[[], str | None]]:
    """Give a function that names the cause to stop, once there is one.

    Only a main thread can receive signals. A handler of SIGTERM that was there before, such as
    Prefect's for a cancelled run, is called once the work has stopped.
    """
    received: list[str] = []
    before = {}
    if threading.current_thread() is threading.main_thread():
        before = on_stop_signals(lambda number, _: received.append(signal.Signals(number).name))

    def cause() -> str | None:
        if max_time and time.monotonic() - began > max_time:
            return "--max-time"
        return next(iter(received), None)

    try:
        yield cause
    except Interrupted as stopped:
        if "SIGTERM" in received and callable(earlier := before[signal.SIGTERM]):
            log.info(str(stopped))
            earlier(signal.SIGTERM, None)
        raise
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
