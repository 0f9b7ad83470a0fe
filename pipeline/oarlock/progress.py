"""Phases with progress and time left: a bar on a terminal, plain lines in a log."""

import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

TERMINAL_SECONDS = 0.25
LOG_SECONDS = 10.0

Listener = Callable[[str], None]

_listeners: list[Listener] = []
_bars: list["Phase"] = []
_phases: list["Phase"] = []
_lock = threading.RLock()
# Messages quote users' files, whose escape sequences must not drive the terminal.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    return _CONTROL.sub(lambda match: f"\\x{ord(match.group()):02x}", text)


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{rest:02}" if hours else f"{minutes}:{rest:02}"


def say(message: str) -> None:
    """Write a line that stays, to stderr and to every listener."""
    message = printable(message)
    with _lock:
        print("\r\x1b[K" if _bars else "", message, sep="", file=sys.stderr, flush=True)
    _tell(message)


def _tell(message: str) -> None:
    for listener in list(_listeners):
        listener(message)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Pass on every line that a log would get, whether or not stderr is a terminal."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


class Phase:
    """The state of one named piece of work. A thread shows it, so that blocked work is seen too."""

    def __init__(self, name: str, total: int | None, unit: str, done: int) -> None:
        self.name = name
        self.total = total
        self.unit = unit
        self.done = done
        self.detail = ""
        self._done_before = done
        self._started = time.monotonic()

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._started

    def reach(self, done: int) -> None:
        self.done = done

    def fitted(self, columns: int) -> str:
        """The detail is what moves while the count stands still, so it is the last to be cut."""
        line = self.line(width=12)
        if len(line) > columns and self.detail:
            count = f"{self.done:,}/{self.total:,}" if self.total else duration(self.elapsed)
            line = printable(f"{self.name} {count}, {self.detail}")
        return line[:columns]

    def line(self, width: int = 0) -> str:
        parts = []
        if self.total:
            share = min(self.done / self.total, 1.0)
            bar = f"[{'#' * int(share * width):<{width}}] " if width else ""
            parts.append(
                f"{bar}{share:.0%} ({f'{self.done:,}/{self.total:,} {self.unit}'.strip()})"
            )
        elif self.done:
            parts.append(f"{self.done:,} {self.unit}")
        parts.append(f"{duration(self.elapsed)} elapsed")
        if self.total and self.done > self._done_before:
            pace = self.elapsed / (self.done - self._done_before)
            parts.append(f"{duration(max(self.total - self.done, 0) * pace)} left")
        if self.detail:
            parts.append(self.detail)
        return printable(f"{self.name}: {', '.join(parts)}")


@contextmanager
def phase(name: str, total: int | None = None, unit: str = "", done: int = 0) -> Iterator[Phase]:
    """Show a phase until the block ends. One that is over within a second leaves no line."""
    state = Phase(name, total, unit, done)
    terminal = sys.stderr.isatty()
    over = threading.Event()
    ticker = threading.Thread(target=_tick, args=(state, terminal, over), daemon=True)
    if terminal:
        _bars.append(state)
    _phases.append(state)
    ticker.start()
    try:
        yield state
    finally:
        over.set()
        ticker.join()
        _phases.remove(state)
        if terminal:
            with _lock:
                _bars.remove(state)
                print("\r\x1b[K", end="", file=sys.stderr, flush=True)
    if state.elapsed >= 1:
        say(f"{name}: done in {duration(state.elapsed)}")


def current_phase() -> Phase | None:
    """The outermost one."""
    return next(iter(_phases[:1]), None)


def _tick(state: Phase, terminal: bool, over: threading.Event) -> None:
    from shutil import get_terminal_size

    next_line = 1.0
    while not over.wait(TERMINAL_SECONDS):
        with _lock:
            if terminal and _bars[-1] is state:
                line = state.fitted(get_terminal_size().columns - 1)
                print("\r\x1b[K", line, sep="", end="", file=sys.stderr, flush=True)
        if state.elapsed >= next_line:
            next_line = state.elapsed + LOG_SECONDS
            (_tell if terminal else say)(state.line())
