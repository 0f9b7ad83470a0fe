"""Finding spans in their text when a tool counted something other than characters."""

from collections.abc import Callable
from itertools import accumulate

from oarlock.formats.record import CharSpan, Problem

Fits = Callable[[CharSpan], bool]


def _widths(text: str) -> dict[str, list[int]]:
    """For each other way of counting that differs in this text, the width of each character."""
    ways = {}
    if not text.isascii():
        if max(text) > "\uffff":
            ways["UTF-16 units"] = [2 if char > "\uffff" else 1 for char in text]
        ways["UTF-8 bytes"] = [len(char.encode(errors="surrogatepass")) for char in text]
    if "\r\n" in text:
        following = zip(text, text[1:] + " ", strict=True)
        ways["a text with LF for CRLF"] = [pair != ("\r", "\n") for pair in following]
    return ways


def _recounted(spans: list[CharSpan], widths: list[int]) -> list[CharSpan]:
    index_at: dict[int, int] = {}
    for index, offset in enumerate(accumulate(widths, initial=0)):
        index_at.setdefault(offset, index)
    return [
        span._replace(start=index_at.get(span.start, -1), end=index_at.get(span.end, -1))
        for span in spans
    ]


def recount(
    text: str, spans: list[CharSpan], fits: Fits, problems: list[Problem]
) -> list[CharSpan]:
    """The spans in characters. Another way of counting wins only if more of them fit that way."""
    best, fitting, way = spans, sum(map(fits, spans)), None
    if fitting == len(spans):
        return spans
    for name, widths in _widths(text).items():
        moved = _recounted(spans, widths)
        count = sum(map(fits, moved))
        # Tools that count bytes are rare, and a chance fit is not: ask for all spans to agree.
        if count > fitting and (
            name != "UTF-8 bytes"
            or count == len(spans) > fitting + 1
            or all(span.quote for span in spans)
        ):
            best, fitting, way = moved, count, name
    if way:
        problems.append(Problem("offsets-recounted", f"offsets were counted in {way}"))
    return best


def quote_fits(text: str, span: CharSpan) -> bool:
    """White space aside, because brat quotes a line break as a space."""
    return span.quote is None or text[span.start : span.end].split() == span.quote.split()
