"""Where everything lies in an output folder. `docs/training.md` describes the same for users."""

import re
from dataclasses import dataclass

from oarlock.storage.commits import STATE
from oarlock.storage.location import Location

BEST, LAST, CURRENT, PREVIOUS = "model-best", "model-last", "model-current", "model-previous"
SHOWN_MODELS = (BEST, LAST, PREVIOUS, CURRENT)
"""The models at the top of the folder. Each is a copy of one that is kept further down."""
TEACHER = "model-teacher"
"""A copy of the teacher, beside them. The name is taken only by a run that distils."""
METRICS, REPORT = "metrics.json", "report.html"
REPORTS = (METRICS, REPORT)
"""What a run writes about a model. The page is written last."""
CONFIG = "config.cfg"
CODE = "functions.py"
"""The user's code, beside the models that need it."""
MODULES = "modules-1"
"""The folder beside it for the modules that it imports. The number is its format."""
UNCORRECTED = "uncorrected"
"""The corpus of all the data as its files have it, in which the corrections are looked for."""
TRAINED_ON = "trained-on.npy"
"""The hashes of a model's training texts, beside the model."""
MODEL_LABELLED = "model-labelled-1.npy"
"""The hashes of those of them that only a teacher has labelled. The number is its format."""
SIGNATURES = "trained-on-minhash-1.npy"
"""What shows the near duplicates of a promoted model's training texts. The number is its format."""
SEEN = "seen-1.npy"
"""The hashes of the gate's texts that a promoted model's training data had. The 1 is its format."""
CROSS_VALIDATED = "cross-validated-1.npy"
"""Each training text's categories, by a classifier that has not learnt it. The 1 is its format."""
GATE_SET = "gate"
"""The documents that are held out for the gate, among the corpora and beside a promoted model."""
GIVEN_TEXTS = "given-texts-1"
"""The hashes of the texts of corpora that lie elsewhere. The number is their format."""
FOR_THE_GATE = "for-the-gate-1"
"""A training's folder for what later gates need if it is promoted. The number is its format."""
BASELINE = "baseline-1"
"""The folder beside a model with what drift is measured from. The number is its format."""
TRIALS = "trials-1.json"
"""The trials of the search that a training has won. The number is its format."""
INPUTS = "inputs.json"
"""The files and labels that a training's data had."""
TRAININGS, PROMOTED = "trainings", "promoted"
SAVED_BY_A_RANK = re.compile(r"\.?(?:model|checkpoint)-(\d{8})-(\w+).*|\.\w+\.draft")
"""Matches what ranks write in a training's folder, with its step and its group's tag."""


@dataclass(frozen=True)
class FolderLayout:
    """The places in one output folder. Nothing is read or written here."""

    root: Location

    @property
    def config(self) -> Location:
        """The generated config, which later runs in the folder keep."""
        return self.root / CONFIG

    @property
    def log(self) -> Location:
        """The log of every run in the folder."""
        return self.root / "oarlock.log"

    @property
    def failures(self) -> Location:
        """The folder with a file for each run that has failed. The number is their format."""
        return self.root / STATE / "failures-1"

    @property
    def metrics(self) -> Location:
        """The scores of the best model."""
        return self.root / METRICS

    @property
    def report(self) -> Location:
        """The page about the best model."""
        return self.root / REPORT

    @property
    def best(self) -> Location:
        """The model of the current training that has the best dev score."""
        return self.root / BEST

    @property
    def last(self) -> Location:
        """The model that the current training has saved last."""
        return self.root / LAST

    @property
    def current(self) -> Location:
        """The model that the gate has promoted last."""
        return self.root / CURRENT

    @property
    def previous(self) -> Location:
        """The model that was current before that."""
        return self.root / PREVIOUS

    @property
    def teacher(self) -> Location:
        """The model that has labelled the unlabelled text for the current training."""
        return self.root / TEACHER

    @property
    def distillation(self) -> "FolderLayout":
        """The folder for all that comes before a student. Its trials learn the gold alone."""
        return FolderLayout(self.root / "distillation")

    @property
    def teacher_training(self) -> "FolderLayout":
        """The output folder of a teacher that is trained on an encoder."""
        return FolderLayout(self.distillation.root / "teacher")

    @property
    def teacher_labels(self) -> Location:
        """The corpus of all that the teacher has labelled, also what the student must not see."""
        return self.distillation.corpus("labelled")

    @property
    def vectors(self) -> Location:
        """The folder for files of static vectors that have been converted for spaCy."""
        return self.root / "vectors"

    @property
    def trials(self) -> Location:
        """The folder for the trials of a search, each of which is an output folder itself."""
        return self.root / "trials"

    @property
    def trials_table(self) -> Location:
        """The table that lists every trial of a search."""
        return self.root / "trials.csv"

    def corpus(self, name: str) -> Location:
        """Return the place of a corpus: a role's, `all` before a split, or one made from those."""
        return self.root / "corpus" / name

    def is_held_out_for_gate(self, corpus: Location) -> bool:
        """Say whether a test set was split off for the gate, and not given."""
        return corpus == self.corpus(GATE_SET)

    def training(self, name: str) -> Location:
        """Return the folder that holds a training's config, checkpoints and models."""
        return self.root / TRAININGS / name

    def promotion(self, name: str) -> Location:
        """Return the folder that holds a promoted model's own copy, with its reports."""
        return self.root / PROMOTED / name

    def promoted_model(self, name: str) -> Location:
        """Return the model in that folder."""
        return self.promotion(name) / "model"

    def report_of_current(self, name: str) -> Location:
        """Return where the current model's copy of one of `REPORTS` is shown."""
        return self.root / name.replace(".", "-current.")

    def stage_output(self, name: str) -> Location:
        """Return where a served job's stage writes when it is run by itself."""
        return self.root / "stages" / name


def model_name(step: int, tag: str) -> str:
    """Return the name of the model that the group with this tag saves at a step."""
    return f"model-{step:08}-{tag}"


def checkpoint_name(step: int, tag: str, is_final: bool) -> str:
    """Return the name of a checkpoint, without its ending. A later one sorts after it."""
    return f"checkpoint-{step:08}-{tag}-end" if is_final else f"checkpoint-{step:08}-{tag}"
