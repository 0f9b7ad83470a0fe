import numpy
import pytest

from oarlock.evaluate.counts import RESAMPLES, Estimate
from oarlock.registry import gate
from oarlock.spec import Gate
from support.simulation import Sample

RULES = Gate(margin=0.02, min_documents=100)


def decide(rules, docs, new, current, reference):
    rivals = {role: one for role, one in (("current", current), ("reference", reference)) if one}
    return gate.decide(rules, docs, {"ents_f": 1.0}, new, **rivals)


def scored(value, error=0.0, **labels):
    noise = numpy.random.default_rng(0).normal(size=RESAMPLES) * error
    table = {f"ents_per_type/{k}": Estimate(v, noise + v, (1, 1, 1)) for k, v in labels.items()}
    return {"ents_f": Estimate(value, value + noise), **table}


@pytest.mark.parametrize(
    ("docs", "new", "reference", "failure"),
    [
        (500, scored(0.79, 0.002), None, None),
        (500, scored(0.77, 0.002), None, "worse by more than the margin"),
        (500, scored(0.80, 0.02), None, "Too little evidence: +0.0000 against the current model"),
        (99, scored(0.9), None, "Too little evidence: 99 documents"),
        (500, {}, None, "Too little evidence: the documents give no ents_f"),
        (500, scored(0.79, 0.002), scored(0.815), "against the reference model"),
    ],
)
def test_a_model_must_be_shown_to_be_within_the_margin(docs, new, reference, failure):
    verdict = decide(RULES, docs, new, scored(0.8), reference)
    failed = [check.text for check in verdict.checks if not check.passed]
    assert len(failed) == bool(failure) and verdict.passed == (not failure)
    assert not failure or failure in failed[0]


def test_floors_hold_overall_and_for_each_label_even_with_no_current_model():
    rules = Gate(
        min_documents=1, floors={"ents_f": 0.8}, label_floors={"A": 0.7, "B": 0.7, "C": 0.1}
    )
    checks = decide(rules, 9, scored(0.8, A=0.7, B=0.69), None, None).checks
    assert [check.text for check in checks if not check.passed] == [
        "F of B 0.6900 is below its floor of 0.7.",
        "Too little evidence: the documents give no F of C.",
    ]


def test_only_a_clearly_better_model_becomes_the_reference():
    found = [decide(RULES, 500, scored(v, 0.004), scored(0.8), None) for v in (0.81, 0.82)]
    assert [(one.passed, one.is_new_reference) for one in found] == [(True, False), (True, True)]


def year(seed, keeps_reference, step, measure):
    """Each night's model is a little worse than the current one, and has new test documents."""
    draw = numpy.random.default_rng(seed)
    current = reference = 0.8
    for _ in range(365):
        new, old, anchor = measure(draw, (current - step, current, reference))
        verdict = decide(
            RULES, 2000, new, old, anchor if keeps_reference and reference != current else None
        )
        if verdict.passed:
            current -= step
            reference = current if verdict.is_new_reference else reference
    return 0.8 - current


def with_normal_errors(draw, truths):
    noise = draw.normal(size=(len(truths), 1 + RESAMPLES)) * 0.003
    values = numpy.array(truths) + noise[:, 0]
    return [{"ents_f": Estimate(v, v + row[1:])} for v, row in zip(values, noise, strict=True)]


def on_documents(draw, truths):
    sample = Sample(draw, 600)
    return [sample.estimates(truth, own_luck=0.03) for truth in truths]


@pytest.mark.parametrize("step", [0.0007, 0.003])
def test_a_year_of_slightly_worse_models_stays_within_the_margin(step):
    drops = [year(seed, True, step, with_normal_errors) for seed in range(20)]
    print(f"step {step}: largest drop {max(drops):.4f}")
    assert 0 < min(drops) <= max(drops) <= RULES.margin
    assert year(0, False, step, with_normal_errors) > 5 * RULES.margin


@pytest.mark.slow
def test_it_does_so_with_real_bootstrap_intervals_too():
    drops = [year(seed, True, 0.001, on_documents) for seed in range(3)]
    print(f"drops {drops}")
    assert 0 < min(drops) <= max(drops) <= RULES.margin
