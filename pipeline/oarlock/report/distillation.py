"""A teacher beside its student, for `metrics.json`, the log and the report."""

from dataclasses import dataclass
from typing import Any

from oarlock.evaluate.evaluation import Evaluation
from oarlock.results import name_of_score

TITLES = {"teacher": "Teacher", "student": "Student", "gold_only": "Gold only"}


@dataclass(frozen=True)
class DistillationSummary:
    """The teacher, the student, and the student's recipe on the gold alone, scored alike."""

    teacher_name: str
    model_labelled_docs: int
    models: dict[str, Evaluation]
    """They have the keys of `TITLES`."""

    @property
    def score_names(self) -> list[str]:
        """The student's headline scores."""
        return [name for name in self.models["student"].headlines if name != "token_f"]

    @property
    def has_not_helped(self) -> bool:
        """Whether the student's weighted score is below that of the gold alone."""
        student, alone = (self.models[role] for role in ("student", "gold_only"))
        scored = student.weights.keys() & student.estimates.keys() & alone.estimates.keys()
        gains = ((student.scores[key] - alone.scores[key]) * student.weights[key] for key in scored)
        return sum(gains) < 0

    def rows(self) -> list[list[str]]:
        """Return a table of the three models, with its header."""
        measure = self.models["student"].cats_measure
        names = (name_of_score(name, measure) for name in self.score_names)
        rows = [["Model", *names, "Words a second", "MB"]]
        for role, model in self.models.items():
            found = map(model.estimates.get, self.score_names)
            scores = (f"{100 * one.value:.1f}" if one else "" for one in found)
            speed, size = model.scores["speed"], model.about["megabytes"]
            rows.append([TITLES[role], *scores, f"{speed:,.0f}", f"{size:.1f}"])
        return rows

    def metrics(self) -> dict[str, Any]:
        """Return what `metrics.json` has under `distillation`."""
        found: dict[str, Any] = {"model_labelled_documents": self.model_labelled_docs}
        for role, model in self.models.items():
            estimates = model.estimates
            names = [name for name in self.score_names if name in estimates]
            found[role] = {
                **{name: float(estimates[name].value) for name in names},
                "intervals": {name: list(map(float, estimates[name].interval)) for name in names},
                "speed": model.scores["speed"],
                "megabytes": model.about["megabytes"],
            }
        found["teacher"]["name"] = self.teacher_name
        return found
