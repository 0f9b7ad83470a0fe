import numpy
import pytest
import spacy
from scipy.stats import binomtest
from spacy.scorer import Scorer
from spacy.training import Example

from oarlock.evaluate import scoring
from oarlock.evaluate.categories import CategoryScoring, GoldCategories
from oarlock.evaluate.counts import GROUPS, GroupedCounts
from support.simulation import Sample


def covers(estimate, truth):
    return estimate.interval[0] <= truth <= estimate.interval[1]


@pytest.mark.slow
@pytest.mark.parametrize("docs", [200, 5000])
def test_the_interval_covers_the_truth_95_times_in_100(docs):
    draw = numpy.random.default_rng(0)
    hits = [covers(Sample(draw, docs).estimates(0.8)["ents_f"], 0.8) for _ in range(600)]
    print(f"{docs} documents: {numpy.mean(hits):.1%}")
    assert 0.93 <= numpy.mean(hits) <= 0.97


@pytest.mark.slow
def test_a_paired_interval_covers_the_difference_and_is_narrower_than_either_score():
    draw, hits = numpy.random.default_rng(1), []
    for _ in range(600):
        sample = Sample(draw, 300)
        a, b = (sample.estimates(truth, own_luck=0.1)["ents_f"] for truth in (0.8, 0.78))
        hits.append(covers(b - a, -0.02))
        assert (b - a).error < a.error
    print(f"paired: {numpy.mean(hits):.1%}")
    assert 0.93 <= numpy.mean(hits) <= 0.97


@pytest.mark.parametrize("is_right", [True, False])
@pytest.mark.parametrize("docs", [1, 3, 40, 500])
def test_a_score_of_0_or_100_has_the_exact_interval_of_its_documents(docs, is_right):
    grouped = GroupedCounts()
    grouped.docs[:] = 1
    for group in range(docs):
        grouped.count("ents_f", "fscore", group, (2, 0, 0) if is_right else (0, 2, 2))
    found = grouped.estimates()["ents_f"].at(float(is_right))
    exact = binomtest(docs * is_right, docs).proportion_ci()
    assert found.interval == pytest.approx(tuple(exact))
    assert (found - found).interval == (0, 0)


def categorized(nlp, draw, docs):
    examples = []
    for truth, noise in zip(draw.random(docs) < 0.3, draw.normal(size=docs), strict=True):
        example = Example(nlp.make_doc("x"), nlp.make_doc("x"))
        example.x.cats, example.y.cats = {"A": truth + noise}, {"A": float(truth)}
        examples.append(example)
    return examples


def test_auc_and_custom_scores_get_the_spread_that_fresh_samples_have():
    nlp, draw = spacy.blank("en"), numpy.random.default_rng(2)

    def score(examples):
        return Scorer.score_cats(examples, "cats", labels=["A"])

    fresh = numpy.std([score(categorized(nlp, draw, 600))["cats_score"] for _ in range(80)])
    examples, groups, grouped = (
        categorized(nlp, draw, 600),
        draw.integers(GROUPS, size=600),
        GroupedCounts(),
    )
    numpy.add.at(grouped.docs, groups, 1)
    scores = score(examples)
    (pipe := nlp.add_pipe("textcat_multilabel")).add_label("A")
    categories = CategoryScoring(nlp, pipe, GoldCategories())
    for found in (
        categories.means(scores, grouped, [categories.block_of(examples)], groups),
        scoring._opaque_estimates([score], examples, {"cats_score": scores["cats_score"]}),
    ):
        assert found["cats_score"].value == scores["cats_score"]
        assert found["cats_score"].error == pytest.approx(fresh, rel=0.25)
