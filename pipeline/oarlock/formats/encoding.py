"""A file's text encoding."""

import codecs
from functools import partial
from itertools import islice

import chardet

from oarlock.errors import InputError
from oarlock.formats.record import NotAnnotations
from oarlock.formats.sources import Source

CANDIDATES = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_BLOCK_BYTES = 1 << 16
_MOST_BLOCKS = 4096


def settle_encoding(source: Source, given: str | None) -> str:
    """Return the standard name of the encoding that is given, or else of the detected one."""
    name = given
    sample = b""
    if not given:
        sample = _sample(source)
        name = chardet.detect(sample, include_encodings=CANDIDATES, compat_names=False)["encoding"]
    if not name:
        raise NotAnnotations(
            f"{source} is not text, Parquet, .xlsx, .zip or .spacy. Save it as CSV or JSONL or, if "
            "it is text, name its encoding with --encoding."
        )
    try:
        b"a".decode(name, "ignore")
    except LookupError:
        raise InputError(f"{given!r} is not an encoding. Try utf-8 or cp1252.") from None
    # ASCII is as much UTF-8 as Windows-1252, and needs no warning.
    is_ascii = not given and name == "cp1252" and sample.isascii()
    return "utf-8" if is_ascii else codecs.lookup(name).name.removesuffix("-sig")


def notes_on(encoding: str, given: str | None) -> list[str]:
    """Return a note for the user if the encoding was guessed and is not UTF-8."""
    if given or encoding == "utf-8":
        return []
    name = "Windows-1252 (cp1252)" if encoding == "cp1252" else encoding.upper()
    return [f"not UTF-8, so read as {name}. If its letters are wrong, use --encoding"]


def _sample(source: Source) -> bytes:
    """Return bytes from where the file stops being ASCII, or else from its start.

    That place may be far beyond what chardet reads.
    """
    with source.open() as stream:
        first = b""
        blocks = iter(partial(stream.read, _BLOCK_BYTES), b"")
        for block in islice(blocks, _MOST_BLOCKS):
            if not block.isascii():
                return block + stream.read(_BLOCK_BYTES)
            first = first or block
    return first
