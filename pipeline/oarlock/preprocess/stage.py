"""The graph that makes a corpus from files, and the commit of its result.

survey -> read, for each partition -> order -> assemble, for each part -> manifest
"""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from oarlock import log, spec
from oarlock.corpus.manifest import Corpus, is_corpus
from oarlock.errors import InputError
from oarlock.formats.detect import READERS, detect, format_named
from oarlock.formats.record import NotAnnotations, ReadOptions, Rejected
from oarlock.formats.sources import Source, find_sources
from oarlock.formats.view import View
from oarlock.model.loading import ModelSpec, TokenizerSpec
from oarlock.preprocess import assembly, findings
from oarlock.preprocess.assembly import AssemblyTask, Part
from oarlock.preprocess.convert import Converter, text_of
from oarlock.preprocess.edits import Edits
from oarlock.preprocess.order import Order, OrderTask
from oarlock.preprocess.reading import Conversion, ReadTask
from oarlock.preprocess.survey import Item, SurveyTask, is_large, survey_key, surveyed
from oarlock.results import CorpusResult
from oarlock.runtime.cluster import Cluster
from oarlock.runtime.dispatch import TRACE_FILE, Pass, Trace, run_once, run_partitions
from oarlock.runtime.graph import Graph, Known, Node
from oarlock.runtime.journal import Journal
from oarlock.runtime.partitions import Partition
from oarlock.storage import commits, parts
from oarlock.storage.commits import CORPUS
from oarlock.storage.fingerprint import fingerprint
from oarlock.storage.location import Location, unique_name

RULES = 6
"""Raise this when a file would be read differently, so that finished ranges are read again."""
_PRETOKENIZED = ("columns", "conllu", "word-tag", "spacy", "webanno")
MOST_FILES = 20
_SURVEYING = Pass("survey", "Opening large files", "bytes", first=1 << 20)
_READING = Pass("read", "Reading", "bytes", first=32 << 10)
_ORDERING = Pass("order", "Looking for duplicates", in_process=True)
_ASSEMBLING = Pass("assemble", "Writing the corpus", "documents", first=20_000)


@dataclass(frozen=True)
class Reading:
    """Everything that decides which documents some files give."""

    conversion: Conversion
    options: ReadOptions = field(default_factory=ReadOptions)
    dedupe: bool = False
    strict: bool = False
    predicts: bool = False
    """The labels are a model's, so oddities in them are not worth a warning."""
    scratch: bool = False
    """The corpus is deleted after use, so messages do not point into it."""
    is_quiet: bool = False
    """The files are about to be read again, and their problems are said then."""

    @classmethod
    def of(
        cls, options: spec.Annotations, tokenizer: TokenizerSpec | ModelSpec, no_accel: bool
    ) -> "Reading":
        """Return the reading that a command's options ask for."""
        converter = Converter(tokenizer, options.part(Edits), no_accel)
        return cls(converter, options.part(ReadOptions), options.dedupe, options.strict)

    @property
    def edits(self) -> Edits:
        """The changes that the options make to the documents."""
        return getattr(self.conversion, "edits", Edits())

    def __post_init__(self) -> None:
        if self.options.format:
            format_named(self.options.format)
        if self.options.delimiter is not None and len(self.options.delimiter) != 1:
            raise InputError(f"--delimiter must be one character, not {self.options.delimiter!r}.")


def make_corpus(
    inputs: list[str],
    output: Location,
    reading: Reading,
    cluster: Cluster,
    skip: Location | None = None,
) -> CorpusResult:
    """Make or update a corpus. `skip` is what it will be made into, which is no input either."""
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
            with graph_for(
                output, "annotate" if reading.predicts else "preprocess", cluster
            ) as graph:
                _build(writer, items, reading, graph, wanted)
        assert writer.state
        assembly.show_corpus(writer)
        result = assembly.result_of(output, writer.state, reused)
        if not reading.is_quiet:
            assembly.summarise(result, output, writer.state, reading.scratch)
        return result


def _key(source: Source, settings: str) -> str:
    return fingerprint(source.location.url, source.version, source.named, settings)


def graph_for(output: Location, stage: str, cluster: Cluster) -> Graph:
    """Return a graph whose keys name the corpus that it makes, if that has a plain name."""
    return Graph(cluster, stage, output.name if output.name.isidentifier() else "")


def _build(
    writer: commits.Writer, items: list[Item], reading: Reading, graph: Graph, wanted: str
) -> None:
    journal, mark = Journal(writer.root), unique_name()
    isolation = reading.conversion.isolation
    surveys, surveying = _survey(items, journal, reading, graph, mark)
    read, reading_trace = _read(items, surveys, journal, reading, graph, mark)
    ordering = OrderTask(
        journal.folder,
        files={item.key: str(item.source) for item in items},
        problems_file=f"{mark}.table",
        options=reading.options,
        edited_labels=reading.edits.labels,
        dedupe=reading.dedupe,
        strict=reading.strict,
        predicts=reading.predicts,
        isolation=isolation,
    )
    order = run_once(ordering, graph, _ORDERING, *read)
    written: list[Node] = []
    assembling = run_partitions(
        AssemblyTask(journal.folder, parts.staging(writer), isolation),
        AssemblyTask.chunks(graph.result(order, _ORDERING.name)),
        graph,
        _ASSEMBLING,
        written.append,
        inputs=lambda _: [order],
    )
    manifest = graph.call("manifest", partial(_manifest, reading.predicts), order, *written)
    entries = graph.result(manifest, "Counting the labels")
    assembly.commit_corpus(writer, {**entries, **reading.conversion.describe(), "inputs": wanted})

    traces = surveying, reading_trace, assembling
    (writer.root / TRACE_FILE).write_json([asdict(trace) for trace in traces])
    keys = [key for item in items for key in (item.key, survey_key(item))]
    journal.keep_only({mark, *(one.piece for key in keys for one in journal.finished(key))})


def _survey(
    items: list[Item], journal: Journal, reading: Reading, graph: Graph, mark: str
) -> tuple[dict[str, Node], Trace]:
    """Survey the large files. Return the node that has each one's survey, under its survey key."""
    nodes: dict[str, Node] = {}
    work = []
    for item in (item for item in items if is_large(item.source)):
        if finished := journal.finished(survey_key(item)):
            nodes[survey_key(item)] = Known([finished])
        else:
            work.append(item.whole)

    def note(node: Node) -> None:
        for segments in graph.values(node):
            journal.note(segments)
            nodes.update({segment.key: node for segment in segments})

    task = SurveyTask(journal.folder, mark, reading.options, reading.conversion.isolation)
    return nodes, run_partitions(task, work, graph, _SURVEYING, note)


def _read(
    items: list[Item],
    surveys: dict[str, Node],
    journal: Journal,
    reading: Reading,
    graph: Graph,
    mark: str,
) -> tuple[list[Node], Trace]:
    """Read what the journal lacks. Return the nodes that have the segments of all the files."""
    nodes: list[Node] = [Known([[one for item in items for one in journal.finished(item.key)]])]
    work, needs_tokens = [], False
    for item in items:
        opened = surveyed(item, journal, journal.folder)
        gaps = journal.missing(item.key, replace(opened.whole, item=item))
        work += gaps
        if gaps and opened.layout and opened.layout.format not in _PRETOKENIZED:
            needs_tokens = True

    def note(node: Node) -> None:
        for segments in graph.values(node):
            journal.note(segments)
        nodes.append(node)

    def surveys_of(partition: Partition) -> list[Node]:
        own = (surveys.get(survey_key(chunk.item)) for chunk in partition)
        return list({id(node): node for node in own if node is not None}.values())

    task = ReadTask(
        journal.folder, mark, reading.options, reading.conversion, needs_tokens, reading.predicts
    )
    how = replace(_READING, predicts=reading.predicts)
    return nodes, run_partitions(task, work, graph, how, note, surveys_of)


def _manifest(predicts: bool, order: Order, *written: Part) -> dict[str, Any]:
    manifest = assembly.manifest_of(*written)
    warnings = list(order.file_warnings)
    if not predicts:
        warnings += findings.rare_labels(manifest["labels"])
        warnings += findings.look_alike_labels(manifest["labels"])
        warnings += order.label_warnings
        if not manifest["annotated"]:
            warnings += order.folder_warnings
    return {**manifest, **order.entries, "warnings": warnings}


def as_corpus(inputs: list[str], output: Location, reading: Reading, cluster: Cluster) -> Corpus:
    """Return the inputs as a corpus. One is taken as it is, unless an option changes it."""
    is_plain = reading.edits == Edits() and not reading.dedupe and not reading.options.format
    is_plain = is_plain and isinstance(reading.conversion, Converter)
    if len(inputs) == 1 and is_plain and is_corpus(root := Location.of(inputs[0])):
        return Corpus.open(root)
    make_corpus(inputs, output, reading, cluster)
    return Corpus.open(output)


@contextmanager
def scratch_folder(cluster: Cluster, beside: Location | None) -> Iterator[Location]:
    """Give a folder that is deleted afterwards. Other machines need it on shared storage."""
    parent = Location.of(tempfile.gettempdir())
    if cluster.is_given:
        parent = beside.parent if beside else Location.of(Path.cwd())
    folder = parent / f".oarlock-{unique_name()}"
    try:
        yield folder
    finally:
        folder.remove()


def check_inputs(inputs: list[str], reading: Reading) -> None:
    """Take a quick look, so that a plain mistake is reported before a cluster starts."""
    small = (source for source in find_sources(inputs) if not is_large(source))
    for source in islice(small, MOST_FILES):
        if not _has_a_record(source, reading):
            # Reading it for real gives the message.
            with (
                Cluster(spec.ClusterOptions(workers=1)) as cluster,
                scratch_folder(cluster, None) as scratch,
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
    """Give the data as a corpus, which is deleted afterwards unless the data was one."""
    with scratch_folder(cluster, beside) as scratch:
        yield as_corpus(spec.as_list(data), scratch, Reading(converter, scratch=True), cluster)
