"""A corpus made from another: its training or dev part, or with a base model's entities."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy
import pyarrow as pa
import pyarrow.compute as pc

from oarlock import log
from oarlock.corpus.manifest import Corpus
from oarlock.corpus.schema import DOC_COLUMNS, SCHEMA, entities
from oarlock.errors import InputError, OarlockError
from oarlock.model.code import Code
from oarlock.model.loading import ModelSpec
from oarlock.predict.predictor import Predictor
from oarlock.preprocess import assembly
from oarlock.preprocess.assembly import Part, write_part
from oarlock.runtime.cluster import Cluster
from oarlock.runtime.dispatch import Stage, run_task
from oarlock.runtime.partitions import Chunk, Partition
from oarlock.storage import commits, parts
from oarlock.storage.commits import CORPUS
from oarlock.storage.fingerprint import fingerprint
from oarlock.storage.location import Location

DEV_PERCENT = 10
Tags = list[str | None]


@dataclass(frozen=True)
class _DeriveTask:
    source: Corpus
    derivation: "Side | Fold | PseudoLabels"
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
    derivation: "Side | Fold | PseudoLabels",
    output: Location,
    cluster: Cluster,
    name: str,
) -> Corpus:
    named = fingerprint(source.fingerprint, derivation.digest)
    real = source.manifest.get("source_texts")
    wanted = fingerprint(named, real) if real else named
    parts.check_usable(output)
    with commits.writing(output, CORPUS) as writer:
        if not assembly.is_current(writer, wanted):
            written: list[Part] = []
            task = _DeriveTask(source, derivation, parts.staging(writer))
            work = [Chunk(source.root, 0, source.docs)]
            stage = Stage(
                name, "documents", first=500, predicts=isinstance(derivation, PseudoLabels)
            )
            run_task(task, work, cluster, stage, written.append)
            manifest = assembly.reveal_parts(writer, written)
            writer.commit({**manifest, "inputs": wanted, "fingerprint": named})
        assembly.show_corpus(writer)
    return Corpus.open(output)


def write_corpus(table: pa.Table, output: Location) -> None:
    """Of a few rows, which are at hand."""
    with commits.writing(output, CORPUS) as writer:
        part = write_part(parts.staging(writer), 0, iter([table]))
        named = fingerprint(table.select(DOC_COLUMNS).to_pylist())
        writer.commit(
            {**assembly.reveal_parts(writer, [part]), "inputs": named, "fingerprint": named}
        )
        assembly.show_corpus(writer)
    log.info(f"Wrote {log.plural(len(table), 'document')} to {output}")


@dataclass(frozen=True)
class Side:
    """Duplicates stay together, as do a document's pieces. None changes side as more are added."""

    dev: bool
    has_pieces: bool = False
    isolation: str = Code().isolation()

    @property
    def digest(self) -> str:
        return f"dev={self.dev} of {DEV_PERCENT}{' by document' * self.has_pieces}"

    def prepare(self) -> None:
        pass

    def apply(self, table: pa.Table) -> pa.Table:
        return table.filter((_hashes(table) % 100 < DEV_PERCENT) == self.dev)


@dataclass(frozen=True)
class Fold:
    """Some of `count` equal parts, which are drawn independently of the dev set."""

    count: int
    kept: tuple[int, ...]
    isolation: str = Code().isolation()

    @property
    def digest(self) -> str:
        return f"parts {self.kept} of {self.count}"

    def prepare(self) -> None:
        pass

    def apply(self, table: pa.Table) -> pa.Table:
        return table.filter(numpy.isin(_hashes(table) // 100 % self.count, self.kept))


def _hashes(table: pa.Table) -> numpy.ndarray:
    return pc.coalesce(table["document_hash"], table["text_hash"]).to_numpy()


def hold_out(whole: Corpus, train: Location, dev: Location, cluster: Cluster) -> None:
    side = partial(Side, has_pieces=bool(whole.manifest.get("pieces")))
    kept = derive(whole, side(dev=False), train, cluster, "Splitting off the training set")
    held = derive(whole, side(dev=True), dev, cluster, "Splitting off the dev set")
    if not kept.docs or not held.docs:
        raise InputError(
            f"The data has {log.plural(whole.docs, 'document')}, too few to hold {DEV_PERCENT}% "
            "out. Give a dev set."
        )
    log.info(f"No dev set was given. Holding out {held.docs:,} of {whole.docs:,} documents.")


@dataclass(frozen=True)
class PseudoLabels:
    base: ModelSpec
    labels: tuple[str, ...]
    alone: bool = False
    """Keep only what the base finds, to measure how much of it a new model retains."""

    @property
    def isolation(self) -> str:
        return self.base.isolation

    @property
    def digest(self) -> str:
        return fingerprint(
            self.base.digest,
            self.labels,
            self.alone,
            *["bf16"] * (self.base.options.precision == "bf16"),
        )

    def prepare(self) -> None:
        Predictor.of(self.base).announce()

    def apply(self, table: pa.Table) -> pa.Table:
        from spacy.tokens import Doc

        from oarlock.corpus.docs import to_row

        predictor = Predictor.of(self.base)
        nlp = predictor.nlp
        rows = table.select(["words", "spaces", "ents"]).to_pylist()
        docs = [Doc(nlp.vocab, words=row["words"], spaces=row["spaces"]) for row in rows]
        for index, doc in predictor.predict(docs):
            # A pipeline that merges tokens gives tags that no longer line up.
            if rows[index]["ents"] and len(doc) == len(rows[index]["words"]):
                doc.user_data.clear()
                rows[index]["ents"] = self._merged(rows[index]["ents"], to_row(doc).get("ents", []))
        tags = pa.array([row["ents"] for row in rows], SCHEMA.field("ents").type)
        return table.set_column(SCHEMA.get_field_index("ents"), "ents", tags)

    def _merged(self, gold: Tags, found: Tags) -> Tags:
        merged = [tag if tag == "O" or not self.alone else None for tag in gold]
        for start, end, label in entities(found):
            if label in self.labels and gold[start:end].count("O") == end - start:
                merged[start:end] = found[start:end]
        return merged
