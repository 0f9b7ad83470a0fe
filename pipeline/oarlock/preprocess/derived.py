"""A corpus that is made from another, such as its training part, its dev part or a fold."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import numpy
import pyarrow as pa
import pyarrow.compute as pc

from oarlock import log
from oarlock.corpus.manifest import Corpus
from oarlock.corpus.schema import DOC_COLUMNS, SCHEMA
from oarlock.errors import InputError, OarlockError
from oarlock.model.code import Code
from oarlock.preprocess import assembly
from oarlock.preprocess.assembly import Part, write_part
from oarlock.preprocess.stage import graph_for
from oarlock.runtime.cluster import Cluster
from oarlock.runtime.dispatch import Pass, run_partitions
from oarlock.runtime.graph import Node
from oarlock.runtime.partitions import Chunk, Partition
from oarlock.storage import commits, parts
from oarlock.storage.commits import CORPUS
from oarlock.storage.fingerprint import fingerprint
from oarlock.storage.location import Location

DEV_PERCENT = 10


class Derivation(Protocol):
    """How each table of a corpus becomes one of the new corpus."""

    @property
    def predicts(self) -> bool:
        """Whether it runs a model, and so goes to GPU workers if there are any."""

    @property
    def isolation(self) -> str:
        """The name of the user's code that it loads. See `Task.isolation`."""

    @property
    def digest(self) -> str:
        """A fingerprint that changes whenever the result would."""

    def prepare(self) -> None:
        """Load what is needed, if anything."""

    def apply(self, table: pa.Table) -> pa.Table:
        """Return the rows that the new corpus has for these."""


@dataclass(frozen=True)
class _DeriveTask:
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
        for chunk in partition:
            for table in self.source.tables(SCHEMA.names, chunk.start, chunk.stop):
                yield self.derivation.apply(table)

    def give_up(self, chunk: Chunk, cause: str) -> None:
        raise OarlockError(
            f"{self.source.root}, document {chunk.start + 1}: the process that read it {cause}."
        )


def derive(
    source: Corpus,
    derivation: Derivation,
    output: Location,
    cluster: Cluster,
    name: str,
) -> Corpus:
    """Make the derived corpus, unless `output` has it already. `name` is that of the phase."""
    named = fingerprint(source.fingerprint, derivation.digest)
    source_texts = source.manifest.get("source_texts")
    wanted = fingerprint(named, source_texts) if source_texts else named
    parts.check_usable(output)
    with commits.writing(output, CORPUS) as writer:
        if not assembly.is_current(writer, wanted):
            task = _DeriveTask(source, derivation, parts.staging(writer))
            how = Pass("derive", name, "documents", first=500, predicts=derivation.predicts)
            with graph_for(output, "preprocess", cluster) as graph:
                written: list[Node] = []
                run_partitions(
                    task, [Chunk(source.root, 0, source.docs)], graph, how, written.append
                )
                manifest = graph.result(
                    graph.call("manifest", assembly.manifest_of, *written), name
                )
            assembly.commit_corpus(writer, {**manifest, "inputs": wanted, "fingerprint": named})
        assembly.show_corpus(writer)
    return Corpus.open(output)


def write_corpus(table: pa.Table, output: Location) -> None:
    """Write a corpus of a few rows, which are at hand."""
    with commits.writing(output, CORPUS) as writer:
        part = write_part(parts.staging(writer), 0, iter([table]))
        named = fingerprint(table.select(DOC_COLUMNS).to_pylist())
        manifest = assembly.manifest_of(part)
        assembly.commit_corpus(writer, {**manifest, "inputs": named, "fingerprint": named})
        assembly.show_corpus(writer)
    log.info(f"Wrote {log.plural(len(table), 'document')} to {output}")


@dataclass(frozen=True)
class Side:
    """The training or the dev side of a held-out split.

    Duplicates stay together, as do the excerpts of one document. None changes side as more come.
    """

    dev: bool
    has_excerpts: bool = False
    isolation: str = Code().isolation()
    predicts: bool = False

    @property
    def digest(self) -> str:
        """A description of the split, which goes into the new corpus's fingerprint."""
        split = f"dev={self.dev} of {DEV_PERCENT}"
        return f"{split} by document" if self.has_excerpts else split

    def prepare(self) -> None:
        """Do nothing, because a split loads no model."""

    def apply(self, table: pa.Table) -> pa.Table:
        """Return the rows whose hashes put them on this side."""
        return table.filter((_hashes(table) % 100 < DEV_PERCENT) == self.dev)


@dataclass(frozen=True)
class Fold:
    """Some of `count` equal parts, which are drawn independently of the dev set."""

    count: int
    kept: tuple[int, ...]
    isolation: str = Code().isolation()
    predicts: bool = False

    @property
    def digest(self) -> str:
        """A description of the kept parts, which goes into the new corpus's fingerprint."""
        return f"parts {self.kept} of {self.count}"

    def prepare(self) -> None:
        """Do nothing, because a split loads no model."""

    def apply(self, table: pa.Table) -> pa.Table:
        """Return the rows whose hashes put them in one of the kept parts."""
        return table.filter(numpy.isin(_hashes(table) // 100 % self.count, self.kept))


def _hashes(table: pa.Table) -> numpy.ndarray:
    return pc.coalesce(table["document_hash"], table["text_hash"]).to_numpy()


def hold_out(whole: Corpus, train: Location, dev: Location, cluster: Cluster) -> None:
    """Split a corpus into one to train on and one for dev scores."""
    side = partial(Side, has_excerpts=bool(whole.manifest.get("pieces")))
    kept = derive(whole, side(dev=False), train, cluster, "Splitting off the training set")
    held = derive(whole, side(dev=True), dev, cluster, "Splitting off the dev set")
    if not kept.docs or not held.docs:
        raise InputError(
            f"The data has {log.plural(whole.docs, 'document')}, too few to hold {DEV_PERCENT}% "
            "out. Give a dev set."
        )
    log.info(f"No dev set was given. Holding out {held.docs:,} of {whole.docs:,} documents.")
