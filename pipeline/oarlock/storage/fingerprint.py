"""Short digests that tell whether inputs, settings or code have changed."""

import hashlib
from typing import Any

import orjson

from oarlock.storage.location import Location


def fingerprint(*values: Any) -> str:
    data = orjson.dumps(values, option=orjson.OPT_SORT_KEYS, default=str)
    return hashlib.sha256(data).hexdigest()[:20]


def digest(file: Location) -> str:
    with file.open() as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()  # type: ignore[call-overload]


def folder_fingerprint(folder: Location) -> str:
    """By content, so that a copy has the same one."""
    return fingerprint([(name, digest(folder / name)) for name in folder.files()])
