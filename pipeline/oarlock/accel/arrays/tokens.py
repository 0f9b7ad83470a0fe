"""The tokens of a table's documents, as the arrays that a model and a scorer read.

A token's place is its offset in the bytes of all the words, end to end and without spaces. The gold
and the predicted tokens cut the same bytes, so their places align them.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import repeat
from typing import Any

import numpy
import pyarrow as pa
import pyarrow.compute as pc
from spacy import attrs
from spacy.language import Language
from spacy.tokenizer import Tokenizer  # type: ignore[import-not-found]
from spacy.tokens import Doc

from oarlock.accel.shared.tokenizer import Splitter

REMEMBERED = 200_000
"""The tokens of so many runs of characters are kept, and then all are forgotten."""


@dataclass(frozen=True)
class Tokenized:
    """The plain documents of a table, which are those that need no Doc, with their tokens."""

    is_plain: numpy.ndarray
    """This has an entry for each row that was given. All else is of the plain ones alone."""
    table: pa.Table
    features: numpy.ndarray
    """Each predicted token has a row of its attributes."""
    ends: numpy.ndarray
    """Where each document's predicted tokens stop."""
    edges: numpy.ndarray
    """The place where each predicted token starts, and then the end of the last."""
    gold_ends: numpy.ndarray
    gold_edges: numpy.ndarray

    def gold(self, column: str) -> pa.Array:
        """Return a column's value for each gold token. No document may lack the column."""
        return self.table[column].combine_chunks().flatten()

    @cached_property
    def overlapping(self) -> tuple[numpy.ndarray, numpy.ndarray]:
        """For each predicted token, the first gold token that it overlaps, and the last."""
        first = self.gold_edges.searchsorted(self.edges[:-1], "right") - 1
        return first, self.gold_edges.searchsorted(self.edges[1:], "left") - 1


def reads_only_words(attributes: list[Any]) -> bool:
    """Say whether these attributes of a token follow from its word, its norm and its space."""
    numbers = [attrs.intify_attr(name) or 0 for name in attributes]
    return all(0 < number <= attrs.LENGTH or number == attrs.SPACY for number in numbers)


class ArrayTokenizer:
    """Gives documents the tokens that spaCy's reader would, by those of each distinct run.

    A run is the characters between two spaces. spaCy's tokenizer cuts each on its own, except where
    a special case spans several tokens. A document with such a run is not plain, and neither is one
    with white space in a word.
    """

    def __init__(
        self,
        nlp: Language,
        attributes: list[Any],
        spellings: dict[int, str] | None = None,
        is_kept: bool = False,
    ) -> None:
        """`spellings` gets the string of each value of the last attribute.

        They stay only until the next call, unless the arrays are of a training, which `is_kept`.
        """
        self._nlp = nlp
        self._spellings = spellings
        self._is_kept = is_kept
        self._attributes = [attrs.intify_attr(name) for name in attributes]
        self._forget()

    def __call__(self, table: pa.Table, is_wanted: numpy.ndarray | None = None) -> Tokenized:
        """Tokenize the plain documents, of those that are wanted."""
        is_plain = numpy.ones(len(table), bool) if is_wanted is None else is_wanted.copy()
        while True:
            some = table if is_plain.all() else table.filter(is_plain)
            words = some["words"].combine_chunks()
            gold_ends = words.value_lengths().to_numpy().cumsum(dtype="int64")
            flat = pa.concat_arrays([words.flatten()])  # Its offsets now start at zero.
            gold_edges = numpy.frombuffer(flat.buffers()[1], "int32", len(flat) + 1)
            spaces, is_whole = _spaces_of(some["spaces"].combine_chunks(), gold_ends)
            is_last = spaces.copy()
            is_last[gold_ends - 1] = True
            last_words = numpy.flatnonzero(is_last)
            runs = self._runs(flat, gold_edges, last_words, is_whole[last_words])
            odd_words = [last_words[runs < 0], numpy.flatnonzero(numpy.diff(gold_edges) == 0)]
            odd = gold_ends.searchsorted(numpy.concatenate(odd_words), "right")
            if not len(odd):
                break
            is_plain[numpy.flatnonzero(is_plain)[odd]] = False
        counts = self._firsts[runs + 1] - self._firsts[runs]
        run_ends = counts.cumsum()
        tokens = numpy.repeat(self._firsts[runs + 1] - run_ends, counts)
        tokens += numpy.arange(len(tokens))
        features = self._tokens[tokens, :-1]
        if attrs.SPACY in self._attributes:
            column = features[:, self._attributes.index(attrs.SPACY)]
            column[:] = 0
            column[run_ends - 1] = spaces[last_words]
        ends = run_ends[last_words.searchsorted(gold_ends - 1)]
        edges = numpy.concatenate([[0], self._tokens[tokens, -1].cumsum(dtype="int64")])
        return Tokenized(is_plain, some, features, ends, edges, gold_ends, gold_edges)

    def _forget(self) -> None:
        if self._spellings and not self._is_kept:
            self._spellings.clear()
        self._numbers: tuple[dict[str, int], dict[str, int]] = {}, {}
        """The number of each run that is cut, and of each that is one word. -1 is not plain."""
        self._runs_known = 0
        self._firsts = numpy.zeros(1, "int64")
        """Where each run's tokens start."""
        self._tokens = numpy.empty((0, len(self._attributes) + 1), "uint64")
        """Each token's attributes, and then its number of bytes."""

    def _runs(
        self, words: pa.Array, edges: numpy.ndarray, last_words: numpy.ndarray, is_whole: Any
    ) -> numpy.ndarray:
        """Return the number of the run that ends at each of the last words."""
        if sum(map(len, self._numbers)) > REMEMBERED:
            self._forget()
        offsets = pa.py_buffer(edges[numpy.concatenate([[0], last_words + 1])])
        runs = pa.StringArray.from_buffers(len(last_words), offsets, words.buffers()[2])
        found = numpy.empty(len(runs), "int64")
        for whole, numbers in enumerate(self._numbers):
            if (chosen := is_whole == whole).any():
                encoded = runs.filter(chosen).dictionary_encode()
                distinct = encoded.dictionary.to_pylist()
                if new := [run for run in distinct if run not in numbers]:
                    self._learn(new, bool(whole))
                known = numpy.fromiter(map(numbers.__getitem__, distinct), "int64", len(distinct))
                found[chosen] = known[encoded.indices.to_numpy()]
        return found

    def _learn(self, runs: list[str], is_whole: bool) -> None:
        """Have spaCy make the tokens of new runs, without leaving their words in its vocabulary."""
        numbers = self._numbers[is_whole]
        numbers.update(zip(runs, repeat(-1)))
        runs = [run for run in runs if run.split() == [run]]
        if is_whole:
            words, others = runs, []
        elif self._splitter:
            words = list(filter(self._splitter.is_one_plain_word, runs))
            others = [run for run in runs if not self._splitter.is_one_plain_word(run)]
            others = list(filter(self._splitter.is_cut_alike_anywhere, others))
        else:
            return
        with self._nlp.memory_zone():
            rows = [self._rows_of(Doc(self._nlp.vocab, words), words)]
            for run in others:
                doc = self._nlp.tokenizer(run)
                rows.append(self._rows_of(doc, [token.text for token in doc]))
        first, count = self._runs_known, len(words) + len(others)
        numbers.update(zip([*words, *others], range(first, first + count), strict=True))
        self._runs_known += count
        used = self._firsts[first]
        sizes = numpy.array([1] * len(words) + [len(some) for some in rows[1:]], "int64")
        self._firsts = _with_rows(self._firsts, first + 1, used + sizes.cumsum())
        self._tokens = _with_rows(self._tokens, used, numpy.concatenate(rows))

    def _rows_of(self, doc: Any, words: list[str]) -> numpy.ndarray:
        rows = doc.to_array([*self._attributes, attrs.LENGTH])
        rows[:, -1] = [len(word.encode()) for word in words]
        if self._spellings is not None:
            keys = rows[:, -2].tolist()
            self._spellings.update(zip(keys, map(doc.vocab.strings.__getitem__, keys), strict=True))
        return rows

    @cached_property
    def _splitter(self) -> Splitter | None:
        is_spacys = type(self._nlp).make_doc is Language.make_doc
        tokenizer = self._nlp.tokenizer
        return Splitter(tokenizer) if is_spacys and type(tokenizer) is Tokenizer else None


def _spaces_of(spaces: pa.Array, ends: numpy.ndarray) -> tuple[numpy.ndarray, numpy.ndarray]:
    """Say for each word whether a space follows it, and whether its text is not to be tokenized.

    As in spaCy's reader, words without known spaces stay as they are.
    """
    is_whole = numpy.repeat(flags(spaces.is_null()), numpy.diff(ends, prepend=0))
    follows = is_whole.copy()
    follows[~is_whole] = flags(pc.fill_null(spaces.flatten(), False))
    return follows, is_whole


def flags(booleans: pa.Array) -> numpy.ndarray:
    """Return Arrow's booleans, of which none is null, as NumPy's."""
    return booleans.to_numpy(zero_copy_only=False)


def _with_rows(array: numpy.ndarray, start: int, rows: numpy.ndarray) -> numpy.ndarray:
    """Write rows to the array from `start` on, or to a larger copy of it. Return that array."""
    if start + len(rows) > len(array):
        array = numpy.resize(array, (2 * (start + len(rows)), *array.shape[1:]))
    array[start : start + len(rows)] = rows
    return array
