"""The commit protocol: one writer at a time, and one small pointer that names its files.

A writer claims `lease-G.json` by exclusive creation, and writes pointers `commit-G-N.json`.
Readers take the highest. A new writer at once repeats the last pointer under its own generation,
so a commit that a stale writer slips in afterwards is outranked. Nothing here needs a rename.
"""

import os
import re
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import orjson
import psutil

from oarlock import log
from oarlock.errors import ClusterError, InputError, OarlockError, machine_fault
from oarlock.storage.location import Location
from oarlock.threads import every

STATE = "_oarlock"
RENEW_SECONDS = 2.0
EXPIRY_SECONDS = 30.0

_COMMIT = re.compile(r"commit-\d+-\d+\.json")
_LEASE = re.compile(r"lease-(\d+)\.json")


class LeaseLost(OarlockError):
    """A newer writer has taken the folder over."""


class LeaseHeld(InputError):
    """Another process is writing the folder."""


@dataclass(frozen=True)
class Format:
    """The kind of data that a folder holds, and the version of its stored form."""

    kind: str
    version: int


CORPUS = Format("corpus", 1)
RUN = Format("run", 1)
TABLE = Format("table", 1)


def latest(root: Location, expected: Format) -> dict[str, Any] | None:
    """Return the body of the newest pointer, or None if nothing was committed."""
    pointer = _pointer(root)
    if pointer is None:
        return None
    if pointer["kind"] != expected.kind:
        raise InputError(
            f"{root} holds an Oarlock {pointer['kind']}, not a {expected.kind}. Use another folder."
        )
    if pointer["version"] > expected.version:
        raise InputError(
            f"{root} is in {expected.kind} format {pointer['version']}, and this Oarlock reads "
            f"up to {expected.version}. Upgrade Oarlock."
        )
    return pointer["body"]


def kind_of(root: Location) -> str | None:
    """Return the kind of data that a folder holds, or None if nothing was committed."""
    pointer = _pointer(root)
    return pointer["kind"] if pointer else None


def _pointer(root: Location) -> dict[str, Any] | None:
    while names := [name for name in (root / STATE).names() if _COMMIT.fullmatch(name)]:
        newest = root / STATE / names[-1]
        try:
            return newest.read_json()
        except FileNotFoundError:
            continue  # The writer has just replaced it.
        except ValueError:
            raise InputError(f"{newest} is damaged. Restore it, or use another folder.") from None
    return None


class Writer:
    """The holder of a folder's lease."""

    def __init__(self, root: Location, stored: Format, generation: int) -> None:
        self.root = root
        self.generation = generation
        self.state: dict[str, Any] | None = None
        self._format = stored
        self._sequence = 0

    def check(self) -> None:
        """Raise an error unless this writer's lease is still the folder's newest."""
        if (newest := _newest_lease(self.root)) > self.generation:
            raise LeaseLost(f"Another run has taken over {self.root}, so this one stops.")
        if newest < self.generation:  # An object store that is shutting down may list nothing.
            raise ClusterError(f"The files in {self.root} are gone. Check its storage.")

    def commit(self, body: dict[str, Any]) -> None:
        """Write a new pointer with this body, and delete the older pointers and leases."""
        self.check()
        self._sequence += 1
        name = f"commit-{self.generation:08}-{self._sequence:08}.json"
        pointer = {"kind": self._format.kind, "version": self._format.version, "body": body}
        (self.root / STATE / name).write_json(pointer)
        self.check()
        self.state = body
        for other in (self.root / STATE).names():
            lease = _LEASE.fullmatch(other)
            is_older_lease = lease and int(lease[1]) < self.generation
            is_older_commit = _COMMIT.fullmatch(other) and other < name
            if is_older_commit or is_older_lease:
                (self.root / STATE / other).remove()


@contextmanager
def writing(root: Location, stored: Format) -> Iterator[Writer]:
    """Hold a folder's lease. A lease whose holder has died is taken over."""
    latest(root, stored)  # This refuses a folder of another kind before it is claimed.
    try:
        generation = _claim(root)
    except OSError as error:
        raise machine_fault(error) or InputError(
            f"{root} cannot be written: {error.strerror or error}. Choose another output."
        ) from None
    writer = Writer(root, stored, generation)

    def write_lease(text: bytes) -> None:
        with suppress(OSError, OarlockError):
            writer.check()
            _lease(root, generation).write(text)

    try:
        with every(RENEW_SECONDS, lambda: write_lease(_holder())):
            if (state := latest(root, stored)) is not None:
                writer.commit(state)
            yield writer
    finally:
        write_lease(orjson.dumps({"released": True}))


def _lease(root: Location, generation: int) -> Location:
    return root / STATE / f"lease-{generation:08}.json"


def _newest_lease(root: Location) -> int:
    """Return the generation of the folder's newest lease, or 0 if it has none."""
    matches = (_LEASE.fullmatch(name) for name in (root / STATE).names())
    return max((int(match[1]) for match in matches if match), default=0)


def _machine() -> str:
    """Name the space in which a process id is unique, as containers can share a host name."""
    with suppress(OSError):
        return f"{socket.gethostname()} {os.readlink('/proc/self/ns/pid')}"
    return socket.gethostname()


def _holder() -> bytes:
    """Return the content of a lease that this process holds."""
    started = psutil.Process().create_time()
    return orjson.dumps(
        {"machine": _machine(), "pid": os.getpid(), "started": started, "renewed": time.time()}
    )


def _claim(root: Location) -> int:
    """Wait until the folder is free, take the next lease, and return its generation."""
    while True:
        generation = _newest_lease(root)
        if generation:
            _wait_until_free(root, _lease(root, generation))
        mine = generation + 1
        if _lease(root, mine).create(_holder()) and _newest_lease(root) == mine:
            return mine


def _wait_until_free(root: Location, lease: Location) -> None:
    """Return once the holder is gone. Watching for renewals needs no agreement between clocks."""
    first = _read_lease(lease)
    with log.phase(f"Waiting up to {EXPIRY_SECONDS:.0f} s for the lease on {root}") as wait:
        while wait.elapsed < EXPIRY_SECONDS:
            holder = _read_lease(lease)
            if holder.get("released") or _has_died(holder):
                return
            if holder != first and holder:
                raise LeaseHeld(
                    f"{root} is being written by process {holder['pid']} on "
                    f"{holder['machine'].split()[0]}. Wait for it, or choose another output."
                )
            time.sleep(0.1)


def _read_lease(lease: Location) -> dict[str, Any]:
    try:
        return lease.read_json()
    except (FileNotFoundError, ValueError):
        return {}


def _has_died(holder: dict[str, Any]) -> bool:
    if holder.get("machine") != _machine():
        return False
    try:
        process = psutil.Process(holder["pid"])
        reused = abs(process.create_time() - holder["started"]) > 2
        return reused or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
