"""A file's text encoding."""

import codecs

import chardet

from oarlock.errors import InputError
from oarlock.formats.record import NotAnnotations
from oarlock.formats.sources import Source

CANDIDATES = (
    *("ascii", "utf-8", "utf-8-sig", "cp1252"),
    *("utf-16", "utf-16-le", "utf-16-be", "utf-32"),
)
HEAD_BYTES = 16 << 20


def settle_encoding(source: Source, given: str | None) -> str:
    """Return the standard name of the encoding that is given, or else of the detected one."""
    name = given or _detected(source)
    try:
        b"a".decode(name, "ignore")
    except LookupError:
        raise InputError(f"{given!r} is not an encoding. Try utf-8 or cp1252.") from None
    return codecs.lookup(name).name.removesuffix("-sig")


def _detected(source: Source) -> str:
    with source.open() as stream:
        head = stream.read(HEAD_BYTES)
    found = chardet.detect(
        head, max_bytes=HEAD_BYTES, include_encodings=CANDIDATES, compat_names=False
    )
    if not (name := found["encoding"]):
        raise NotAnnotations(
            f"{source} is not text, Parquet, .xlsx, .zip or .spacy. Save it as CSV or JSONL or, if "
            "it is text, name its encoding with --encoding."
        )
    if name == "cp1252":
        _refuse_damaged_utf8(source, head)
    return "utf-8" if name == "ascii" else name


def _refuse_damaged_utf8(source: Source, head: bytes) -> None:
    """Refuse a file whose letters are mostly UTF-8, all of which Windows-1252 would garble.

    chardet's confidence cannot tell: it is as low for a short file that Excel has saved.
    """
    text = head.decode(errors="replace")
    if len(text) - len(text.encode("ascii", "ignore")) >= 2 * text.count("\ufffd") > 0:
        line = text.count("\n", 0, text.index("\ufffd")) + 1
        raise InputError(
            f"{source}, line {line}: the file looks like UTF-8, but this line is not. Mend it, or "
            "give --encoding utf-8 to leave out only the damaged records."
        )


def notes_on(encoding: str, given: str | None) -> list[str]:
    """Return a note for the user if the encoding was guessed and is not UTF-8."""
    if given or encoding == "utf-8":
        return []
    name = "Windows-1252 (cp1252)" if encoding == "cp1252" else encoding.upper()
    return [f"not UTF-8, so read as {name}. If its letters are wrong, use --encoding"]
