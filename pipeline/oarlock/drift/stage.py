"""The graph of `oarlock drift`.

measure, for each partition of the baseline and of the new text -> sum, as a tree -> comparison
"""

import math
from dataclasses import asdict, replace

from oarlock import log, spec
from oarlock.corpus.manifest import Corpus, is_corpus
from oarlock.drift.comparison import Comparison, compare
from oarlock.drift.measuring import Measured, MeasureTask, add_up
from oarlock.errors import InputError
from oarlock.evaluate.stage import write_metrics
from oarlock.formats.detect import check_options
from oarlock.formats.record import ReadOptions
from oarlock.model.code import Code
from oarlock.model.loading import ModelSpec
from oarlock.preprocess.convert import Converter
from oarlock.preprocess.findings import listed
from oarlock.preprocess.stage import Reading, make_corpus, scratch_folder
from oarlock.preprocess.unlabelled import Passages
from oarlock.registry.baseline import RUN, Baseline
from oarlock.registry.history import code_beside, model_in_use
from oarlock.registry.layout import BASELINE, GATE_SET, FolderLayout
from oarlock.registry.migration import require_state
from oarlock.registry.texts import trained_on
from oarlock.report.pages import write_page
from oarlock.results import DriftResult
from oarlock.runtime.cluster import Cluster
from oarlock.runtime.dispatch import Pass, run_partitions
from oarlock.runtime.graph import Graph, Tree
from oarlock.runtime.partitions import Chunk
from oarlock.storage import owned
from oarlock.storage.location import Location

FEWEST_GROUPS, MOST_GROUPS = 30, 1000
FEW_DOCUMENTS = 50
_TITLES = {"confidence": "Confidence", "unseen_words": "Unseen words", "length": "Words a text"}


def drift(options: spec.Drift, cluster: Cluster) -> DriftResult:
    """Compare new text with the baseline of a folder's model, and write the options' files."""
    layout = FolderLayout(Location.of(options.folder))
    place, entry = model_in_use(layout)
    output, page = (
        Location.of(file) if file else None for file in (options.output, options.report)
    )
    for target in filter(None, (output, page)):
        owned.check_replaceable(target)
    code = Code.read(options.code) if options.code else code_beside(place)
    model = ModelSpec.of(place.url, options, code)
    cluster.fork_children(model.isolation)
    with scratch_folder(cluster, output or page or layout.best) as scratch:
        baseline = _baseline_of(place, layout, scratch / "baseline")
        corpus = _read(options, model, scratch / "texts", cluster)
        cluster.check_visible([corpus.root, baseline.place, place], cluster.has_gpus)
        known = len(baseline.texts())
        size = min(max(min(known, corpus.docs) // FEWEST_GROUPS, 1), RUN)
        task = MeasureTask(model, baseline, None, size)
        before = _measured(task, known, "Predicting the baseline", cluster)
        size = max(size, math.ceil(corpus.docs / MOST_GROUPS))
        task = replace(task, corpus=corpus, group_docs=size, usual=before.moments)
        now = _measured(task, corpus.docs, "Predicting the new texts", cluster)
    with log.phase("Comparing the texts"):
        found = compare(before, now)
    causes = _causes(found)
    verb = "drifted" if causes else "not drifted"
    message = (
        f"The {log.plural(corpus.docs, 'text', 'have')} {verb} from the {known:,} that version "
        f"{entry.version} was scored on. {' '.join(causes)}"
    ).strip()
    result = DriftResult(
        *(bool(causes), message, entry.version, corpus.docs, known),
        **asdict(found),
        texts=[about for _, _, about in now.oddest],
        output=str(layout.root),
        job=require_state(layout).job or layout.root.name,
        report=str(page) if page else None,
    )
    _announce(result)
    if output:
        write_metrics(asdict(result), output)
    if page:
        write_page("drift.html", page, title=result.job, result=result, titles=_TITLES)
    return result


def _baseline_of(model: Location, layout: FolderLayout, scratch: Location) -> Baseline:
    """Return the model's baseline. If it has none, one is made from the folder's corpora."""
    if (kept := Baseline(model.parent / BASELINE)).exists:
        return kept
    made = Baseline(scratch)
    train, scored = (
        next((Corpus.open(one) for one in map(layout.corpus, names) if is_corpus(one)), None)
        for names in (("all", "train"), ("test", GATE_SET, "dev"))
    )
    if train and scored:
        made.store(train, scored, trained_on=trained_on(model.parent))
    if not made.exists:
        raise InputError(
            f"{layout.root} keeps no record of the texts that its model was trained and scored on. "
            "A model that `oarlock run` trains from now on has one."
        )
    return made


def _read(options: spec.Drift, model: ModelSpec, output: Location, cluster: Cluster) -> Corpus:
    """Read the texts, without any labels that they have."""
    inputs, how = spec.as_list(options.data), replace(options.part(ReadOptions), text_only=True)
    check_options(inputs, how)
    texts = Passages(Converter(model, no_accel=options.no_accel), is_cut=False)
    make_corpus(inputs, output, Reading(texts, how, strict=options.strict, scratch=True), cluster)
    return Corpus.open(output)


def _measured(task: MeasureTask, docs: int, name: str, cluster: Cluster) -> Measured:
    how = Pass("measure", name, "documents", first=100, predicts=True, kind="evaluating")
    with Graph(cluster, "drift", "new" if task.corpus else "baseline") as graph:
        tree = Tree(graph, "sum", add_up)
        run_partitions(task, [Chunk(name, 0, docs)], graph, how, tree.add)
        return graph.result(tree.total(), "Adding up the measures")


def _causes(found: Comparison) -> list[str]:
    """Return a sentence on each thing that has drifted."""
    causes = [
        f"{_TITLES[name]}: {one['baseline']:.3g} before, {one['new']:.3g} now."
        for name, one in found.measures.items()
        if one["drifted"]
    ]
    moved = [
        f"{label} ({'more' if one['difference'] > 0 else 'less'} often)"
        for label, one in found.labels.items()
        if one["drifted"]
    ]
    if moved:
        causes.append(f"Labels that are predicted at another rate: {listed(moved, 5)}.")
    if found.label_mix["drifted"]:
        causes.append(f"The mix of labels has moved by {found.label_mix['share']:.0%}.")
    return causes


def _announce(result: DriftResult) -> None:
    rows = {_TITLES[name]: one for name, one in result.measures.items()}
    for label, one in list(result.labels.items())[:10]:
        rows[f"{label}, for each {one['per']}"] = one
    width = max(map(len, rows), default=0)
    lines = [f"{'':{width}}  Baseline       New   95% interval of the difference"]
    for name, one in rows.items():
        low, high = one["intervals"]["difference"]
        values = f"{one['baseline']:9.3g} {one['new']:9.3g}   {low:+.3g} to {high:+.3g}"
        lines.append(f"{name:{width}} {values}{'  drifted' if one['drifted'] else ''}")
    if result.drifted:
        lines.append("The texts that differ most:")
        for one in result.texts[:3]:
            lines.append(f"  {one['file']}, line {one['line']}: {one['text'][:120]!r}")
    log.info("\n".join([*lines, result.message]))
    if (fewest := min(result.documents, result.baseline_documents)) < FEW_DOCUMENTS:
        log.warning(f"with {log.plural(fewest, 'text')} on one side, only a great change shows.")
