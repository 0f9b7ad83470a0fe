"""A run's first stage: its files as corpora, and how they differ from the last training's."""

from dataclasses import dataclass

from oarlock.corpus.manifest import Corpus
from oarlock.preprocess.derived import hold_out
from oarlock.preprocess.stage import as_corpus
from oarlock.registry.changes import Inputs, inputs_of
from oarlock.run.opening import Run


@dataclass(frozen=True)
class Corpora:
    """A run's data, ready to train on and to score."""

    by_role: dict[str, Corpus]
    """Train and dev, and test if the job has one."""
    as_read: dict[str, Corpus]
    """The corpora as they came from the files, with their problems, under their titles."""
    inputs: Inputs

    def sizes(self) -> dict[str, dict[str, int]]:
        """Return what `RunResult.data` holds."""
        facts = ("docs", "tokens", "repaired", "rejected")
        return {
            role: {fact: corpus.manifest.get(fact, 0) for fact in facts}
            for role, corpus in self.by_role.items()
        }


def preprocess(run: Run) -> Corpora:
    """Turn the annotation files into Parquet corpora, and hold out a dev set if none is given."""
    return run.retrying(lambda: _preprocess(run))


def _preprocess(run: Run) -> Corpora:
    layout, paths = run.folder.layout, run.job.data.inputs()
    read = {}
    for role, given in paths.items():
        name = "all" if role == "train" and "dev" not in paths else role
        read[role] = as_corpus(given, layout.corpus(name), run.reading, run.cluster)
    inputs = inputs_of(paths, read, run.last_sets)
    inputs.changes.announce()
    if "dev" in paths:
        return Corpora(read, read, inputs)
    hold_out(read["train"], layout.corpus("train"), layout.corpus("dev"), run.cluster)
    parts = {role: Corpus.open(layout.corpus(role)) for role in ("train", "dev")}
    others = {role: corpus for role, corpus in read.items() if role != "train"}
    return Corpora(read | parts, {**others, "train and dev": read["train"]}, inputs)
