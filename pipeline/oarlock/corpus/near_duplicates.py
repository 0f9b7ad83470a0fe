"""Texts that are nearly the same, in one corpus or in two, by MinHash of character n-grams."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from tempfile import TemporaryFile
from typing import IO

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
Block = tuple[int, numpy.ndarray]
"""The position of a document, and the signatures of it and of those that follow."""
_LOOKING = "Looking for near duplicates"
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
    """Find the documents of `test` that have a near duplicate in `train`."""
    with log.phase(_LOOKING, test.docs + train.docs, "documents") as progress:
        return _nearest(test, _blocks(train, progress), progress)


def save_signatures(corpus: Corpus, stream: IO[bytes]) -> None:
    """Write what `find_in_signatures` needs to know of a corpus, which is none of its text."""
    with log.phase("Hashing the training texts", corpus.docs, "documents") as progress:
        for _, block in _blocks(corpus, progress):
            numpy.save(stream, block)


def find_in_signatures(test: Corpus, stream: IO[bytes], docs: int) -> NearDuplicates:
    """Find the documents of `test` with a near duplicate among `docs` saved signatures."""

    def blocks() -> Iterator[Block]:
        start = 0
        while start < docs:
            block = numpy.load(stream, allow_pickle=False)
            yield start, block
            start += len(block)
            progress.done += len(block)

    with log.phase(_LOOKING, test.docs + docs, "documents") as progress:
        return _nearest(test, blocks(), progress)


def group_near_duplicates(corpus: Corpus, keys: numpy.ndarray) -> numpy.ndarray:
    """Return for each document the position of the first one in its group.

    Near duplicates are in one group, and so are documents with equal `keys`.
    """
    _, first, inverse = numpy.unique(keys, return_index=True, return_inverse=True)
    leaders = first[inverse]
    with TemporaryFile() as spool:
        with log.phase(_LOOKING, corpus.docs, "documents") as progress:
            for _, block in _blocks(corpus, progress):
                spool.write(block.tobytes())
        spool.flush()
        signatures = numpy.memmap(spool, "uint32", "r", shape=(corpus.docs, BANDS * ROWS))
        with log.phase("Grouping near duplicates", BANDS, "passes") as progress:
            for band in range(BANDS):
                band_keys = _band_keys(signatures[:, band * ROWS : (band + 1) * ROWS])[0]
                for ones, others in _pairs_within(band_keys):
                    is_apart = leaders[ones] != leaders[others]
                    pairs = _similar(signatures, ones[is_apart], others[is_apart])
                    leaders = _joined(leaders, *pairs)
                progress.done += 1
    return leaders


def _pairs_within(keys: numpy.ndarray) -> Iterator[tuple[numpy.ndarray, numpy.ndarray]]:
    """Pair each text with the first few that have its key, and with the last few before it."""
    order = keys.argsort(kind="stable")
    at = numpy.arange(len(keys))
    first = keys[order].searchsorted(keys[order])
    for step in range(CANDIDATES_PER_BAND):
        has_more = at - first > step
        at, first = at[has_more], first[has_more]
        yield order[at], order[first + step]
        yield order[at], order[at - 1 - step]


def _similar(
    signatures: numpy.ndarray, ones: numpy.ndarray, others: numpy.ndarray
) -> tuple[numpy.ndarray, numpy.ndarray]:
    """Return those of some pairs of positions whose texts are near duplicates."""
    is_similar = numpy.zeros(len(ones), bool)
    for start in range(0, len(ones), BLOCK_DOCS):
        some = slice(start, start + BLOCK_DOCS)
        equal = (signatures[ones[some]] == signatures[others[some]]).sum(axis=1)
        is_similar[some] = equal >= SIMILAR * BANDS * ROWS
    return ones[is_similar], others[is_similar]


def _joined(leaders: numpy.ndarray, ones: numpy.ndarray, others: numpy.ndarray) -> numpy.ndarray:
    """Return the first position of each document's group, once these pairs' groups are joined."""
    if not len(ones):
        return leaders
    from scipy.sparse import coo_matrix
    from scipy.sparse.csgraph import connected_components

    edges = numpy.ones(len(ones), bool), (leaders[ones], leaders[others])
    _, components = connected_components(coo_matrix(edges, (len(leaders),) * 2), directed=False)
    _, first = numpy.unique(components, return_index=True)
    return first[components[leaders]]


def _nearest(test: Corpus, train_blocks: Iterable[Block], progress: log.Phase) -> NearDuplicates:
    """The signatures of `test` wait on disk, and are read again for each block of the others."""
    nearest = numpy.zeros(test.docs, "int64")
    most_equal = numpy.zeros(test.docs, "uint8")
    with TemporaryFile() as spool:
        test_starts = []
        for test_start, test_block in _blocks(test, progress):
            numpy.save(spool, test_block)
            test_starts.append(test_start)
        for train_start, train_block in train_blocks:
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


def _blocks(corpus: Corpus, progress: log.Phase) -> Iterator[Block]:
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
    keys = numpy.zeros((signatures.shape[1] // ROWS, len(signatures)), "uint64")
    for row in range(ROWS):
        keys = (keys + signatures[:, row::ROWS].T) * _MIXER
    return keys
