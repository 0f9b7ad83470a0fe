"""A file's text encoding, settled once from all its bytes."""

import codecs
import re

from oarlock.errors import InputError
from oarlock.formats.record import NotAnnotations
from oarlock.formats.sources import Source

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_UNDECODED = re.compile("[\udc80-\udcff]")
_UNDECODED_RUN = re.compile("[\udc80-\udcff]{4,}")


def settle_encoding(source: Source, head: bytes, given: str | None) -> str:
    if given:
        try:
            b"a".decode(given, "ignore")
        except LookupError:
            raise InputError(f"{given!r} is not an encoding. Try utf-8 or cp1252.") from None
        return codecs.lookup(given).name.removesuffix("-sig")
    for mark, name in _MARKS:
        if head.startswith(mark):
            return name
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 50 and min(even, odd) < max(even, odd) / 10:
        return "utf-16-be" if even > odd else "utf-16-le"
    if even + odd > max(len(head) / 100, 2):
        raise NotAnnotations(
            f"{source} is not text, Parquet or a .spacy file. Save it as CSV or JSONL."
        )
    return _utf8_or_windows(source)


def _utf8_or_windows(source: Source) -> str:
    decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
    decoded = undecoded = in_runs = 0
    with source.open() as stream:
        while block := stream.read(1 << 16):
            text = decoder.decode(block)
            if text.isascii():
                continue
            bad = 0 if _is_whole(text) else len(_UNDECODED.findall(text))
            undecoded += bad
            decoded += len(text) - len(text.encode("ascii", "ignore")) - bad
            in_runs += sum(map(len, _UNDECODED_RUN.findall(text))) if bad else 0
    # A UTF-8 file with some broken records stays UTF-8, and those records are rejected.
    if decoded * 4 >= undecoded + len(decoder.decode(b"", final=True)):
        return "utf-8"
    if in_runs * 4 > undecoded or decoded * 50 > undecoded:
        raise InputError(
            f"{source} is neither UTF-8 nor Western European Windows text throughout. "
            "Name its encoding with --encoding, such as cp1251 or shift_jis."
        )
    return "cp1252"


def _is_whole(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True
