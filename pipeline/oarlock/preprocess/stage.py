"""Runs the passes that make a corpus, and commits it."""

import hashlib
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import numpy
import orjson

from oarlock import log, spec
from oarlock.corpus.manifest import Corpus, is_corpus
from oarlock.errors import InputError
from oarlock.formats.detect import READERS, check_options, detect, format_named
from oarlock.formats.record import NotAnnotations, ReadOptions, Rejected
from oarlock.formats.sources import Source, find_sources
from oarlock.formats.view import View
from oarlock.model.code import Code
from oarlock.model.loading import ModelSpec, TokenizerSpec
from oarlock.preprocess import assembly, findings, sense
from oarlock.preprocess.assembly import AssemblyTask, Part, runs_of
from oarlock.preprocess.convert import Converter, text_of
from oarlock.preprocess.edits import Edits
from oarlock.preprocess.reading import Conversion, ReadTask
from oarlock.preprocess.sequence import Sequence, find_duplicates
from oarlock.preprocess.survey import Item, SurveyTask, is_large, survey_key, surveyed
from oarlock.results import CorpusResult
from oarlock.runtime.cluster import Cluster
from oarlock.runtime.dispatch import TRACE_FILE, Stage, Trace, run_task
from oarlock.runtime.journal import Journal
from oarlock.storage import commits, parts
from oarlock.storage.commits import CORPUS
from oarlock.storage.fingerprint import fingerprint
from oarlock.storage.location import Location, unique_name

RULES = 3
"""Raise this when a file would be read differently, so that finished ranges are read again."""
_PRETOKENIZED = ("columns", "conllu", "word-tag", "spacy", "webanno")
MOST_FILES = 20


@dataclass(frozen=True)
class Reading:
    conversion: Conversion
    options: ReadOptions = field(default_factory=ReadOptions)
    dedupe: bool = False
    strict: bool = False
    predicts: bool = False
    """The labels are a model's, so oddities in them are not worth a warning."""
    scratch: bool = False
    """The corpus is deleted after use, so messages do not point into it."""

    @classmethod
    def of(
        cls, options: spec.Annotations, tokenizer: TokenizerSpec | ModelSpec, no_accel: bool
    ) -> "Reading":
        converter = Converter(tokenizer, options.part(Edits), no_accel)
        return cls(converter, options.part(ReadOptions), options.dedupe, options.strict)

    @property
    def edits(self) -> Edits:
        return getattr(self.conversion, "edits", Edits())

    def __post_init__(self) -> None:
        if self.options.format:
            format_named(self.options.format)
        if self.options.delimiter is not None and len(self.options.delimiter) != 1:
            raise InputError(f"--delimiter must be one character, not {self.options.delimiter!r}.")


def preprocess(options: spec.Preprocess, cluster: Cluster) -> CorpusResult:
    tokenizer = TokenizerSpec.of(options.config, options.lang, Code.read(options.code))
    reading = Reading.of(options, tokenizer, options.no_accel)
    check_options(spec.as_list(options.inputs), reading.options)
    return make_corpus(spec.as_list(options.inputs), Location.of(options.output), reading, cluster)


def make_corpus(
    inputs: list[str],
    output: Location,
    reading: Reading,
    cluster: Cluster,
    skip: Location | None = None,
) -> CorpusResult:
    """`skip` is what the corpus will be made into, which is no input either."""
    with log.phase("Listing input files"):
        sources = find_sources(inputs, skip=skip or output)
    if any(source.location.parent == output for source in sources):
        raise InputError(f"{output} holds the input. Give another folder as the output.")
    parts.check_usable(output)
    settings = fingerprint(RULES, reading.options, reading.conversion.digest)
    items = [Item(source, _key(source, settings)) for source in sources]
    wanted = fingerprint([item.key for item in items], reading.dedupe, reading.strict)
    with commits.writing(output, CORPUS) as writer:
        reused = assembly.is_current(writer, wanted)
        if not reused:
            cluster.check_visible([output, sources[0].file, sources[-1].file])
            _build(writer, items, reading, cluster, wanted)
        assert writer.state
        assembly.show_corpus(writer)
        return assembly.summarise(output, writer.state, reused, reading.scratch)


def _key(source: Source, settings: str) -> str:
    return fingerprint(source.location.url, source.version, source.named, settings)


def _build(
    writer: commits.Writer, items: list[Item], reading: Reading, cluster: Cluster, wanted: str
) -> None:
    journal = Journal(writer.root)
    items, traces = _read(items, journal, reading, cluster)
    sequence = Sequence(items, journal)
    _check_every_file_gave_records(sequence)
    doubts = [] if reading.predicts else sense.check(sequence, reading.options)
    with log.phase("Looking for duplicates"):
        duplicates = find_duplicates(sequence)
    removed = duplicates.surplus if reading.dedupe else duplicates.surplus[:0]
    keep = numpy.ones(sequence.rows, dtype=bool)
    keep[removed] = False
    mark = unique_name()
    problems = _write_problems(sequence, removed, journal.folder / f"{mark}.table", reading.strict)

    categories = {name for p in sequence.placed for name in p.segment.facts.get("categories", ())}
    isolation = reading.conversion.isolation
    task = AssemblyTask(journal.folder, parts.staging(writer), tuple(sorted(categories)), isolation)
    written: list[Part] = []
    stage = Stage("Writing the corpus", "documents", first=20_000)
    traces.append(run_task(task, runs_of(sequence, keep), cluster, stage, written.append))

    manifest = {**assembly.reveal_parts(writer, written), **reading.conversion.describe()}
    warnings = doubts + findings.file_notes(sequence)
    if not reading.predicts:
        warnings += findings.rare_labels(manifest["labels"]) + findings.folders(sequence, manifest)
        warnings += findings.absent_labels(sequence, reading.edits.labels)
        warnings += findings.look_alike_labels(manifest["labels"])
        warnings += findings.duplicate_texts(duplicates, sequence, reading.dedupe)
        warnings += findings.unlabelled_runs(sequence)
    manifest.update(
        {fact: sequence.total(fact) for fact in ("records", "repaired", "rejected")},
        dropped=sequence.total("dropped") + len(removed),
        duplicates=len(duplicates.surplus),
        conflicting_duplicates=duplicates.conflicts,
        warnings=warnings,
        problems=problems,
        problems_file=f"{mark}.table",
        inputs=wanted,
        fingerprint=_content_fingerprint(sequence, keep),
    )
    writer.commit(manifest)
    (writer.root / TRACE_FILE).write_json([asdict(trace) for trace in traces])
    surveys = [segment for item in items for segment in journal.finished(survey_key(item))]
    used = [placed.segment for placed in sequence.placed] + surveys
    journal.keep_only({mark, *(segment.piece for segment in used)})


def _read(
    items: list[Item], journal: Journal, reading: Reading, cluster: Cluster
) -> tuple[list[Item], list[Trace]]:
    large = [item for item in items if is_large(item.source)]
    work = [item.whole for item in large if not journal.finished(survey_key(item))]
    survey = SurveyTask(journal.folder, reading.options, reading.conversion.isolation)
    stage = Stage("Opening large files", "bytes", 1 << 20)
    traces = [run_task(survey, work, cluster, stage, journal.note)]
    items = [
        surveyed(item, done[0], journal.folder)
        if (done := journal.finished(survey_key(item)))
        else item
        for item in items
    ]
    work = [gap for item in items for gap in journal.missing(item.key, item.whole)]
    layouts = [chunk.item.layout for chunk in work]
    needs_tokens = any(layout and layout.format not in _PRETOKENIZED for layout in layouts)
    task = ReadTask(
        journal.folder, reading.options, reading.conversion, needs_tokens, reading.predicts
    )
    stage = Stage("Reading", "bytes", 32 << 10, predicts=reading.predicts)
    traces.append(run_task(task, work, cluster, stage, journal.note))
    return items, traces


def _check_every_file_gave_records(sequence: Sequence) -> None:
    usable: Counter[str] = Counter()
    for placed in sequence.placed:
        facts = placed.segment.facts
        usable[placed.file] += placed.segment.rows + facts.get("dropped", 0) + ("skipped" in facts)
    for file in (file for file, records in usable.items() if not records):
        if first := next((p for p in sequence.problems() if p["file"] == file), None):
            raise InputError(f"{findings.where(first)} No record of this file is usable.")
        raise InputError(f"{file} is empty: it holds no records. Leave it out, or give another.")
    if not sequence.rows:
        first = next(sequence.problems())
        raise InputError(f"No document is left for the corpus. {findings.where(first)}")


def _write_problems(
    sequence: Sequence, removed: numpy.ndarray, table: Location, strict: bool
) -> list[dict[str, Any]]:
    """Write the table, and return each kind of problem with its count and first example."""
    kinds: dict[tuple[str, str], dict[str, Any]] = {}
    with table.writing() as stream:

        def write(problem: dict[str, Any]) -> None:
            if strict and problem["action"] != "dropped":
                raise InputError(f"{findings.where(problem)} Fix it, or leave out --strict.")
            stream.write(orjson.dumps(problem, option=orjson.OPT_APPEND_NEWLINE))
            kind = kinds.setdefault((problem["action"], problem["kind"]), {**problem, "count": 0})
            kind["count"] += 1

        for problem in sequence.problems():
            write(problem)
        for row in removed.tolist():
            file, line = sequence.place_of(row)
            detail = "another document has the same text, and at least as many labels"
            what = {"kind": "duplicate", "action": "dropped", "detail": detail}
            write({"file": file, "line": line, **what})
    return list(kinds.values())


def _content_fingerprint(sequence: Sequence, keep: numpy.ndarray) -> str:
    total = hashlib.sha256()
    for placed in sequence.placed:
        if placed.segment.rows:
            keys = sequence.keys(placed)[keep[placed.position :][: placed.segment.rows]]
            total.update(numpy.column_stack([keys["text"], keys["annotation"]]).tobytes())
    return total.hexdigest()[:20]


def as_corpus(inputs: list[str], output: Location, reading: Reading, cluster: Cluster) -> Corpus:
    """A corpus is taken as it is, unless an option changes its documents."""
    is_plain = reading.edits == Edits() and not reading.dedupe and not reading.options.format
    if len(inputs) == 1 and is_plain and is_corpus(root := Location.of(inputs[0])):
        return Corpus.open(root)
    make_corpus(inputs, output, reading, cluster)
    return Corpus.open(output)


@contextmanager
def _scratch_folder(cluster: Cluster, beside: Location | None) -> Iterator[Location]:
    """A folder that is deleted afterwards. Other machines' workers need it on shared storage."""
    parent = Location.of(tempfile.gettempdir())
    if cluster.is_given:
        parent = beside.parent if beside else Location.of(Path.cwd())
    folder = parent / f".oarlock-{unique_name()}"
    try:
        yield folder
    finally:
        folder.remove()


def check_inputs(inputs: list[str], reading: Reading) -> None:
    """A quick look, so that a plain mistake is reported before a server or a cluster starts."""
    small = (source for source in find_sources(inputs) if not is_large(source))
    for source in islice(small, MOST_FILES):
        if not _has_a_record(source, reading):
            # Reading it for real gives the message.
            with (
                Cluster(spec.ClusterOptions(workers=1)) as cluster,
                _scratch_folder(cluster, None) as scratch,
            ):
                make_corpus([source.file.url], scratch, reading, cluster)


def _has_a_record(source: Source, reading: Reading) -> bool:
    try:
        layout = detect(source, reading.options)
    except NotAnnotations:
        return not source.named
    reader = READERS[layout.format]
    for _, raw in reader.scan(View(source, layout)):
        with suppress(Rejected):
            return bool(text_of(reader.parse(raw, layout), None))
    return False


@contextmanager
def temporary_corpus(
    data: spec.Files, converter: Converter, cluster: Cluster, beside: Location | None
) -> Iterator[Corpus]:
    """The data as a corpus, which is deleted afterwards unless the data was one."""
    with _scratch_folder(cluster, beside) as scratch:
        yield as_corpus(spec.as_list(data), scratch, Reading(converter, scratch=True), cluster)
