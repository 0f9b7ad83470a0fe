import numpy
import pytest

from oarlock.evaluate.counts import RESAMPLES, Estimate
from oarlock.evaluate.evaluation import Evaluation
from oarlock.registry import gate
from oarlock.spec import Gate
from support.simulation import Sample

RULES = Gate(margin=0.02, min_documents=100)


def decide(rules, docs, new, current, reference):
    given = {"current": current, "reference": reference}
    rivals = {role: evaluation(one, docs) for role, one in given.items() if one}
    return gate.decide(rules, evaluation(new, docs), **rivals)


def evaluation(estimates, docs=500, weights=None, measure=None, macro_f=None):
    weights = weights or {"ents_f": 1.0}
    scores = {**dict.fromkeys(weights), "cats_score_desc": measure}
    return Evaluation(docs, scores, weights, estimates, {}, None, None, macro_f)


def exactly(value):
    return Estimate(value, numpy.full(RESAMPLES, value))


def failures(rules, new, current):
    return [one.text for one in gate.decide(rules, new, current=current).checks if not one.passed]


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


def test_a_model_that_has_lost_a_task_fails_unless_the_gate_names_its_score():
    both = {"ents_f": 0.5, "tag_acc": 0.5}
    current = evaluation(dict.fromkeys(both, exactly(0.8)), weights=both)
    new = evaluation({"ents_f": exactly(0.9)})
    (failure,) = failures(RULES, new, current)
    assert "The task has changed: the current model has tag_acc" in failure
    assert not failures(Gate(score="ents_f"), new, current)


def test_a_new_task_does_not_make_up_for_a_worse_old_one():
    estimates = {"ents_f": exactly(0.7), "tag_acc": exactly(0.99)}
    new = evaluation(estimates, weights=dict.fromkeys(estimates, 0.5))
    (failure,) = failures(RULES, new, evaluation({"ents_f": exactly(0.8)}))
    assert "-0.1000 against the current model in ents_f" in failure


def test_an_earlier_set_that_gives_no_score_is_no_evidence():
    check = gate.holds_on_earlier_set(RULES, evaluation({}), evaluation({}))
    assert not check.passed and check.text.startswith("Too little evidence")


def classifier(measure, score, macro_f):
    estimates = {"cats_score": exactly(score), "cats_macro_f": exactly(macro_f)}
    return evaluation(estimates, 500, {"cats_score": 1.0}, measure, exactly(macro_f))


def test_a_high_auc_passes_neither_the_margin_nor_a_floor_that_was_set_for_macro_f():
    new, rules = classifier("macro AUC", 0.99, 0.3), Gate(floors={"cats_score": 0.9})
    assert failures(rules, new, classifier("macro F", 0.95, 0.95))[0] == (
        "cats_score (macro F) 0.3000 is below its floor of 0.9."
    )
    (failure,) = failures(rules, new, classifier("macro AUC", 0.99, 0.95))
    assert "-0.6500 against the current model in cats_macro_f" in failure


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
