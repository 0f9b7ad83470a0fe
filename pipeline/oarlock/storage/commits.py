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
    kind: str
    version: int


CORPUS = Format("corpus", 1)
RUN = Format("run", 1)
TABLE = Format("table", 1)


def latest(root: Location, expected: Format) -> dict[str, Any] | None:
    """The body of the newest pointer, or None if nothing was committed."""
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
        if (newest := _newest_lease(self.root)) > self.generation:
            raise LeaseLost(f"Another run has taken over {self.root}, so this one stops.")
        if newest < self.generation:  # An object store that is shutting down may list nothing.
            raise ClusterError(f"The files in {self.root} are gone. Check its storage.")

    def commit(self, body: dict[str, Any]) -> None:
        self.check()
        self._sequence += 1
        name = f"commit-{self.generation:08}-{self._sequence:08}.json"
        pointer = {"kind": self._format.kind, "version": self._format.version, "body": body}
        (self.root / STATE / name).write_json(pointer)
        self.check()
        self.state = body
        for other in (self.root / STATE).names():
            if (_COMMIT.fullmatch(other) and other < name) or (
                (lease := _LEASE.fullmatch(other)) and int(lease[1]) < self.generation
            ):
                (self.root / STATE / other).remove()


@contextmanager
def writing(root: Location, stored: Format) -> Iterator[Writer]:
    """Hold a folder's lease. One whose holder has died is taken over."""
    latest(root, stored)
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
    found = (_LEASE.fullmatch(name) for name in (root / STATE).names())
    return max((int(match[1]) for match in found if match), default=0)


def _machine() -> str:
    """Names the space in which a process id means something: containers can share a host name."""
    with suppress(OSError):
        return f"{socket.gethostname()} {os.readlink('/proc/self/ns/pid')}"
    return socket.gethostname()


def _holder() -> bytes:
    started = psutil.Process().create_time()
    return orjson.dumps(
        {"machine": _machine(), "pid": os.getpid(), "started": started, "renewed": time.time()}
    )


def _claim(root: Location) -> int:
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
