"""A run's last stage: the scores, the gate and the report, unless they are there already."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from importlib.metadata import version
from typing import Any

from oarlock import progress
from oarlock.corpus.manifest import Corpus
from oarlock.errors import InputError
from oarlock.evaluate.evaluation import Evaluation
from oarlock.evaluate.history import history_of
from oarlock.evaluate.report import Report, write_report
from oarlock.evaluate.stage import announce, metrics_of, score, write_json
from oarlock.model.code import Code
from oarlock.model.loading import ModelSpec
from oarlock.model.recipe import Recipe
from oarlock.run.gate import Rules, run_gate
from oarlock.runtime.cluster import Pool
from oarlock.storage.fingerprint import fingerprint
from oarlock.storage.location import Location
from oarlock.train.folder import RunFolder
from oarlock_flows.job import Job
from oarlock_flows.sections import Gate

OUTPUTS = METRICS, REPORT = "metrics.json", "report.html"


def check_gate(gate: Gate, recipe: Recipe, corpora: dict[str, Corpus]) -> None:
    """A misspelt name would otherwise show only after the training."""
    scores = [n for n in recipe.nlp.config["training"]["score_weights"] if "_per_" not in n]
    for name in filter(None, [gate.score, *gate.floors]):
        if name not in scores:
            raise InputError(f"The gate names the score {name!r}. Choose from {', '.join(scores)}.")
    labels = {
        label for c in corpora.values() for kind in c.manifest["labels"].values() for label in kind
    }
    if unknown := sorted(set(gate.label_floors) - labels):
        raise InputError(f"gate.label_floors names {unknown[0]!r}, which the data does not have.")


@dataclass(frozen=True)
class Outcome:
    job: Job
    folder: RunFolder
    pool: Pool
    code: Code
    corpora: dict[str, Corpus]
    read: dict[str, Corpus]
    """The corpora as they came from the files, with their problems."""
    unscored: tuple[str, ...]
    by_base: Callable[[str], Corpus]
    """A set as the base model annotates it, when fine-tuning."""

    def settle(self) -> dict[str, Any]:
        folder, root = self.folder, self.folder.root
        is_there = folder.outcome.get("key") == self._key() and set(OUTPUTS) <= set(root.names())
        if is_there:
            progress.say(
                f"Nothing has changed since the last run. Its scores are in {root / METRICS}."
            )
        else:
            verdict = self._evaluate()
            folder.outcome = {"key": self._key(), "gate": verdict}
            folder.commit()
        verdict = folder.outcome["gate"]
        if verdict:
            lines = [
                f"  {'ok  ' if c['passed'] else 'FAIL'} {c['text']}" for c in verdict["checks"]
            ]
            passed = f"The model passed its gate, and is {root / 'model-current'}:"
            progress.say("\n".join([passed if verdict["passed"] else "The gate:", *lines]))
        return {"scores": (root / METRICS).read_json(), "gate": verdict, "unchanged": is_there}

    @property
    def _role(self) -> str:
        return "test" if "test" in self.corpora else "dev"

    def _key(self) -> str:
        best, gate = self.folder.trainings[-1].state.best, self.job.gate
        data = [(corpus.fingerprint, corpus.manifest["inputs"]) for corpus in self.read.values()]
        rules = gate and (gate.model_dump(), self.folder.promoted)
        return fingerprint(best, data, self.unscored, rules, version("oarlock"))

    def _evaluate(self) -> dict[str, Any] | None:
        root, test = self.folder.root, self.corpora[self._role]
        model = ModelSpec.of((root / "model-best").url, self.code)
        found = score(model, test, self.pool, self.unscored, mistakes="sampled")
        announce(found)
        metrics = metrics_of(found)
        if self.unscored:
            metrics["retained"] = self._retained(model)
        write_json(metrics, root / METRICS)
        verdict = self._gate(self.job.gate, found) if self.job.gate else None
        history = history_of(root / "model-best")
        title = self.job.name or root.name
        story = Report(title, found, self.read, self._role, history, self.pool.timeline, verdict)
        write_report(story, root / REPORT)
        return verdict

    def _retained(self, model: ModelSpec) -> dict[str, Any]:
        taught = tuple(self.corpora["train"].manifest["labels"].get("ents", ()))
        kept = score(model, self.by_base(self._role), self.pool, taught).scores
        if kept["ents_f"] is not None:
            progress.say(
                f"Agreement with the base on its other labels: F {100 * kept['ents_f']:.2f}"
            )
        return {key: value for key, value in kept.items() if key.startswith("ents_")}

    def _gate(self, gate: Gate, found: Evaluation) -> dict[str, Any]:
        test = self.corpora[self._role]

        def scorer(model: Location, skipped: frozenset[int]) -> Evaluation:
            return score(
                ModelSpec.of(model.url, self.code), test, self.pool, self.unscored, skipped
            )

        weights = {gate.score: 1.0} if gate.score else found.weights
        rules = Rules(gate.margin, gate.min_documents, weights, gate.floors, gate.label_floors)
        verdict = run_gate(rules, self.folder, self.corpora["train"], test, found, scorer)
        return {"passed": verdict.passed, "checks": list(map(asdict, verdict.checks))}
