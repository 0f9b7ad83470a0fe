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


def _present(file: Location) -> list[str]:
    try:
        return [digest(file)]
    except FileNotFoundError:
        return []
    except OSError as error:
        raise InputError(f"{file} cannot be written: {error.strerror}. Name a file.") from None


def check_replaceable(file: Location) -> None:
    if present := _present(file):
        known = _note(file).read().decode().split() if _note(file).exists() else []
        if present[0] not in known:
            raise InputError(
                f"{file} exists, and Oarlock did not write what it holds. "
                "Move it away, or choose another output."
            )


@contextmanager
def replacing(file: Location) -> Iterator[IO[bytes]]:
    check_replaceable(file)
    draft = file.parent / f".{unique_name()}.draft"
    try:
        with draft.writing() as stream:
            yield stream
        _note(file).write("\n".join([digest(draft), *_present(file)]).encode())
        draft.move(file)
    finally:
        draft.remove()


def mirror(source: Location | None, file: Location) -> None:
    """Make the file a copy of `source`, or remove it. One that is not Oarlock's stays as it is."""
    with suppress(InputError):
        check_replaceable(file)
        if source and source.exists():
            with replacing(file) as stream:
                stream.write(source.read())
        else:
            file.remove()
            _note(file).remove()
