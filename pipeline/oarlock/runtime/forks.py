"""A process that imports spaCy once, and from which a local cluster's children are forked.

It has one thread and never touches a GPU, so its forks are safe. Python's own fork server cannot
be given another environment than its parent's, and cannot serve the workers beside that parent.
"""

import importlib
import os
import pickle
import secrets
import selectors
import signal
import socket
import struct
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import NoReturn

import psutil

from oarlock.patches.imports import WITHOUT_TORCH

ADDRESS = "OARLOCK_FORK_FROM"
"""This variable names a server's socket, in the environment of a child that is to be forked."""
ANSWER_SECONDS = 30.0
"""The server answers once it has done its imports. After this long, a child starts afresh."""
IMPORTED = (
    "oarlock.runtime.process",
    "oarlock.accel.cpu.accelerators",
    "oarlock.preprocess.stage",
    "oarlock.evaluate.tasks",
)
IMPORTED_FOR_TRAINING = (
    "oarlock.train.rank.process",
    "oarlock.train.rank.loop",
    "oarlock.train.rank.evaluator",
    "distributed.security",
)
IMPORTED_FOR_TRANSFORMERS = ("oarlock.accel.transformer.layers", "transformers.modeling_utils")
_VARIABLES = {False: "OARLOCK_FORK_SERVER", True: "OARLOCK_FORK_SERVER_WITH_TORCH"}
"""These lead a local Dask worker to the server without PyTorch, and to the one with it."""
_NUMBER = struct.Struct("i")
_CREDENTIALS = struct.Struct("iII")


@dataclass(frozen=True)
class _Running:
    name: str
    has_torch: bool
    process: "subprocess.Popen[bytes]"


_running: list[_Running] = []


def variables() -> dict[str, str]:
    """Return the variables that lead another process to this one's servers."""
    return {_VARIABLES[server.has_torch]: server.name for server in list(_running)}


def address(has_torch: bool) -> str | None:
    """Return the name of a server of this kind that this process can use, if there is one."""
    return {**os.environ, **variables()}.get(_VARIABLES[has_torch])


def expect_language(lang: str) -> None:
    """Have this process's servers build a language's tokenizer, which their children then share."""
    for server in list(_running):
        assert server.process.stdin
        with suppress(OSError, ValueError):
            server.process.stdin.write(f"{lang}\n".encode())


@contextmanager
def fork_server(environment: dict[str, str], further: Sequence[str] = ()) -> Iterator[None]:
    """Run a server with a child's environment, unless one of that kind is running.

    It imports the modules `IMPORTED` and `further`. There is no server except on Linux, because
    the libraries of other systems do not survive a fork.
    """
    has_torch = WITHOUT_TORCH not in environment
    if sys.platform != "linux" or _VARIABLES[has_torch] in variables():
        yield
        return
    name = f"oarlock-{secrets.token_hex(16)}"
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"\0{name}")  # Such a socket has no file, so a kill leaves none behind.
        listener.listen()
        program = "from oarlock.runtime.child import serve_forks; serve_forks()"
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", program, str(listener.fileno()), *further],
            bufsize=0,
            stdin=subprocess.PIPE,
            # If an import fails, a child that starts afresh meets the same error and reports it.
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
            # Arrow's allocator would start a thread.
            env={**environment, "JE_ARROW_MALLOC_CONF": "background_thread:false"},
            start_new_session=True,
        )
    with process:
        _running.append(server := _Running(name, has_torch, process))
        try:
            yield
        finally:
            _running.remove(server)
            process.kill()


class Forked:
    """A child that the server has forked, with the part of `subprocess.Popen` that is needed."""

    def __init__(self, module: str, environment: dict[str, str]) -> None:
        """Raise OSError if the server that the environment names makes no child."""
        with ExitStack() as ours, ExitStack() as theirs:
            self._server = ours.enter_context(socket.socket(socket.AF_UNIX))
            self._server.settimeout(ANSWER_SECONDS)
            self._server.connect(f"\0{environment[ADDRESS]}")
            _check_user(self._server)
            (their_in, our_in), (our_out, their_out), (our_err, their_err) = (
                os.pipe() for _ in range(3)
            )
            self.stdin = ours.enter_context(os.fdopen(our_in, "wb"))
            self.stdout = ours.enter_context(os.fdopen(our_out, "rb"))
            self.stderr = ours.enter_context(os.fdopen(our_err, "rb"))
            for descriptor in (their_in, their_out, their_err):
                theirs.callback(os.close, descriptor)
            socket.send_fds(self._server, [b"."], [their_in, their_out, their_err])
            self._server.sendall(pickle.dumps((module, environment, os.getcwd())))
            self.pid = _receive_number(self._server)
            try:
                self._process = psutil.Process(self.pid)
            except psutil.Error as error:
                raise ChildProcessError(str(error)) from None
            ours.pop_all()
        self._code: int | None = None
        self._waiting = threading.Lock()

    def poll(self) -> int | None:
        """Return the exit code, or None while the process runs."""
        with suppress(psutil.Error):
            if self._process.is_running() and self._process.status() != psutil.STATUS_ZOMBIE:
                return None
        return self.wait()

    def wait(self) -> int:
        """Return the exit code of a process that is ending. Only the server can know it."""
        with self._waiting:
            if self._code is None:
                with self._server:
                    self._server.settimeout(5)
                    try:
                        self._code = _receive_number(self._server)
                    except OSError:
                        self.kill()
                        self._code = -signal.SIGKILL
            return self._code

    def kill(self) -> None:
        """Kill the process, if it still runs."""
        with suppress(psutil.Error):
            self._process.kill()


def _check_user(connection: socket.socket) -> None:
    """Raise unless the other end is this user's. Any user can reach a socket that has no file."""
    data = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    _, user, _ = _CREDENTIALS.unpack(data)
    if user != os.geteuid():
        raise PermissionError("The other end belongs to another user.")


def _receive_number(connection: socket.socket) -> int:
    data = connection.recv(_NUMBER.size)
    if len(data) < _NUMBER.size:
        raise ConnectionError("The fork server has gone.")
    return _NUMBER.unpack(data)[0]


def import_for_children(further: list[str]) -> None:
    """In the server, import what its children would each import, and have Numba set itself up."""
    for module in (*IMPORTED, *further):
        importlib.import_module(module)
    sys.modules["numba"].core.registry.cpu_target.target_context.refresh()


class Server:
    """The server's side: it forks for each request, and reports how each child has ended."""

    def __init__(
        self, descriptor: int, be_child: Callable[[str], NoReturn], prepare: Callable[[str], None]
    ) -> None:
        """`prepare` is called with each language that the server is told to expect."""
        self._be_child = be_child
        self._prepare = prepare
        self._listener = socket.socket(fileno=descriptor)
        self._children: dict[int, socket.socket] = {}
        """For each child, the connection of the process that has asked for it."""
        self._selector = selectors.PollSelector()
        self._signalled, self._signalling = socket.socketpair()

    def run(self) -> None:
        """Serve until the process that has started this one is gone."""
        if psutil.Process().num_threads() > 1:
            return  # A plug-in or CUDA has started one, so the children have to start afresh.
        self._signalling.setblocking(False)
        signal.set_wakeup_fd(self._signalling.fileno())
        signal.signal(signal.SIGCHLD, lambda *_: None)
        for watched in (sys.stdin, self._listener, self._signalled):
            self._selector.register(watched, selectors.EVENT_READ)
        while True:
            (key, _), *_ = self._selector.select()
            if key.fileobj is sys.stdin:
                if not (told := os.read(key.fd, 4096)):
                    return
                for lang in told.decode().split():
                    self._prepare(lang)
            elif key.fileobj is self._listener:
                self._answer()
            elif key.fileobj is self._signalled:
                self._report_ends()
            else:
                # A child ends with whoever has asked for it, but not while a signal has it stopped.
                self._selector.unregister(key.fileobj)
                os.kill(key.data, signal.SIGCONT)

    def _answer(self) -> None:
        connection, _ = self._listener.accept()
        streams: list[int] = []
        try:
            _check_user(connection)
            connection.settimeout(5)
            _, streams, _, _ = socket.recv_fds(connection, 1, 3)
            with connection.makefile("rb") as request:
                module, environment, directory = pickle.load(request)
            if not (pid := os.fork()):
                connection.close()
                self._become(module, environment, directory, streams)
        except (OSError, EOFError, pickle.UnpicklingError):
            connection.close()
            return
        finally:
            for stream in streams:
                os.close(stream)
        self._children[pid] = connection
        self._selector.register(connection, selectors.EVENT_READ, pid)
        with suppress(OSError):
            connection.sendall(_NUMBER.pack(pid))

    def _report_ends(self) -> None:
        self._signalled.recv(4096)
        for pid, connection in list(self._children.items()):
            has_ended, status = os.waitpid(pid, os.WNOHANG)
            if not has_ended:
                continue
            del self._children[pid]
            with suppress(KeyError):
                self._selector.unregister(connection)
            with connection, suppress(OSError):
                connection.sendall(_NUMBER.pack(os.waitstatus_to_exitcode(status)))

    def _become(
        self, module: str, environment: dict[str, str], directory: str, streams: list[int]
    ) -> NoReturn:
        """In the new process, give up all that is the server's, and be the child."""
        try:
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            for own in (self._listener, self._signalled, self._signalling):
                own.close()
            for connection in self._children.values():
                connection.close()
            for standard, stream in enumerate(streams):
                os.dup2(stream, standard)
                os.close(stream)
            os.setsid()
            os.chdir(directory)
            os.environ.clear()
            os.environ.update(environment)
            sys.path[:] = dict.fromkeys([*environment["PYTHONPATH"].split(os.pathsep), *sys.path])
            importlib.invalidate_caches()
            sys.modules["numpy"].random.seed()
            self._be_child(module)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
