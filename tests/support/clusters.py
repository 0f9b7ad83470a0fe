"""A scheduler and its workers as separate commands, as on a real cluster."""

import sys
from contextlib import contextmanager

from support.commands import OARLOCK, background, free_port


@contextmanager
def scheduler(log, host="127.0.0.1", port=None, prefix=(), protocol="tcp", env=None):
    port = port or free_port()
    command = [*prefix, sys.executable, "-m", "dask", "scheduler", "--host", host, "--port", port]
    with background(
        *command,
        "--no-dashboard",
        "--dashboard-address",
        "127.0.0.1:0",
        "--protocol",
        protocol,
        log=log,
        env=env,
    ) as started:
        started.wait_for("Scheduler at")
        started.address = f"{protocol}://{host}:{port}"
        yield started


@contextmanager
def workers(address, log, *options, env=None, prefix=(), cwd=None):
    with background(
        *prefix, *OARLOCK, "worker", address, *options, log=log, env=env, cwd=cwd
    ) as started:
        started.wait_for("have joined")
        yield started
