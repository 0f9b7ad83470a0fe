"""Short digests that tell whether inputs, settings or code have changed."""

import hashlib
from typing import Any

import orjson

from oarlock.storage.location import Location
from oarlock.storage.owned import digest


def fingerprint(*values: Any) -> str:
    data = orjson.dumps(values, option=orjson.OPT_SORT_KEYS, default=str)
    return hashlib.sha256(data).hexdigest()[:20]


def folder_fingerprint(folder: Location) -> str:
    """By content, so that a copy has the same one."""
    return fingerprint([(name, digest(folder / name)) for name in folder.files()])
