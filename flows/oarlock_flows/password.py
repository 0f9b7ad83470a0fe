"""The password of the server that `oarlock serve` starts, in a file that only its owner reads."""

import os
import re
import secrets
import tempfile
from pathlib import Path

import locket

from oarlock.errors import InputError

SERVER_VARIABLE = "PREFECT_SERVER_API_AUTH_STRING"
CLIENT_VARIABLE = "PREFECT_API_AUTH_STRING"
FILE_NAME = "oarlock-password"


def new_password() -> str:
    """Return a random password, in the form `NAME:PASSWORD` that Prefect takes."""
    return f"oarlock:{secrets.token_hex(16)}"


def kept_password(file: Path) -> str:
    """Return the password in a file, which is first made if there is none."""
    try:
        file.parent.mkdir(0o700, parents=True, exist_ok=True)
        with locket.lock_file(file.with_name(f"{file.name}.lock")):
            if not file.exists():
                _create(file)
        is_private, password = _is_private(file), file.read_text(errors="replace").rstrip("\n")
    except OSError as error:
        raise InputError(
            f"The server's password cannot be kept in {file} ({error.strerror}). "
            f"Set PREFECT_HOME to a folder of your own, or {SERVER_VARIABLE} to NAME:PASSWORD."
        ) from None
    remedy = f"Delete it to get a new one, or set {SERVER_VARIABLE} to NAME:PASSWORD."
    if not is_private:
        raise InputError(f"Other users have access to the server's password in {file}. {remedy}")
    if not re.fullmatch(r"[ -~]+:[ -~]+", password):
        raise InputError(f"{file} does not hold a password as NAME:PASSWORD, in ASCII. {remedy}")
    return password


def _create(file: Path) -> None:
    """Write the file whole or not at all. Like any temporary file, it is private from the start."""
    handle, draft = tempfile.mkstemp(prefix=f".{file.name}-", dir=file.parent)
    with open(handle, "w") as stream:
        stream.write(new_password())
    os.replace(draft, file)


def _is_private(file: Path) -> bool:
    if os.name == "nt":  # There a file takes its access rights from the user's own folder.
        return True
    status = file.stat()
    return status.st_uid == os.geteuid() and not status.st_mode & 0o077
