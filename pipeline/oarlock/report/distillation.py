"""A teacher beside its student, for `metrics.json`, the log and the report."""

from dataclasses import dataclass
from typing import Any

from oarlock.evaluate.evaluation import Evaluation
from oarlock.results import name_of_score

TITLES = {"teacher": "Teacher", "student": "Student", "gold_only": "Gold only"}


@dataclass(frozen=True)
class Contestant:
    """One of the models that a distillation compares."""

    evaluation: Evaluation
    megabytes: float

    @property
    def speed(self) -> float:
        """The words that one worker predicts in a second."""
        return self.evaluation.scores["speed"]


@dataclass(frozen=True)
class DistillationSummary:
    """The teacher, the student, and the student's recipe on the gold alone, scored alike."""

    teacher_name: str
    model_labelled_docs: int
    models: dict[str, Contestant]
    """They have the keys of `TITLES`."""

    @property
    def score_names(self) -> list[str]:
        """The student's headline scores."""
        return [name for name in self.models["student"].evaluation.headlines if name != "token_f"]

    @property
    def has_not_helped(self) -> bool:
        """Whether the student's weighted score is below that of the gold alone."""
        student, alone = (self.models[role].evaluation for role in ("student", "gold_only"))
        scored = student.weights.keys() & student.estimates.keys() & alone.estimates.keys()
        gains = ((student.scores[key] - alone.scores[key]) * student.weights[key] for key in scored)
        return sum(gains) < 0

    def rows(self) -> list[list[str]]:
        """Return a table of the three models, with its header."""
        measure = self.models["student"].evaluation.cats_measure
        names = (name_of_score(name, measure) for name in self.score_names)
        rows = [["Model", *names, "Words a second", "MB"]]
        for role, model in self.models.items():
            found = map(model.evaluation.estimates.get, self.score_names)
            scores = (f"{100 * one.value:.1f}" if one else "" for one in found)
            rows.append([TITLES[role], *scores, f"{model.speed:,.0f}", f"{model.megabytes:.1f}"])
        return rows

    def metrics(self) -> dict[str, Any]:
        """Return what `metrics.json` has under `distillation`."""
        found: dict[str, Any] = {"model_labelled_documents": self.model_labelled_docs}
        for role, model in self.models.items():
            estimates = model.evaluation.estimates
            names = [name for name in self.score_names if name in estimates]
            found[role] = {
                **{name: float(estimates[name].value) for name in names},
                "intervals": {name: list(map(float, estimates[name].interval)) for name in names},
                "speed": model.speed,
                "megabytes": model.megabytes,
            }
        found["teacher"]["name"] = self.teacher_name
        return found
