"""A model's predictions over any amount of text, as a corpus or a file."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from oarlock import spec
from oarlock.corpus.manifest import Corpus, count, to_rows
from oarlock.corpus.schema import Row
from oarlock.errors import InputError
from oarlock.formats.detect import check_options
from oarlock.formats.record import ReadOptions, Record
from oarlock.formats.sources import find_sources
from oarlock.formats.writers import OutputFile
from oarlock.model.loading import ModelSpec, loaded
from oarlock.predict.picking import labelled_texts, pick
from oarlock.predict.predictor import Predictor
from oarlock.preprocess.convert import check_runs, text_of
from oarlock.preprocess.derived import write_corpus
from oarlock.preprocess.stage import Reading, make_corpus
from oarlock.results import CorpusResult
from oarlock.runtime.cluster import Cluster
from oarlock.storage import commits, parts
from oarlock.storage.location import Location

TRANSFORMER_BYTES = 100_000
"""Of input, on which even a small transformer spends longer than a worker takes to start."""
FILES = (".csv", ".jsonl", ".json")


def annotate(options: spec.Annotate, cluster: Cluster) -> CorpusResult:
    """Write a model's predictions to the output, which is a corpus or a file."""
    assert options.output is not None  # Without one, Python annotates a frame.
    model, how = ModelSpec.of(options.model, options), options.part(ReadOptions)
    reading = Reading(
        Annotator(model), replace(how, text_only=True), strict=options.strict, predicts=True
    )
    check_options(spec.as_list(options.inputs), reading.options)
    cluster.check_visible(model.locations)
    cluster.has_children |= needs_all_workers(model, options.inputs, cluster)
    inputs, output = spec.as_list(options.inputs), Location.of(options.output)
    if not (file := _file(output, options.to)) and not options.pick:
        return make_corpus(inputs, output, reading, cluster)
    if any(
        source.file == output or source.file.parent == output
        for source in find_sources(inputs, output)
    ):
        raise InputError(f"{output} is the input. Give another output.")
    if not file:
        parts.check_usable(output)
    labelled = labelled_texts(model) if options.pick else None
    # It outlives a failure, so that the same command resumes.
    work = output.parent / f".{output.name}.predictions"
    result = make_corpus(inputs, work, replace(reading, scratch=True), cluster, skip=output)
    corpus, labels = Corpus.open(work), model.span_labels()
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


def _file(output: Location, tool: str | None) -> OutputFile | None:
    """A corpus that is there already stays one, whatever its name."""
    if commits.kind_of(output) and tool:
        raise InputError(
            f"{output} is a folder of Oarlock's, and --to writes a file. Name another."
        )
    is_file = tool or (output.name.lower().endswith(FILES) and not commits.kind_of(output))
    return OutputFile(output, tool, is_annotated=True) if is_file else None


def needs_all_workers(model: ModelSpec, inputs: spec.Files, cluster: Cluster) -> bool:
    """Whether that is plain without a trial. A transformer takes seconds to load in each."""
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
    """Makes rows of records by a model, in place of their own annotation."""

    model: ModelSpec

    @property
    def isolation(self) -> str:
        return self.model.isolation

    @property
    def digest(self) -> str:
        return f"rated by {self.model.digest}{self.model.options.changes() or ''}"

    def describe(self) -> dict[str, Any]:
        return {"model": {"name": str(self.model), "digest": self.model.digest}}

    def prepare(self, needs_tokens: bool) -> None:
        Predictor.of(self.model).announce(scores=True)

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

        from oarlock.corpus.docs import to_row
        from oarlock.patches.internals import TRANSFORMER_DATA

        predictor = Predictor.of(self.model)
        nlp = predictor.nlp
        docs = [
            Doc(nlp.vocab, words=row["words"]) if "words" in row else nlp.make_doc(row["text"])
            for row in rows
        ]
        for row, doc, scored in zip(rows, *predictor.predict_with_scores(docs), strict=True):
            # A transformer's activations dwarf the annotation, and are of no use once saved.
            doc.user_data.pop(TRANSFORMER_DATA, None)  # type: ignore[call-overload]
            marks = [mark._asdict() for mark in scored.marks]
            row.update(to_row(doc), predictions=marks, doubt=scored.doubt)
        return rows
