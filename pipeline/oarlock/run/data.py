"""A run's first stage: its files as corpora that are kept apart, and what has changed in them."""

from dataclasses import dataclass

from oarlock import log
from oarlock.corpus.manifest import Corpus
from oarlock.errors import InputError
from oarlock.evaluate.slices import ByColumn, slicings_of
from oarlock.model.loading import ModelSpec
from oarlock.preprocess.corrections import files_of, with_corrections
from oarlock.preprocess.splits import PERCENT, Fold, Side, Splitter, find_copies, without_copies
from oarlock.preprocess.stage import as_corpus
from oarlock.preprocess.unlabelled import Unlabelled, check_language, read_unlabelled
from oarlock.recipe.teachers import Lessons
from oarlock.registry.changes import Inputs, Sets, inputs_of
from oarlock.registry.layout import GATE_SET, UNCORRECTED
from oarlock.registry.migration import earlier_split
from oarlock.registry.texts import remember_given
from oarlock.run.checks import check_data
from oarlock.run.opening import Run
from oarlock.storage.location import Location


@dataclass(frozen=True)
class Teacher:
    """The model that labels a run's unlabelled text."""

    name: str
    model: ModelSpec
    lessons: Lessons
    unscored: tuple[str, ...]
    """Its entity labels that the gold lacks."""
    gold: Corpus
    """The part of the student's training data that people have labelled."""
    gold_only: Location
    """The model that the student's recipe has made of that alone."""


@dataclass(frozen=True)
class Corpora:
    """A run's data, ready to train on and to score."""

    by_role: dict[str, Corpus]
    """Train and dev, and test if the job has one or has a gate."""
    as_read: dict[str, Corpus]
    """The corpora as they came from the files, with their problems, under their titles."""
    inputs: Inputs
    earlier_split: dict[str, Corpus] | None = None
    """The same files as a release has split them, if the folder has a training on that split."""
    is_dev_held_out: bool = False
    unlabelled: Unlabelled | None = None
    corrections: dict[str, int] | None = None
    """What `RunResult.corrections` holds."""
    slicings: tuple[ByColumn, ...] = ()
    """How the job and its gate slice the documents that are scored."""
    teacher: Teacher | None = None
    """It is set once its labels are among the training data."""

    @property
    def gold(self) -> Corpus:
        """The training data that people have labelled."""
        return self.teacher.gold if self.teacher else self.by_role["train"]

    def sizes(self) -> dict[str, dict[str, int]]:
        """Return what `RunResult.data` holds."""
        sizes = {}
        unlabelled = {"unlabelled": self.unlabelled.corpus} if self.unlabelled else {}
        for role, corpus in {**self.by_role, "train": self.gold, **unlabelled}.items():
            problems = self.as_read[role].manifest if role in self.as_read else {}
            sizes[role] = {"docs": corpus.docs, "tokens": corpus.tokens}
            sizes[role].update({fact: problems.get(fact, 0) for fact in ("repaired", "rejected")})
        return sizes


def preprocess(run: Run) -> Corpora:
    """Turn the annotation files into Parquet corpora, and hold out the sets that are not given."""
    return run.retrying(lambda: _preprocess(run))


def _preprocess(run: Run) -> Corpora:
    layout, paths = run.folder.layout, run.job.data.inputs()
    every = [file for files in paths.values() for file in files]
    reading, corrections = with_corrections(
        run.reading, run.job.data, every, layout.corpus(UNCORRECTED), run.cluster
    )
    read = {}
    for role, given in paths.items():
        name = "all" if role == "train" and "dev" not in paths else role
        read[role] = as_corpus(given, layout.corpus(name), reading, run.cluster)
    remember_given(layout, read)
    by_role, as_read = _kept_apart(run, read), dict(read)
    if unlabelled := _unlabelled(run, read, by_role):
        paths["unlabelled"], as_read["unlabelled"] = unlabelled.files, unlabelled.corpus
    if corrections:
        paths["corrections"] = files_of(run.job.data.corrections)
    inputs = inputs_of(paths, as_read, run.last_sets)
    inputs.changes.announce()
    check_data(run, read, inputs.sets)
    # The slices are found now, so that a misspelt column does not cost a training.
    by = slicings(run, by_role.get("test", by_role["dev"]))
    if "dev" not in read:
        as_read["train and dev"] = as_read.pop("train")
    earlier = None
    if not (run.job.restart or unlabelled) and _has_same_test_set(run.last_sets, inputs.sets):
        earlier = earlier_split(layout, run.folder.state, read, by_role, run.cluster)
    is_dev_held_out = "dev" not in read or read["dev"].fingerprint == read["train"].fingerprint
    return Corpora(by_role, as_read, inputs, earlier, is_dev_held_out, unlabelled, corrections, by)


def slicings(run: Run, scored: Corpus) -> tuple[ByColumn, ...]:
    """Return the slicings that the job and its gate ask for."""
    return slicings_of(scored, run.job.by, run.job.gate.slices if run.job.gate else ())


def _unlabelled(run: Run, read: dict[str, Corpus], by_role: dict[str, Corpus]) -> Unlabelled | None:
    if (files := run.job.data.unlabelled) is None:
        return None
    for role, corpus in read.items():
        if "model" in corpus.manifest and (role != "train" or "dev" not in read):
            raise InputError(
                f"{corpus.root} is model-labelled, and a student is scored only on labels that "
                "people have given. Give such data as --dev and --test."
            )
    output = run.folder.layout.corpus("unlabelled")
    unlabelled = read_unlabelled(files, run.reading, by_role, output, run.cluster)
    if run.job.data.lang != "xx":
        check_language(unlabelled.corpus, by_role["train"])
    return unlabelled


def _has_same_test_set(before: Sets, now: Sets) -> bool:
    """Say whether the test files have the content that they had, wherever they lie now."""
    if "files" not in before.get("train", {}):
        return True  # The first release has kept no record of them.
    files = (sets.get("test", {}).get("files", {}).values() for sets in (before, now))
    earlier, present = (sorted(digest for _, digest in some) for some in files)
    return earlier == present


def _kept_apart(run: Run, read: dict[str, Corpus]) -> dict[str, Corpus]:
    """Return the sets to train on, to choose the model by and to score, which share no text."""
    named = {role: corpus.fingerprint for role, corpus in read.items()}
    sets, given = dict(read), run.source.given
    has_own_reader = given is not None and len(given.roles_read_by_oarlock) < 2
    if named.get("dev") == named["train"] and not has_own_reader:
        log.warning("the dev set is the training data itself, so a part is held out in its place.")
        del sets["dev"]
    sets["train"] = _without_copies(run, sets)
    # The gate must not score the documents that have chosen the model.
    needs_gate_set = bool(run.job.gate) and named.get("test") in (None, named.get("dev"))
    if "dev" not in sets:
        return sets | _held_out(run, sets["train"], needs_gate_set)
    return sets | _halved(run, sets["dev"]) if needs_gate_set else sets


def _without_copies(run: Run, read: dict[str, Corpus]) -> Corpus:
    """Return the training data without the documents that copy a dev or test text."""
    train, roles = read["train"], [role for role in read if role != "train"]
    copies = find_copies(train, [read[role] for role in roles])
    sets = " or ".join(roles)
    if not len(copies):
        return train
    if len(copies) == train.docs:
        raise InputError(
            f"Every training document is also a {sets} document, so the scores would say nothing "
            "of new text. Give other files for those sets, or leave them out to have some held out."
        )
    (first,) = train.take(copies[:1], ["file", "line"]).to_pylist()
    log.info(
        f"{len(copies):,} of {train.docs:,} training documents copy a {sets} text, and are left "
        f"out. The first is {first['file']}, line {first['line']}."
    )
    return without_copies(train, copies, run.folder.layout.corpus("without-copies"), run.cluster)


def _held_out(run: Run, whole: Corpus, for_gate: bool) -> dict[str, Corpus]:
    """Split the training data into train and dev, and for a gate also test."""
    held = ["test", "dev"] if for_gate else ["dev"]
    splitter, parts = Splitter(whole, run.cluster), {}
    for tenth, role in [(None, "train"), *enumerate(held)]:
        side = Side(tenth, len(held), has_excerpts=bool(whole.manifest.get("pieces")))
        name = f"{role}-part" if run.job.data.dev else role
        output = run.folder.layout.corpus(GATE_SET if role == "test" else name)
        parts[role] = splitter.part(side, output, f"Splitting off the {role} set")
    if not all(part.docs for part in parts.values()):
        raise InputError(
            f"The data has {log.plural(whole.docs, 'document')}, too few to hold {PERCENT}% "
            f"out. Give a {' set and a '.join(reversed(held))} set."
        )
    log.info(
        f"No dev set was given. Holding out {parts['dev'].docs:,} of {whole.docs:,} documents."
    )
    if for_gate:
        log.info(f"No test set was given. Holding out {parts['test'].docs:,} more for the gate.")
    return parts


def _halved(run: Run, dev: Corpus) -> dict[str, Corpus]:
    """Split the dev set into a half that chooses the model, and one that the gate scores."""
    splitter, layout = Splitter(dev, run.cluster), run.folder.layout
    places = {"dev": layout.corpus("dev-half"), "test": layout.corpus(GATE_SET)}
    halves = {
        role: splitter.part(Fold(2, (number,)), place, "Splitting the dev set")
        for number, (role, place) in enumerate(places.items())
    }
    if not all(half.docs for half in halves.values()):
        raise InputError(
            f"The dev set has {log.plural(dev.docs, 'document')}, too few to hold half out for "
            "the gate. Give a test set."
        )
    log.info(
        f"The gate has no test set of its own. Holding out {halves['test'].docs:,} of the "
        f"{dev.docs:,} dev documents for it."
    )
    return halves
