"""A corpus made from another, table by table."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import pyarrow as pa

from oarlock.cluster.pool import Pool
from oarlock.corpus.manifest import FORMAT, Corpus
from oarlock.corpus.schema import SCHEMA
from oarlock.errors import OarlockError
from oarlock.partition.driver import Stage, run_job
from oarlock.partition.work import Partition, Stretch
from oarlock.preprocess import publish
from oarlock.preprocess.assembly import Part, write_part
from oarlock.storage import commits, parts
from oarlock.storage.fingerprint import fingerprint
from oarlock.storage.location import Location


class Derivation(Protocol):
    @property
    def isolation(self) -> str: ...

    @property
    def digest(self) -> str: ...

    def prepare(self) -> None: ...

    def apply(self, table: pa.Table) -> pa.Table: ...


@dataclass(frozen=True)
class _Job:
    source: Corpus
    derivation: Derivation
    staging: Location

    @property
    def isolation(self) -> str:
        return self.derivation.isolation

    def prepare(self) -> None:
        self.derivation.prepare()

    def run(self, partition: Partition) -> Part:
        return write_part(self.staging, partition[0].start, self._tables(partition))

    def _tables(self, partition: Partition) -> Iterator[pa.Table]:
        for stretch in partition:
            for table in self.source.tables(SCHEMA.names, stretch.start, stretch.stop):
                yield self.derivation.apply(table)

    def give_up(self, stretch: Stretch, cause: str) -> None:
        raise OarlockError(
            f"{self.source.root}, document {stretch.start + 1}: the process that read it {cause}."
        )


def derive(
    source: Corpus, derivation: Derivation, output: Location, pool: Pool, name: str
) -> Corpus:
    wanted = fingerprint(source.fingerprint, derivation.digest)
    parts.check_usable(output)
    with commits.writing(output, FORMAT) as writer:
        if not publish.is_current(writer, wanted):
            written: list[Part] = []
            job = _Job(source, derivation, parts.staging(writer))
            work = [Stretch(source.root, 0, source.docs)]
            run_job(job, work, pool, Stage(name, "documents", first=500), written.append)
            manifest = publish.reveal(writer, written)
            writer.commit({**manifest, "inputs": wanted, "fingerprint": wanted})
        publish.show(writer)
    return Corpus.open(output)
