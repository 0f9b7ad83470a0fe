"""A model's predictions over any amount of text, as a corpus."""

from dataclasses import dataclass, replace
from typing import Any

from oarlock import spec
from oarlock.corpus.schema import Row
from oarlock.formats.detect import check_options
from oarlock.formats.record import ReadOptions, Record
from oarlock.formats.sources import find_sources
from oarlock.model.loading import ModelSpec, loaded
from oarlock.model.predictor import Predictor
from oarlock.preprocess.convert import check_runs, text_of
from oarlock.preprocess.stage import Reading, make_corpus
from oarlock.results import CorpusResult
from oarlock.runtime.cluster import Cluster
from oarlock.storage.location import Location

TRANSFORMER_BYTES = 100_000
"""Of input, on which even a small transformer spends longer than a worker takes to start."""


def annotate(options: spec.Annotate, cluster: Cluster) -> CorpusResult:
    model, how = ModelSpec.of(options.model, options), options.part(ReadOptions)
    reading = Reading(
        Annotator(model), replace(how, text_only=True), strict=options.strict, predicts=True
    )
    check_options(spec.as_list(options.inputs), reading.options)
    cluster.check_visible(model.locations)
    cluster.has_children |= needs_all_workers(model, options.inputs, cluster)
    return make_corpus(spec.as_list(options.inputs), Location.of(options.output), reading, cluster)


def needs_all_workers(model: ModelSpec, inputs: spec.Files, cluster: Cluster) -> bool:
    """Whether that is plain without a trial. A transformer takes seconds to load in each."""
    if not model.has_transformer or cluster.has_gpus or cluster.is_running:
        return False
    size = sum(source.size for source in find_sources(spec.as_list(inputs)))
    return size > TRANSFORMER_BYTES * cluster.size()


@dataclass(frozen=True)
class Annotator:
    """Makes rows of records by a model, in place of their own annotation."""

    model: ModelSpec

    @property
    def isolation(self) -> str:
        return self.model.isolation

    @property
    def digest(self) -> str:
        return f"predicted by {self.model.digest}{self.model.options.changes() or ''}"

    def describe(self) -> dict[str, Any]:
        return {"model": {"name": str(self.model), "digest": self.model.digest}}

    def prepare(self, needs_tokens: bool) -> None:
        Predictor.of(self.model).announce()

    def convert(self, record: Record) -> list[Row]:
        record.problems.clear()  # They concern annotation that is not used.
        row: Row = {name: record.row[name] for name in ("id", "meta") if name in record.row}
        row["text"] = text_of(record, loaded(self.model).nlp.max_length)
        if "words" in record.row and "spaces" not in record.row:
            row["words"] = record.row["words"]
        else:
            check_runs(row["text"], self.model)
        return [row]

    def finish(self, rows: list[Row]) -> list[Row]:
        from spacy.tokens import Doc

        from oarlock.compat.internals import TRANSFORMER_DATA
        from oarlock.corpus.docs import to_row

        predictor = Predictor.of(self.model)
        nlp = predictor.nlp
        docs = [
            Doc(nlp.vocab, words=row["words"]) if "words" in row else nlp.make_doc(row["text"])
            for row in rows
        ]
        for index, doc in predictor.predict(docs):
            # A transformer's activations dwarf the annotation, and are of no use once saved.
            doc.user_data.pop(TRANSFORMER_DATA, None)  # type: ignore[call-overload]
            rows[index].update(to_row(doc))
        return rows
