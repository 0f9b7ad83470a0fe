"""Short digests that tell whether inputs, settings or code have changed."""

import hashlib
import json
from contextlib import suppress
from typing import Any

import orjson

from oarlock.storage.location import DRAFT, Location

META = "meta.json"


def fingerprint(*values: Any) -> str:
    """Return a short hash of the values as JSON. The order of a dict's keys has no effect."""
    data = orjson.dumps(values, option=orjson.OPT_SORT_KEYS, default=str)
    return hashlib.sha256(data).hexdigest()[:20]


def digest(file: Location) -> str:
    """Return the SHA-256 of a file."""
    with file.open() as stream:
        return stream_digest(stream)


def stream_digest(stream: Any) -> str:
    """Return the SHA-256 of what is left in a binary stream."""
    return hashlib.file_digest(stream, "sha256").hexdigest()


def folder_fingerprint(folder: Location) -> str:
    """Return a fingerprint of a model's content, so that a copy has the same one.

    `stamp` does not change it.
    """
    digests = []
    for name in folder.files():
        original = _digest_before_stamp(folder) if name == META else None
        digests.append((name, original or digest(folder / name)))
    return fingerprint(digests)


def stamp(model: Location, meta: dict[str, Any]) -> None:
    """Replace a model's `meta.json` without changing the model's fingerprint.

    The new file keeps the digest of the original, which counts for as long as nobody edits the
    file.
    """
    before = _digest_before_stamp(model) or digest(model / META)
    own = {name: value for name, value in meta["oarlock"].items() if name != "seal"}
    own["seal"] = [before, fingerprint({**meta, "oarlock": own})]
    (model / META).write(json.dumps({**meta, "oarlock": own}, indent=2).encode())
    for name in filter(DRAFT.fullmatch, model.names()):
        (model / name).remove()


def _digest_before_stamp(model: Location) -> str | None:
    """Return the digest that `stamp` kept, or None if there is none or the file was edited."""
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        meta = json.loads((model / META).read())
        before, stamped_content = meta["oarlock"].pop("seal")
        return before if stamped_content == fingerprint(meta) else None
    return None
