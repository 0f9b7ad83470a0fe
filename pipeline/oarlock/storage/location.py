"""A file or folder on any fsspec file system."""

import builtins
import os
import posixpath
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import fsspec
import orjson

from oarlock.errors import InputError


def is_url(text: str) -> bool:
    return "://" in text and not text.startswith("file://")


def unique_name() -> str:
    return uuid.uuid4().hex[:16]


@dataclass(frozen=True)
class Location:
    """Local paths are absolute, so that a location means the same in every process."""

    url: str

    @classmethod
    def of(cls, where: str | os.PathLike[str]) -> "Location":
        text = os.fspath(where)
        if is_url(text):
            return cls(text.rstrip("/"))
        return cls(
            Path(os.path.abspath(Path(text.removeprefix("file://")).expanduser())).as_posix()
        )

    def __truediv__(self, name: str) -> "Location":
        return Location(f"{self.url}/{name}")

    def __str__(self) -> str:
        """The address for messages and manifests: a URL's credentials are left out."""
        if self.is_local:
            return self.url
        scheme, rest = self.url.split("://", 1)
        host, slash, path = rest.split("?")[0].partition("/")
        return f"{scheme}://{host.rpartition('@')[2]}{slash}{path}"

    @property
    def is_local(self) -> bool:
        return not is_url(self.url)

    @property
    def name(self) -> str:
        return posixpath.basename(str(self).partition("::")[0])

    @property
    def parent(self) -> "Location":
        return Location(posixpath.dirname(self.url))

    @property
    def path(self) -> Path:
        if not self.is_local:
            raise InputError(f"{self} is a URL. Give a local or mounted path here.")
        return Path(self.url)

    def resolve(self) -> tuple[Any, str]:
        """The file system and the path on it."""
        if self.is_local:
            return fsspec.filesystem("file"), self.url
        try:
            return fsspec.url_to_fs(self.url, use_listings_cache=False)
        except (ImportError, ValueError) as error:
            raise InputError(f"{self} cannot be opened: {error}") from None

    def exists(self) -> bool:
        system, path = self.resolve()
        return system.exists(path)

    def names(self) -> list[str]:
        """The sorted entries of a folder; none if it does not exist."""
        system, path = self.resolve()
        try:
            entries = system.ls(path, detail=False)
        except (FileNotFoundError, NotADirectoryError):
            return []
        return sorted(posixpath.basename(entry.rstrip("/")) for entry in entries if entry != path)

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        # The file system is held on to, because an archive's closes its files when it is freed.
        system, path = (builtins, self.url) if self.is_local else self.resolve()
        with system.open(path, "rb") as stream:
            yield stream

    def read(self) -> bytes:
        with self.open() as stream:
            return stream.read()

    def read_json(self) -> Any:
        return orjson.loads(self.read())

    @contextmanager
    def writing(self, durable: bool = True) -> Iterator[IO[bytes]]:
        """Write a file that becomes visible whole when the block ends without an error."""
        if not self.is_local:
            system, path = self.resolve()
            # An upload begins only when all is written: not every store can take one back.
            with tempfile.TemporaryFile() as spool:
                yield spool
                spool.seek(0)
                system.makedirs(posixpath.dirname(path), exist_ok=True)
                with system.open(path, "wb") as stream:
                    shutil.copyfileobj(spool, stream)
            return
        self.path.parent.mkdir(parents=True, exist_ok=True)
        draft = self.path.with_name(f".{unique_name()}.draft")
        try:
            with open(draft, "wb") as local:
                yield local
                local.flush()
                if durable:
                    os.fsync(local.fileno())
            os.replace(draft, self.path)
        finally:
            draft.unlink(missing_ok=True)

    def write(self, data: bytes) -> None:
        with self.writing() as stream:
            stream.write(data)

    def write_json(self, value: Any) -> None:
        self.write(orjson.dumps(value, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE))

    def create(self, data: bytes) -> bool:
        """Write a file unless it exists, and say whether this call made it."""
        system, path = self.resolve()
        system.makedirs(posixpath.dirname(path), exist_ok=True)
        try:
            with system.open(path, "xb") as stream:
                stream.write(data)
        except FileExistsError:
            return False
        return True

    def move(self, target: "Location") -> None:
        if self.is_local:
            os.replace(self.url, target.url)
        else:
            system, path = self.resolve()
            system.mv(path, target.resolve()[1])

    def link(self, target: "Location") -> None:
        """Give a file that will never change a second name, without a copy where that can be."""
        if self.is_local:
            with suppress(OSError):
                os.link(self.url, target.url)
                return
        with self.open() as source, target.writing() as stream:
            shutil.copyfileobj(source, stream)

    def remove(self) -> None:
        """Delete a file, or a folder with all that it holds."""
        with suppress(FileNotFoundError):
            if not self.is_local:
                system, path = self.resolve()
                system.rm(path, recursive=True)
            elif self.path.is_dir():
                # Not through fsspec, which would read `[1]` in a path as a pattern.
                shutil.rmtree(self.path)
            else:
                self.path.unlink()
