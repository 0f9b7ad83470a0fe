"""SIGTERM and SIGUSR1 as requests to save and stop."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from oarlock import log
from oarlock.errors import Interrupted


def on_stop_signals(handler: Any) -> dict[int, Any]:
    """Returns the handlers that it replaces. Windows has no SIGUSR1."""
    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name)]
    return {number: signal.signal(number, handler) for number in numbers}


@contextmanager
def stop_requests() -> Iterator[list[str]]:
    """The names of the signals received so far. Only a main thread can receive any.

    A handler that was there before, such as Prefect's for a cancelled run, is called afterwards.
    """
    received: list[str] = []
    before = {}
    if threading.current_thread() is threading.main_thread():
        before = on_stop_signals(lambda number, _: received.append(signal.Signals(number).name))
    try:
        yield received
    except Interrupted as stopped:
        if "SIGTERM" in received and callable(earlier := before[signal.SIGTERM]):
            log.info(str(stopped))
            earlier(signal.SIGTERM, None)
        raise
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
