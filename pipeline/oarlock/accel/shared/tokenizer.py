"""Texts to words and spaces by the rules of a spaCy tokenizer, without making a Doc.

spaCy cuts each run of characters between white space on its own, so the result for a run can be
remembered. Its own cache is full after 10,000 runs, and each new word costs it a lexeme besides.
"""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, lru_cache, reduce
from operator import iadd
from string import ascii_letters
from typing import Any

from oarlock.corpus.schema import joined

REMEMBERED = 150_000
"""This many runs are kept in each of two generations. A run that is in neither is cut again."""
LONGEST_REMEMBERED = 100
_AFFIX_REACH = 24

Tokens = tuple[list[str], list[bool]]
Pairs = tuple[Any, ...]
"""Each word of a run alternates with whether a space follows it. A space follows the last."""

_GAPS = re.compile(r"(\s{2,}|[^\S ]|\A | \Z)")
"""This matches all white space other than one space between two runs."""
Words = tuple[str, ...]
_LETTERS = [ord(letter) for letter in ascii_letters]
_NO_LETTERS = ("CATEGORY_DIGIT", "CATEGORY_SPACE", "CATEGORY_NOT_WORD")


def _nothing(text: str) -> tuple[()]:
    return ()


def _split(text: str, pairs_of: Callable[[str], Pairs]) -> Tokens:
    """Return a text's words and spaces, given a function that cuts one run.

    One space after a word belongs to that word. Other white space is cut like any run.
    """
    runs = text.split()
    pairs: list[Any] = []
    if runs and " ".join(runs) == text:
        reduce(iadd, map(pairs_of, runs), pairs)
        pairs[-1] = False
        return pairs[::2], pairs[1::2]
    parts = _GAPS.split(text)
    for between_gaps, gap in zip(parts[::2], [*parts[1::2], ""], strict=True):
        if between_gaps:
            reduce(iadd, map(pairs_of, between_gaps.split(" ")), pairs)
            pairs[-1] = gap.startswith(" ")
            gap = gap.removeprefix(" ")
        if gap:
            pairs += pairs_of(gap)
            pairs[-1] = False
    return pairs[::2], pairs[1::2]


def _paired(words: Words) -> Pairs:
    pairs: list[Any] = [False] * (2 * len(words))
    pairs[::2] = words
    pairs[-1] = True
    return tuple(pairs)


class _Memory(dict[str, Pairs]):
    """The cache of cut runs. It is a dict, so that a known run costs no call of Python code."""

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
    """A function from a text to the tokens that `tokenizer` gives, if that is spaCy's own class."""

    def __init__(self, tokenizer: Any, rules: Mapping[str, Any] | None = None) -> None:
        """`rules` are special cases to use in place of the tokenizer's own."""
        from spacy.attrs import ORTH, intify_attrs

        self._affixes = Affixes(tokenizer)
        self._cases: dict[str, Words] = {
            text: tuple(intify_attrs(token)[ORTH] for token in tokens)
            for text, tokens in (rules or tokenizer.rules).items()
            if text
        }
        self._sorted_cases = sorted(self._cases)
        self._all_are_phrases = not tokenizer.faster_heuristics
        self._phrase_of = cache(self._find_phrase)
        self._phrases_from = lru_cache(REMEMBERED // 10)(self._find_phrases)
        spanning = [text for text in self._cases if text.strip() and re.search(r"\s", text)]
        self._spanning = re.compile("|".join(map(re.escape, spanning))) if spanning else None
        self._starts_of_spanning = tuple(text.split()[0] for text in spanning)
        self._pairs_of = _Memory(self._cut).__getitem__
        self._met_phrase = False

    def __call__(self, text: str) -> Tokens:
        self._met_phrase = False
        words, spaces = _split(text, self._pairs_of)
        if self._met_phrase or (self._spanning and self._spanning.search(text)):
            self._mend(words, spaces)
        return words, spaces

    def is_one_plain_word(self, run: str) -> bool:
        """Say whether it is plain at a glance that a run is one token, with no special case."""
        return self._is_uncut(run) and not run.endswith(self._starts_of_spanning)

    def is_cut_alike_anywhere(self, run: str) -> bool:
        """Say whether a run's tokens are the same whatever stands around it."""
        return self._cut(run)[1] and not run.endswith(self._starts_of_spanning)

    def _is_uncut(self, run: str) -> bool:
        return run not in self._cases and self._affixes.cannot_cut(run)

    def _cut(self, run: str) -> tuple[Pairs, bool]:
        """Cut a run, and say whether the result holds wherever the run occurs."""
        if self._is_uncut(run):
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
        """Yield the start and end of each place where the words are a special case's phrase."""
        for start, word in enumerate(words):
            for length, phrases in self._phrases_from(word):
                if words[start : start + length] in phrases:
                    yield start, start + length

    def _find_phrases(self, word: str) -> tuple[tuple[int, set[Words]], ...]:
        """Return the phrases that start with a word, by their length.

        They are found when the word is met, because some languages have many thousands.
        """
        found: dict[int, set[Words]] = {}
        cases = self._sorted_cases
        place = bisect_left(cases, word)
        while place < len(cases) and cases[place].startswith(word):
            if (phrase := self._phrase_of(cases[place])) and phrase[0] == word:
                found.setdefault(len(phrase), set()).add(phrase)
            place += 1
        return tuple(found.items())

    def _find_phrase(self, case: str) -> Words:
        """Return what affixes and spaces cut a special case into, or nothing if they leave it.

        Such a phrase is looked for again among the finished tokens.
        """
        if not (self._all_are_phrases or " " in case or self._affixes.occur_in(case)):
            return ()
        return tuple(_split(case, lambda run: _paired(self._affixes.cut(run, {})))[0])

    def _mend(self, words: list[str], spaces: list[bool]) -> None:
        """Put special cases in place of their phrases. Of two that overlap, the longer wins."""
        covered: set[int] = set()
        chosen = []
        places = self._phrases_in(tuple(words))
        longest_first = sorted(places, key=lambda place: (place[0] - place[1], place[0]))
        for start, end in longest_first:
            if start not in covered and end - 1 not in covered:
                chosen.append((start, end))
            covered.update(range(start, end))
        for start, end in sorted(chosen, reverse=True):
            text = joined(words[start:end], [*spaces[start : end - 1], False])
            if case := self._cases.get(text):
                words[start:end] = case
                spaces[start : end - 1] = [False] * (len(case) - 1)


class Affixes:
    """A tokenizer's rules for prefixes, suffixes and infixes, which cut one run of characters.

    The steps are those under "How spaCy's tokenizer works" in spaCy's guide.
    """

    def __init__(self, tokenizer: Any) -> None:
        cutting = tokenizer.prefix_search, tokenizer.suffix_search, tokenizer.infix_finditer
        self._prefix, self._suffix, self._infixes = (rule or _nothing for rule in cutting)
        self._is_token = tokenizer.token_match or _nothing
        self._is_url = tokenizer.url_match or _nothing
        self._spares_letters = not any(map(can_match_letters, filter(None, cutting)))

    def occur_in(self, text: str) -> bool:
        """Say whether a text has a prefix, a suffix or an infix."""
        return bool(
            self._prefix_length(text) or self._suffix_length(text) or any(self._infixes(text))
        )

    def cannot_cut(self, text: str) -> bool:
        """Say whether a text is all ASCII letters, and no rule can match in such a text.

        Most words are only letters, and this takes a hundredth of the time of the rules.
        """
        return self._spares_letters and text.isalpha() and text.isascii()

    def cut(self, rest: str, cases: Mapping[str, Words]) -> Words:
        """Return the words of a run. A special case ends the cutting, and brings its own words."""
        before: list[str] = []
        after: list[str] = []
        while rest and rest not in cases and not self.cannot_cut(rest) and not self._is_token(rest):
            head = self._prefix_length(rest)
            tail = 0 if head and rest[head:] in cases else self._suffix_length(rest[head:])
            if not head and not tail:
                break
            if tail:
                after.append(rest[-tail:])
                rest = rest[:-tail]
            if head and not (tail and rest in cases):
                before.append(rest[:head])
                rest = rest[head:]
        middle = cases.get(rest) or self._cut_at_infixes(rest)
        return (*before, *middle, *reversed(after))

    def marks_at_ends(self, run: str, most: int) -> int:
        """Estimate, in linear time, how many prefixes and suffixes `cut` would take off.

        A prefix and a suffix that come off together count as one. Counting stops above `most`.
        """
        start, stop, marks = 0, len(run), 0
        while start < stop and marks <= most:
            head = self._prefix_length(run[start : min(start + _AFFIX_REACH, stop)])
            tail = self._suffix_length(run[max(stop - _AFFIX_REACH, start + head) : stop])
            if not head and not tail:
                break
            start += head
            stop -= tail
            marks += 1
        return marks

    def _prefix_length(self, text: str) -> int:
        match: Any = self._prefix(text)
        return match.end() - match.start() if match else 0

    def _suffix_length(self, text: str) -> int:
        match: Any = self._suffix(text)
        return match.end() - match.start() if match else 0

    def _cut_at_infixes(self, text: str) -> Sequence[str]:
        if not text:
            return ()
        if self.cannot_cut(text) or self._is_token(text) or self._is_url(text):
            return (text,)
        infixes: Any = self._infixes(text)
        cuts: list[int] = []
        for infix in infixes:
            if infix.start() > 0:
                cuts += infix.start(), infix.end()
        edges = zip([0, *cuts], [*cuts, len(text)], strict=True)
        return [text[start:end] for start, end in edges if start < end]


def can_match_letters(rule: Any) -> bool:
    """Say whether `rule`, such as a pattern's `search`, may match in a word of ASCII letters.

    The answer is False only if it cannot. This reads the tree of Python's own, private parser, and
    whatever it does not know may match.
    """
    pattern = getattr(rule, "__self__", None)
    parser = getattr(re, "_parser", None)
    # Without regard to case, the Kelvin sign matches a K.
    if parser is None or not isinstance(pattern, re.Pattern) or pattern.flags & re.IGNORECASE:
        return True
    return _sequence_can_match(parser.parse(pattern.pattern, pattern.flags))


def _sequence_can_match(items: Any) -> bool:
    return all(_item_can_match(str(kind), value) for kind, value in items)


def _item_can_match(kind: str, value: Any) -> bool:
    match kind:
        case "LITERAL":
            return value in _LETTERS
        case "RANGE":
            return any(value[0] <= letter <= value[1] for letter in _LETTERS)
        case "CATEGORY":
            return str(value) not in _NO_LETTERS
        case "IN":
            return any(_item_can_match(str(inner), member) for inner, member in value)
        case "BRANCH":
            return any(map(_sequence_can_match, value[1]))
        case "SUBPATTERN":
            _, flags, _, items = value
            return bool(flags) or _sequence_can_match(items)
        case "MAX_REPEAT" | "MIN_REPEAT":
            least, _, items = value
            return not least or _sequence_can_match(items)
        case "ASSERT":
            return _sequence_can_match(value[1])
    return True
