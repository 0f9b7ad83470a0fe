"""From files, folders, globs and URLs to a sorted list of files, and opening one."""

import glob
import io
import os
import posixpath
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import IO, Any

import pyarrow as pa

from oarlock.corpus.manifest import Corpus, is_corpus
from oarlock.errors import InputError
from oarlock.formats import archive
from oarlock.storage.commits import STATE
from oarlock.storage.location import Location, version_of

_COMPRESSION = {b"\x1f\x8b\x08": "gzip", b"\x28\xb5\x2f": "zstd"}
_STAGED = re.compile(r"/\.(?:[^/]+\.inputs|oarlock-[0-9a-f]{16})/(\w+)(?:/(\d+))?\.(\w+)$")
"""The file to which a frame or Docs have been written. Messages name the object instead."""
_NOT_DATA = re.compile(
    r"~\$.*|(readme|license|licence|changelog|citation)(\.\w+)?|.*\.(md|conf|cfg|toml|ya?ml|py|ini)",
    re.I,
)


@dataclass(frozen=True)
class Source:
    """One input file, which may be compressed or inside a zip archive."""

    location: Location
    size: int
    version: str
    """This text changes when the file does."""
    named: bool = True
    """Whether the user named the file. Otherwise it was found in a folder or an archive."""
    companion: Location | None = None
    """The text that a brat annotation file points into."""
    within: "Source | None" = None
    """The archive that it is in. Its location is then below the archive's, as if in a folder."""
    beside_folders: bool = False
    """Whether the folder in which it was found also holds folders."""

    def __str__(self) -> str:
        if not (staged := _STAGED.search(self.location.url)):
            return str(self.location)
        role, part, ending = staged.groups()
        name = f"the {role} {'Docs' if ending == 'spacy' else 'frame'}"
        if part is None:
            return name
        return (
            f"{name} from number {int(part)}"
            if ending == "spacy"
            else f"{name}'s partition {int(part)}"
        )

    @property
    def file(self) -> Location:
        """The file that is really opened, which for a member of an archive is the archive."""
        return (self.within or self).location

    @property
    def extension(self) -> str:
        """The file's extension in lower case, ignoring a last one for gzip or zstd."""
        name = re.sub(r"\.(gz|gzip|zst|zstd)$", "", self.location.name.lower())
        return posixpath.splitext(name)[1]

    @property
    def is_documentation(self) -> bool:
        """Whether the file was only found, and has a name such as a README's or a config's."""
        return not self.named and bool(_NOT_DATA.fullmatch(self.location.name))

    def compression(self) -> str | None:
        """Return "zip", "gzip" or "zstd", or None if the file is not compressed."""
        with self._raw() as stream:
            return "zip" if self.within else _COMPRESSION.get(stream.read(3))

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Open the file to read its bytes, decompressed if need be."""
        with self._raw() as stream:
            codec = _COMPRESSION.get(stream.read(3))
            stream.seek(0)
            if codec is None:
                yield stream
                return
            try:
                yield io.BufferedReader(pa.CompressedInputStream(stream, codec), 1 << 16)
            except OSError as error:
                raise InputError(
                    f"{self} is damaged or cut short ({error}). Copy it again."
                ) from None

    @contextmanager
    def _raw(self) -> Iterator[IO[bytes]]:
        if outer := self.within:
            name = self.location.url[len(outer.location.url) + 1 :]
            member = archive.Member(archive.opened(outer.location, outer.version), name, self)
            yield io.BufferedReader(member, 1 << 16)
            return
        with ExitStack() as stack:
            try:
                stream = stack.enter_context(self.location.open())
            except OSError as error:
                raise InputError(f"{self} cannot be read: {error.strerror or error}.") from None
            yield stream


def find_sources(
    inputs: Iterable[str | os.PathLike[str]], skip: Location | None = None
) -> list[Source]:
    """Return the files that the inputs name, each once.

    Nothing under `skip` is found through a folder.
    """
    found: dict[Location, Source] = {}
    for given in inputs:
        try:
            files = _expand(Location.of(given), skip)
            sources = [source for file in files for source in _unzipped(file)]
        except OSError as error:
            raise InputError(
                f"{_shown(given)} cannot be read: {error.strerror or error}."
            ) from None
        if not sources:
            what = "holds no files" if Location.of(given).exists() else "does not exist"
            raise InputError(f"{_shown(given)} {what}. Check the path.")
        for source in sources:
            found.setdefault(source.location, source)
    if not found:
        raise InputError("No input was given. Name at least one file, folder or glob.")
    return _pair_brat(found)


def _shown(given: str | os.PathLike[str]) -> str:
    """Return an input as the user wrote it, but without the credentials in a URL."""
    return str(Location(os.fspath(given)))


def _expand(location: Location, skip: Location | None) -> Iterator[Source]:
    """Yield the files that one file, folder or glob stands for."""
    system, path = location.resolve()
    # Unlike `isfile`, this tells a store that is out or refuses from a file that is missing.
    if not location.is_local:
        location.exists()
    if system.isfile(path):
        yield _source(location)
    elif system.isdir(path):
        yield from _walk(location, skip)
    elif glob.has_magic(path):
        matches = glob.glob(path, recursive=True) if location.is_local else system.glob(path)
        for match in sorted(matches):
            yield from _expand(_beside(location, path, match), skip)


def _unzipped(source: Source) -> list[Source]:
    """Return a zip archive's files, other than hidden ones. Any other file stands for itself."""
    if not source.location.name.lower().endswith(".zip"):
        return [source]
    members = [
        member
        for member in archive.opened(source.location, source.version).infolist()
        if not member.filename.endswith("/") and not re.search(r"(^|/)(\.[^/]|__)", member.filename)
    ]
    sizes = {member.filename: member.file_size for member in members}
    if len(sizes) < len(members):
        ((name, _),) = Counter(member.filename for member in members).most_common(1)
        raise InputError(
            f"{source} has several files called {name!r}. Unpack it with a tool that renames "
            "them, and give the folder."
        )
    with_folders = {posixpath.dirname(posixpath.dirname(name)) for name in sizes if "/" in name}
    return [
        Source(
            source.location / name,
            size,
            source.version,
            named=False,
            within=source,
            beside_folders=posixpath.dirname(name) in with_folders,
        )
        for name, size in sorted(sizes.items())
    ]


def _beside(location: Location, path: str, other: str) -> Location:
    """Return another path on a location's file system, with its scheme, host and credentials."""
    if location.is_local:
        return Location.of(other)
    shared = posixpath.commonprefix([path, other])
    return Location(location.url.removesuffix(path[len(shared) :]) + other[len(shared) :])


def _walk(folder: Location, skip: Location | None) -> Iterator[Source]:
    """Yield a corpus's parts, or else the files at any depth in a folder.

    Hidden files, and folders inside it that Oarlock has written, are left out.
    """
    path, listed = folder.ask(lambda system, path: (path, system.ls(path, detail=True)))
    entries = {posixpath.basename(entry["name"].rstrip("/")): entry for entry in listed}
    if STATE in entries and is_corpus(folder):
        yield from map(_source, Corpus.open(folder).parts)
        return
    folders = [name for name, entry in entries.items() if entry["type"] == "directory"]
    has_folders = any(not name.startswith((".", "_")) for name in folders)
    for name, entry in sorted(entries.items()):
        child = folder / name
        if name.startswith((".", "__")) or name == STATE or child == skip:
            continue
        if entry.get("islink"):
            entry = folder.resolve()[0].info(os.path.realpath(entry["name"]))
        if entry["type"] != "directory":
            yield replace(_source(child, entry), named=False, beside_folders=has_folders)
        elif entry["name"].rstrip("/") != path and not (child / STATE).exists():
            yield from _walk(child, skip)


def _source(location: Location, info: dict[str, Any] | None = None) -> Source:
    info = info or location.info()
    # A store that gives no version cannot vouch that a file is unchanged.
    return Source(location, info["size"] or 0, version_of(info) or os.urandom(8).hex())


def _pair_brat(found: dict[Location, Source]) -> list[Source]:
    """Make one source of each `.txt` and its `.ann`, whichever of them was named."""
    paired: dict[Location, Source] = {}
    for location, source in found.items():
        stem, extension = posixpath.splitext(location.url)
        if extension in (".txt", ".ann"):
            both = [Location(stem + ending) for ending in (".ann", ".txt")]
            if all(file in found or (source.named and file.exists()) for file in both):
                annotations, text = (found.get(file) or _source(file) for file in both)
                source = Source(
                    annotations.location,
                    size=annotations.size + text.size,
                    version=f"{annotations.version} {text.version}",
                    named=True,
                    companion=text.location,
                    within=annotations.within,
                )
        paired.setdefault(source.location, source)
    return list(paired.values())
