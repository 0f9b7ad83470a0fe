"""Faster rule-based components, which remember their result for a word that they have seen."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy
from spacy.attrs import IDS
from spacy.lang.en.lemmatizer import EnglishLemmatizer
from spacy.matcher import Matcher
from spacy.pipeline import AttributeRuler, Lemmatizer
from spacy.tokens import Doc

from oarlock.accel import Accelerator, Target
from oarlock.patches.internals import set_token_attrs

_OF_WORD, _OF_LABELS = ("ORTH", "TEXT", "LOWER", "IS_SPACE"), ("TAG", "DEP")
_ANNOTATION = {IDS[name] for name in ("LEMMA", "NORM", "POS", "TAG", "MORPH", "DEP")}


def _saved_pipes(target: Target, *kinds: type) -> list[tuple[str, Any]]:
    """Return the components of these classes, but none in training: callbacks may change rules."""
    if target.training:
        return []
    return [(name, pipe) for name, pipe in target.nlp.pipeline if type(pipe) in kinds]


def _attribute_rulers(target: Target) -> list[tuple[str, Any]]:
    """Return the rulers that set nothing but a token's own annotation."""
    return [
        (name, ruler)
        for name, ruler in _saved_pipes(target, AttributeRuler)
        if len(ruler.matcher) and all(set(some) <= _ANNOTATION for some in ruler.attrs)
    ]


def _rule_lemmatizers(target: Target) -> list[tuple[str, Any]]:
    lemmatizers = _saved_pipes(target, Lemmatizer, EnglishLemmatizer)
    return [named for named in lemmatizers if named[1].mode == "rule"]


def _take_over(make: Callable[[Any], Callable], target: Target, named: tuple[str, Any]) -> None:
    name, pipe = named
    annotate = make(pipe)

    def run(docs: list[Doc]) -> None:
        for doc in filter(len, docs):
            annotate(doc)

    target.runners[name] = run


def _keys_of(rows: numpy.ndarray) -> list[bytes]:
    """Return each row as bytes. Tuples would keep Python's garbage collector busy."""
    return rows.view(f"V{rows.itemsize * rows.shape[1]}").ravel().tolist()


class _Lemmas:
    """A rule lemmatizer's annotation. spaCy's own cache has the same key, but leaves words out."""

    def __init__(self, lemmatizer: Any) -> None:
        self._lemmatizer = lemmatizer
        self._known: dict[bytes, int] = {}
        # spaCy looks for each form in a list of all the words of its part of speech.
        index = lemmatizer.lookups.get_table("lemma_index", {})
        for key, words in list(index.items()):
            index[key] = frozenset(words) if isinstance(words, list) else words
        lemmatizer(Doc(lemmatizer.vocab))  # It checks its tables when it is first called.

    def __call__(self, doc: Any) -> None:
        lemmas = doc.to_array("LEMMA")
        places = numpy.flatnonzero((lemmas == 0) | self._lemmatizer.overwrite)
        keys = _keys_of(doc.to_array(["ORTH", "POS", "MORPH"])[places])
        for key, place in dict(zip(keys, places.tolist(), strict=True)).items():
            if key not in self._known:
                lemma = self._lemmatizer.lemmatize(doc[place])[0]
                self._known[key] = doc.vocab.strings.add(lemma)
        lemmas[places] = numpy.fromiter(map(self._known.__getitem__, keys), "uint64", len(keys))
        doc.from_array(["LEMMA"], lemmas)


class _Tests:
    """Numbered tests of one token, each tried once for a value of what it asks about."""

    def __init__(self, vocab: Any, attributes: tuple[str, ...]) -> None:
        self.passed: dict[Any, int] = {}
        """For each value that has been tried, a bit for each test that it passes."""
        self._attributes = attributes
        self._strings = vocab.strings
        self._matcher = Matcher(vocab)
        self._distinct: list[dict[str, Any]] = []
        self._bits: dict[int, int] = defaultdict(int)

    def add(self, number: int, token: dict[str, Any]) -> None:
        """Add the part of a pattern's token that asks about these attributes."""
        test = {name: token[name] for name in self._attributes if name in token}
        if test not in self._distinct:
            self._matcher.add(str(len(self._distinct)), [[test]])
            self._distinct.append(test)
        self._bits[self._strings[str(self._distinct.index(test))]] |= 1 << number

    def try_on(self, values: list[Any], doc: Doc) -> None:
        """Try all tests on a document that has one token with each of the values."""
        self.passed.update(dict.fromkeys(values, 0))
        for name, place, _ in _matches(self._matcher, doc):
            self.passed[values[place]] |= self._bits[name]


def _matches(matcher: Matcher, doc: Doc) -> Any:
    return matcher(doc, allow_missing=True) if len(matcher) and len(doc) else []


class _Attributes:
    """An attribute ruler's annotation.

    Most patterns ask only for a token's word, tag and dependency. Each token of such a pattern
    becomes a numbered test. Tokens that pass the same tests are of one kind, and get the same
    attributes from the patterns of one token.
    """

    def __init__(self, ruler: Any) -> None:
        self._ruler = ruler
        self._others = Matcher(ruler.vocab)
        self._of_words = _Tests(ruler.vocab, _OF_WORD)
        self._of_labels = _Tests(ruler.vocab, _OF_LABELS)
        self._patterns: list[tuple[int, range]] = []
        """Each such pattern's rule, and the numbers of its tests."""
        self._kinds: dict[bytes, int] = {}
        """For each word, tag and dependency, the bits of the tests that such a token passes."""
        self._effects: dict[int, tuple[list[int], dict[int, Any]]] = {}
        """For each kind, the rules that it matches alone, and what they set together."""
        tests = 0
        for rule, entry in enumerate(ruler.patterns):
            for pattern in entry["patterns"]:
                is_plain = all(set(token) <= {*_OF_WORD, *_OF_LABELS} for token in pattern)
                if not (is_plain and -len(pattern) <= ruler.indices[rule] < len(pattern)):
                    self._others.add(str(rule), [pattern])
                    continue
                self._patterns.append((rule, range(tests, tests + len(pattern))))
                for token in pattern:
                    self._of_words.add(tests, token)
                    self._of_labels.add(tests, token)
                    tests += 1
        self._longer = [(rule, some) for rule, some in self._patterns if len(some) > 1]
        self._beginnings = sum(1 << some[0] for _, some in self._longer)

    def __call__(self, doc: Any) -> None:
        keys = _keys_of(doc.to_array(["ORTH", *_OF_LABELS]))
        if new := [key for key in dict.fromkeys(keys) if key not in self._kinds]:
            self._learn(new)
        kinds = list(map(self._kinds.__getitem__, keys))
        further: dict[int, list[int]] = defaultdict(list)
        for rule, start, end in self._further_matches(doc, kinds):
            if not start - end <= self._ruler.indices[rule] < end - start:
                self._ruler(doc)  # It says which rule has its index outside its match.
                return
            further[range(start, end)[self._ruler.indices[rule]]].append(rule)
        effects = [self._effects[kind][1] for kind in kinds]
        for place, rules in further.items():
            effects[place] = self._together([*rules, *self._effects[kinds[place]][0]])
        deque(map(set_token_attrs, doc, effects), maxlen=0)

    def _further_matches(self, doc: Doc, kinds: list[int]) -> Iterator[tuple[int, int, int]]:
        """Yield the rule, the start and the end of each match that is not one kind's alone."""
        for name, start, end in _matches(self._others, doc):
            yield int(doc.vocab.strings[name]), start, end
        beginning = {kind for kind in set(kinds) if kind & self._beginnings}
        for start in [place for place, kind in enumerate(kinds) if kind in beginning]:
            for rule, tests in self._longer:
                end = start + len(tests)
                pairs = zip(kinds[start:end], tests, strict=False)
                if end <= len(kinds) and all(kind >> test & 1 for kind, test in pairs):
                    yield rule, start, end

    def _together(self, rules: list[int]) -> dict[int, Any]:
        """Return what some rules set. Of two that set the same, the later one wins."""
        return {
            name: value for rule in sorted(rules) for name, value in self._ruler.attrs[rule].items()
        }

    def _learn(self, keys: list[bytes]) -> None:
        vocab = self._ruler.vocab
        rows = numpy.frombuffer(b"".join(keys), "uint64").reshape(len(keys), -1)
        words, labels = rows[:, 0].tolist(), list(map(tuple, rows[:, 1:].tolist()))
        if new := [word for word in set(words) if word not in self._of_words.passed]:
            self._of_words.try_on(new, Doc(vocab, [vocab.strings[word] for word in new]))
        if new := [pair for pair in set(labels) if pair not in self._of_labels.passed]:
            labelled: Any = Doc(vocab, ["a"] * len(new))
            self._of_labels.try_on(new, labelled.from_array(_OF_LABELS, numpy.array(new, "uint64")))
        for key, word, pair in zip(keys, words, labels, strict=True):
            kind = self._kinds[key] = self._of_words.passed[word] & self._of_labels.passed[pair]
            if kind not in self._effects:
                alone = (one for one in self._patterns if len(one[1]) == 1)
                rules = [rule for rule, tests in alone if kind >> tests[0] & 1]
                self._effects[kind] = rules, self._together(rules)


ATTRIBUTE_RULER = Accelerator(
    "attribute ruler", _attribute_rulers, partial(_take_over, _Attributes)
)
LEMMATIZER = Accelerator("rule lemmatizer", _rule_lemmatizers, partial(_take_over, _Lemmas))
