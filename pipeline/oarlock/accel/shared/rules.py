"""Rule-based components, which need not think twice about a word that they have seen."""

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
    """None in a training, whose callbacks may change the rules."""
    return [] if target.training else [p for _, p in target.nlp.pipeline if type(p) in kinds]


ATTRIBUTE_RULER = Accelerator(
    "attribute ruler",
    lambda target: [one for one in _saved_pipes(target, AttributeRuler) if len(one.matcher)],
    lambda _, ruler: setattr(ruler, "match", _Matches(ruler)),
)
LEMMATIZER = Accelerator(
    "rule lemmatizer",
    lambda target: [
        p for p in _saved_pipes(target, Lemmatizer, EnglishLemmatizer) if p.mode == "rule"
    ],
    lambda _, pipe: _speed_up(pipe),
)


def _speed_up(lemmatizer: Any) -> None:
    lemmatizer.lemmatize = _remembering(lemmatizer.lemmatize)
    # spaCy looks for each form in a list of all the words of its part of speech.
    index = lemmatizer.lookups.get_table("lemma_index", {})
    for key, words in list(index.items()):
        index[key] = frozenset(words) if isinstance(words, list) else words


def _remembering(lemmatize: Callable[[Token], list[str]]) -> Callable[[Token], list[str]]:
    """spaCy's own cache has this key, but leaves out the words that keep their form."""
    known: dict[tuple[int, int, int], list[str]] = {}

    def remembered(token: Any) -> list[str]:
        key = token.orth, token.pos, token.morph.key
        if key not in known:
            known[key] = lemmatize(token)
        return known[key]

    return remembered


class _Matches:
    """Most patterns ask only for a token's word, tag and dependency, which are tried once."""

    def __init__(self, ruler: AttributeRuler) -> None:
        self._vocab = ruler.vocab
        self._local, self._others = Matcher(ruler.vocab), Matcher(ruler.vocab)
        self._known: dict[tuple[int, ...], frozenset[int]] = {}
        """The numbers of the tests that such a token passes."""
        self._begun: dict[int, tuple[int, int, int]] = {}
        """For the first test of a pattern: its rule's number and name, and its length."""
        for number, rule in enumerate(ruler.patterns):
            patterns: Any = rule["patterns"]
            if not all(set(token) <= _FOLLOWS_FROM_KEY for one in patterns for token in one):
                self._others.add(str(number), patterns)
                continue
            for pattern in patterns:
                self._begun[len(self._local)] = (
                    number,
                    self._vocab.strings.add(str(number)),
                    len(pattern),
                )
                for token in pattern:
                    self._local.add(str(len(self._local)), [[token]])

    def __call__(self, doc: Doc) -> list[tuple[int, ...]]:
        keys = list(map(tuple, doc.to_array(_KEY).tolist()))
        if new := [key for key in dict.fromkeys(keys) if key not in self._known]:
            self._learn(new)
        passed = [*map(self._known.__getitem__, keys), frozenset[int]()]
        found = set(self._matches(self._others, doc))
        for at, tests in enumerate(passed):
            for test in tests:
                number, name, size = self._begun.get(test, (0, 0, 0))
                if size == 1 or (size and all(test + n in passed[at + n] for n in range(1, size))):
                    found.add((number, name, at, at + size))
        return sorted(found)

    def _learn(self, keys: list[tuple[int, ...]]) -> None:
        words = Doc(self._vocab, words=[self._vocab.strings[key[0]] for key in keys])
        values: Any = numpy.array([key[1:] for key in keys], "uint64")
        words.from_array(_KEY[1:], values)
        self._known.update(dict.fromkeys(keys, frozenset()))
        for test, _, start, _ in self._matches(self._local, words):
            self._known[keys[start]] |= {test}

    def _matches(self, matcher: Matcher, doc: Doc) -> list[tuple[int, ...]]:
        found: Any = matcher(doc, allow_missing=True) if len(matcher) else []
        return [(int(self._vocab.strings[name]), name, start, end) for name, start, end in found]
