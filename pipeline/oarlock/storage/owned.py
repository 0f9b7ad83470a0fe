"""Single output files, which are replaced only if Oarlock wrote what is there now.

A hidden note beside the file holds the digests of its present and its previous content.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO

from oarlock.errors import InputError
from oarlock.storage.fingerprint import digest
from oarlock.storage.location import Location, unique_name


def _note(file: Location) -> Location:
    return file.parent / f".{file.name}.oarlock"


def _current_digest(file: Location) -> str | None:
    """Return the file's digest, or None if it does not exist."""
    try:
        return digest(file)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise InputError(f"{file} cannot be written: {error.strerror}. Name a file.") from None


def check_replaceable(file: Location) -> None:
    """Raise an `InputError` if the file exists and Oarlock did not write what it holds."""
    if current := _current_digest(file):
        known = _note(file).read().decode().split() if _note(file).exists() else []
        if current not in known:
            raise InputError(
                f"{file} exists, and Oarlock did not write what it holds. "
                "Move it away, or choose another output."
            )


@contextmanager
def replacing(file: Location) -> Iterator[IO[bytes]]:
    """Yield a stream whose content replaces the file when the block ends without an error."""
    check_replaceable(file)
    draft = file.parent / f".{unique_name()}.draft"
    try:
        with draft.writing() as stream:
            yield stream
        digests = [digest(draft)]
        if previous := _current_digest(file):
            digests.append(previous)
        _note(file).write("\n".join(digests).encode())
        draft.move(file)
    finally:
        draft.remove()


def mirror(source: Location | None, file: Location) -> None:
    """Make the file a copy of `source`, or remove it if there is no source.

    A file that Oarlock did not write stays as it is.
    """
    with suppress(InputError):
        check_replaceable(file)
        if source and source.exists():
            with replacing(file) as stream:
                stream.write(source.read())
        else:
            file.remove()
            _note(file).remove()
