"""Character spans to token spans and entity tags. `docs/formats.md` states these rules."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable
from itertools import accumulate
from operator import itemgetter
from typing import NamedTuple

from oarlock.corpus.schema import Row, token_starts
from oarlock.formats.record import NESTED, CharSpan, Problem, Remark, shown
from oarlock.formats.values import EVERYWHERE

QUOTE_REACH = 2
"""How far from its offsets a span's quoted text is looked for, in characters."""
_UTF16 = "UTF-16 units"
_PLACE_AND_LABEL = itemgetter(0, 1, 2)
Fits = Callable[[CharSpan], bool]


class TokenSpan(NamedTuple):
    """A labelled span, whose `start` and `end` count tokens."""

    start: int
    end: int
    label: str
    kb_id: str | None


def _longest_first(span: TokenSpan) -> tuple[int, int]:
    return span.start - span.end, span.start


class _Lost(Exception):
    """The span has no place among the tokens."""


class Aligner:
    """Aligns the spans of one record, noting its problems and where entities are unknown."""

    def __init__(self, row: Row, problems: list[Problem], counts_utf16: bool = False) -> None:
        self._counts_utf16 = counts_utf16
        self._row = row
        self._text: str = row["text"]
        self._words: list[str] = row["words"]
        self._problems = problems
        self._starts: list[int] = []
        self.unknown: list[tuple[int, int]] = []

    def align(self, spans: list[CharSpan]) -> list[TokenSpan]:
        """Return the spans in tokens, sorted. Each is repaired if need be, or else left out."""
        if not spans:
            return []
        self._locate_tokens()
        if self._counts_utf16 and not self._text.isascii():
            spans = self._from_utf16(spans)
        placed = list(filter(None, map(self._as_given, spans)))
        if len(set(placed)) < len(spans):
            placed = self._repaired(spans)
        return sorted(placed, key=_PLACE_AND_LABEL)

    def _from_utf16(self, spans: list[CharSpan]) -> list[CharSpan]:
        """Return the spans as UTF-16 offsets mean them, unless more of them fit as they are."""
        if (widths := _widths(self._text).get(_UTF16)) is None:
            return spans
        moved = _recounted(spans, widths)
        if moved == spans or sum(map(self._fits, moved)) < max(sum(map(self._fits, spans)), 1):
            return spans
        self._problems.append(Problem("offsets-recounted", f"offsets were counted in {_UTF16}"))
        return moved

    def _as_given(self, span: CharSpan) -> TokenSpan | None:
        """Return the span in tokens, or None if it needs a repair."""
        start, end, label, quote, kb_id = span
        first, stop = bisect_left(self._starts, start), bisect_left(self._starts, end)
        if first >= stop or self._starts[first] != start or self._end_of(stop - 1) != end:
            return None
        surface = self._text[start:end]
        fits = surface == surface.strip() and quote in (None, surface)
        return TokenSpan(first, stop, label, kb_id) if fits else None

    def _repaired(self, spans: list[CharSpan]) -> list[TokenSpan]:
        aligned: dict[TokenSpan, None] = {}
        for span in recount(self._text, spans, self._fits, self._problems):
            try:
                placed = self._place(span)
            except _Lost as lost:
                self._lose(*lost.args)
                continue
            if placed in aligned:
                self._report("repeated-span", span, "is given twice, and kept once")
            aligned[placed] = None
        return list(aligned)

    def tags(self, spans: list[TokenSpan]) -> tuple[list[str | None], list[str | None] | None]:
        """Return each token's IOB2 tag, and its knowledge-base id if any entity has one.

        Of spans that overlap, the longer is the entity. A tag is None where entities are unknown.
        """
        tags: list[str | None] = ["O"] * len(self._words)
        kb_ids: list[str | None] | None = None
        for first, stop, label, kb_id in sorted(spans, key=_longest_first):
            size = stop - first
            if tags[first:stop].count("O") < size:
                chars = CharSpan(self._starts[first], self._end_of(stop - 1), label)
                if tags[first] != "O" and all(
                    tag and tag[0] == "I" for tag in tags[first + 1 : stop]
                ):
                    self._report("overlap", chars, NESTED, Remark)
                else:
                    self._report("overlap", chars, "overlaps a longer span, which is the entity")
                self.unknown.append(chars[:2])
                continue
            tags[first:stop] = [f"B-{label}"] + [f"I-{label}"] * (size - 1)
            if kb_id:
                kb_ids = kb_ids or [None] * len(tags)
                kb_ids[first:stop] = [kb_id] * size
        for start, end in self.unknown:
            self._locate_tokens()
            first = bisect_right(range(len(tags)), start, key=self._end_of)
            for index in range(first, bisect_left(self._starts, end)):
                if tags[index] == "O":
                    tags[index] = None
        return tags, kb_ids

    def _locate_tokens(self) -> None:
        """Find where the tokens start. This is put off, because many records have no spans."""
        self._starts = self._starts or token_starts(self._row)

    def _end_of(self, index: int) -> int:
        return self._starts[index] + len(self._words[index])

    def _token_starting(self, offset: int) -> int | None:
        index = bisect_left(self._starts, offset)
        return index if index < len(self._starts) and self._starts[index] == offset else None

    def _token_ending(self, offset: int) -> int | None:
        index = bisect_left(self._starts, offset) - 1
        return index if index >= 0 and self._end_of(index) == offset else None

    def _trimmed(self, span: CharSpan) -> tuple[int, int]:
        surface = self._text[span.start : span.end]
        return span.end - len(surface.lstrip()), span.start + len(surface.rstrip())

    def _is_inside(self, span: CharSpan) -> bool:
        return 0 <= span.start < span.end <= len(self._text)

    def _fits(self, span: CharSpan) -> bool:
        if not self._is_inside(span):
            return False
        if span.quote is not None:
            return quote_fits(self._text, span)
        start, end = self._trimmed(span)
        return self._token_starting(start) is not None and self._token_ending(end) is not None

    def _place(self, span: CharSpan) -> TokenSpan:
        """Return the span in tokens, and report each repair. Raise `_Lost` if it has no place."""
        if span.quote is not None and not (self._is_inside(span) and quote_fits(self._text, span)):
            reach = max(span.start - QUOTE_REACH, 0), span.start + len(span.quote) + QUOTE_REACH
            quoted_at = self._text.find(span.quote, *reach)
            if quoted_at < 0:
                outcome = f"is not where its text {shown(span.quote)} is"
                raise _Lost("span-not-found", span, outcome)
            span = span._replace(start=quoted_at, end=quoted_at + len(span.quote))
            self._report("span-moved", span, "was moved to the text that it quotes")
        if not self._is_inside(span):
            raise _Lost("span-not-found", span, "is empty or outside the text")
        start, end = self._trimmed(span)
        if start >= end:
            raise _Lost("span-not-found", span, "is only white space")
        if (start, end) != span[:2]:
            self._report("span-trimmed", span, "had white space at an edge")
        first, last = self._token_starting(start), self._token_ending(end)
        if first is None or last is None:
            if first is None:
                first = self._token_starting(start - 1)
            if last is None:
                last = self._token_ending(end + 1)
            if first is None or last is None:
                raise _Lost("span-inside-token", span, "cuts a token", (start, end))
            self._report("span-extended", span, "was one character short of its token")
        return TokenSpan(first, last + 1, span.label, span.kb_id)

    def _lose(
        self, kind: str, span: CharSpan, outcome: str, where: tuple[int, int] = EVERYWHERE
    ) -> None:
        what = "the record's other tokens are" if where == EVERYWHERE else "its tokens are"
        self._report(kind, span, f"{outcome}, so it is left out and {what} unannotated")
        self.unknown.append(where)

    def _report(
        self, kind: str, span: CharSpan, outcome: str, what: type[Problem] = Problem
    ) -> None:
        surface = shown(self._text[max(span.start, 0) : max(span.end, 0)])
        detail = f"span {span.start}-{span.end} {shown(span.label)} ({surface}) {outcome}"
        self._problems.append(what(kind, detail))


def _widths(text: str) -> dict[str, list[int]]:
    """Return each character's width, for each other way of counting that differs in this text."""
    ways = {}
    if not text.isascii():
        if max(text) > "\uffff":
            ways[_UTF16] = [2 if char > "\uffff" else 1 for char in text]
        ways["UTF-8 bytes"] = [len(char.encode(errors="surrogatepass")) for char in text]
    if "\r\n" in text:
        following = zip(text, text[1:] + " ", strict=True)
        ways["a text with LF for CRLF"] = [0 if pair == ("\r", "\n") else 1 for pair in following]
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
    """Return the spans with offsets that count characters.

    Another way of counting, such as UTF-16 units, is assumed only if more spans fit that way.
    """
    fitting = sum(map(fits, spans))
    if fitting == len(spans):
        return spans
    best = spans
    way = None
    for name, widths in _widths(text).items():
        moved = _recounted(spans, widths)
        count = sum(map(fits, moved))
        if count <= fitting:
            continue
        if name == "UTF-8 bytes":
            # Tools that count bytes are rare, and a chance fit is not: ask for all spans to agree.
            is_convincing = count == len(spans) and count > fitting + 1
            if not is_convincing and not all(span.quote for span in spans):
                continue
        best = moved
        fitting = count
        way = name
    if way:
        problems.append(Problem("offsets-recounted", f"offsets were counted in {way}"))
    return best


def quote_fits(text: str, span: CharSpan) -> bool:
    """Say whether the span covers the text that it quotes, if it quotes any.

    White space is ignored, because brat quotes a line break as a space.
    """
    return span.quote is None or text[span.start : span.end].split() == span.quote.split()
