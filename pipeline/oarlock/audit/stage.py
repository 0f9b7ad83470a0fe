"""An audit: a training for each fold, its disagreements, and the files that list them.

corpus -> trial, for each fold -> model -> suspects, for each partition -> weigh -> merge, as a tree
"""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import orjson
from thinc.api import Config

from oarlock import log, spec
from oarlock.audit.phrases import Phrases
from oarlock.audit.suspects import (
    Disagreements,
    HeldOut,
    Suspect,
    SuspectTask,
    best_model_of,
    merged,
    weighed,
)
from oarlock.corpus.manifest import Corpus
from oarlock.corpus.near_duplicates import find_near_duplicates
from oarlock.errors import InputError
from oarlock.evaluate.mistakes import highlighted
from oarlock.formats.sheets import write_csv
from oarlock.formats.sources import find_sources
from oarlock.formats.tools import TOOLS, beside, columns_of
from oarlock.formats.writers import OutputFile
from oarlock.preprocess.corrections import with_corrections
from oarlock.preprocess.stage import as_corpus
from oarlock.recipe.source import RecipeSource, StartingPoint
from oarlock.registry.folder import OutputFolder
from oarlock.registry.layout import UNCORRECTED, FolderLayout
from oarlock.report.pages import write_page
from oarlock.results import AuditResult
from oarlock.run.job import dotted
from oarlock.run.opening import checked_reading
from oarlock.runtime.cluster import Cluster
from oarlock.runtime.dispatch import Pass, run_partitions
from oarlock.runtime.graph import Graph, Node, Tree
from oarlock.runtime.partitions import Partition
from oarlock.storage import commits, owned
from oarlock.storage.location import Location
from oarlock.train.outlook import forking_children
from oarlock.tune.planner import Planner
from oarlock.tune.runner import Runner
from oarlock.tune.settings import Settings

SUSPECTS, PHRASES, LEAKS, REPORT = OUTPUTS = (
    "suspects.csv",
    "phrases.csv",
    "leaks.csv",
    "report.html",
)
MOST_SHOWN = 500
QUICK = {"training.max_steps": 2000}
"""Settings for a generated network. Long training would learn the mistakes that are looked for."""
_PREDICTING = Pass(
    "suspects", "Comparing labels with predictions", "blocks", predicts=True, kind="evaluating"
)


def audit(options: spec.Audit, cluster: Cluster) -> AuditResult:
    """Train a model for each fold, and list the labels that it disagrees with."""
    root = Location.of(options.output)
    review = None
    if options.to:
        _, suffixes = TOOLS[options.to]
        review = OutputFile(root / f"review{suffixes[0]}", options.to)
    _check_output(root, options)
    with log.phase("Checking the job"):
        source = _source_of(options, FolderLayout(root / "folds"))
        reading = checked_reading(source)
    with OutputFolder.open(source.layout):
        cluster.keep(forking_children(options))
        cluster.start()
        paths, work = source.data.inputs(), source.layout.corpus(UNCORRECTED)
        every = [file for files in paths.values() for file in files]
        reading, _ = with_corrections(reading, source.data, every, work, cluster)
        corpora = {
            role: as_corpus(files, source.layout.corpus(role), reading, cluster)
            for role, files in paths.items()
        }
        corpus = corpora["train"]
        if not corpus.manifest["annotated"].keys() & {"ents", "spans", "cats"}:
            raise InputError(
                "The data has no entities, spans or categories, which are what an audit checks. "
                "If a column holds them, name it with --label-column."
            )
        phrases = Phrases(corpus)
        leaks = _leaks(corpora["test"], corpus) if options.test else []
        disagreements = _cross_validate(source, corpus, options.folds, phrases, cluster)
        suspects = disagreements.ranked()
        kinds = disagreements.kinds
        mixed = phrases.inconsistent()
        _write(
            root / SUSPECTS, "file line text given suggested score kind id", map(_row_of, suspects)
        )
        usages = (
            (usage.text, label, count, *usage.places[label])
            for usage in mixed
            for label, count in usage.counts.most_common()
        )
        _write(root / PHRASES, "phrase label count file line", usages)
        _write(root / LEAKS, "file line text twin_file twin_line twin_text similarity", leaks)
        if review:
            review.write(lambda: map(_for_review, suspects), len(suspects))
        write_page(
            "audit.html",
            root / REPORT,
            title=root.name,
            corpora=corpora,
            folds=options.folds,
            kinds=kinds,
            suspects=[
                (suspect, highlighted(suspect.row["text"], suspect.outcome))
                for suspect in suspects[:MOST_SHOWN]
            ],
            phrases=mixed,
            leaks=leaks,
        )
    totals = [log.plural(kinds.total(), "suspect"), log.plural(len(mixed), "inconsistent phrase")]
    if options.test:
        totals.append(f"{log.plural(len(leaks), 'test text')} with a near duplicate")
    log.info(f"In {log.plural(corpus.docs, 'document')}: {', '.join(totals)}.")
    if kinds.total() > len(suspects):
        log.info(f"  {SUSPECTS} has the first {len(suspects):,}.")
    return AuditResult(str(root), corpus.docs, kinds.total(), len(mixed), len(leaks))


def _check_output(root: Location, options: spec.Audit) -> None:
    if kind := commits.kind_of(root):
        raise InputError(f"{root} holds an Oarlock {kind}. Give the audit a folder of its own.")
    for source in find_sources(spec.as_list(options.data) + spec.as_list(options.test or [])):
        if not source.named and source.file.url.startswith(f"{root.url}/"):
            raise InputError(f"{root} is part of the data. Give a folder outside it as the output.")
    for name in OUTPUTS:
        owned.check_replaceable(root / name)


def _source_of(options: spec.Audit, layout: FolderLayout) -> RecipeSource:
    train, test = (
        [Location.of(file).url for file in spec.as_list(files or [])]
        for files in (options.data, options.test)
    )
    data = spec.Data(**vars(options.part(spec.Annotations)), train=train, test=test or None)
    training = options.part(spec.TrainingOptions)
    training = replace(training, overrides=dotted(training.overrides or {}))
    start = options.part(StartingPoint)
    if start.config and start.encoder:
        raise InputError("Give --config or --encoder, not both.")
    return RecipeSource.of(start, data, training, layout)


def _cross_validate(
    source: RecipeSource, corpus: Corpus, folds: int, phrases: Phrases, cluster: Cluster
) -> Disagreements:
    planner = Planner(source, {"train": corpus, "dev": corpus}, cluster, is_audit=True)
    planner.delete_old_trials(restart=False)
    (trials,) = planner.trials([_settings(source, planner.default)], seeds=1, folds=folds)
    parts = [planner.part_as_given(folds, number) for number in range(folds)]
    with Graph(cluster, "audit") as graph:
        trained = Runner(planner, graph).run(trials, "Training the folds")
        for trial in trials:
            trial.check_ended()
        best_model = partial(best_model_of, source.options, source.code)
        models = [
            graph.call(f"model-fold{trial.fold}", best_model, node)
            for trial, node in zip(trials, trained, strict=True)
        ]
        are_bags = planner.material_of(trials[0]).recipe.trains_only_bags
        work = [HeldOut(number, part, are_bags).blocks for number, part in enumerate(parts)]
        known_phrases = graph.put("phrases", phrases)
        tree = Tree(graph, "merge", merged)

        def weigh(node: Node) -> None:
            tree.add(graph.call("weigh", weighed, known_phrases, node))
            graph.release(node)

        def models_of(partition: Partition) -> list[Node]:
            return [models[fold] for fold in {chunk.item.fold for chunk in partition}]

        _, first_model = graph.result(models[0], "Looking at the models")
        run_partitions(
            SuspectTask(first_model.isolation), work, graph, _PREDICTING, weigh, models_of
        )
        return graph.result(tree.total(), "Ranking the suspects")


def _settings(source: RecipeSource, default: Config) -> Settings:
    if source.given or source.start.encoder or "solver" in default["oarlock"]:
        return {}
    overridden = source.options.overrides or ()
    return {key: value for key, value in QUICK.items() if key not in overridden}


def _leaks(test: Corpus, train: Corpus) -> list[tuple[Any, ...]]:
    """Return a row for each test text with a near duplicate in training, the closest first."""
    pairs = find_near_duplicates(test, train)
    columns = ["file", "line", "text"]
    order = (-pairs.similarities).argsort(kind="stable")
    sides = test.take(pairs.positions[order], columns), train.take(pairs.others[order], columns)
    cells = [column.to_pylist() for side in sides for column in side.columns]
    return list(zip(*cells, pairs.similarities[order].round(2).tolist(), strict=True))


def _row_of(suspect: Suspect) -> tuple[Any, ...]:
    row = suspect.row
    finding = suspect.given, suspect.suggested, round(suspect.score, 6), suspect.kind
    return row["file"], row["line"], row["text"], *finding, row.get("id")


def _for_review(suspect: Suspect) -> dict[str, Any]:
    """Return the record with its own labels, and with the model's view among its columns."""
    said = {
        "kind": suspect.kind,
        "suggested": suspect.suggested,
        "file": suspect.row["file"],
        "line": suspect.row["line"],
    }
    columns = columns_of(suspect.row)
    if isinstance(own := columns.get("meta"), dict):  # Prodigy shows it on the card.
        del columns["meta"]
        said = own | {f"audit_{key}" if key in own else key: one for key, one in said.items()}
    return {**suspect.row, "meta": orjson.dumps(beside({"meta": said}, columns))}


def _write(file: Location, header: str, rows: Iterable[Iterable[Any]]) -> None:
    with owned.replacing(file) as stream:
        write_csv([header.split(), *rows], stream)
