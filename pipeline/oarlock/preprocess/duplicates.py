"""Documents with the same text, found from their hashes in bounded memory."""

from dataclasses import dataclass, field

import numpy

from oarlock.preprocess.sequence import Sequence

KEYS_PER_PASS = 250_000
MOST_PASSES = 32


@dataclass
class Duplicates:
    surplus: numpy.ndarray = field(default_factory=lambda: numpy.zeros(0, dtype="int64"))
    """The rows that are not the best copy of their text, in order."""
    conflicts: int = 0
    """Texts that are labelled in more than one way."""
    first_conflict: int | None = None


def find_duplicates(sequence: Sequence) -> Duplicates:
    found = Duplicates()
    passes = min(sequence.rows // KEYS_PER_PASS + 1, MOST_PASSES)
    surplus = [found.surplus]
    for bucket in range(passes):
        keys, rows = _bucket(sequence, bucket, passes)
        # Within each text: the copy with most labels first, and of those the earliest.
        order = numpy.lexsort((rows, -keys["labels"].astype("int64"), keys["text"]))
        keys, rows = keys[order], rows[order]
        repeats = numpy.flatnonzero(keys["text"][1:] == keys["text"][:-1]) + 1
        surplus.append(rows[repeats])
        differing = repeats[keys["annotation"][repeats] != keys["annotation"][repeats - 1]]
        if len(differing):
            found.conflicts += len(numpy.unique(keys["text"][differing]))
            first = int(rows[differing].min())
            found.first_conflict = min(first, found.first_conflict or first)
    found.surplus = numpy.sort(numpy.concatenate(surplus))
    return found


def _bucket(sequence: Sequence, bucket: int, passes: int) -> tuple[numpy.ndarray, numpy.ndarray]:
    keys, rows = [], []
    for placed in sequence.placed:
        if placed.segment.rows:
            all_keys = sequence.keys(placed)
            chosen = numpy.flatnonzero(all_keys["text"] % passes == bucket)
            keys.append(all_keys[chosen])
            rows.append(chosen + placed.position)
    return numpy.concatenate(keys, dtype=keys[0].dtype, casting="no"), numpy.concatenate(rows)
