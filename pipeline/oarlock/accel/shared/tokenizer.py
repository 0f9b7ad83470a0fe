"""Texts to words and spaces by the rules of a spaCy tokenizer, without making a Doc.

spaCy cuts each run of characters between white space on its own, so the result for a run can be
remembered. Its own cache is full after 10,000 runs, and each new word costs it a lexeme besides.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import reduce
from operator import iadd
from string import ascii_letters
from typing import Any

from oarlock.corpus.schema import joined

REMEMBERED = 150_000
"""Runs in each of two generations. One that is in neither is cut again."""
LONGEST_REMEMBERED = 100
_AFFIX_REACH = 24

Tokens = tuple[list[str], list[bool]]
Pairs = tuple[Any, ...]
"""Each word of a run, and whether a space follows it, in turn. One follows the last."""

_GAPS = re.compile(r"(\s{2,}|[^\S ]|\A | \Z)")
"""White space other than one space between two runs."""
Words = tuple[str, ...]
_LETTERS = [ord(letter) for letter in ascii_letters]
_NO_LETTERS = ("CATEGORY_DIGIT", "CATEGORY_SPACE", "CATEGORY_NOT_WORD")


def _nothing(text: str) -> tuple[()]:
    return ()


def _split(text: str, pairs_of: Callable[[str], Pairs]) -> Tokens:
    """One space after a word belongs to it. Other white space is cut like any run."""
    runs = text.split()
    pairs: list[Any] = []
    if runs and " ".join(runs) == text:
        reduce(iadd, map(pairs_of, runs), pairs)
        pairs[-1] = False
        return pairs[::2], pairs[1::2]
    span_marks = _GAPS.split(text)
    for stretch, gap in zip(span_marks[::2], [*span_marks[1::2], ""], strict=True):
        if stretch:
            reduce(iadd, map(pairs_of, stretch.split(" ")), pairs)
            pairs[-1] = gap.startswith(" ")
            gap = gap.removeprefix(" ")
        if gap:
            pairs += pairs_of(gap)
            pairs[-1] = False
    return pairs[::2], pairs[1::2]


def _paired(words: Words) -> Pairs:
    pairs: list[Any] = [False] * (2 * len(words))
    pairs[::2], pairs[-1] = words, True
    return tuple(pairs)


class _Memory(dict[str, Pairs]):
    """A dict, so that a run that it knows costs no call of Python code."""

    def __init__(self, cut: Callable[[str], tuple[Pairs, bool]]) -> None:
        self._cut = cut
        self._older: dict[str, Pairs] = {}

    def __missing__(self, run: str) -> Pairs:
        if (pairs := self._older.get(run)) is None:
            pairs, lasting = self._cut(run)
            if not lasting or len(run) > LONGEST_REMEMBERED:
                return pairs
        if len(self) >= REMEMBERED:
            self._older = dict(self)
            self.clear()
        self[run] = pairs
        return pairs


class Splitter:
    """Gives the tokens that `tokenizer` would, if it is of spaCy's own class."""

    def __init__(self, tokenizer: Any) -> None:
        from spacy.attrs import ORTH, intify_attrs

        affixes = self._affixes = Affixes(tokenizer)
        self._cases: dict[str, Words] = {
            text: tuple(intify_attrs(token)[ORTH] for token in tokens)
            for text, tokens in tokenizer.rules.items()
            if text
        }
        # Special cases that affixes or spaces cut are looked for again among the finished tokens.
        self._phrases = {
            tuple(_split(text, lambda run: _paired(affixes.cut(run, {})))[0])
            for text in self._cases
            if not tokenizer.faster_heuristics or " " in text or affixes.occur_in(text)
        }
        self._lengths: dict[str, set[int]] = {}
        for phrase in self._phrases:
            self._lengths.setdefault(phrase[0], set()).add(len(phrase))
        spanning = [text for text in self._cases if text.strip() and re.search(r"\s", text)]
        self._spanning = re.compile("|".join(map(re.escape, spanning))) if spanning else None
        self._pairs_of = _Memory(self._cut).__getitem__
        self._met_phrase = False

    def __call__(self, text: str) -> Tokens:
        self._met_phrase = False
        words, spaces = _split(text, self._pairs_of)
        if self._met_phrase or (self._spanning and self._spanning.search(text)):
            self._mend(words, spaces)
        return words, spaces

    def _cut(self, run: str) -> tuple[Pairs, bool]:
        """Also says whether the result holds wherever the run occurs."""
        if run not in self._cases and self._affixes.cannot_cut(run):
            return (run, True), True
        words = self._affixes.cut(run, self._cases)
        for start, end in self._phrases_in(words):
            phrase = words[start:end]
            # A phrase that reaches into the next run can overrule this one, so the text decides.
            if self._cases.get("".join(phrase), phrase) != phrase:
                self._met_phrase = True
                return _paired(words), False
        return _paired(words), True

    def _phrases_in(self, words: Words) -> Iterator[tuple[int, int]]:
        for start, word in enumerate(words):
            for length in self._lengths.get(word, ()):
                if start + length <= len(words) and words[start : start + length] in self._phrases:
                    yield start, start + length

    def _mend(self, words: list[str], spaces: list[bool]) -> None:
        """Put special cases in place of their phrases. Of two that overlap, the longer wins."""
        covered: set[int] = set()
        chosen = []
        for start, end in sorted(self._phrases_in(tuple(words)), key=lambda p: (p[0] - p[1], p[0])):
            if start not in covered and end - 1 not in covered:
                chosen.append((start, end))
            covered.update(range(start, end))
        for start, end in sorted(chosen, reverse=True):
            if case := self._cases.get(joined(words[start:end], [*spaces[start : end - 1], False])):
                words[start:end] = case
                spaces[start : end - 1] = [False] * (len(case) - 1)


class Affixes:
    """Cuts one run of characters, by the steps under "How spaCy's tokenizer works" in its guide."""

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

    def marks_at_ends(self, run: str, most: int) -> int:
        """About how many prefixes and suffixes `cut` would take off, found in linear time."""
        start, stop, marks = 0, len(run), 0
        while start < stop and marks <= most:
            head = self._head(run[start : min(start + _AFFIX_REACH, stop)])
            tail = self._tail(run[max(stop - _AFFIX_REACH, start + head) : stop])
            if not head and not tail:
                break
            start, stop, marks = start + head, stop - tail, marks + 1
        return marks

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


def can_match_letters(rule: Any) -> bool:
    """False only if `rule`, such as a pattern's `search`, cannot match in a word of ASCII letters.

    This reads the tree of Python's own, private parser. Whatever it does not know may match.
    """
    pattern, parser = getattr(rule, "__self__", None), getattr(re, "_parser", None)
    # Without regard to case, the Kelvin sign matches a K.
    if parser is None or not isinstance(pattern, re.Pattern) or pattern.flags & re.IGNORECASE:
        return True
    return _sequence_can(parser.parse(pattern.pattern, pattern.flags))


def _sequence_can(items: Any) -> bool:
    return all(_item_can(str(kind), value) for kind, value in items)


def _item_can(kind: str, value: Any) -> bool:
    match kind:
        case "LITERAL":
            return value in _LETTERS
        case "RANGE":
            return any(value[0] <= letter <= value[1] for letter in _LETTERS)
        case "CATEGORY":
            return str(value) not in _NO_LETTERS
        case "IN":
            return any(_item_can(str(inner), member) for inner, member in value)
        case "BRANCH":
            return any(map(_sequence_can, value[1]))
        case "SUBPATTERN":
            _, flags, _, items = value
            return bool(flags) or _sequence_can(items)
        case "MAX_REPEAT" | "MIN_REPEAT":
            least, _, items = value
            return not least or _sequence_can(items)
        case "ASSERT":
            return _sequence_can(value[1])
    return True
