"""A file or folder on any fsspec file system, and copying whole folders such as models."""

import glob
import io
import os
import posixpath
import re
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any, TypeVar

import fsspec
import orjson

from oarlock.errors import InputError, OarlockError
from oarlock.storage.outages import PatientReader, retry_during_outage

T = TypeVar("T")

_OBJECT_STORES = ("s3://", "s3a://", "gs://", "gcs://", "az://", "abfs://")
_VERSION_FIELDS = ("ETag", "etag", "generation", "mtime", "LastModified", "updated", "created")
SLOWEST_UPLOAD = 100_000
"""Bytes a second. A server that takes an upload more slowly counts as not answering."""
DRAFT = re.compile(r"\.[0-9a-f]{16}\.draft")
"""The name under which a local file is written, before it is renamed."""
KEYSTONES = ("config.cfg", "meta.json")
"""spaCy loads no model without these. They are copied last and deleted first."""


def is_url(text: str) -> bool:
    """Say whether the text is a URL. A `file://` address counts as a local path."""
    return "://" in text and not text.startswith("file://")


def unique_name() -> str:
    """Return a random name of 16 hexadecimal digits."""
    return uuid.uuid4().hex[:16]


@dataclass(frozen=True)
class Location:
    """The address of a file or folder, on a local disk or at a URL.

    Local paths are absolute, so that a location means the same in every process.
    """

    url: str

    @classmethod
    def of(cls, where: str | os.PathLike[str]) -> "Location":
        """Return the location of a URL or a path. A path may be relative, or start with `~`."""
        text = os.fspath(where)
        if is_url(text):
            return cls(text.rstrip("/"))
        path = Path(text.removeprefix("file://")).expanduser()
        return cls(Path(os.path.abspath(path)).as_posix())

    def __truediv__(self, name: str) -> "Location":
        return Location(f"{self.url}/{name}")

    def __str__(self) -> str:
        """Return the address for messages and manifests, without a URL's credentials."""
        if self.is_local:
            return self.url
        scheme, rest = self.url.split("://", 1)
        host, slash, path = rest.split("?")[0].partition("/")
        return f"{scheme}://{host.rpartition('@')[2]}{slash}{path}"

    @property
    def is_local(self) -> bool:
        """Whether this is a local or mounted path, and not a URL."""
        return not is_url(self.url)

    @property
    def name(self) -> str:
        """The last part of the path."""
        return posixpath.basename(str(self).partition("::")[0])

    @property
    def parent(self) -> "Location":
        """The folder that holds this file or folder."""
        return Location(posixpath.dirname(self.url))

    @property
    def path(self) -> Path:
        """The local path. A URL has none, and raises an `InputError`."""
        if not self.is_local:
            raise InputError(f"{self} is a URL. Give a local or mounted path here.")
        return Path(self.url)

    def resolve(self) -> tuple[Any, str]:
        """Return the fsspec file system and the path on it."""
        if self.is_local:
            return fsspec.filesystem("file"), self.url
        try:
            if self.url.startswith(("s3://", "s3a://")):
                return _s3(self.url)
            return fsspec.url_to_fs(self.url, use_listings_cache=False)
        except (ImportError, ValueError) as error:
            raise InputError(f"{self} cannot be opened: {error}") from None

    def ask(self, act: Callable[[Any, str], T]) -> T:
        """Call `act` with the file system and the path, and retry if an object store is down."""
        system, path = self.resolve()
        if self.url.startswith(_OBJECT_STORES):
            return retry_during_outage(self, lambda: act(system, path))
        return act(system, path)

    def exists(self) -> bool:
        """Say whether there is a file or folder here."""
        return self.ask(lambda system, path: system.exists(path))

    def info(self) -> dict[str, Any]:
        """Return fsspec's facts about the file, such as its size. A local link is followed."""
        if self.is_local:
            return self.ask(lambda system, path: system.info(os.path.realpath(path)))
        return self.ask(lambda system, path: system.info(str(path)))

    def names(self) -> list[str]:
        """Return the sorted names in a folder, or an empty list if it does not exist."""
        try:
            path, entries = self.ask(lambda system, path: (path, system.ls(path, detail=False)))
        except (FileNotFoundError, NotADirectoryError):
            return []
        return sorted(posixpath.basename(entry.rstrip("/")) for entry in entries if entry != path)

    def files(self) -> dict[str, int]:
        """Return the size of each file at any depth in a folder, by relative name and sorted.

        A draft that a kill has left behind does not count.
        """
        path, entries = self.ask(lambda system, path: (path, system.find(path, detail=True)))
        return {
            posixpath.relpath(name, path): entries[name]["size"]
            for name in sorted(entries, key=lambda name: name.split("/"))
            if entries[name]["type"] != "directory" and not name.endswith("/")
            if not DRAFT.fullmatch(posixpath.basename(name))
        }

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Open the file to read bytes. Reads from an object store wait out an outage."""
        if self.is_local:
            with open(self.url, "rb") as local:
                yield local
            return
        # The file system is held on to, because an archive's closes its files when it is freed.
        system, path = self.resolve()
        if self.url.startswith(_OBJECT_STORES):
            stream = io.BufferedReader(
                PatientReader(self, lambda: system.open(path, "rb")), 1 << 16
            )
        else:
            stream = system.open(path, "rb")
        with stream:
            yield stream

    def read(self) -> bytes:
        """Return the file's whole content."""
        if self.url.startswith(_OBJECT_STORES):
            # It is read in one request, because a lease is replaced all the time.
            return self.ask(lambda system, path: system.cat_file(path))
        with self.open() as stream:
            return stream.read()

    def read_json(self) -> Any:
        """Return the file's content, parsed as JSON."""
        return orjson.loads(self.read())

    @contextmanager
    def writing(self, durable: bool = True) -> Iterator[IO[bytes]]:
        """Write a file that becomes visible whole when the block ends without an error."""
        if not self.is_local:
            # An upload begins only when all is written: not every store can take one back.
            with tempfile.TemporaryFile() as spool:
                yield spool
                self._upload(spool, "wb")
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
        """Write the file, which becomes visible whole or not at all."""
        with self.writing() as stream:
            stream.write(data)

    def write_json(self, value: Any) -> None:
        """Write a value as indented JSON."""
        self.write(orjson.dumps(value, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE))

    def create(self, data: bytes) -> bool:
        """Write a file unless it exists, and say whether it has this data, which must be unique.

        An upload that has timed out may have arrived after all. Its retry then finds the file.
        """
        try:
            self._upload(io.BytesIO(data), "xb")
        except OSError as error:
            # s3fs knows the refusal of a conditional write only in the form that AWS gives it.
            if not (isinstance(error, FileExistsError) or self.exists()):
                raise
            with suppress(FileNotFoundError):
                return self.read() == data
            return False
        return True

    def _upload(self, source: IO[bytes], mode: str) -> None:
        def upload(system: Any, path: str) -> None:
            source.seek(0)
            # An object store has no folders, and would take this as leave to make a bucket.
            if not self.url.startswith(_OBJECT_STORES):
                system.makedirs(posixpath.dirname(path), exist_ok=True)
            with system.open(path, mode) as stream:
                shutil.copyfileobj(source, stream, 1 << 20)

        self.ask(upload)

    def move(self, target: "Location") -> None:
        """Move the file to a target on the same file system, replacing any file there."""
        if self.is_local:
            os.replace(self.url, target.url)
        else:
            # The move takes two steps, so that each can be repeated after an outage.
            self.ask(lambda system, path: system.cp_file(path, target.resolve()[1]))
            self.remove()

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
                self.ask(_remove_remote)
            elif self.path.is_dir():
                # Not through fsspec, which would read `[1]` in a path as a pattern.
                shutil.rmtree(self.path)
            else:
                self.path.unlink()


def _s3(url: str) -> tuple[Any, str]:
    """Return an S3 file system that retries little, and the path on it.

    By default s3fs and botocore each try five times in silence, which takes six minutes if the
    server hangs.
    """
    user_config = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
    config = {"retries": {"total_max_attempts": 1}, **user_config}
    system, path = fsspec.url_to_fs(url, use_listings_cache=False, config_kwargs=config)
    system.retries = 2
    system.call_s3 = partial(_call_in_time, system, config.get("read_timeout", system.read_timeout))
    return system, path


def _call_in_time(system: Any, read_timeout: float | None, *args: Any, **kwargs: Any) -> Any:
    """Give an upload a deadline. aiohttp's own starts only once the server has taken the body."""
    if read_timeout and "Body" in kwargs:
        kwargs["timeout"] = 2 * read_timeout + len(kwargs["Body"]) / SLOWEST_UPLOAD
    return type(system).call_s3(system, *args, **kwargs)


def _remove_remote(system: Any, path: str) -> None:
    if not glob.has_magic(path):
        system.rm(path, recursive=True)
        return
    for name in system.find(path):  # `rm` would read the path as a pattern.
        system.rm_file(name)


def version_of(info: dict[str, Any]) -> str | None:
    """Return a text that changes whenever the file does, or None if `info` gives no version."""
    stamps = [str(info[name]) for name in _VERSION_FIELDS if name in info]
    return " ".join([str(info["size"]), *stamps]) if stamps else None


def unseen(urls: list[str]) -> list[str]:
    """Return the addresses that this process cannot see, each with the reason if there is one."""
    missing = []
    for location in map(Location, urls):
        try:
            if not location.exists():
                missing.append(str(location))
        except (OarlockError, OSError) as error:
            missing.append(f"{location} ({error})")
    return missing


def copy_folder(
    source: Location,
    target: Location,
    copied: Callable[[int], None] = lambda size: None,
    durable: bool = False,
) -> None:
    """Copy a folder, with the `KEYSTONES` last.

    After each file, `copied` is called with the number of bytes copied so far.
    """
    done = 0
    if source.is_local and target.is_local:
        # A component may leave a folder empty, and expect it when it loads.
        shutil.copytree(source.path, target.path, copy_function=lambda *_: None, dirs_exist_ok=True)
    for name in sorted(source.files(), key=lambda name: name in KEYSTONES):
        with (source / name).open() as reader, (target / name).writing(durable) as writer:
            shutil.copyfileobj(reader, writer, 1 << 20)
            done += writer.tell()
        copied(done)


def remove_folder(folder: Location) -> None:
    """Delete a folder, with the `KEYSTONES` first, so that spaCy never loads half a model."""
    for name in KEYSTONES:
        (folder / name).remove()
    folder.remove()


@contextmanager
def on_local_disk(folder: Location) -> Iterator[Path]:
    """Yield a local folder's own path, or the path of a temporary copy of a remote folder."""
    if folder.is_local:
        yield folder.path
        return
    with tempfile.TemporaryDirectory(prefix="oarlock-") as scratch:
        copy_folder(folder, Location.of(scratch))
        yield Path(scratch)
