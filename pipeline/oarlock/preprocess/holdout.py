"""The split into train and dev, by a hash of the text alone."""

from dataclasses import dataclass

import pyarrow as pa

from oarlock import progress
from oarlock.cluster.pool import Pool
from oarlock.corpus.manifest import Corpus
from oarlock.errors import InputError
from oarlock.pipelines.code import Code
from oarlock.preprocess.derived import derive
from oarlock.storage.location import Location

DEV_PERCENT = 10


@dataclass(frozen=True)
class Side:
    """Duplicates stay together, and no document changes side when more are added."""

    dev: bool
    isolation: str = Code().digest

    @property
    def digest(self) -> str:
        return f"dev={self.dev} of {DEV_PERCENT}"

    def prepare(self) -> None:
        pass

    def apply(self, table: pa.Table) -> pa.Table:
        return table.filter((table["text_hash"].to_numpy() % 100 < DEV_PERCENT) == self.dev)


def hold_out(whole: Corpus, train: Location, dev: Location, pool: Pool) -> None:
    kept = derive(whole, Side(dev=False), train, pool, "Splitting off the training set")
    held = derive(whole, Side(dev=True), dev, pool, "Splitting off the dev set")
    if not kept.docs or not held.docs:
        raise InputError(
            f"{whole.docs} document(s) are too few to hold {DEV_PERCENT}% out. Give a dev set."
        )
    progress.say(
        f"No dev set was given, so {held.docs:,} of {whole.docs:,} documents are held out."
    )
