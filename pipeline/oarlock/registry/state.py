"""What an output folder's newest commit says: the `run` format, as typed objects."""

from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from typing import Any, Literal, TypedDict

Standing = Literal[
    "unfinished", "trained", "waiting", "promoted", "rejected", "rolled back", "failed"
]


def now() -> str:
    """Return the date and time as the history has them."""
    return datetime.now(UTC).isoformat(timespec="seconds")


class SavedModel(TypedDict):
    """A model in a training's folder."""

    name: str
    digest: str
    step: int
    score: float | None
    """Its dev score, or None if it was saved between two evaluations."""


@dataclass
class TrainingState:
    """Where a training stands. Each checkpoint stores it, so it holds only what JSON can."""

    step: int = 0
    """The number of steps taken, and so the index of the next."""
    epoch: int = 0
    words: int = 0
    seconds: float = 0.0
    losses: dict[str, float] = field(default_factory=dict)
    """Summed since the last evaluation."""
    evaluations: list[dict[str, Any]] = field(default_factory=list)
    pending: list[dict[str, Any]] = field(default_factory=list)
    """Evaluations that have no score yet, each with the checkpoint that holds its weights."""
    best: SavedModel | None = None
    last: SavedModel | None = None
    performance: dict[str, Any] = field(default_factory=dict)
    """For the meta.json of a model that is saved between evaluations."""
    checkpoint: str | None = None
    finished: bool = False
    with_gradient: list[str] = field(default_factory=list)
    """Components that have had a gradient."""

    def record(self, result: dict[str, Any]) -> dict[str, Any]:
        """Settle the oldest pending evaluation, and return what spaCy's loggers are given."""
        due, score, scores = self.pending.pop(0), result["score"], result["scores"]
        shared = {name: due[name] for name in ("step", "epoch", "losses")} | {"score": score}
        plain = {name: value for name, value in scores.items() if isinstance(value, int | float)}
        self.evaluations.append({**shared, "scores": plain})
        self.performance, self.last = result["performance"], result["model"]
        if score == max(earlier["score"] for earlier in self.evaluations):
            self.best = self.last
        return {
            **shared,
            "other_scores": scores,
            "checkpoints": [(earlier["score"], earlier["step"]) for earlier in self.evaluations],
            "seconds": int(due["seconds"]),
            "words": due["words"],
        }

    def is_over(self, step: int, max_steps: int, patience: int) -> bool:
        """Say whether spaCy would stop after this step. A pending evaluation can only delay it."""
        so_far = [(e["score"], -e["step"]) for e in self.evaluations if e["step"] <= step]
        since_best = step + max(so_far)[1] if so_far else step
        return bool(patience and since_best >= patience) or bool(max_steps and step >= max_steps)


@dataclass
class Training:
    """One recipe trained on one set of data, from its first step to wherever it stands."""

    name: str
    identity: dict[str, Any]
    """Everything that has shaped its steps. A run with another identity is another training."""
    limits: dict[str, Any]
    """The settings that end it. They may change when it is resumed."""
    seed: int
    shares: int
    blas: str | None = None
    tag: str = ""
    """The tag of the only group of ranks whose checkpoints may be committed."""
    state: TrainingState = field(default_factory=TrainingState)
    keeps_sets_apart: bool = True
    """False for one of 0.1.0, whose data may have had copies of dev and test texts."""

    @property
    def best(self) -> SavedModel:
        """Its best model. Ask only once it has been evaluated."""
        assert self.state.best
        return self.state.best


@dataclass
class HistoryEntry:
    """The record of a training, which outlives its files."""

    training: str | None
    """Its folder's name. A finished training that is given more steps gets another entry."""
    version: str | None
    """A training whose run has failed gives its version back, and gets one when it is resumed."""
    date: str | None
    changes: list[str] = field(default_factory=list)
    verdict: Standing = "unfinished"
    message: str = ""
    scores: dict[str, float] = field(default_factory=dict)
    scored_on: str | None = None
    dev_score: float | None = None
    digest: str | None = None
    """The digest of its best model, once it is finished."""
    cats_measure: str | None = None
    """What its `cats_score` is, such as "macro F"."""
    flow_run: str | None = None
    is_new_reference: bool = False
    """Whether the gate has found it clearly better than the reference model."""


@dataclass(frozen=True)
class Decision:
    """A promotion or a rollback that someone has asked for."""

    action: str
    """This is "promoted" or "rolled back"."""
    version: str
    by: str
    date: str

    def __str__(self) -> str:
        when = self.date[:16].replace("T", " ")
        return f"Version {self.version} was {self.action} by {self.by}, on {when} UTC."


@dataclass(frozen=True)
class PromotedModel:
    """A model that has passed the gate, by the name of its folder and its digest."""

    name: str
    digest: str


@dataclass(frozen=True)
class Promotions:
    """The promoted models that a folder keeps."""

    current: PromotedModel | None = None
    previous: PromotedModel | None = None
    reference: PromotedModel | None = None
    """The last that was clearly better than its own reference. It stops a slow decline."""

    @classmethod
    def of(cls, stored: dict[str, Any]) -> "Promotions":
        """Make them from their stored form."""
        return cls(**{role: PromotedModel(**model) for role, model in stored.items()})

    def stored(self) -> dict[str, Any]:
        """Return the stored form, which lists only the roles that have a model."""
        return {role: model for role, model in asdict(self).items() if model}

    @property
    def models(self) -> list[PromotedModel]:
        """The models in any role, the oldest first."""
        return [model for model in (self.reference, self.previous, self.current) if model]


@dataclass(frozen=True)
class Assessment:
    """What the last scoring of a model was based on, so that an unchanged run need not repeat it.

    All its fields are None while a model is being scored.
    """

    report_inputs: str | None = None
    """A fingerprint of everything that the reports depend on."""
    gate_inputs: str | None = None
    """A fingerprint of the part that the gate's verdict depends on."""
    gate: dict[str, Any] | None = None
    """The verdict, as `RunResult.gate` has it."""
    read_from: dict[str, str] = field(default_factory=dict, kw_only=True)
    """Only where the first release has left no `gate_inputs`: each corpus's inputs at the time."""
    before_decision: Promotions | None = None
    """The models that were promoted at the time, if a `Decision` has changed them since."""
    unreported: str | None = None
    """The outcome of a run that has decided, and has yet to write its report."""

    @classmethod
    def of(cls, stored: dict[str, Any]) -> "Assessment":
        """Make it from its stored form."""
        before = Promotions.of(stored["before_rollback"]) if "before_rollback" in stored else None
        inputs, read_from = (stored.get("key"), stored.get("content")), stored.get("read_from", {})
        unreported = stored.get("unreported")
        return cls(*inputs, stored.get("gate"), before, unreported, read_from=read_from)

    def stored(self) -> dict[str, Any]:
        """Return the stored form."""
        found: dict[str, Any] = {
            "key": self.report_inputs,
            "content": self.gate_inputs,
            "gate": self.gate,
        }
        if self.read_from:
            found["read_from"] = self.read_from
        if self.before_decision:
            found["before_rollback"] = self.before_decision.stored()
        if self.unreported:
            found["unreported"] = self.unreported
        return found


@dataclass
class FolderState:
    """Everything that an output folder records."""

    trainings: list[Training] = field(default_factory=list)
    """Those whose files are kept, in the order of their last use. The current one is last."""
    promotions: Promotions = field(default_factory=Promotions)
    assessment: Assessment | None = None
    """None until a run first scores a model here."""
    history: list[HistoryEntry] = field(default_factory=list)
    ours: list[str] = field(default_factory=list)
    """The digests that the models at the top may have. Any other is not Oarlock's to replace."""
    replacing: str | None = None
    """The model at the top that may be half written, on an object store."""
    is_choosing: bool = False
    """Whether a run has begun to choose among recipes, so that `config.cfg` is only a candidate."""
    teachers: list[str] = field(default_factory=list)
    """The digests that `model-teacher` may have. Any other is not Oarlock's to replace."""
    decisions: list[Decision] = field(default_factory=list)
    job: str | None = None
    """The name of the job that has run here last."""
    mlflow: dict[str, str] | None = None
    """The `uri` and the `name` under which that job is tracked."""

    @classmethod
    def of(cls, stored: dict[str, Any]) -> "FolderState":
        """Make it from a commit of today's layout."""
        trainings = [
            Training(**{"keeps_sets_apart": False, **one, "state": TrainingState(**one["state"])})
            for one in stored["trainings"]
        ]
        return cls(
            trainings,
            Promotions.of(stored.get("promoted", {})),
            Assessment.of(stored["outcome"]) if stored.get("outcome") else None,
            [HistoryEntry(**entry) for entry in stored["history"]],
            stored.get("ours", []),
            stored.get("replacing"),
            stored.get("is_choosing", False),
            stored.get("teachers", []),
            [Decision(**decision) for decision in stored.get("decisions", ())],
            stored.get("job"),
            stored.get("mlflow"),
        )

    def stored(self) -> dict[str, Any]:
        """Return the body of a commit."""
        return {
            "trainings": list(map(asdict, self.trainings)),
            "promoted": self.promotions.stored(),
            "outcome": self.assessment.stored() if self.assessment else {},
            "history": list(map(asdict, self.history)),
            "ours": self.ours,
            "replacing": self.replacing,
            "is_choosing": self.is_choosing,
            "teachers": self.teachers,
            "decisions": list(map(asdict, self.decisions)),
            "job": self.job,
            "mlflow": self.mlflow,
        }

    @property
    def training(self) -> Training | None:
        """The current training, whose models are shown at the top."""
        return self.trainings[-1] if self.trainings else None

    @property
    def current_entry(self) -> HistoryEntry | None:
        """The entry of `model-current`, if there is one."""
        return self.entry_for(self.promotions.current.digest) if self.promotions.current else None

    @property
    def current_version(self) -> str | None:
        """The version of `model-current`, if there is one."""
        return self.current_entry.version if self.current_entry else None

    @property
    def next_version(self) -> str:
        """The version that follows those which the history has."""
        return f"{sum(entry.version is not None for entry in self.history) + 1}.0.0"

    def training_with(self, digest: str | None) -> Training | None:
        """Return the latest of the kept trainings that has ended with this best model."""
        finished = (
            one for one in reversed(self.trainings) if one.state.finished and one.state.best
        )
        return next((one for one in finished if one.best["digest"] == digest), None)

    def entry_of(self, training: Training) -> HistoryEntry | None:
        """Return a training's latest entry in the history."""
        return next((one for one in reversed(self.history) if one.training == training.name), None)

    def entries_with(self, digest: str | None) -> list[HistoryEntry]:
        """Return every entry of one model. Training again on the same data gives the same one."""
        return [entry for entry in self.history if entry.digest == digest]

    def entry_for(self, digest: str | None) -> HistoryEntry | None:
        """Return the entry that stands for a model: the first that was promoted, or the latest."""
        entries = self.entries_with(digest)
        promoted = (entry for entry in entries if entry.verdict in ("promoted", "rolled back"))
        return next(promoted, entries[-1] if entries else None)

    def was(self, standing: Standing, digest: str | None) -> bool:
        """Say whether any entry of a model has this standing."""
        return any(entry.verdict == standing for entry in self.entries_with(digest))

    def add_entry(self, training: str | None, changes: list[str]) -> HistoryEntry:
        """Add an entry with today's date and the next version, and return it."""
        self.history.append(HistoryEntry(training, self.next_version, now(), changes))
        return self.history[-1]


def differences(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """Return the names under which two identities, or two sets of limits, differ."""
    return [name for name in {**now, **before} if before.get(name) != now.get(name)]
