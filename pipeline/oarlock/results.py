"""What the public functions return."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class CorpusResult:
    """What `preprocess` or `annotate` has written, and what became of the input's records."""

    corpus: str
    """The corpus's folder, or the file that `annotate` has written."""
    docs: int
    tokens: int
    records: int
    """Every record of the input: each was kept (perhaps repaired), rejected or dropped."""
    repaired: int
    """This counts those with nested spans too, since their entities cannot hold the inner ones."""
    rejected: int
    dropped: int
    """The number of records that were left out because an option asked for it."""
    labels: dict[str, dict[str, int]]
    warnings: list[str]
    reused: bool
    """Nothing had changed, so no input was read."""
    corrections: dict[str, int] | None = None
    """How many of the corrections were `matched`, `unmatched` and `unusable`, if there are any."""


@dataclass(frozen=True)
class TrainResult:
    """The paths of a training's best and last models, and how far it has gone."""

    model_best: str | None
    """This is None after a dry run, as are the next four fields."""
    model_last: str | None
    best_score: float | None
    best_step: int | None
    last_step: int | None
    ranks: int
    reused: bool
    """The training was finished already, so no step was taken."""


@dataclass(frozen=True, repr=False)
class RunResult(TrainResult):
    """What `run` returns: the training's result, with the data, the scores and the verdict."""

    output: str
    data: dict[str, dict[str, int]]
    """For each set, its documents and tokens, and the records that were repaired or rejected."""
    scores: dict[str, Any] | None = None
    """What `metrics.json` holds: spaCy's scores of `model_best`, `intervals` and `counts`."""
    gate: dict[str, Any] | None = None
    """If the job has a gate: whether the model `passed`, and the `checks`."""
    unchanged: bool = False
    """Nothing had changed, so the scores are those of an earlier run."""
    outcome: str = "Completed"
    """The flow run's state: "Completed", "Promoted", "Waiting", "Rejected" or "Unchanged"."""
    message: str = ""
    """The outcome and its reason, in words."""
    version: str | None = None
    current: str | None = None
    """The version of `model-current`, if there is one."""
    report: str | None = None
    """The address of this model's own report, which later trainings do not replace."""
    corrections: dict[str, int] | None = None
    """How many of the corrections were `matched`, `unmatched` and `unusable`, if there are any."""

    def _rows(self) -> list[tuple[str, str, str]]:
        scores = self.scores or {"intervals": {}}
        rows = []
        for name, ends in scores["intervals"].items():
            if isinstance(ends, list) and name not in ("token_acc", "token_p", "token_r"):
                low, high = ends
                interval = f"{100 * low:.2f} to {100 * high:.2f}"
                named = name_of_score(name, scores.get("cats_score_desc"))
                rows.append((named, f"{100 * scores[name]:.2f}", interval))
        return rows

    def __repr__(self) -> str:
        listed = "".join(f", {name}={value}" for name, value, _ in self._rows())
        return f"{type(self).__name__}(model_best={self.model_best!r}{listed})"

    def _repr_html_(self) -> str:
        from html import escape

        def html_row(tag: str, cells: tuple[str, ...]) -> str:
            inner = "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells)
            return f"<tr>{inner}</tr>"

        caption = f"<caption>{escape(self.model_best or 'Dry run')}</caption>"
        header = html_row("th", ("Score", "Value", "95% interval"))
        body = "".join(html_row("td", row) for row in self._rows())
        return f"<table>{caption}{header}{body}</table>"


@dataclass(frozen=True, repr=False)
class TuneResult(RunResult):
    """What a run gives, for the winner. `output/trials.csv` has every trial."""

    settings: dict[str, Any] | None = None
    """What the winner changes in the default recipe."""
    verdict: str = ""
    """Whether its lead is beyond the luck of the seed and of the dev set, in words."""


@dataclass(frozen=True)
class EvaluateResult:
    """A model's scores on some data, with their confidence intervals."""

    scores: dict[str, Any]
    """The scores under spaCy's keys, as `Language.evaluate` gives them."""
    intervals: dict[str, Any]
    """The 95% interval of each headline score and each label's F, under the same keys."""
    counts: dict[str, Any]
    """The true positives, false positives and false negatives of the scores that have them."""
    docs: int
    tokens: int
    slices: dict[str, Any] = field(default_factory=dict)
    """For each column of `by` and each value: `documents`, the scores and their `intervals`."""


@dataclass(frozen=True)
class Difference:
    """One score of two models, A and B, on the same documents."""

    a: float
    b: float
    difference: float
    """B's score less A's."""
    interval: tuple[float, float]
    """The 95% interval of the difference, by a paired bootstrap."""


@dataclass(frozen=True)
class SliceDifference:
    """How two models differ on the documents that have one value in a column."""

    documents: int
    scores: dict[str, Difference]


@dataclass(frozen=True)
class WorseDocument:
    """A document in which model B makes more mistakes than model A."""

    file: str
    line: int
    text: str
    """The document's text, shortened if it is long."""
    mistakes_a: int
    mistakes_b: int
    new_mistakes: list[str]


@dataclass(frozen=True)
class CompareResult:
    """How model B differs from model A, in scores and in the documents with mistakes."""

    docs: int
    scores: dict[str, Difference]
    labels: dict[str, dict[str, Difference]]
    """Each label's F, under the name of spaCy's table, such as `ents_per_type`."""
    better_docs: int
    worse_docs: int
    worst: list[WorseDocument]
    cats_measure: str | None = None
    """What `cats_score` is for both models, such as "macro F"."""
    slices: dict[str, dict[str, SliceDifference]] = field(default_factory=dict)
    """For each column of `by` and each value. The slice in which B loses most comes first."""
    speed: dict[str, float] = field(default_factory=dict)
    """The words a second of `a` and of `b`, in plain spaCy on one worker."""
    megabytes: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class ExportResult:
    """The file that `export` has written, and what it could not hold."""

    output: str
    docs: int
    left_out: list[str]
    """Kinds of annotation in the corpus that the format has no place for."""
    left_out_docs: dict[str, int] = field(default_factory=dict)
    """For each of those kinds, the number of documents that have lost it."""


@dataclass(frozen=True)
class AuditResult:
    """Where an audit has written its findings, and how many of each kind it has."""

    output: str
    """The folder of `suspects.csv`, `phrases.csv`, `leaks.csv` and `report.html`."""
    docs: int
    suspects: int
    """Records that a model disagrees with."""
    phrases: int
    """Phrases that are labelled in more than one way."""
    leaks: int
    """Test texts with a near duplicate in the data."""


@dataclass(frozen=True)
class HistoryResult:
    """The trainings that an output folder has had."""

    trainings: list[dict[str, Any]]
    """An entry for each training and each failed run, the oldest first."""

    def lines(self) -> list[str]:
        """Return the lines that `oarlock history` prints."""
        lines = []
        for entry in self.trainings:
            date = (entry["date"] or "no date")[:16].replace("T", " ")
            scores = entry["scores"] or {}
            if not scores and entry["dev_score"] is not None:
                scores = {"dev": entry["dev_score"]}
            listed = ", ".join(
                f"{name_of_score(name, entry['cats_measure'])} {100 * value:.2f}"
                for name, value in scores.items()
            )
            place = f"(trainings/{entry['training']})" if entry["kept"] else "(files deleted)"
            verdict = entry["verdict"]
            if entry["current"]:
                verdict += ", current"
            facts = "" if verdict == "failed" else f"{listed}  {place}"
            lines.append(f"{entry['version'] or '-':8} {date}  {verdict:17}  {facts}".rstrip())
            lines += [f"    Changed: {change}" for change in entry["changes"][:12]]
            if entry["message"] and verdict != "trained":
                lines += [f"    {line}" for line in entry["message"].splitlines()]
            lines += [f"    {decision['message']}" for decision in entry["decisions"]]
        return lines


@dataclass(frozen=True)
class DecisionResult(HistoryResult):
    """A folder's history after `promote` or `rollback`, and what that has changed."""

    output: str
    job: str
    current: str
    """The version of `model-current`."""
    action: str | None
    """This is "promoted" or "rolled back", or None if nothing had to change."""
    version: str | None
    """The version to which that was done."""
    by: str | None
    message: str


@dataclass(frozen=True)
class DriftResult:
    """How new text differs from what a model was trained and tested on. `drift.json` has this."""

    drifted: bool
    message: str
    version: str | None
    """The version of the model."""
    documents: int
    baseline_documents: int
    measures: dict[str, dict[str, Any]]
    """For `confidence`, `unseen_words` and `length`: the `baseline`, the `new` value and their
    `difference`, the `intervals` of those three, and whether it has `drifted`."""
    labels: dict[str, dict[str, Any]]
    """The same for each label's rate, those that differ most first."""
    label_mix: dict[str, Any]
    """The `share` of the predictions that would need another label, and whether that `drifted`."""
    texts: list[dict[str, Any]]
    """The texts that differ most, each with its `file`, `line` and `unseen_words`."""
    output: str
    job: str
    report: str | None = None


@dataclass(frozen=True)
class PackageResult:
    """The wheel that `package` has built, and the model in it."""

    wheel: str
    name: str
    """What `spacy.load` takes."""
    version: str
    scores: dict[str, float]


@dataclass(frozen=True)
class MapResult:
    """Where `map` has written its results, and which rows it left out."""

    output: str
    rows: int
    """Rows written."""
    rejected: list[dict[str, Any]]
    """Input rows that crashed a worker's process twice, and were left out."""
    reason: str
    """Why workers were, or were not, used."""


def name_of_score(name: str, cats_measure: str | None) -> str:
    """Return a score's key, and with `cats_score` the measure that it stands for."""
    return f"{name} ({cats_measure})" if name == "cats_score" and cats_measure else name
