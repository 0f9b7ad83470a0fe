"""Faster rule-based components, which remember their result for a word that they have seen."""

from collections.abc import Callable
from typing import Any

import numpy
from spacy.lang.en.lemmatizer import EnglishLemmatizer
from spacy.matcher import Matcher
from spacy.pipeline import AttributeRuler, Lemmatizer
from spacy.tokens import Doc, Token

from oarlock.accel import Accelerator, Target

_KEY: Any = ["ORTH", "TAG", "DEP"]
_FOLLOWS_FROM_KEY = {*_KEY, "TEXT", "LOWER", "IS_SPACE"}


def _saved_pipes(target: Target, *kinds: type) -> list[Any]:
    """Return the components of these classes, but none in training: callbacks may change rules."""
    if target.training:
        return []
    return [pipe for _, pipe in target.nlp.pipeline if type(pipe) in kinds]


def _attribute_rulers(target: Target) -> list[Any]:
    return [ruler for ruler in _saved_pipes(target, AttributeRuler) if len(ruler.matcher)]


def _rule_lemmatizers(target: Target) -> list[Any]:
    lemmatizers = _saved_pipes(target, Lemmatizer, EnglishLemmatizer)
    return [lemmatizer for lemmatizer in lemmatizers if lemmatizer.mode == "rule"]


def _speed_up_ruler(_: Target, ruler: Any) -> None:
    ruler.match = _Matches(ruler)


def _speed_up_lemmatizer(_: Target, lemmatizer: Any) -> None:
    lemmatizer.lemmatize = _remembering(lemmatizer.lemmatize)
    # spaCy looks for each form in a list of all the words of its part of speech.
    index = lemmatizer.lookups.get_table("lemma_index", {})
    for key, words in list(index.items()):
        index[key] = frozenset(words) if isinstance(words, list) else words


ATTRIBUTE_RULER = Accelerator("attribute ruler", _attribute_rulers, _speed_up_ruler)
LEMMATIZER = Accelerator("rule lemmatizer", _rule_lemmatizers, _speed_up_lemmatizer)


def _remembering(lemmatize: Callable[[Token], list[str]]) -> Callable[[Token], list[str]]:
    """Cache lemmas under spaCy's own key. Its cache leaves out the words that keep their form."""
    known: dict[tuple[int, int, int], list[str]] = {}

    def remembered(token: Any) -> list[str]:
        key = token.orth, token.pos, token.morph.key
        if key not in known:
            known[key] = lemmatize(token)
        return known[key]

    return remembered


class _Matches:
    """A replacement for an attribute ruler's `match`.

    Most patterns ask only for a token's word, tag and dependency. Each token of such a pattern
    becomes a numbered test, which is tried once for each combination of the three.
    """

    def __init__(self, ruler: AttributeRuler) -> None:
        self._vocab = ruler.vocab
        self._tests = Matcher(ruler.vocab)
        self._others = Matcher(ruler.vocab)
        self._known: dict[tuple[int, ...], frozenset[int]] = {}
        """For each word, tag and dependency, the numbers of the tests that such a token passes."""
        self._first_tests: dict[int, tuple[int, int, int]] = {}
        """For the first test of each pattern, its rule's number and name, and its length."""
        for number, rule in enumerate(ruler.patterns):
            patterns: Any = rule["patterns"]
            tokens = (token for pattern in patterns for token in pattern)
            if not all(set(token) <= _FOLLOWS_FROM_KEY for token in tokens):
                self._others.add(str(number), patterns)
                continue
            for pattern in patterns:
                name = self._vocab.strings.add(str(number))
                self._first_tests[len(self._tests)] = number, name, len(pattern)
                for token in pattern:
                    self._tests.add(str(len(self._tests)), [[token]])

    def __call__(self, doc: Doc) -> list[tuple[int, ...]]:
        keys = list(map(tuple, doc.to_array(_KEY).tolist()))
        if new := [key for key in dict.fromkeys(keys) if key not in self._known]:
            self._learn(new)
        # The empty set stops a pattern that would run past the end of the document.
        passed = [*map(self._known.__getitem__, keys), frozenset[int]()]
        matches = set(self._matches(self._others, doc))
        for at, tests in enumerate(passed):
            for test in tests:
                if test not in self._first_tests:
                    continue
                number, name, size = self._first_tests[test]
                if size == 1 or all(test + n in passed[at + n] for n in range(1, size)):
                    matches.add((number, name, at, at + size))
        return sorted(matches)

    def _learn(self, keys: list[tuple[int, ...]]) -> None:
        """Try every test on a token with each of these keys, and remember which it passes."""
        words = Doc(self._vocab, words=[self._vocab.strings[key[0]] for key in keys])
        values: Any = numpy.array([key[1:] for key in keys], "uint64")
        words.from_array(_KEY[1:], values)
        self._known.update(dict.fromkeys(keys, frozenset()))
        for test, _, start, _ in self._matches(self._tests, words):
            self._known[keys[start]] |= {test}

    def _matches(self, matcher: Matcher, doc: Doc) -> list[tuple[int, ...]]:
        """Return each match's number, which is its name as an integer, its name, start and end."""
        matches: Any = matcher(doc, allow_missing=True) if len(matcher) else []
        return [(int(self._vocab.strings[name]), name, start, end) for name, start, end in matches]
