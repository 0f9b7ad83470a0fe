"""A corpus that is made from another, such as its training part, its dev part or a fold."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy
import pyarrow as pa

from oarlock import log
from oarlock.corpus.manifest import Corpus
from oarlock.corpus.schema import DOC_COLUMNS, SCHEMA
from oarlock.errors import OarlockError
from oarlock.model.code import Code
from oarlock.patches.imports import keep_pandas_unloaded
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

_INHERITED = ("complete_cats", "without_copies", "teacher", "model")
"""These entries of a manifest hold for whatever is made from its corpus."""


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


class Filter(ABC):
    """A derivation that keeps some rows as they are, and needs no model for that."""

    predicts = False
    isolation = Code().isolation()

    @property
    @abstractmethod
    def digest(self) -> str:
        """A fingerprint that changes whenever the result would."""

    @abstractmethod
    def keeps(self, table: pa.Table) -> numpy.ndarray:
        """Say for each row whether the new corpus has it."""

    def prepare(self) -> None:
        """Keep Arrow from loading pandas. There is no model to load."""
        keep_pandas_unloaded()

    def apply(self, table: pa.Table) -> pa.Table:
        """Return the rows that are kept."""
        return table.filter(self.keeps(table))


class Everything(Filter):
    """Keeps every row."""

    @property
    def digest(self) -> str:
        """A description, which goes into the new corpus's fingerprint."""
        return "everything"

    def keeps(self, table: pa.Table) -> numpy.ndarray:
        """Say yes for each row."""
        return numpy.ones(len(table), bool)


Sources = Sequence[tuple[Corpus, Derivation]]
"""Corpora, each with what becomes of it. Their documents are numbered through."""


@dataclass(frozen=True)
class _DeriveTask:
    sources: Sources
    staging: Location

    @property
    def isolation(self) -> str:
        return self.sources[0][1].isolation

    def prepare(self) -> None:
        for _, derivation in self.sources:
            derivation.prepare()

    def run(self, partition: Partition) -> Part:
        return write_part(self.staging, partition[0].start, self._tables(partition))

    def _tables(self, partition: Partition) -> Iterator[pa.Table]:
        for chunk in partition:
            start, stop = chunk.start, chunk.stop
            for source, derivation in self.sources:
                yield from map(derivation.apply, source.tables(SCHEMA.names, start, stop))
                start, stop = start - source.docs, stop - source.docs

    def give_up(self, chunk: Chunk, cause: str) -> None:
        raise OarlockError(
            f"{chunk.item}, document {chunk.start + 1}: the process that read it {cause}."
        )


def derive(
    source: Corpus,
    derivation: Derivation,
    output: Location,
    cluster: Cluster,
    name: str,
    noted: dict[str, Any] | None = None,
) -> Corpus:
    """Make the derived corpus, unless `output` has it already.

    `name` is that of the phase, and `noted` goes into the manifest.
    """
    digest = derivation.digest
    return derive_if_needed(source, digest, lambda: derivation, output, cluster, name, noted)


def fingerprint_of(source: Corpus, derivation: Derivation) -> str:
    """Return the fingerprint that a derived corpus has."""
    return fingerprint(source.fingerprint, derivation.digest)


def derive_if_needed(
    source: Corpus,
    described: str,
    make: Callable[[], Derivation],
    output: Location,
    cluster: Cluster,
    name: str,
    noted: dict[str, Any] | None = None,
) -> Corpus:
    """Do as `derive`, with a derivation that is costly to make, and that `described` determines."""
    wanted = fingerprint(source.fingerprint, described, _beyond_fingerprint(source))
    return _made(wanted, lambda: [(source, make())], output, cluster, name, noted)


def concatenated(
    sources: Sources,
    output: Location,
    cluster: Cluster,
    name: str,
    noted: dict[str, Any] | None = None,
) -> Corpus:
    """Make one corpus of what is derived from several, unless `output` has it already."""
    each = [(fingerprint_of(*one), _beyond_fingerprint(one[0])) for one in sources]
    return _made(fingerprint(each, noted), lambda: sources, output, cluster, name, noted)


def _beyond_fingerprint(corpus: Corpus) -> list[Any]:
    """Return the sums of what a corpus's fingerprint leaves out, and a derived one must follow."""
    return [corpus.manifest.get(name) or 0 for name in ("source_texts", "other_columns")]


def _made(
    wanted: str,
    make: Callable[[], Sources],
    output: Location,
    cluster: Cluster,
    name: str,
    noted: dict[str, Any] | None,
) -> Corpus:
    parts.check_usable(output)
    with commits.writing(output, CORPUS) as writer:
        if not assembly.is_current(writer, wanted):
            sources = make()
            first, derivation = sources[0]
            task = _DeriveTask(sources, parts.staging(writer))
            work = [Chunk(first.root, 0, sum(source.docs for source, _ in sources))]
            how = Pass("derive", name, "documents", first=500, predicts=derivation.predicts)
            with graph_for(output, "preprocess", cluster) as graph:
                written: list[Node] = []
                run_partitions(task, work, graph, how, written.append)
                manifest = graph.result(
                    graph.call("manifest", assembly.manifest_of, *written), name
                )
            inherited = {key: first.manifest[key] for key in _INHERITED if key in first.manifest}
            each = [fingerprint_of(*one) for one in sources]
            named = {"inputs": wanted, "fingerprint": fingerprint(each) if each[1:] else each[0]}
            assembly.commit_corpus(writer, manifest | inherited | (noted or {}) | named)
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
