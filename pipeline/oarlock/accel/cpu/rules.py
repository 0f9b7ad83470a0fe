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
    lambda _, pipe: setattr(pipe, "lemmatize", _remembering(pipe.lemmatize)),
)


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
    """Most rules look at one token. Those are tried once for each word, tag and dependency."""

    def __init__(self, ruler: AttributeRuler) -> None:
        self._vocab = ruler.vocab
        self._local, self._others = Matcher(ruler.vocab), Matcher(ruler.vocab)
        self._known: dict[tuple[int, ...], list[tuple[int, int]]] = {}
        for number, rule in enumerate(ruler.patterns):
            patterns: Any = rule["patterns"]
            is_local = all(len(one) == 1 and set(one[0]) <= _FOLLOWS_FROM_KEY for one in patterns)
            (self._local if is_local else self._others).add(str(number), patterns)

    def __call__(self, doc: Doc) -> list[tuple[int, ...]]:
        keys = list(map(tuple, doc.to_array(_KEY).tolist()))
        if new := [key for key in dict.fromkeys(keys) if key not in self._known]:
            self._learn(new)
        found = self._matches(self._others, doc)
        found += [(*rule, at, at + 1) for at, key in enumerate(keys) for rule in self._known[key]]
        return sorted(found)

    def _learn(self, keys: list[tuple[int, ...]]) -> None:
        words = Doc(self._vocab, words=[self._vocab.strings[key[0]] for key in keys])
        values: Any = numpy.array([key[1:] for key in keys], "uint64")
        words.from_array(_KEY[1:], values)
        self._known.update({key: [] for key in keys})
        for number, name, start, _ in self._matches(self._local, words):
            self._known[keys[start]].append((number, name))

    def _matches(self, matcher: Matcher, doc: Doc) -> list[tuple[int, ...]]:
        found: Any = matcher(doc, allow_missing=True) if len(matcher) else []
        return [(int(self._vocab.strings[name]), name, start, end) for name, start, end in found]
