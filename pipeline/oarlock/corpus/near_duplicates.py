"""Texts of one corpus that are nearly those of another, by MinHash of their runs of characters."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from tempfile import TemporaryFile

import numpy

from oarlock import log
from oarlock.corpus.manifest import Corpus

RUN = 4
SIMILAR = 0.7
"""The share of their runs that two texts have in common, from which on they are twins."""
BANDS, ROWS = 16, 4
"""Texts are compared if all hashes of one band agree. At `SIMILAR`, 99% of pairs are."""
BLOCK_DOCS = 20_000
RIVALS = 3
"""Of the texts of a block that agree with another in a band, this many are compared with it."""
_NOT_LETTERS = re.compile(r"[\W_]+")
_FACTORS = numpy.random.default_rng(0).integers(1 << 32, size=BANDS * ROWS, dtype="uint32") | 1
_MIXER = numpy.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class NearDuplicates:
    """For each document that has one: its position, its nearest twin's, and their similarity."""

    positions: numpy.ndarray
    others: numpy.ndarray
    similarities: numpy.ndarray


def find_near_duplicates(test: Corpus, train: Corpus) -> NearDuplicates:
    """Each text is hashed once. The hashes of `test` wait on disk for each block of `train`."""
    others, agreed = numpy.zeros(test.docs, "int64"), numpy.zeros(test.docs, "uint8")
    with (
        log.phase("Looking for near twins", test.docs + train.docs, "documents") as shown,
        TemporaryFile() as spool,
    ):
        starts = []
        for start, block in _blocks(test, shown):
            numpy.save(spool, block)
            starts.append(start)
        for first, known in _blocks(train, shown):
            keys = _keys(known)
            order = keys.argsort(axis=1, kind="stable")
            keys = numpy.take_along_axis(keys, order, axis=1)
            spool.seek(0)
            for start in starts:
                block = numpy.load(spool)
                for own, other in _candidates(_keys(block), keys, order):
                    equal = (block[own] == known[other]).sum(axis=1)
                    nearer = equal > agreed[start + own]
                    at = start + own[nearer]
                    others[at], agreed[at] = first + other[nearer], equal[nearer]
    found = numpy.flatnonzero(agreed >= SIMILAR * BANDS * ROWS)
    return NearDuplicates(found, others[found], agreed[found] / (BANDS * ROWS))


def _candidates(
    keys: numpy.ndarray, ordered: numpy.ndarray, order: numpy.ndarray
) -> Iterator[tuple[numpy.ndarray, numpy.ndarray]]:
    for wanted, known, places in zip(keys, ordered, order, strict=True):
        own, at = numpy.arange(len(wanted)), known.searchsorted(wanted)
        for _ in range(RIVALS):
            fits = (at < len(known)) & (known.take(at, mode="clip") == wanted[own])
            yield (own := own[fits]), places[at[fits]]
            at = at[fits] + 1


def _blocks(corpus: Corpus, shown: log.Phase) -> Iterator[tuple[int, numpy.ndarray]]:
    start, held = 0, list[numpy.ndarray]()
    for table in corpus.tables(["text"]):
        step = max(len(table) * 50_000 // max(table.nbytes, 1), 1)  # What fits in the cache.
        for batch in table.to_batches(step):
            held.append(_signatures(batch["text"].to_pylist()))
            shown.done += len(batch)
        if (count := sum(map(len, held))) >= BLOCK_DOCS:
            yield start, numpy.concatenate(held)
            start, held = start + count, []
    if held:
        yield start, numpy.concatenate(held)


def _signatures(texts: list[str]) -> numpy.ndarray:
    plain = [(_NOT_LETTERS.sub(" ", text.casefold()).strip() or text).ljust(RUN) for text in texts]
    points = numpy.frombuffer("".join(plain).encode("utf-32-le"), "uint32").astype("uint64")
    runs = numpy.zeros(len(points), "uint64")
    for shift in range(RUN):
        runs = (runs + numpy.roll(points, -shift)) * _MIXER
    ends = numpy.cumsum(list(map(len, plain)))
    # The last runs of a text would reach into the next.
    runs = numpy.delete(runs, (ends[:, None] - numpy.arange(1, RUN)).ravel())
    starts = numpy.concatenate([[0], ends[:-1]]) - (RUN - 1) * numpy.arange(len(plain))
    hashes = (((runs ^ (runs >> 29)) * _MIXER) >> 32).astype("uint32")
    lowest = [numpy.minimum.reduceat(hashes * factor, starts) for factor in _FACTORS]
    return numpy.stack(lowest, axis=1)


def _keys(signatures: numpy.ndarray) -> numpy.ndarray:
    keys = numpy.zeros((BANDS, len(signatures)), "uint64")
    for row in range(ROWS):
        keys = (keys + signatures[:, row::ROWS].T) * _MIXER
    return keys
