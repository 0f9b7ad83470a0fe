"""Waiting, visibly and not for ever, for an object store that does not answer."""

import errno
import io
import time
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any, TypeVar

from oarlock import log
from oarlock.errors import ClusterError, InputError

T = TypeVar("T")

PATIENCE_SECONDS = 120.0
# By name, because botocore and aiohttp are there only if the user has installed s3fs.
_OUTAGES = {
    *("ConnectionError", "TimeoutError", "HTTPClientError", "IncompleteReadError"),
    *("ClientConnectionError", "ClientPayloadError", "ResponseParserError"),
}
_REFUSALS = {"PermissionError", "NoCredentialsError", "PartialCredentialsError"}
_SERVER_FAULTS = {errno.EBUSY, errno.EIO, getattr(errno, "EREMOTEIO", errno.EIO)}


CLEARING_UP_SECONDS = 30.0
_given_up: list[float] = []


class StorageOut(ClusterError):
    """New ranks would not help."""


def has_given_up() -> bool:
    """The work has just ended in an outage. Each step of clearing up must not wait once more."""
    return any(time.monotonic() - moment < CLEARING_UP_SECONDS for moment in _given_up[-1:])


def hope_again() -> None:
    _given_up.clear()


def patiently(address: object, act: Callable[[], T]) -> T:
    first_failure = None
    while not has_given_up():
        try:
            return act()
        except Exception as error:
            kinds, kind = {kind.__name__ for kind in type(error).__mro__}, type(error).__name__
            # The store's own message is left out, because it may quote a key or a signature.
            if kinds & _REFUSALS:
                raise InputError(
                    f"Access to {address} was refused ({kind}). Give the client and every worker "
                    "the credentials, such as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
                ) from None
            if "FileExpired" in kinds:
                raise InputError(
                    f"{address} was replaced while it was being read. Run the command again."
                ) from None
            if not kinds & _OUTAGES and getattr(error, "errno", None) not in _SERVER_FAULTS:
                raise
        if first_failure is None:
            first_failure = time.monotonic()
            log.warning(
                f"the storage of {address} does not answer ({kind}). "
                f"Trying again for {PATIENCE_SECONDS:.0f} s."
            )
        elif time.monotonic() - first_failure > PATIENCE_SECONDS:
            break
        time.sleep(1)
    if first_failure is not None:
        _given_up.append(time.monotonic())
    raise StorageOut(
        f"The storage of {address} has not answered for {PATIENCE_SECONDS:.0f} s. "
        "Check the server and its address, such as AWS_ENDPOINT_URL."
    )


class PatientReader(io.RawIOBase):
    """A file on an object store, whose reads go on from where an outage broke them off."""

    def __init__(self, address: object, opener: Callable[[], IO[bytes]]) -> None:
        self._address = address
        self._stream = patiently(address, opener)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._stream.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        position = self._stream.tell()

        def read() -> bytes:
            self._stream.seek(position)
            return self._stream.read(len(buffer))

        data = patiently(self._address, read)
        buffer[: len(data)] = data
        return len(data)

    def close(self) -> None:
        with suppress(AttributeError):
            self._stream.close()
        super().close()
