"""Short digests that tell whether inputs, settings or code have changed."""

import hashlib
import json
from contextlib import suppress
from typing import Any

import orjson

from oarlock.storage.location import Location

META = "meta.json"


def fingerprint(*values: Any) -> str:
    data = orjson.dumps(values, option=orjson.OPT_SORT_KEYS, default=str)
    return hashlib.sha256(data).hexdigest()[:20]


def digest(file: Location) -> str:
    with file.open() as stream:
        return stream_digest(stream)


def stream_digest(stream: Any) -> str:
    """Return the SHA-256 of what is left in a binary stream."""
    return hashlib.file_digest(stream, "sha256").hexdigest()


def folder_fingerprint(folder: Location) -> str:
    """Of a model, by content, so that a copy has the same one. `stamp` does not change it."""
    digests = ((name, name == META and _unstamped(folder)) for name in folder.files())
    return fingerprint([(name, known or digest(folder / name)) for name, known in digests])


def stamp(model: Location, meta: dict[str, Any]) -> None:
    """Replace its meta.json, which keeps the digest that it had for as long as nobody edits it."""
    before = _unstamped(model) or digest(model / META)
    own = {name: value for name, value in meta["oarlock"].items() if name != "seal"}
    own["seal"] = [before, fingerprint({**meta, "oarlock": own})]
    (model / META).write(json.dumps({**meta, "oarlock": own}, indent=2).encode())


def _unstamped(model: Location) -> str | None:
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        meta = json.loads((model / META).read())
        before, rest = meta["oarlock"].pop("seal")
        return before if rest == fingerprint(meta) else None
    return None
