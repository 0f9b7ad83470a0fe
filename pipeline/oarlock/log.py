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
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from functools import cache, partial
from shutil import get_terminal_size
from typing import Any, Self

from oarlock.errors import GateFailed, InputError, Interrupted, describe, machine_fault
from oarlock.threads import every

TERMINAL_SECONDS = 0.25
LOG_SECONDS = 10.0
BAR_COLUMNS = 12
_PREFIXES = {logging.DEBUG: "Debug: ", logging.WARNING: "Warning: ", logging.ERROR: "Error: "}
_MESSAGE, _TICK, _DONE = "message", "tick", "done"
"""The kinds of record. A phase writes a tick every so often, and says when it is done."""
# Messages quote users' files, whose escape sequences must not drive the terminal.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_LIBRARIES = {
    *("asyncio", "dask", "dask_jobqueue", "dask_kubernetes", "distributed", "fsspec"),
    *("huggingface_hub", "numba", "s3fs", "torch", "tornado", "transformers"),
}

_logger = logging.getLogger("oarlock")
_reporter: "ContextVar[Reporter | None]" = ContextVar("reporter", default=None)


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

    def calling(self, take: Callable[[logging.LogRecord], None]) -> AbstractContextManager[None]:
        """Call `take` with each record, for as long as the block lasts."""
        handler = logging.Handler()
        handler.emit = take  # type: ignore[method-assign, assignment]
        return self.handled_by(handler)

    @contextmanager
    def handled_by(self, handler: logging.Handler) -> Iterator[None]:
        """Give each record to a handler too, for as long as the block lasts."""
        self.handlers.append(handler)
        try:
            yield
        finally:
            self.handlers.remove(handler)


def reporter() -> Reporter:
    """Return the reporter of the call that is under way."""
    return _reporter.get() or Reporter()


def write(level: int, message: str, kind: str = _MESSAGE) -> None:
    """Give a message to the call's handlers, and to the logger `oarlock`."""
    own = reporter()
    record = record_of(level, own.advised(message) if level < logging.ERROR else message, kind)
    own.records.append(record)
    for handler in list(own.handlers):
        handler.handle(record)
    if own.is_shown and (own.debug or _logger.isEnabledFor(level)):
        _logger.handle(record)


debug = partial(write, logging.DEBUG)
info = partial(write, logging.INFO)
warning = partial(write, logging.WARNING)


def record_of(level: int, message: str, kind: str = _MESSAGE) -> logging.LogRecord:
    """Return a message as a record of Python's logging."""
    extra = {"kind": kind}
    return _logger.makeRecord(_logger.name, level, "", 0, printable(message), (), None, extra=extra)


def is_progress(record: logging.LogRecord) -> bool:
    """Say whether a record only tells how far a phase has come."""
    return getattr(record, "kind", _MESSAGE) != _MESSAGE


def line_of(record: logging.LogRecord) -> str:
    """Return a record's message, with a prefix such as "Warning: " for its level."""
    return _PREFIXES.get(record.levelno, "") + record.getMessage()


def account_of(error: BaseException) -> list[tuple[int, str]]:
    """Return the messages, with their levels, by which a call ends in this error."""
    if isinstance(error, KeyboardInterrupt):
        return [(logging.INFO, "Interrupted. The same command resumes.")]
    if isinstance(error, Interrupted | GateFailed):
        return [(logging.INFO, str(error))]
    is_plain = isinstance(error, InputError) and not reporter().debug
    traced = [] if is_plain else [(logging.DEBUG, traceback_of(error))]
    return [*traced, (logging.ERROR, describe(machine_fault(error) or error))]


def traceback_of(error: BaseException) -> str:
    """Return a traceback. Of a hidden cause it has only the frames, as a message may be secret."""
    text, cause = "".join(traceback.format_exception(error)), error.__context__
    if cause is not None and error.__suppress_context__ and error.__cause__ is None:
        frames = "".join(traceback.format_tb(cause.__traceback__))
        text = f"Traceback of the {type(cause).__name__} behind it:\n{frames}{text}"
    return text.rstrip()


def printable(text: str) -> str:
    """Return the text with its control characters spelt out."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match.group()):02x}", text)


def markdown(text: str) -> str:
    """Return the text on one line, escaped so that Markdown shows it as it is."""
    return re.sub(r"[\\`*_\[\]<>|~&#!@]|:(?=/)|(?<=www)\.", r"\\\g<0>", " ".join(text.split()))


def plural(count: int, noun: str, verb: str = "") -> str:
    """Return "1 worker joins" or "2,000 workers join", given a noun and the plural's verb."""
    if count != 1:
        return f"{count:,} {noun}s {verb}".rstrip()
    verb = {"": "", "are": "is", "have": "has"}.get(verb, f"{verb}s")
    return f"1 {noun} {verb}".rstrip()


def duration(seconds: float) -> str:
    """Return a time as minutes and seconds, with the hours if there are any."""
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
        has_bars = _is_terminal()
        if is_shown or (has_bars and getattr(record, "kind", None) == _TICK):
            return
        above_bars = _tqdm().external_write_mode(sys.stderr) if has_bars else nullcontext()
        with suppress(OSError, ValueError), above_bars:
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
    """Have all that this process and its children write to a descriptor go nowhere."""
    if (nowhere := os.open(os.devnull, os.O_RDWR)) == descriptor:
        os.set_inheritable(nowhere, True)
    else:
        os.dup2(nowhere, descriptor)
        os.close(nowhere)


_logger.addHandler(_Console())
_logger.setLevel(_logger.level or logging.INFO)


def take_over(send: Callable[[int, str], None] | None = None) -> None:
    """Turn libraries' warnings into debug messages, in a process that is Oarlock's own.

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
        """The seconds since the phase began."""
        return time.monotonic() - self._started

    @property
    def share(self) -> float:
        """How much of the work is done, from 0 to 1. It stays 0 if the total is not known."""
        return min(self.done / self.total, 1.0) if self.total else 0.0

    def reach(self, done: int) -> None:
        """Note how many units are done."""
        self.done = done

    def line(self) -> str:
        """Return the phase's name, progress and time left, as a line for a log."""
        return f"{printable(self.name)}: {self.status()}"

    def status(self) -> str:
        """Return the progress and time left in words."""
        parts = []
        if self.total:
            count = f"{self.done:,}/{self.total:,} {self.unit}".strip()
            parts.append(f"{self.share:.0%} ({count})")
        elif self.done:
            parts.append(f"{self.done:,} {self.unit}")
        parts.append(f"{duration(self.elapsed)} elapsed")
        if self.total and self.done > self._done_before:
            pace = self.elapsed / (self.done - self._done_before)
            parts.append(f"{duration(max(self.total - self.done, 0) * pace)} left")
        if self.detail:
            parts.append(self.detail)
        return printable(", ".join(parts))


@contextmanager
def phase(name: str, total: int | None = None, unit: str = "", done: int = 0) -> Iterator[Phase]:
    """Show a phase until the block ends. One that is over within a second leaves no line."""
    state, phases = Phase(name, total, unit, done), reporter().phases
    bar = _Bar(state) if reporter().is_shown and _is_terminal() else None
    next_line = 1.0

    def tick() -> None:
        nonlocal next_line
        if bar:
            bar.draw()
        if state.elapsed >= next_line:
            next_line = state.elapsed + LOG_SECONDS
            write(logging.INFO, state.line(), _TICK)

    phases.append(state)
    try:
        with every(TERMINAL_SECONDS, tick):
            yield state
    finally:
        phases.remove(state)
        if bar:
            bar.close()
    if state.elapsed >= 1:
        write(logging.INFO, f"{name}: done in {duration(state.elapsed)}", _DONE)


class _Bar:
    """A phase's line on a terminal, which appears when it is first drawn."""

    def __init__(self, state: Phase) -> None:
        self._state = state
        self._bar: Any = None

    def draw(self) -> None:
        """Show the phase as it is now."""
        state, size = self._state, get_terminal_size()
        columns = size.columns - 1
        name, status = printable(state.name), state.status()
        room = columns - len(state.line())
        if room < 0 and state.detail:
            # The detail is what moves while the count stands still, so it is the last to be cut.
            count = f"{state.done:,}/{state.total:,}" if state.total else duration(state.elapsed)
            status = printable(f"{count}, {state.detail}")
        has_bar = bool(state.total) and room > BAR_COLUMNS + 2
        layout = f"{{desc}}: |{{bar:{BAR_COLUMNS}}}| {{unit}}" if has_bar else "{desc}: {unit}"
        with suppress(OSError, ValueError):  # Work goes on when the terminal is gone.
            if self._bar is None:
                shape = {"bar_format": layout, "ncols": columns, "nrows": size.lines}
                self._bar = _tqdm()(desc=name, total=1, unit=status, leave=False, **shape)
            self._bar.n, self._bar.unit = state.share, status
            self._bar.bar_format, self._bar.ncols = layout, columns
            self._bar.refresh()

    def close(self) -> None:
        """Take the line off the terminal."""
        if self._bar is not None:
            with suppress(OSError, ValueError):
                self._bar.close()


@cache
def _tqdm() -> Any:
    from tqdm import tqdm

    class OwnBar(tqdm):
        monitor_interval = 0

    # tqdm's default is a lock between processes, which `os._exit` would leave behind.
    OwnBar.set_lock(threading.RLock())
    return OwnBar


def _is_terminal() -> bool:
    with suppress(ValueError, AttributeError):
        return sys.stderr.isatty()
    return False
