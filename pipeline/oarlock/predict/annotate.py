"""A model's predictions over any amount of text, as a corpus or a file."""

from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any

import orjson

from oarlock import spec
from oarlock.corpus.manifest import Corpus, count, to_rows
from oarlock.corpus.schema import Row
from oarlock.errors import InputError
from oarlock.formats.detect import check_options
from oarlock.formats.record import ReadOptions, Record
from oarlock.formats.sources import find_sources
from oarlock.formats.tools import beside, columns_of
from oarlock.formats.writers import OutputFile
from oarlock.model.loading import ModelSpec, loaded
from oarlock.predict.columns import check_columns, columns_for, drop_unsure
from oarlock.predict.picking import labelled_texts, pick
from oarlock.predict.predictor import Predictor
from oarlock.preprocess.convert import check_runs, without_annotation
from oarlock.preprocess.derived import write_corpus
from oarlock.preprocess.stage import Reading, make_corpus
from oarlock.results import CorpusResult
from oarlock.runtime.cluster import Cluster
from oarlock.storage import commits, parts
from oarlock.storage.location import Location

TRANSFORMER_BYTES = 100_000
"""On this much input, even a small transformer spends longer than a worker takes to start."""
FILES = (".csv", ".jsonl", ".json")


def annotate(options: spec.Annotate, model: ModelSpec, cluster: Cluster) -> CorpusResult:
    """Write a model's predictions to the output, which is a corpus or a file."""
    assert options.output is not None  # Without one, Python annotates a frame.
    read_options = replace(options.part(ReadOptions), text_only=True)
    check_columns(options.columns)
    annotator = Annotator(model, min_score=options.min_score, columns=tuple(options.columns))
    reading = Reading(annotator, read_options, strict=options.strict, predicts=True)
    inputs = spec.as_list(options.inputs)
    check_options(inputs, reading.options)
    cluster.check_visible(model.locations)
    cluster.has_children |= needs_all_workers(model, options.inputs, cluster)
    output = Location.of(options.output)
    file = _output_file(output, options.to)
    if not file and not options.pick:
        return make_corpus(inputs, output, reading, cluster)
    if any(
        source.file == output or source.file.parent == output
        for source in find_sources(inputs, output)
    ):
        raise InputError(f"{output} is the input. Give another output.")
    if not file:
        parts.check_usable(output)
    labelled = labelled_texts(model) if options.pick else None
    # This folder outlives a failure, so that the same command resumes.
    work = output.parent / f".{output.name}.predictions"
    result = make_corpus(inputs, work, replace(reading, scratch=True), cluster, skip=output)
    corpus = Corpus.open(work)
    labels = model.span_labels()
    if options.pick and labelled is not None:
        table = pick(corpus, options.pick, labelled)
        counts = count(table).as_manifest()
        result = replace(result, **{name: counts[name] for name in ("docs", "tokens", "labels")})
        if file:
            file.write(partial(to_rows, table), len(table), labels)
        else:
            write_corpus(table, output)
    elif file:
        file.write_corpus(corpus, labels)
    work.remove()
    return replace(result, corpus=str(output), reused=False)


def _output_file(output: Location, tool: str | None) -> OutputFile | None:
    """Return the file to write, or None if the output is a corpus.

    A corpus that is there already stays one, whatever its name.
    """
    if commits.kind_of(output) and tool:
        raise InputError(
            f"{output} is a folder of Oarlock's, and --to writes a file. Name another."
        )
    is_file = tool or (output.name.lower().endswith(FILES) and not commits.kind_of(output))
    return OutputFile(output, tool, is_annotated=True) if is_file else None


def needs_all_workers(model: ModelSpec, inputs: spec.Files, cluster: Cluster) -> bool:
    """Say whether it is plain, without measuring, that the inputs are worth all the workers.

    A transformer takes seconds to load in each of them.
    """
    if (
        not model.has_transformer
        or cluster.has_gpus
        or cluster.is_running
        or cluster.is_one_process
    ):
        return False
    size = sum(source.size for source in find_sources(spec.as_list(inputs)))
    return size > TRANSFORMER_BYTES * cluster.size()


@dataclass(frozen=True)
class Annotator:
    """The conversion of records to rows with a model's annotation in place of their own."""

    model: ModelSpec
    _: KW_ONLY
    min_score: float | None = None
    columns: tuple[str, ...] = ()

    @property
    def isolation(self) -> str:
        """The name of the processes that can run the model."""
        return self.model.isolation

    @property
    def digest(self) -> str:
        """A text that changes whenever the model or the options of its predictions do."""
        asked = f"{self.min_score} {self.columns}" if self.min_score or self.columns else ""
        return f"rated by {self.model.digest}{self.model.options.changes() or ''}{asked}"

    def describe(self) -> dict[str, Any]:
        """Return the entry about the model for the corpus's manifest."""
        return {"model": {"name": str(self.model), "digest": self.model.digest}}

    def prepare(self, needs_tokens: bool) -> None:
        """Load the model, and log how it predicts."""
        Predictor.of(self.model).announce(scores=True)

    def convert(self, record: Record) -> list[Row]:
        """Return one row with a record's text, id and metadata, but without its annotation."""
        row = without_annotation(record, loaded(self.model).nlp.max_length)
        if "words" not in row:
            check_runs(row["text"], self.model)
        return [row]

    def finish(self, rows: list[Row]) -> list[Row]:
        """Predict the rows together, and add the model's annotation, scores and doubt to them."""
        from spacy.tokens import Doc

        from oarlock.corpus.docs import to_row
        from oarlock.patches.internals import TRANSFORMER_DATA

        predictor = Predictor.of(self.model)
        nlp = predictor.nlp
        docs = [
            Doc(nlp.vocab, words=row["words"]) if "words" in row else nlp.make_doc(row["text"])
            for row in rows
        ]
        predicted, doc_scores = predictor.predict_with_scores(docs)
        for row, doc, scored in zip(rows, predicted, doc_scores, strict=True):
            if self.min_score:
                drop_unsure(doc, scored, self.min_score)
            if self.columns:
                own = columns_for(doc, self.columns)
                row["meta"] = orjson.dumps(beside(own, columns_of(row))).decode()
            # A transformer's activations dwarf the annotation, and are of no use once saved.
            doc.user_data.pop(TRANSFORMER_DATA, None)  # type: ignore[call-overload]
            marks = [mark._asdict() for mark in scored.marks]
            row.update(to_row(doc), predictions=marks, doubt=scored.doubt)
        return rows
