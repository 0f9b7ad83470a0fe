"""Commands take a corpus as it is, and make one of anything else."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from oarlock.cluster.pool import Pool
from oarlock.corpus.manifest import Corpus, is_corpus
from oarlock.preprocess.stage import Reading, make_corpus
from oarlock.storage.location import Location, unique_name


def given_corpus(inputs: list[str]) -> Corpus | None:
    if len(inputs) == 1 and is_corpus(root := Location.of(inputs[0])):
        return Corpus.open(root)
    return None


def as_corpus(inputs: list[str], output: Location, reading: Reading, pool: Pool) -> Corpus:
    if corpus := given_corpus(inputs):
        return corpus
    make_corpus(inputs, output, reading, pool)
    return Corpus.open(output)


@contextmanager
def scratch_folder(pool: Pool, beside: Location | None) -> Iterator[Location]:
    """A folder that is deleted afterwards. Other machines' workers need it on shared storage."""
    parent = Location.of(tempfile.gettempdir())
    if pool.is_given:
        parent = beside.parent if beside else Location.of(Path.cwd())
    folder = parent / f".oarlock-{unique_name()}"
    try:
        yield folder
    finally:
        folder.remove()
