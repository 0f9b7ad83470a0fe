"""The gate's decision on whether a new model may replace the current one. It does no I/O."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from oarlock import log, spec
from oarlock.evaluate.counts import NOTHING, SEPARATOR, Estimate, weighted

Estimates = Mapping[str, Estimate]

STRICT_ERRORS = 3.29
"""Half of a 99.9% interval. A test that is tried every night is passed by luck at 95%."""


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

    @property
    def passed(self) -> bool:
        """Whether the model may be promoted."""
        return all(check.passed for check in self.checks)

    def as_dict(self) -> dict[str, Any]:
        """Return the form that is stored, and that `RunResult.gate` has."""
        found = {"summary": self.summary, "labels": list(map(list, self.labels))}
        return {"passed": self.passed, "checks": list(map(asdict, self.checks)), **found}


def enough_documents(gate: spec.Gate, docs: int) -> Check:
    """Check that there are enough documents to judge a model by."""
    found = f"{log.plural(docs, 'document')} that none of the models trained on"
    if docs >= gate.min_documents:
        return Check(True, f"Scored on {found}.")
    return Check(False, f"Too little evidence: {found}, and the gate needs {gate.min_documents:,}.")


def decide(
    gate: spec.Gate, docs: int, weights: dict[str, float], new: Estimates, **rivals: Estimates
) -> Verdict:
    """Judge a new model beside the `current` one and, if that is another, the `reference` one."""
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


def summary(
    weights: dict[str, float], new: Estimates, current: Estimates | None, passed: bool
) -> str:
    """Return a sentence on the new model's score, and what it shows beside the current one's."""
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
        finding = (
            "is shown to be worse, though within the margin" if passed else "is shown to be worse"
        )
    elif low > 0:
        finding = "is shown to be better"
    else:
        finding = "is as good, within the margin" if passed else "is only not shown to be as good"
    beside = f"{gain.value:+.4f} against the current model (95%: {low:+.4f} to {high:+.4f})"
    return f"{said}, {beside}. The model {finding}."


def label_gains(new: Estimates, current: Estimates) -> list[tuple[str, float, float, float]]:
    """Return each label's gain in F with its interval, the worst first.

    A label that a model never predicts, and that the data lacks, has F 0.
    """
    names = [name for name in {**new, **current} if SEPARATOR in name]
    gains = {name: new.get(name, NOTHING) - current.get(name, NOTHING) for name in names}
    rows = [(name.partition(SEPARATOR)[2], one.value, *one.interval) for name, one in gains.items()]
    return sorted(rows, key=lambda row: row[1])
