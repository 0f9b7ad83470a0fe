"""Zip files: archives of other files, and Excel's workbooks."""

import io
import lzma
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from oarlock.errors import InputError, describe, machine_fault
from oarlock.storage.location import Location

MAGIC = b"PK\x03\x04"
MAX_UNPACKED_BYTES = 1 << 30
_DAMAGE = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError, UnicodeError)


@contextmanager
def unpacking(name: object) -> Iterator[None]:
    """Turn an error from unpacking into an `InputError`, unless the machine is at fault."""
    try:
        yield
    except (*_DAMAGE, RuntimeError, ValueError, OverflowError, KeyError) as error:
        raise machine_fault(error) or InputError(
            f"{name} cannot be unpacked ({describe(error)[:200]}). Copy it again or, if it has a "
            "password, unpack it yourself."
        ) from None


@lru_cache(maxsize=1)
def opened(file: Location, version: str) -> zipfile.ZipFile:
    """Return the open archive. `version` only keeps the cache from serving an outdated one.

    The last archive stays open, because its table of contents would otherwise be read again for
    each member.
    """
    with unpacking(file):
        archive = zipfile.ZipFile(file.path if file.is_local else io.BytesIO(file.read()))
    check_size(file, archive, MAX_UNPACKED_BYTES, "Unpack it yourself, and give the folder")
    return archive


def check_size(name: object, archive: zipfile.ZipFile, limit: int, remedy: str) -> None:
    """Refuse an archive that unpacks to more than `limit` bytes.

    The declared sizes can be trusted, because Python reads no more of a member than the archive
    declares.
    """
    if (size := sum(member.file_size for member in archive.infolist())) > limit:
        raise InputError(
            f"{name} unpacks to {size >> 20:,} MB, and the limit is {limit >> 20:,} MB. {remedy}."
        )


class Member(io.RawIOBase):
    """One file of an archive. Damage is reported as such, wherever the file is being read."""

    def __init__(self, archive: zipfile.ZipFile, member: str, name: object) -> None:
        self._name = name
        with unpacking(name):
            self._stream = archive.open(member)

    def readable(self) -> bool:
        """Say that the file can be read."""
        return True

    def seekable(self) -> bool:
        """Say that the file allows seeking."""
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        """Move to an offset in the unpacked file, and return the new position."""
        with unpacking(self._name):
            return self._stream.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        """Unpack bytes into the buffer, and return their number."""
        with unpacking(self._name):
            return self._stream.readinto(buffer)  # type: ignore[attr-defined]
