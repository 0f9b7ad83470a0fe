"""Texts of one corpus that are nearly those of another, by MinHash of their character n-grams."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from tempfile import TemporaryFile

import numpy

from oarlock import log
from oarlock.corpus.manifest import Corpus

NGRAM_LENGTH = 4
SIMILAR = 0.7
"""Two texts are near duplicates if they have at least this fraction of their n-grams in common."""
BANDS, ROWS = 16, 4
"""Texts are compared if all hashes of one band agree. At `SIMILAR`, 99% of pairs are."""
BLOCK_DOCS = 20_000
CANDIDATES_PER_BAND = 3
"""Of the texts of a block that agree with another in a band, this many are compared with it."""
_NOT_LETTERS = re.compile(r"[\W_]+")
_FACTORS = numpy.random.default_rng(0).integers(1 << 32, size=BANDS * ROWS, dtype="uint32") | 1
_MIXER = numpy.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class NearDuplicates:
    """The documents that have a near duplicate in the other corpus.

    The arrays hold each such document's position, the position of its nearest duplicate, and the
    similarity of the two.
    """

    positions: numpy.ndarray
    others: numpy.ndarray
    similarities: numpy.ndarray


def find_near_duplicates(test: Corpus, train: Corpus) -> NearDuplicates:
    """Find the documents of `test` that have a near duplicate in `train`.

    Each text is hashed once. The signatures of `test` wait on disk, and are read again for each
    block of `train`.
    """
    nearest = numpy.zeros(test.docs, "int64")
    most_equal = numpy.zeros(test.docs, "uint8")
    with (
        log.phase("Looking for near duplicates", test.docs + train.docs, "documents") as progress,
        TemporaryFile() as spool,
    ):
        test_starts = []
        for test_start, test_block in _blocks(test, progress):
            numpy.save(spool, test_block)
            test_starts.append(test_start)
        for train_start, train_block in _blocks(train, progress):
            keys = _band_keys(train_block)
            order = keys.argsort(axis=1, kind="stable")
            keys = numpy.take_along_axis(keys, order, axis=1)
            spool.seek(0)
            for test_start in test_starts:
                test_block = numpy.load(spool)
                for in_test, in_train in _candidates(_band_keys(test_block), keys, order):
                    equal = (test_block[in_test] == train_block[in_train]).sum(axis=1)
                    is_nearer = equal > most_equal[test_start + in_test]
                    improved = test_start + in_test[is_nearer]
                    nearest[improved] = train_start + in_train[is_nearer]
                    most_equal[improved] = equal[is_nearer]
    positions = numpy.flatnonzero(most_equal >= SIMILAR * BANDS * ROWS)
    return NearDuplicates(positions, nearest[positions], most_equal[positions] / (BANDS * ROWS))


def _candidates(
    test_keys: numpy.ndarray, sorted_train_keys: numpy.ndarray, train_order: numpy.ndarray
) -> Iterator[tuple[numpy.ndarray, numpy.ndarray]]:
    """Yield the pairs of texts that agree in a band, as positions in the test and train blocks."""
    for wanted, known, order in zip(test_keys, sorted_train_keys, train_order, strict=True):
        in_test = numpy.arange(len(wanted))
        at = known.searchsorted(wanted)
        for _ in range(CANDIDATES_PER_BAND):
            agrees = (at < len(known)) & (known.take(at, mode="clip") == wanted[in_test])
            in_test = in_test[agrees]
            yield in_test, order[at[agrees]]
            at = at[agrees] + 1


def _blocks(corpus: Corpus, progress: log.Phase) -> Iterator[tuple[int, numpy.ndarray]]:
    """Yield the signatures in blocks, each with the position of its first document."""
    start = 0
    held: list[numpy.ndarray] = []
    for table in corpus.tables(["text"]):
        step = max(len(table) * 50_000 // max(table.nbytes, 1), 1)  # This much fits in the cache.
        for batch in table.to_batches(step):
            held.append(_signatures(batch["text"].to_pylist()))
            progress.done += len(batch)
        if (count := sum(map(len, held))) >= BLOCK_DOCS:
            yield start, numpy.concatenate(held)
            start += count
            held = []
    if held:
        yield start, numpy.concatenate(held)


def _signatures(texts: list[str]) -> numpy.ndarray:
    """Return a row of MinHash values for each text, ignoring its case and punctuation."""
    plain = [
        (_NOT_LETTERS.sub(" ", text.casefold()).strip() or text).ljust(NGRAM_LENGTH)
        for text in texts
    ]
    points = numpy.frombuffer("".join(plain).encode("utf-32-le"), "uint32").astype("uint64")
    ngrams = numpy.zeros(len(points), "uint64")
    for shift in range(NGRAM_LENGTH):
        ngrams = (ngrams + numpy.roll(points, -shift)) * _MIXER
    ends = numpy.cumsum(list(map(len, plain)))
    # The last n-grams of a text would reach into the next.
    ngrams = numpy.delete(ngrams, (ends[:, None] - numpy.arange(1, NGRAM_LENGTH)).ravel())
    starts = numpy.concatenate([[0], ends[:-1]]) - (NGRAM_LENGTH - 1) * numpy.arange(len(plain))
    hashes = (((ngrams ^ (ngrams >> 29)) * _MIXER) >> 32).astype("uint32")
    lowest = [numpy.minimum.reduceat(hashes * factor, starts) for factor in _FACTORS]
    return numpy.stack(lowest, axis=1)


def _band_keys(signatures: numpy.ndarray) -> numpy.ndarray:
    """Return one key for each band and text, mixed from the band's hashes."""
    keys = numpy.zeros((BANDS, len(signatures)), "uint64")
    for row in range(ROWS):
        keys = (keys + signatures[:, row::ROWS].T) * _MIXER
    return keys
