"""Running commands as a user would, and watching what they leave behind."""

import os
import socket
import subprocess
import sys
import time
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

OARLOCK = [sys.executable, "-m", "oarlock_flows"]
EXAMPLE = Path(__file__).parents[2] / "examples" / "harbour"


def run(*command, code=0, env=None, cwd=None, timeout=600):
    done = subprocess.run(
        list(map(str, command)),
        capture_output=True,
        text=True,
        timeout=timeout,
        cwd=cwd,
        env={**os.environ, **(env or {})},
    )
    assert done.returncode == code, done.stdout + done.stderr
    return done


def oarlock(*arguments, **options):
    done = run(*OARLOCK, *arguments, **options)
    assert "Traceback" not in done.stderr, done.stderr
    return done


def spacy(*arguments):
    return run(sys.executable, "-m", "spacy", *arguments)


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the awaited condition never held"
        time.sleep(0.05)
    return value


_ports = set()


def free_port():
    """The system may offer one again that has been chosen and is not in use yet."""
    while True:
        with socket.create_server(("127.0.0.1", 0)) as server:
            if (port := server.getsockname()[1]) not in _ports:
                _ports.add(port)
                return port


class Background:
    """A command and all its descendants, which are known by a mark in their environment."""

    def __init__(self, command, log, env, cwd):
        self._mark = uuid.uuid4().hex
        self._log = log
        with open(log, "w") as stream:
            self.process = subprocess.Popen(
                list(map(str, command)),
                stdout=stream,
                stderr=subprocess.STDOUT,
                env={**os.environ, **(env or {}), "STARTED_BY_TEST": self._mark},
                cwd=cwd,
                start_new_session=True,
            )

    @property
    def output(self):
        return self._log.read_text()

    def wait_for(self, text, seconds=120):
        wait_until(lambda: text in self.output or self.process.poll() is not None, seconds)
        assert text in self.output, self.output

    def family(self, ending=""):
        """The command's processes whose command line ends so, or that have this name."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                ours = process.environ().get("STARTED_BY_TEST") == self._mark
                if ours and (
                    process.name() == ending or " ".join(process.cmdline()).endswith(ending)
                ):
                    found.append(process)
        return found

    def worker_of(self, child):
        """The Dask worker that writes to a child's pipe. A forked child has another parent."""

        def pipes(process):
            found = set()
            for link in Path(f"/proc/{process.pid}/fd").glob("*"):
                with suppress(OSError):
                    if int(link.name) > 2 and (target := os.readlink(link)).startswith("pipe:"):
                        found.add(target)
            return found

        if sys.platform != "linux":
            return child.parent()
        workers = self.family("--multiprocessing-fork")
        (worker,) = [worker for worker in workers if pipes(worker) & pipes(child)]
        return worker

    def signal_all(self, number):
        for process in self.family():
            with suppress(psutil.Error):
                process.send_signal(number)


@contextmanager
def background(*command, log, env=None, cwd=None):
    started = Background(command, log, env, cwd)
    try:
        yield started
    finally:
        started.signal_all(9)
        started.process.wait()
