"""Cutting one run of characters at its prefixes, suffixes and infixes, as spaCy does.

The steps are those under "How spaCy's tokenizer works" in its guide.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from oarlock.preprocess.patterns import can_match_letters

Words = tuple[str, ...]


def _nothing(text: str) -> tuple[()]:
    return ()


class Affixes:
    def __init__(self, tokenizer: Any) -> None:
        cutting = tokenizer.prefix_search, tokenizer.suffix_search, tokenizer.infix_finditer
        self._prefix, self._suffix, self._infixes = (rule or _nothing for rule in cutting)
        self._is_token = tokenizer.token_match or _nothing
        self._is_url = tokenizer.url_match or _nothing
        self._spares_letters = not any(map(can_match_letters, filter(None, cutting)))

    def occur_in(self, text: str) -> bool:
        return bool(self._head(text) or self._tail(text) or any(self._infixes(text)))

    def cannot_cut(self, text: str) -> bool:
        """Most words are only letters, and this takes a hundredth of the time of the rules."""
        return self._spares_letters and text.isalpha() and text.isascii()

    def cut(self, rest: str, cases: Mapping[str, Words]) -> Words:
        """A special case ends the cutting, and brings its own words."""
        before: list[str] = []
        after: list[str] = []
        while rest and rest not in cases and not self.cannot_cut(rest) and not self._is_token(rest):
            head = self._head(rest)
            tail = 0 if head and rest[head:] in cases else self._tail(rest[head:])
            if not head and not tail:
                break
            if tail:
                after.append(rest[-tail:])
                rest = rest[:-tail]
            if head and not (tail and rest in cases):
                before.append(rest[:head])
                rest = rest[head:]
        return (*before, *(cases.get(rest) or self._inside(rest)), *reversed(after))

    def _head(self, text: str) -> int:
        found: Any = self._prefix(text)
        return found.end() - found.start() if found else 0

    def _tail(self, text: str) -> int:
        found: Any = self._suffix(text)
        return found.end() - found.start() if found else 0

    def _inside(self, text: str) -> Sequence[str]:
        if not text:
            return ()
        if self.cannot_cut(text) or self._is_token(text) or self._is_url(text):
            return (text,)
        infixes: Any = self._infixes(text)
        cuts = [cut for found in infixes if found.start() for cut in (found.start(), found.end())]
        edges = zip([0, *cuts], [*cuts, len(text)], strict=True)
        return [text[start:end] for start, end in edges if start < end]
