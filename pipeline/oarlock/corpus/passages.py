"""Texts that another corpus has too, but cut into other documents.

A test sentence may stand inside a long training document, or the sentences of a long test document
may each be a training document. No two of those texts are near duplicates.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy
import pyarrow as pa
import pyarrow.compute as pc

from oarlock import log
from oarlock.corpus.manifest import Corpus
from oarlock.corpus.near_duplicates import find_near_duplicates

PASSAGE_LENGTH = 32
"""A passage is a run of this many letters and digits, or about six words. It is a power of two."""
REPEATED = 0.9
"""A text is repeated if the other corpus has passages that cover this share of it."""
STRIDE = 4
"""To save memory, only every fourth passage of a test text is looked for, and its last one."""
QUOTED_PASSAGES = 32
"""A text that has so many of another's passages, or about twelve words in a row, quotes it."""
BOILERPLATE = 5
"""A passage that stands so often in the held-out texts says nothing of any one of them."""
_FIRST_IDEOGRAPH, _LETTERS_PER_IDEOGRAPH = 0x2E80, 3
_FILTER_BITS = 24
_BATCH_BYTES = 100_000
_MIXER = numpy.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class _Passages:
    """The passages of some texts, whose letters lie end to end."""

    hashes: numpy.ndarray
    starts: numpy.ndarray
    """Where each passage starts among the letters."""
    ends_of_texts: numpy.ndarray

    @property
    def texts(self) -> numpy.ndarray:
        """The number of each passage's text."""
        return self.ends_of_texts.searchsorted(self.starts, "right")

    def covered(self, is_known: numpy.ndarray) -> numpy.ndarray:
        """Return the share of each text's letters that lie in the known passages."""
        edges = numpy.zeros(self.ends_of_texts[-1] + 1, int)
        edges[self.starts[is_known]] += 1
        edges[self.starts[is_known] + PASSAGE_LENGTH] -= 1
        before = numpy.concatenate([[0], (edges.cumsum() > 0).cumsum()])
        counts = numpy.diff(before[self.ends_of_texts], prepend=0)
        return counts / numpy.maximum(numpy.diff(self.ends_of_texts, prepend=0), 1)


def find_seen(test: Corpus, train: Corpus) -> numpy.ndarray:
    """Return the positions of the test texts that training repeats, or has a near duplicate of."""
    return numpy.union1d(find_near_duplicates(test, train).positions, find_repeated(test, train))


def find_repeated(test: Corpus, train: Corpus) -> numpy.ndarray:
    """Return the positions of the test texts whose passages nearly all stand in `train`."""
    work = 2 * test.docs + train.docs
    with log.phase("Looking for repeated passages", work, "documents") as progress:
        hashes = [some.hashes for some in _passages_of(test, STRIDE, progress)]
        wanted = numpy.unique(numpy.concatenate([numpy.empty(0, "uint64"), *hashes]))
        if not len(wanted):
            return numpy.empty(0, int)
        # Most passages are not wanted, and this table says so faster than a search.
        may_be_wanted = numpy.zeros(1 << _FILTER_BITS, bool)
        may_be_wanted[wanted >> (64 - _FILTER_BITS)] = True
        is_found = numpy.zeros(len(wanted), bool)
        for some in _passages_of(train, 1, progress):
            candidates = numpy.sort(some.hashes[may_be_wanted[some.hashes >> (64 - _FILTER_BITS)]])
            at = numpy.minimum(wanted.searchsorted(candidates), len(wanted) - 1)
            is_found[at[wanted[at] == candidates]] = True
        shares = [
            some.covered(is_found[wanted.searchsorted(some.hashes)])
            for some in _passages_of(test, STRIDE, progress)
        ]
    return numpy.flatnonzero(numpy.concatenate(shares) >= REPEATED)


def find_quoting(corpus: Corpus, held_out: Corpus) -> numpy.ndarray:
    """Return the positions of the texts that hold a held-out text, or a long passage of one.

    Only the held-out passages are kept in memory. Those that many texts have are boilerplate.
    """
    with log.phase(
        "Looking for repeated passages", corpus.docs + held_out.docs, "documents"
    ) as shown:
        hashes, shares = [], []
        for some in _passages_of(held_out, 1, shown):
            texts = some.texts
            hashes.append(some.hashes)
            shares.append(1 / numpy.bincount(texts).clip(max=QUOTED_PASSAGES)[texts])
        known, first, counts = numpy.unique(
            numpy.concatenate(hashes), return_index=True, return_counts=True
        )
        if not len(known):
            return numpy.empty(0, int)
        weights = numpy.concatenate(shares)[first] * (counts < BOILERPLATE)
        is_quoting = []
        for some in _passages_of(corpus, 1, shown):
            at = known.searchsorted(some.hashes).clip(max=len(known) - 1)
            met = weights[at] * (known[at] == some.hashes)
            sums = numpy.bincount(some.texts, met, len(some.ends_of_texts))
            is_quoting.append((sums >= REPEATED) | (some.covered(met > 0) >= REPEATED))
    return numpy.flatnonzero(numpy.concatenate(is_quoting))


def _passages_of(corpus: Corpus, stride: int, progress: log.Phase) -> Iterator[_Passages]:
    for table in corpus.tables(["text"]):
        step = max(len(table) * _BATCH_BYTES // max(table.nbytes, 1), 1)
        for batch in filter(len, table.to_batches(step)):
            yield _passages(batch["text"], stride)
            progress.done += len(batch)


def _passages(texts: pa.Array, stride: int) -> _Passages:
    hashes, ends = _letters(texts)
    # Each round joins the hashes of two neighbouring runs into that of a run of twice the length.
    length = 1
    while length < PASSAGE_LENGTH:
        first = hashes[:-length] * _MIXER
        hashes = ((first ^ (first >> 32)) + hashes[length:]) * _MIXER
        length *= 2
    sizes = numpy.diff(ends, prepend=0)
    places = numpy.arange(ends[-1])
    left = numpy.repeat(ends, sizes) - places
    is_kept = left >= PASSAGE_LENGTH
    if stride > 1:
        offsets = numpy.repeat(sizes, sizes) - left
        is_kept &= (offsets % stride == 0) | (left == PASSAGE_LENGTH)
    return _Passages(hashes[places[is_kept]], places[is_kept], ends)


def _letters(texts: pa.Array) -> tuple[numpy.ndarray, numpy.ndarray]:
    """Return the code points of all letters and digits in lower case, and where each text's end.

    Spaces are left out too, because tokenizers and formats differ in them.
    """
    lower = pc.utf8_lower(texts)
    points = numpy.frombuffer("".join(lower.to_pylist()).encode("utf-32-le"), "uint32")
    distinct = numpy.flatnonzero(numpy.bincount(points))
    weights = numpy.zeros(distinct.max(initial=0) + 1, int)
    weights[distinct] = [_weight(point) for point in distinct.tolist()]
    counts = weights[points]
    before = numpy.concatenate([[0], counts.cumsum()])
    ends = before[pc.utf8_length(lower).to_numpy().cumsum()]
    return numpy.repeat(points.astype("uint64"), counts), ends


def _weight(point: int) -> int:
    """Return for how many letters a character counts."""
    if not chr(point).isalnum():
        return 0
    return _LETTERS_PER_IDEOGRAPH if point >= _FIRST_IDEOGRAPH else 1
