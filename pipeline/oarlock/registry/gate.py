"""The gate: whether a new model may replace the current one, and promoting it if so."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy

from oarlock import log, spec
from oarlock.corpus.manifest import TRAINED_ON, Corpus
from oarlock.errors import InputError
from oarlock.evaluate.counts import NOTHING, SEPARATOR, Estimate, weighted
from oarlock.evaluate.evaluation import Evaluation
from oarlock.recipe.recipe import Recipe
from oarlock.registry.folder import CODE, RunFolder
from oarlock.registry.history import ROLLED_BACK
from oarlock.storage.location import Location, copy_folder, unique_name

Estimates = Mapping[str, Estimate]

STRICT_ERRORS = 3.29
"""Half of a 99.9% interval. A test that is tried every night is passed by luck at 95%."""

Scorer = Callable[[Location, frozenset[int]], Evaluation]
"""Scores a model on the test corpus, without the documents at some positions."""


@dataclass(frozen=True)
class Check:
    passed: bool
    text: str


@dataclass(frozen=True)
class Verdict:
    checks: list[Check]
    is_new_reference: bool = False
    summary: str = ""
    """The score, and what it shows beside the current model's."""
    labels: list[tuple[str, float, float, float]] = field(default_factory=list)
    """How each label's F differs from the current model's, with the ends of the interval."""

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)

    def as_dict(self) -> dict[str, Any]:
        found = {"summary": self.summary, "labels": list(map(list, self.labels))}
        return {"passed": self.passed, "checks": list(map(asdict, self.checks)), **found}


def check_names(gate: spec.Gate, recipe: Recipe, corpora: dict[str, Corpus]) -> None:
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


def enough_documents(gate: spec.Gate, docs: int) -> Check:
    found = f"{log.plural(docs, 'document')} that none of the models trained on"
    if docs >= gate.min_documents:
        return Check(True, f"Scored on {found}.")
    return Check(False, f"Too little evidence: {found}, and the gate needs {gate.min_documents:,}.")


def decide(
    gate: spec.Gate, docs: int, weights: dict[str, float], new: Estimates, **rivals: Estimates
) -> Verdict:
    """The rivals are the `current` model and, unless that is it, the `reference` model."""
    checks = [enough_documents(gate, docs)]
    checks += [_floor(name, new.get(name), floor) for name, floor in gate.floors.items()]
    for label, floor in gate.label_floors.items():
        found = [one for name, one in new.items() if name.partition(SEPARATOR)[2] == label]
        with_gold = [one for one in found if one.counts and one.counts[0] + one.counts[2]]
        lowest = min(with_gold, key=lambda one: one.value, default=None)
        checks.append(_floor(f"F of {label}", lowest, floor))
    if (own := weighted(dict(new), weights)) is None:
        nothing = f"Too little evidence: the documents give no {' or '.join(weights)}."
        return Verdict([*checks, Check(False, nothing)])
    if not rivals:
        return Verdict([*checks, Check(True, "There is no current model to compare with.")], True)
    gain = _gain(own, rivals["current"], weights)
    checks.append(_within_margin("the current model", gain, gain.interval[0], "95%", gate))
    if "reference" in rivals:
        gain = _gain(own, rivals["reference"], weights)
        checks.append(_within_margin("the reference model", gain, _strict_low(gain), "99.9%", gate))
    return Verdict(checks, is_new_reference=_strict_low(gain) > 0)


def _gain(own: Estimate, other: Estimates, weights: dict[str, float]) -> Estimate:
    theirs = weighted(dict(other), weights)
    return own - theirs if theirs else own


def _strict_low(gain: Estimate) -> float:
    return gain.value - STRICT_ERRORS * gain.error


def _floor(name: str, estimate: Estimate | None, floor: float) -> Check:
    if estimate is None:
        return Check(False, f"Too little evidence: the documents give no {name}.")
    passed = estimate.value >= floor
    side = "reaches" if passed else "is below"
    return Check(passed, f"{name} {estimate.value:.4f} {side} its floor of {floor:g}.")


def _within_margin(other: str, gain: Estimate, low: float, level: str, gate: spec.Gate) -> Check:
    facts = f"{gain.value:+.4f} against {other}, at worst {low:+.4f} ({level})"
    if low > -gate.margin:
        return Check(True, f"{facts}: within the margin of {gate.margin:g}.")
    if gain.value <= -gate.margin:
        return Check(False, f"{facts}: worse by more than the margin of {gate.margin:g}.")
    return Check(
        False,
        f"Too little evidence: {facts}, so it may be worse by more than the margin of "
        f"{gate.margin:g}. Add test documents, or widen the margin.",
    )


def run_gate(
    gate: spec.Gate,
    folder: RunFolder,
    train: Corpus,
    test: Corpus,
    whole: Evaluation,
    score: Scorer,
) -> Verdict:
    """`whole` is `model-best` on all of `test`."""
    weights = {gate.score: 1.0} if gate.score else whole.weights
    best, promoted = folder.trainings[-1].state.best, folder.promoted
    assert best
    if ROLLED_BACK in folder.verdicts_on(best["digest"]):
        return Verdict([Check(False, "This model has been rolled back.")])
    is_current = promoted.get("current", {}).get("digest") == best["digest"]
    roles = ("current", "reference") if promoted and not is_current else ()
    rivals = {role: promoted[role]["name"] for role in roles}
    if rivals and rivals["reference"] == rivals["current"]:
        del rivals["reference"]
    own = numpy.unique(train.text_hashes())
    seen = [own, *(_trained_on(folder.promoted_place(name)) for name in rivals.values())]
    known = numpy.isin(test.text_hashes(), numpy.concatenate(seen))
    skipped = frozenset(numpy.flatnonzero(known).tolist())
    docs = test.docs - len(skipped)
    if not (enough := enough_documents(gate, docs)).passed:
        verdict = Verdict([enough], summary=_summary(weights, whole.estimates, None, False))
    else:
        new = score(folder.root / "model-best", skipped) if skipped else whole
        others = {
            role: score(folder.promoted_place(name) / "model", skipped).estimates
            for role, name in rivals.items()
        }
        verdict = decide(gate, docs, weights, new.estimates, **others)
        if is_current and verdict.passed:
            verdict = Verdict(
                [*verdict.checks[:-1], Check(True, "It is the current model already.")]
            )
        current = others.get("current")
        verdict = replace(
            verdict,
            summary=_summary(weights, new.estimates, current, verdict.passed),
            labels=_label_gains(new.estimates, current) if current else [],
        )
    if verdict.passed and not is_current:
        _promote(folder, best, own, verdict.is_new_reference)
    return verdict


def _summary(
    weights: dict[str, float], new: Estimates, current: Estimates | None, passed: bool
) -> str:
    if (own := weighted(dict(new), weights)) is None:
        return ""
    name = (
        next(iter(weights)) if len(weights) == 1 else f"The weighted score of {', '.join(weights)}"
    )
    said = f"{name} is {own.value:.4f}"
    if current is None:
        return f"{said}."
    low, high = (gain := _gain(own, current, weights)).interval
    if high < 0:
        finding = "is shown to be worse" + ", though within the margin" * passed
    elif low > 0:
        finding = "is shown to be better"
    else:
        finding = "is as good, within the margin" if passed else "is only not shown to be as good"
    beside = f"{gain.value:+.4f} against the current model (95%: {low:+.4f} to {high:+.4f})"
    return f"{said}, {beside}. The model {finding}."


def _label_gains(new: Estimates, current: Estimates) -> list[tuple[str, float, float, float]]:
    """The worst first. A label that a model never predicts, and the data lacks, has F 0."""
    names = [name for name in {**new, **current} if SEPARATOR in name]
    gains = {name: new.get(name, NOTHING) - current.get(name, NOTHING) for name in names}
    rows = [(name.partition(SEPARATOR)[2], one.value, *one.interval) for name, one in gains.items()]
    return sorted(rows, key=lambda row: row[1])


def _trained_on(place: Location) -> numpy.ndarray:
    try:
        with (place / TRAINED_ON).open() as stream:
            return numpy.load(stream, allow_pickle=False)
    except (FileNotFoundError, ValueError, EOFError):
        raise InputError(
            f"{place / TRAINED_ON} is missing or damaged, so the gate cannot compare fairly. "
            "Restore it, or choose another output."
        ) from None


def _promote(
    folder: RunFolder, best: dict[str, Any], trained_on: numpy.ndarray, is_reference: bool
) -> None:
    """The model gets a copy of its own, which outlives its training's folder."""
    entry = {"name": unique_name(), "digest": best["digest"]}
    place, source = folder.promoted_place(entry["name"]), folder.root / "model-best"
    with log.phase("Promoting the model", sum(source.files().values()), "bytes") as shown:
        copy_folder(source, place / "model", shown.reach, durable=True)
        with (place / TRAINED_ON).writing() as stream:
            numpy.save(stream, trained_on)
    if (code := folder.place_of(folder.trainings[-1]) / CODE).exists():
        (place / CODE).write(code.read())
    before = folder.promoted
    previous = {"previous": before["current"]} if "current" in before else {}
    folder.promote(
        {**previous, "current": entry, "reference": entry if is_reference else before["reference"]}
    )
