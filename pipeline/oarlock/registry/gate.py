"""The gate's decision on whether a new model may replace the current one. It does no I/O."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from oarlock import log, spec
from oarlock.evaluate.counts import NOTHING, SEPARATOR, Estimate, weighted
from oarlock.evaluate.evaluation import MACRO_AUC, Evaluation, measure_of, on_equal_terms
from oarlock.results import name_of_score

STRICT_ERRORS = 3.29
"""Half of a 99.9% interval. A test that is tried every night is passed by luck at 95%."""
MOST_LEAKED = 0.75


@dataclass(frozen=True)
class Check:
    """One condition of the gate, and a sentence on how the model stands to it."""

    passed: bool
    text: str


@dataclass(frozen=True)
class Verdict:
    """The gate's checks of one model."""

    checks: list[Check]
    is_new_reference: bool = False
    summary: str = ""
    """The score, and what it shows beside the current model's."""
    labels: list[tuple[str, float, float, float]] = field(default_factory=list)
    """How each label's F differs from the current model's, with the ends of the interval."""
    waits: bool = False
    """Whether the model has passed, and waits for someone's approval."""

    @property
    def passed(self) -> bool:
        """Whether the model may be promoted."""
        return all(check.passed for check in self.checks)

    def as_dict(self) -> dict[str, Any]:
        """Return the form that is stored, and that `RunResult.gate` has."""
        found: dict[str, Any] = {"summary": self.summary, "labels": list(map(list, self.labels))}
        if self.waits:
            found["waits"] = True
        return {"passed": self.passed, "checks": list(map(asdict, self.checks)), **found}


def enough_documents(gate: spec.Gate, docs: int) -> Check:
    """Check that there are enough documents to judge a model by."""
    found = f"{log.plural(docs, 'document')} that none of the models trained on"
    if docs >= gate.min_documents:
        return Check(True, f"Scored on {found}.")
    return Check(False, f"Too little evidence: {found}, and the gate needs {gate.min_documents:,}.")


def mostly_leaked(leaked: int, docs: int) -> Check | None:
    """Fail a model whose training data nearly has most of the documents that were new before.

    The rest are then likely to be copies too, changed a little more.
    """
    if leaked <= MOST_LEAKED * docs:
        return None
    return Check(
        False,
        f"Too little evidence: {leaked:,} of the {docs:,} documents that are new to the current "
        "model have a near duplicate in the training data. Take them out of it, or renew the test "
        "set.",
    )


def decide(
    gate: spec.Gate, new: Evaluation, further: Sequence[Check] = (), **rivals: Evaluation
) -> Verdict:
    """Judge a new model beside the `current` one and, if that is another, the `reference` one.

    `further` are checks against the current model that were made on other documents.
    """
    alike, *others = on_equal_terms(new, *rivals.values())
    rivals = dict(zip(rivals, others, strict=True))
    # A floor was set for the measure of the model in use, and a new one must not slip past it.
    floored = new if alike.cats_measure == new.cats_measure else alike
    checks = [enough_documents(gate, new.docs), *_floors(gate, floored), *_size(gate, new)]
    weights = _weights(gate, alike, alike)
    if (own := weighted(alike.estimates, weights)) is None:
        checks += _lost(gate, alike, rivals["current"]) if rivals else []
        named = " or ".join([gate.score] if gate.score else new.weights)
        return Verdict(
            [*checks, Check(False, f"Too little evidence: the documents give no {named}.")]
        )
    if not rivals:
        if own.value:
            checks.append(Check(True, "There is no current model to compare with."))
        else:
            checks.append(Check(False, "The model scores 0, so it has learnt nothing usable."))
        return Verdict(checks, True, summary(gate, new))
    current = rivals["current"]
    checks += [*_lost(gate, alike, current), *further]
    measure, gain = min(_gains(gate, alike, current), key=lambda one: one[1].interval[0])
    checks.append(_within_margin("current", measure, gain, gain.interval[0], "95%", gate))
    gains = _gains(gate, alike, rivals.get("reference", current))
    measure, lead = min(gains, key=lambda one: _strict_low(one[1]))
    if "reference" in rivals:
        checks.append(_within_margin("reference", measure, lead, _strict_low(lead), "99.9%", gate))
    verdict = Verdict(checks, _strict_low(lead) > 0, labels=_label_gains(alike, current))
    return replace(
        verdict, summary=f"{summary(gate, alike)[:-1]}, {_finding(gain, verdict.passed)}"
    )


def holds_on_earlier_set(gate: spec.Gate, new: Evaluation, current: Evaluation) -> Check:
    """Check a model on the held-out documents, with the labels that the current one has met.

    A set that is held out of spoilt files is spoilt alike, and would favour the new model.
    """
    gains = _gains(gate, *on_equal_terms(new, current))
    where = f"the {log.plural(new.docs, 'document')} on which it was promoted"
    if not gains:
        return Check(False, f"Too little evidence: {where} give no score. Give a test set.")
    measure, gain = min(gains, key=lambda one: one[1].value)
    facts = f"{gain.value:+.4f} in {measure} against the current model on {where}"
    if gain.value > -gate.margin:
        return Check(True, f"{facts}.")
    return Check(
        False,
        f"{facts}: worse by more than the margin of {gate.margin:g}. If their labels have changed "
        "on purpose, give a test set.",
    )


def _floors(gate: spec.Gate, new: Evaluation) -> list[Check]:
    checks = [
        _floor(name_of_score(name, new.cats_measure), new.estimates.get(name), floor)
        for name, floor in gate.floors.items()
    ]
    for label, floor in gate.label_floors.items():
        found = [labels[label] for labels in new.tables.values() if label in labels]
        with_gold = [one for one in found if one.counts and one.counts[0] + one.counts[2]]
        lowest = min(with_gold, key=lambda one: one.value, default=None)
        checks.append(_floor(f"F of {label}", lowest, floor))
    for (column, value), floor in gate.slices.items():
        own = new.slices.get(column, {}).get(value)
        weights = _weights(gate, own, own) if own else {}
        name = f"{measure_of(weights, new.scores) if weights else 'score'} for {column}={value}"
        checks.append(_floor(name, weighted(own.estimates, weights) if own else None, floor))
    return checks


def _size(gate: spec.Gate, new: Evaluation) -> list[Check]:
    if gate.max_megabytes is None:
        return []
    size = new.about["megabytes"]
    side = "within" if (passed := size <= gate.max_megabytes) else "over"
    return [Check(passed, f"It takes {size:,.1f} MB: {side} the limit of {gate.max_megabytes:g}.")]


def fast_enough(least: float, new: float, current: float) -> Check:
    """Check a model's words a second, as a share of the current model's."""
    side = "reaches" if (passed := new >= least * current) else "is below"
    return Check(
        passed,
        f"It does {new:,.0f} words a second in plain spaCy, and the current model {current:,.0f}. "
        f"That share of {new / current:.2f} {side} its floor of {least:g}.",
    )


def _weights(gate: spec.Gate, model: Evaluation, new: Evaluation) -> dict[str, float]:
    """Return a model's weights for the scores that the new one gets here. They add up to 1."""
    weights = {gate.score: 1.0} if gate.score else dict(model.weights)
    # AUC stays high while the predictions at the threshold, which users get, fall apart.
    if model.cats_measure == MACRO_AUC and "cats_score" in weights and model.gold_macro_f:
        weights["cats_macro_f"] = weights.get("cats_macro_f", 0) + weights.pop("cats_score")
    given = {name: weight for name, weight in weights.items() if name in new.estimates}
    total = sum(map(abs, given.values()))
    return {name: weight / total for name, weight in given.items()}


def _gains(gate: spec.Gate, new: Evaluation, rival: Evaluation) -> list[tuple[str, Estimate]]:
    """Return the new model's gain by its own weights and by the rival's, each with its measure.

    A score that the rival lacks counts as 0 for it.
    """
    gains = []
    for weights in filter(None, (_weights(gate, model, new) for model in (new, rival))):
        own, theirs = (weighted(model.estimates, weights) or NOTHING for model in (new, rival))
        gains.append((measure_of(weights, new.scores), own - theirs))
    return gains


def _lost(gate: spec.Gate, new: Evaluation, current: Evaluation) -> list[Check]:
    """Fail a model that no longer does a task of the current one, unless the gate names a score."""
    lost = [name for name in current.weights if name not in new.scores]
    if gate.score or not lost:
        return []
    text = (
        f"The task has changed: the current model has {', '.join(lost)}, and this one does not. "
        "If that is meant, name the score that counts in gate.score."
    )
    return [Check(False, text)]


def _strict_low(gain: Estimate) -> float:
    return gain.value - STRICT_ERRORS * gain.error


def _floor(name: str, estimate: Estimate | None, floor: float) -> Check:
    if estimate is None:
        return Check(False, f"Too little evidence: the documents give no {name}.")
    passed = estimate.value >= floor
    side = "reaches" if passed else "is below"
    return Check(passed, f"{name} {estimate.value:.4f} {side} its floor of {floor:g}.")


def _within_margin(
    role: str, measure: str, gain: Estimate, low: float, level: str, gate: spec.Gate
) -> Check:
    facts = (
        f"{gain.value:+.4f} against the {role} model in {measure}, at worst {low:+.4f} ({level})"
    )
    if low > -gate.margin:
        return Check(True, f"{facts}: within the margin of {gate.margin:g}.")
    if gain.value <= -gate.margin:
        return Check(False, f"{facts}: worse by more than the margin of {gate.margin:g}.")
    return Check(
        False,
        f"Too little evidence: {facts}, so it may be worse by more than the margin of "
        f"{gate.margin:g}. Add test documents, or widen the margin.",
    )


def summary(gate: spec.Gate, new: Evaluation) -> str:
    """Return a sentence on the score by which the gate judges the new model."""
    weights = _weights(gate, new, new)
    if (own := weighted(new.estimates, weights)) is None:
        return ""
    if len(weights) == 1:
        return f"{name_of_score(next(iter(weights)), new.cats_measure)} is {own.value:.4f}."
    return f"The {measure_of(weights, new.scores)} is {own.value:.4f}."


def _finding(gain: Estimate, passed: bool) -> str:
    """Say what the gain over the current model shows."""
    low, high = gain.interval
    if high < 0:
        finding = (
            "is shown to be worse, though within the margin" if passed else "is shown to be worse"
        )
    elif low > 0:
        finding = "is shown to be better" if passed else "scores higher here, but fails a check"
    else:
        finding = "is as good, within the margin" if passed else "is only not shown to be as good"
    beside = f"{gain.value:+.4f} against the current model (95%: {low:+.4f} to {high:+.4f})"
    return f"{beside}. The model {finding}."


def _label_gains(new: Evaluation, current: Evaluation) -> list[tuple[str, float, float, float]]:
    """Return each label's gain in F with its interval, the worst first.

    A label that a model never predicts, and that the data lacks, has F 0.
    """
    rows = []
    for name in {**new.estimates, **current.estimates}:
        if label := name.partition(SEPARATOR)[2]:
            gain = new.estimates.get(name, NOTHING) - current.estimates.get(name, NOTHING)
            rows.append((label, gain.value, *gain.interval))
    return sorted(rows, key=lambda row: row[1])
