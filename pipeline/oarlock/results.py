"""What the public functions return."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class CorpusResult:
    corpus: str
    """Its folder, or the file that `annotate` has written."""
    docs: int
    tokens: int
    records: int
    """Every record of the input: each was kept (perhaps repaired), rejected or dropped."""
    repaired: int
    rejected: int
    dropped: int
    """Left out because an option asked for it."""
    labels: dict[str, dict[str, int]]
    warnings: list[str]
    reused: bool
    """Nothing had changed, so no input was read."""


@dataclass(frozen=True)
class TrainResult:
    model_best: str | None
    """None after a dry run, like the next four."""
    model_last: str | None
    best_score: float | None
    best_step: int | None
    last_step: int | None
    ranks: int
    reused: bool
    """The training was finished already, so no step was taken."""


@dataclass(frozen=True, repr=False)
class RunResult(TrainResult):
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
    """Or "Promoted", "Rejected" or "Unchanged": the name of the flow run's state."""
    message: str = ""
    """The outcome and its reason, in words."""
    version: str | None = None

    def _rows(self) -> list[tuple[str, str, str]]:
        scores = self.scores or {"intervals": {}}
        return [
            (name, f"{100 * scores[name]:.2f}", "{:.2f} to {:.2f}".format(*(100 * e for e in ends)))
            for name, ends in scores["intervals"].items()
            if isinstance(ends, list) and name not in ("token_acc", "token_p", "token_r")
        ]

    def __repr__(self) -> str:
        listed = "".join(f", {name}={value}" for name, value, _ in self._rows())
        return f"{type(self).__name__}(model_best={self.model_best!r}{listed})"

    def _repr_html_(self) -> str:
        from html import escape

        rows = [("th", ("Score", "Value", "95% interval")), *(("td", row) for row in self._rows())]
        cells = ("".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row) for tag, row in rows)
        caption = f"<caption>{escape(self.model_best or 'Dry run')}</caption>"
        return f"<table>{caption}{''.join(f'<tr>{row}</tr>' for row in cells)}</table>"


@dataclass(frozen=True, repr=False)
class TuneResult(RunResult):
    """What a run gives, for the winner. `output/trials.csv` has every trial."""

    settings: dict[str, Any] | None = None
    """What the winner changes in the default recipe."""
    verdict: str = ""
    """Whether its lead is beyond seed noise, in words."""


@dataclass(frozen=True)
class EvaluateResult:
    scores: dict[str, Any]
    """Under spaCy's keys, as `Language.evaluate` gives them."""
    intervals: dict[str, Any]
    """The 95% interval of each headline score and each label's F, under the same keys."""
    counts: dict[str, Any]
    """The true positives, false positives and false negatives of those that have them."""
    docs: int
    tokens: int


@dataclass(frozen=True)
class Difference:
    a: float
    b: float
    difference: float
    """B's score less A's."""
    interval: tuple[float, float]
    """Of the difference, at 95%, by a paired bootstrap."""


@dataclass(frozen=True)
class WorseDocument:
    file: str
    line: int
    text: str
    """Shortened if it is long."""
    mistakes_a: int
    mistakes_b: int
    new_mistakes: list[str]


@dataclass(frozen=True)
class CompareResult:
    docs: int
    scores: dict[str, Difference]
    labels: dict[str, dict[str, Difference]]
    """Each label's F, under the name of spaCy's table, such as `ents_per_type`."""
    better_docs: int
    worse_docs: int
    worst: list[WorseDocument]


@dataclass(frozen=True)
class ExportResult:
    output: str
    docs: int
    left_out: list[str]
    """Kinds of annotation in the corpus that the format has no place for."""


@dataclass(frozen=True)
class AuditResult:
    output: str
    """The folder of `suspects.csv`, `phrases.csv`, `leaks.csv` and `report.html`."""
    docs: int
    suspects: int
    """Records that a model disagrees with."""
    phrases: int
    """Phrases that are labelled in more than one way."""
    leaks: int
    """Test texts with a near twin in the data."""


@dataclass(frozen=True)
class HistoryResult:
    trainings: list[dict[str, Any]]
    """The oldest first."""

    def lines(self) -> list[str]:
        lines = []
        for one in self.trainings:
            date = (one["date"] or "no date")[:16].replace("T", " ")
            scores = one["scores"] or ({"dev": one["dev_score"]} if one["dev_score"] else {})
            listed = ", ".join(f"{name} {100 * value:.2f}" for name, value in scores.items())
            place = f"trainings/{one['training']}" if one["kept"] else "files deleted"
            verdict = one["verdict"] + ", current" * one["current"]
            lines.append(f"{one['version']:8} {date}  {verdict:17}  {listed}  ({place})")
            lines += [f"    Changed: {change}" for change in one["changes"][:12]]
            lines += [f"    {one['message']}"] * (bool(one["message"]) and verdict != "trained")
        return lines


@dataclass(frozen=True)
class PackageResult:
    wheel: str
    name: str
    """What `spacy.load` takes."""
    version: str
    scores: dict[str, float]


@dataclass(frozen=True)
class MapResult:
    output: str
    rows: int
    """Rows written."""
    rejected: list[dict[str, Any]]
    """Input rows that crashed a worker's process twice, and were left out."""
    reason: str
    """Why workers were, or were not, used."""
