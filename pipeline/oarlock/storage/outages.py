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
# Errors are matched by name, because botocore and aiohttp are there only if the user has s3fs.
_OUTAGES = {
    *("ConnectionError", "TimeoutError", "HTTPClientError", "IncompleteReadError"),
    *("ClientConnectionError", "ClientPayloadError", "ResponseParserError"),
}
_REFUSALS = {"PermissionError", "NoCredentialsError", "PartialCredentialsError"}
_SERVER_FAULTS = {errno.EBUSY, errno.EIO, getattr(errno, "EREMOTEIO", errno.EIO)}


CLEARING_UP_SECONDS = 30.0
_given_up: list[float] = []


class StorageOutage(ClusterError):
    """An object store has not answered for too long. Starting new ranks would not help."""


def has_given_up() -> bool:
    """Say whether the work has just ended in an outage, so that clearing up must not wait again."""
    latest = _given_up[-1:]  # A slice is safe even if another thread clears the list.
    return bool(latest) and time.monotonic() - latest[0] < CLEARING_UP_SECONDS


def forget_outage() -> None:
    """Forget the last outage, so that a new attempt waits for the storage again."""
    _given_up.clear()


def retry_during_outage(address: object, act: Callable[[], T]) -> T:
    """Return the result of `act`, and retry it for up to `PATIENCE_SECONDS` during an outage.

    Refused access and a replaced file are input errors, and are not retried. `address` names the
    file in messages.
    """
    first_failure = None
    while not has_given_up():
        try:
            return act()
        except Exception as error:
            kind = type(error).__name__
            kinds = {base.__name__ for base in type(error).__mro__}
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
    raise StorageOutage(
        f"The storage of {address} has not answered for {PATIENCE_SECONDS:.0f} s. "
        "Check the server and its address, such as AWS_ENDPOINT_URL."
    )


class PatientReader(io.RawIOBase):
    """A file on an object store, whose reads go on from where an outage broke them off."""

    def __init__(self, address: object, opener: Callable[[], IO[bytes]]) -> None:
        self._address = address
        self._stream = retry_during_outage(address, opener)

    def readable(self) -> bool:
        """Say that the file can be read."""
        return True

    def seekable(self) -> bool:
        """Say that the file allows seeking."""
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        """Move to an offset, and return the new position."""
        return self._stream.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        """Read into the buffer, waiting out any outage, and return the number of bytes read."""
        position = self._stream.tell()

        def read() -> bytes:
            self._stream.seek(position)
            return self._stream.read(len(buffer))

        data = retry_during_outage(self._address, read)
        buffer[: len(data)] = data
        return len(data)

    def close(self) -> None:
        """Close the remote file, if it was ever opened."""
        with suppress(AttributeError):
            self._stream.close()
        super().close()
