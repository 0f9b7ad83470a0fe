"""Messages and progress: records of the logger `oarlock`, and a bar on a terminal.

Each call has a `Reporter`, which also gives its records to that call's own handlers, such as its
log file. It travels in a context variable, so that two runs can share a process.
"""

import logging
import os
import re
import sys
import threading
import time
import traceback
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from shutil import get_terminal_size
from typing import Any, Self

from oarlock.errors import GateFailed, InputError, Interrupted, describe, machine_fault
from oarlock.threads import every

TERMINAL_SECONDS = 0.25
LOG_SECONDS = 10.0
_PREFIXES = {logging.DEBUG: "Debug: ", logging.WARNING: "Warning: ", logging.ERROR: "Error: "}
_CLEAR_LINE = "\r\x1b[K"
# Messages quote users' files, whose escape sequences must not drive the terminal.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_LIBRARIES = {
    *("asyncio", "dask", "dask_jobqueue", "dask_kubernetes", "distributed", "fsspec"),
    *("huggingface_hub", "numba", "s3fs", "torch", "tornado", "transformers"),
}

_logger = logging.getLogger("oarlock")
_reporter: "ContextVar[Reporter | None]" = ContextVar("reporter", default=None)
_bars: list["Phase"] = []
_terminal = threading.RLock()


class Reporter:
    """Takes the messages and phases of whatever runs inside its `with`."""

    def __init__(self, debug: bool = False, is_shown: bool = True) -> None:
        """Unless it `is_shown`, only its handlers hear of anything."""
        self.debug = debug
        self.is_shown = is_shown
        self.advised: Callable[[str], str] = str
        """Fits a message's advice to the command."""
        self.handlers: list[logging.Handler] = []
        self.phases: list[Phase] = []
        """Those that are under way, the outermost first."""
        self.records: deque[logging.LogRecord] = deque(maxlen=10_000)
        """The latest, for a log file that can be opened only once the output has been checked."""

    def __enter__(self) -> Self:
        self._token = _reporter.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _reporter.reset(self._token)

    @contextmanager
    def handled_by(self, handler: logging.Handler) -> Iterator[None]:
        self.handlers.append(handler)
        try:
            yield
        finally:
            self.handlers.remove(handler)


def reporter() -> Reporter:
    return _reporter.get() or Reporter()


def write(level: int, message: str, is_progress: bool = False) -> None:
    own = reporter()
    record = record_of(
        level, own.advised(message) if level < logging.ERROR else message, is_progress
    )
    own.records.append(record)
    for handler in list(own.handlers):
        handler.handle(record)
    if own.is_shown and (own.debug or _logger.isEnabledFor(level)):
        _logger.handle(record)


debug = partial(write, logging.DEBUG)
info = partial(write, logging.INFO)
warning = partial(write, logging.WARNING)


def record_of(level: int, message: str, is_progress: bool = False) -> logging.LogRecord:
    extra = {"is_progress": is_progress}
    return _logger.makeRecord(_logger.name, level, "", 0, printable(message), (), None, extra=extra)


def line_of(record: logging.LogRecord) -> str:
    return _PREFIXES.get(record.levelno, "") + record.getMessage()


def account_of(error: BaseException) -> list[tuple[int, str]]:
    """The messages, with their levels, by which a call ends in this error."""
    if isinstance(error, KeyboardInterrupt):
        return [(logging.INFO, "Interrupted. The same command resumes.")]
    if isinstance(error, Interrupted | GateFailed):
        return [(logging.INFO, str(error))]
    is_plain = isinstance(error, InputError) and not reporter().debug
    traced = [] if is_plain else [(logging.DEBUG, traceback_of(error))]
    return [*traced, (logging.ERROR, describe(machine_fault(error) or error))]


def traceback_of(error: BaseException) -> str:
    """With the frames of a cause that was hidden, but not its message, which may hold a secret."""
    text, cause = "".join(traceback.format_exception(error)), error.__context__
    if cause is not None and error.__suppress_context__ and error.__cause__ is None:
        frames = "".join(traceback.format_tb(cause.__traceback__))
        text = f"Traceback of the {type(cause).__name__} behind it:\n{frames}{text}"
    return text.rstrip()


def printable(text: str) -> str:
    return _CONTROL.sub(lambda match: f"\\x{ord(match.group()):02x}", text)


def markdown(text: str) -> str:
    """Text that Markdown shows as it is."""
    return re.sub(r"[\\`*_\[\]<>|~&#!@]|:(?=/)|(?<=www)\.", r"\\\g<0>", " ".join(text.split()))


def plural(count: int, noun: str, verb: str = "") -> str:
    """Such as "1 worker joins" and "2,000 workers join", from a noun and the plural's verb."""
    if count == 1:
        verb = {"": "", "are": "is", "have": "has"}.get(verb, f"{verb}s")
    return f"{count:,} {noun}{'s' * (count != 1)} {verb}".rstrip()


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{rest:02}" if hours else f"{minutes}:{rest:02}"


class _Console(logging.Handler):
    """Writes to stderr, unless the program's own logging is about to show the record."""

    def emit(self, record: logging.LogRecord) -> None:
        theirs = [*_logger.handlers, *(logging.root.handlers if _logger.propagate else ())]
        is_shown = any(
            getattr(handler, "stream", None) in (sys.stdout, sys.stderr)
            and handler.level <= record.levelno
            for handler in theirs
        )
        with _terminal:
            _show(_CLEAR_LINE if _bars else "")
            if not is_shown and not (_bars and getattr(record, "is_progress", False)):
                _show(f"{line_of(record)}\n")


def _show(text: str) -> None:
    """Work goes on when nobody reads any more."""
    with suppress(OSError, ValueError, AttributeError):
        try:
            sys.stderr.write(text)
            sys.stderr.flush()
        except BrokenPipeError:
            discard(sys.stderr.fileno())


def discard(descriptor: int) -> None:
    """From now on, what this process and its children write there goes nowhere, and cannot fail."""
    if (nowhere := os.open(os.devnull, os.O_RDWR)) == descriptor:
        os.set_inheritable(nowhere, True)
    else:
        os.dup2(nowhere, descriptor)
        os.close(nowhere)


_logger.addHandler(_Console())
_logger.setLevel(_logger.level or logging.INFO)


def take_over(send: Callable[[int, str], None] | None = None) -> None:
    """For a process that is Oarlock's own: libraries' warnings become debug messages.

    With `send`, every message goes to it in place of stderr.
    """

    class Forwarding(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            assert send
            send(record.levelno, record.getMessage())

    _logger.propagate = False
    if send:
        _logger.handlers = [Forwarding()]
        _logger.setLevel(logging.DEBUG)
    # Libraries give their loggers handlers when they are imported, which is still to come.
    logging.setLoggerClass(_LibraryLogger)
    logging.getLogger("asyncio").__class__ = _LibraryLogger
    warnings.showwarning = _on_warning


class _LibraryLogger(logging.Logger):
    def callHandlers(self, record: logging.LogRecord) -> None:
        package = self.name.partition(".")[0]
        if package in _LIBRARIES:
            debug(f"{self.name}: {record.getMessage()}")
        elif package == "spacy" and record.levelno >= logging.WARNING:
            warning(record.getMessage())
        else:
            super().callHandlers(record)


def _on_warning(
    message: Any, category: type, filename: str, lineno: int, *_: Any, **__: Any
) -> None:
    """spaCy's numbered warnings are about the user's model or data, like those of their code."""
    if re.match(r"\[W\d+\]", str(message)):
        warning(str(message))
    elif filename.startswith((sys.prefix, sys.base_prefix)) or "-packages" in filename:
        debug(f"{category.__name__} from {filename}, line {lineno}: {message}")
    else:
        warning(f"{filename}, line {lineno}: {message}")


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
    state, phases = Phase(name, total, unit, done), reporter().phases
    terminal, next_line = bool(reporter().is_shown and sys.stderr and sys.stderr.isatty()), 1.0

    def tick() -> None:
        nonlocal next_line
        with _terminal:
            if terminal and _bars[-1] is state:
                _show(_CLEAR_LINE + state.fitted(get_terminal_size().columns - 1))
        if state.elapsed >= next_line:
            next_line = state.elapsed + LOG_SECONDS
            write(logging.INFO, state.line(), is_progress=True)

    if terminal:
        _bars.append(state)
    phases.append(state)
    try:
        with every(TERMINAL_SECONDS, tick):
            yield state
    finally:
        phases.remove(state)
        if terminal:
            with _terminal:
                _bars.remove(state)
                _show(_CLEAR_LINE)
    if state.elapsed >= 1:
        info(f"{name}: done in {duration(state.elapsed)}")
