"""A child process that can be killed, and that never outlives its parent.

Parent and child are one installation run by one user, and talk in pickles over the child's
standard input and output. Whatever the child prints or logs arrives as `Printed` lines.
"""

import ctypes
import gc
import importlib
import logging
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from typing import IO, Any, NoReturn, Self
from weakref import WeakSet

from oarlock import log
from oarlock.errors import OarlockError
from oarlock.patches.imports import WITHOUT_TORCH, hide_torch
from oarlock.runtime import forks

ONE_THREAD = {
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "BLIS_NUM_THREADS": "1",
    "VECLIB_MAXIMUM_THREADS": "1",
    "RAYON_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}
_PR_SET_PDEATHSIG, _PR_SET_NAME = 1, 15


@dataclass(frozen=True)
class Printed:
    """A line that a child has printed or logged."""

    line: str
    level: int = logging.INFO


@dataclass(frozen=True)
class Exited:
    """The end of a child, with its exit code and the last lines that it printed."""

    code: int
    last_lines: str

    @property
    def how(self) -> str:
        """How it ended, in words that can follow its name, such as "exited with 1"."""
        return f"was killed by signal {-self.code}" if self.code < 0 else f"exited with {self.code}"

    def __str__(self) -> str:
        return f"{self.how} after printing:\n{self.last_lines}" if self.last_lines else self.how


def _send(stream: IO[bytes], message: Any) -> None:
    data = pickle.dumps(message)
    stream.write(len(data).to_bytes(8, "big") + data)
    stream.flush()


def _receive(stream: IO[bytes]) -> bytes | None:
    header = stream.read(8)
    size = int.from_bytes(header, "big")
    data = stream.read(size)
    return data if len(header) == 8 and len(data) == size else None


_children: "WeakSet[Child]" = WeakSet()


def close_children() -> None:
    """End every child now. They would end with this process, but a moment after it."""
    for child in list(_children):
        child.close()


def _start(module: str, environment: dict[str, str]) -> "subprocess.Popen[bytes] | forks.Forked":
    """Have a fork server make the child if the environment names one, or else start Python."""
    if forks.ADDRESS in environment:
        with suppress(OSError):
            return forks.Forked(module, environment)
    return subprocess.Popen(
        [sys.executable, "-P", "-c", f"from {__name__} import serve; serve({module!r})"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env=environment,
        # Ctrl-C is the parent's to handle.
        start_new_session=True,
    )


class Child:
    """A process that runs `main(parent)` of a module. Its last message is always `Exited`."""

    def __init__(self, module: str, environment: dict[str, str] | None = None) -> None:
        self.messages: queue.Queue[Any] = queue.Queue()
        self._process = _start(module, {**child_environment(), **(environment or {})})
        self._lines: deque[str] = deque(maxlen=12)
        self._printer = threading.Thread(target=self._read_lines, daemon=True)
        self._printer.start()
        self._reader = threading.Thread(target=self._read_messages, daemon=True)
        self._reader.start()
        _children.add(self)

    @property
    def is_alive(self) -> bool:
        """Whether the process is still running."""
        return self._process.poll() is None

    @property
    def pid(self) -> int:
        """The id of the process."""
        return self._process.pid

    def send(self, message: Any) -> None:
        """Send a message, which the child gets from `Parent.receive`."""
        assert self._process.stdin
        with suppress(OSError, ValueError):  # A death is reported by `Exited`.
            _send(self._process.stdin, message)

    def answer(self, seconds: float) -> Any:
        """Return the next message that is not a printed line, or None if none comes in time."""
        with suppress(queue.Empty):
            while isinstance(message := self.messages.get(timeout=seconds), Printed):
                pass
            return message
        return None

    def close(self) -> None:
        """Kill the process, and wait for its end."""
        assert self._process.stdin
        self._process.kill()
        with suppress(OSError):
            self._process.stdin.close()
        self._process.wait()
        self._reader.join(2)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _read_lines(self) -> None:
        assert self._process.stderr
        with self._process.stderr as stream:
            for raw in stream:
                line = raw.decode(errors="replace").rstrip()
                self._lines.append(line)
                self.messages.put(Printed(line))

    def _read_messages(self) -> None:
        assert self._process.stdout
        with self._process.stdout as stream:
            while (data := _receive(stream)) is not None:
                try:
                    self.messages.put(pickle.loads(data))
                except Exception as error:
                    # Whoever waits for this message must hear something.
                    self._lines.append(f"It sent a message that cannot be read: {error!r}")
                    self._process.kill()
        code = self._process.wait()
        self._printer.join(1)
        self.messages.put(Exited(code, "\n".join(self._lines)))


class Parent:
    """The child's end of the pipes."""

    def __init__(self) -> None:
        self._inbox: queue.Queue[bytes] = queue.Queue()
        self._lock = threading.Lock()
        self.grace_seconds = 0.0
        """How long this process may outlive its parent."""
        self._in = os.fdopen(os.dup(0), "rb")
        self._out = os.fdopen(os.dup(1), "wb")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        sys.stdout = sys.stderr
        threading.Thread(target=self._watch, daemon=True).start()

    def send(self, message: Any) -> None:
        """Send a message, which arrives in `Child.messages`."""
        with self._lock, suppress(BrokenPipeError):
            _send(self._out, message)

    def receive(self, timeout: float | None = None) -> Any:
        """Return the next message, or None if none comes in time."""
        try:
            return pickle.loads(self._inbox.get(timeout=timeout))
        except queue.Empty:
            return None

    def _watch(self) -> None:
        while (data := _receive(self._in)) is not None:
            self._inbox.put(data)
        time.sleep(self.grace_seconds)
        os._exit(1)


def wake_when_orphaned() -> None:
    """Have Linux wake this process when its parent dies, in case a signal has stopped it."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGCONT, 0, 0, 0)


def name_process(name: str) -> None:
    """Give this process the name that `top` shows, because a fork keeps its command line."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_NAME, name.encode(), 0, 0, 0)


def serve(name: str) -> NoReturn:
    """Be a child, and run the `main` of the module of this name."""
    _set_up()
    for variable in (WITHOUT_TORCH, forks.ADDRESS):  # They do not hold for its own children.
        os.environ.pop(variable, None)
    parent = Parent()
    log.take_over(lambda level, message: parent.send(Printed(message, level)))
    with without_collections():
        module = importlib.import_module(name)
    module.main(parent)
    sys.stderr.flush()
    os._exit(0)


def serve_forks() -> NoReturn:
    """Be a fork server, with the socket and the further modules that the command line names."""
    _set_up()
    name_process("oarlock-forks")
    log.take_over()
    with without_collections():
        forks.import_for_children(sys.argv[2:])
    forks.Server(int(sys.argv[1]), serve, _prepare_language).run()
    os._exit(0)


def _prepare_language(lang: str) -> None:
    from oarlock.patches.special_cases import build_ahead

    # It may be unknown, or custom code may register it.
    with without_collections(), suppress(ImportError):
        build_ahead(lang)


def _set_up() -> None:
    wake_when_orphaned()
    if hasattr(signal, "pthread_sigmask"):
        signal.pthread_sigmask(signal.SIG_SETMASK, set())  # Local workers pass on a mask.
    if WITHOUT_TORCH in os.environ:
        hide_torch()


def usable_cores() -> int:
    """Return how many cores CPU affinity and cgroup limits allow."""
    from dask.system import cpu_count

    return cpu_count()


def for_the_client(error: Exception, message: str) -> OarlockError:
    """Return a child's error with its traceback as a note.

    An error that is not one of Oarlock's is replaced by one with `message`.
    """
    sent = error if isinstance(error, OarlockError) else OarlockError(message)
    sent.add_note(f"In a worker's process:\n{log.traceback_of(error)}")
    return sent


def environment_for(isolation: str, device: dict[str, str]) -> dict[str, str]:
    """Return the variables that a task's child needs.

    On a GPU, PyTorch is never hidden, because CuPy may find CUDA's libraries through it.
    """
    if device:
        return device
    has_torch = isolation != WITHOUT_TORCH and bool(find_spec("torch"))
    environment = variables_of_kind(has_torch)
    if server := forks.address(has_torch):
        environment[forks.ADDRESS] = server
    return environment


def variables_of_kind(has_torch: bool) -> dict[str, str]:
    """Return the variables in which a child on a CPU differs, with PyTorch or without it."""
    if not has_torch:
        return {WITHOUT_TORCH: "1"}
    # glibc would keep the scraps of PyTorch's aligned blocks apart, and the heap would grow.
    tunables = "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0"
    return {"GLIBC_TUNABLES": os.environ.get("GLIBC_TUNABLES", tunables)}


def child_environment() -> dict[str, str]:
    """Return the environment of a child, which computes repeatably on one core.

    It can import whatever this process can.
    """
    environment = {**os.environ, **ONE_THREAD, "PYTHONHASHSEED": "0", "PYTHONIOENCODING": "utf-8"}
    # Dask's nanny sets this, and it makes every large array a fresh mapping from the kernel.
    environment.pop("MALLOC_TRIM_THRESHOLD_", None)
    environment.setdefault("MALLOC_MMAP_THRESHOLD_", str(32 << 20))
    environment.setdefault("MALLOC_TOP_PAD_", str(32 << 20))
    # Arrow's own allocator would hold on to 30 MB that Python cannot use.
    environment.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    # oneDNN keeps the code for each shape of product that it has met, at half a megabyte each.
    environment.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "64")
    environment.setdefault("LRU_CACHE_CAPACITY", "64")
    # Hugging Face's libraries would draw progress bars into the log, and report their use.
    environment.update(HF_HUB_DISABLE_PROGRESS_BARS="1", HF_HUB_DISABLE_TELEMETRY="1")
    environment["PYTHONPATH"] = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    return environment


@contextmanager
def without_collections() -> Iterator[None]:
    """Keep Python from searching for garbage among the lasting objects that a block loads.

    It is for Oarlock's own processes, and `gc.unfreeze` lets those objects go again.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
