"""An audit: a training for each fold, its disagreements, and the files that list them."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

import orjson
from thinc.api import Config

from oarlock import log, spec
from oarlock.audit.phrases import Phrases
from oarlock.audit.suspects import Confusions, Suspect, SuspectTask, TrainedFold, discounted
from oarlock.corpus.manifest import Corpus
from oarlock.corpus.near_duplicates import find_near_duplicates
from oarlock.errors import InputError, OarlockError
from oarlock.evaluate.mistakes import highlighted
from oarlock.formats.sheets import write_csv
from oarlock.formats.sources import find_sources
from oarlock.formats.tools import TOOLS, beside, columns_of
from oarlock.formats.writers import OutputFile
from oarlock.preprocess.stage import as_corpus
from oarlock.report.pages import write_page
from oarlock.results import AuditResult
from oarlock.run.job import make_job
from oarlock.runtime.cluster import Cluster
from oarlock.runtime.dispatch import Stage, run_task
from oarlock.storage import commits, owned
from oarlock.storage.location import Location
from oarlock.tune.settings import Settings
from oarlock.tune.stage import Search
from oarlock.tune.trials import Runner

SUSPECTS, PHRASES, LEAKS, REPORT = OUTPUTS = (
    "suspects.csv",
    "phrases.csv",
    "leaks.csv",
    "report.html",
)
MOST_SUSPECTS = 20_000
MOST_SHOWN = 500
QUICK = {"training.max_steps": 2000, "training.optimizer.use_averages": True}
"""For a generated network. Long training would learn the very mistakes that are looked for."""
_PREDICTING = Stage(
    "Comparing labels with predictions", "blocks", 1, predicts=True, kind="evaluating"
)


class Folds(Search):
    """A search with one recipe, in which every record is in a fold."""

    def __init__(self, job: spec.Tune, cluster: Cluster) -> None:
        super().__init__(job)
        self._cluster = cluster

    def read(self) -> dict[str, Corpus]:
        for role, given in self.job.data.inputs().items():
            place = self._root / "corpus" / role
            self._as_read[role] = as_corpus(given, place, self._reading, self._cluster)
        self._corpora = dict.fromkeys(("train", "dev"), whole := self._as_read["train"])
        if not whole.manifest["annotated"].keys() & {"ents", "spans", "cats"}:
            raise InputError(
                "The data has no entities, spans or categories, which are what an audit checks. "
                "If a column holds them, name it with --label-column."
            )
        return self._as_read

    def trained(self) -> list[TrainedFold]:
        (trials,) = self._planned()
        Runner(self._options, self._cluster, self.job.debug).run(trials, "Training the folds")
        for error in filter(None, (trial.error for trial in trials)):
            raise (
                error
                if isinstance(error, OarlockError)
                else OarlockError(f"A fold has failed: {error!r}")
            )
        return [
            TrainedFold(
                self._model(f"{t.root.url}/model-best"), t.corpora["dev"], t.recipe.trains_only_bags
            )
            for t in trials
            if t.root and t.recipe
        ]

    def _recipes(self, default: Config) -> list[Settings]:
        if self.job.config or "solver" in default["oarlock"] or self.job.encoder:
            return [{}]
        return [{key: one for key, one in QUICK.items() if key not in (self.job.overrides or ())}]


def audit(options: spec.Audit, cluster: Cluster) -> AuditResult:
    root = Location.of(options.output)
    review = options.to and OutputFile(root / f"review{TOOLS[options.to][1][0]}", options.to)
    _check_output(root, options)
    given = {**options.table(), "output": (root / "folds").url, "train": options.data}
    for name in ("data", "to", "client"):
        given.pop(name, None)
    job: Any = make_job(None, given, spec.Tune)
    with log.phase("Checking the job"):
        folds = Folds(job, cluster)
    with folds.holding():
        corpora = folds.read()
        phrases = Phrases(corpus := corpora["train"])
        leaks = _leaks(corpora["test"], corpus) if options.test else []
        suspects, kinds = _suspects(folds.trained(), phrases, cluster)
        mixed = phrases.inconsistent()
        _write(
            root / SUSPECTS, "file line text given suggested score kind id", map(_row_of, suspects)
        )
        usages = (
            (one.text, label, count, *one.places[label])
            for one in mixed
            for label, count in one.counts.most_common()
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
                (one, highlighted(one.row["text"], one.outcome)) for one in suspects[:MOST_SHOWN]
            ],
            phrases=mixed,
            leaks=leaks,
        )
    found = [log.plural(kinds.total(), "suspect"), log.plural(len(mixed), "inconsistent phrase")]
    found += [f"{log.plural(len(leaks), 'test text')} with a near twin"] * bool(options.test)
    log.info(f"In {log.plural(corpus.docs, 'document')}: {', '.join(found)}.")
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


def _suspects(
    folds: list[TrainedFold], phrases: Phrases, cluster: Cluster
) -> tuple[list[Suspect], Counter[str]]:
    """Each record's firmest disagreement, in order, and how many there are of each kind."""
    kept, kinds, confusions = (
        list[Suspect](),
        Counter[str](),
        defaultdict[frozenset[str], float](float),
    )

    def collect(result: tuple[list[list[Suspect]], Confusions]) -> None:
        records, more = result
        for pair, mass in more.items():
            confusions[pair] += mass
        found = [
            max((one.weighed(phrases) for one in own), key=lambda one: one.score) for own in records
        ]
        kinds.update(one.kind for one in found)
        kept.extend(found)
        kept.sort(key=lambda one: (-one.score, one.row["file"], one.row["line"], one.row["text"]))
        del kept[MOST_SUSPECTS:]

    work = [fold.blocks for fold in folds]
    run_task(SuspectTask(folds[0].model.isolation), work, cluster, _PREDICTING, collect)
    return sorted(discounted(kept, confusions), key=lambda one: -one.score), kinds


def _leaks(test: Corpus, train: Corpus) -> list[tuple[Any, ...]]:
    twins, columns = find_near_duplicates(test, train), ["file", "line", "text"]
    order = (-twins.similarities).argsort(kind="stable")
    sides = test.take(twins.positions[order], columns), train.take(twins.others[order], columns)
    cells = [column.to_pylist() for side in sides for column in side.columns]
    return list(zip(*cells, twins.similarities[order].round(2).tolist(), strict=True))


def _row_of(one: Suspect) -> tuple[Any, ...]:
    place = one.row["file"], one.row["line"], one.row["text"]
    return *place, one.given, one.suggested, round(one.score, 6), one.kind, one.row.get("id")


def _for_review(one: Suspect) -> dict[str, Any]:
    """The record with its own labels, and with the model's view among its columns."""
    said = {
        "kind": one.kind,
        "suggested": one.suggested,
        "file": one.row["file"],
        "line": one.row["line"],
    }
    return {**one.row, "meta": orjson.dumps(beside({"meta": said}, columns_of(one.row)))}


def _write(file: Location, header: str, rows: Iterable[Iterable[Any]]) -> None:
    with owned.replacing(file) as stream:
        write_csv([header.split(), *rows], stream)
