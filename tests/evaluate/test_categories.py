"""Categories scored as arrays, beside spaCy's scorer and scikit-learn's."""

import numpy
import pytest
import spacy
from hypothesis import assume, given
from hypothesis import strategies as st
from sklearn.metrics import precision_recall_fscore_support, roc_auc_score
from sklearn.preprocessing import MultiLabelBinarizer
from spacy.tokens import Doc
from spacy.training import Example

from oarlock.evaluate.categories import TABLE, CategoryScoring, GoldCategories, count
from oarlock.evaluate.counts import GROUPS, GroupedCounts

NLP = spacy.blank("xx")
PIPES = {kind: NLP.create_pipe(kind) for kind in ("textcat", "textcat_multilabel")}
VALUES = st.sampled_from([0, 0.125, 0.25, 0.5, 1])
LABELS = st.lists(st.sampled_from("abcdef"), min_size=2, unique=True)


def scoring_of(kind, labels, gold=(), are_complete=False):
    PIPES[kind].cfg.update(labels=list(labels), positive_label=labels[1])
    return CategoryScoring(NLP, PIPES[kind], GoldCategories(tuple(gold), are_complete))


def examples_of(predicted, gold):
    examples = [Example(Doc(NLP.vocab), Doc(NLP.vocab)) for _ in gold]
    for example, x, y in zip(examples, predicted, gold, strict=True):
        example.x.cats, example.y.cats = x, y
    return examples


def scores_of(scoring, examples):
    return scoring.scores([scoring.block_of(some) for some in (examples[:5], examples[5:])])


def cats(labels, values, docs):
    """The labels stay in their order, which decides ties."""
    rows = st.tuples(*[values] * len(labels))
    return st.lists(
        rows.map(lambda row: dict(zip(labels, row, strict=True))), min_size=docs, max_size=docs
    )


@given(st.sampled_from(list(PIPES)), st.sampled_from(["ab", "abc"]), st.data())
def test_every_score_is_spacys_where_the_label_sets_agree(kind, labels, data):
    one_each = [{name: float(name == label) for name in labels} for label in labels]
    if kind == "textcat":
        more = data.draw(st.lists(st.sampled_from([*one_each, {}]), max_size=9))
    else:
        some = st.dictionaries(st.sampled_from(labels), st.sampled_from([0, 1]))
        more = data.draw(st.lists(some, max_size=9))
    gold = one_each + more
    examples = examples_of(data.draw(cats(labels, VALUES, len(gold))), gold)
    ours, theirs = scores_of(scoring_of(kind, labels), examples), PIPES[kind].score(examples)
    assert list(ours) == list(theirs)
    assert ours.pop(TABLE) == theirs.pop(TABLE)
    assert ours.pop("cats_auc_per_type") == pytest.approx(theirs.pop("cats_auc_per_type"))
    assert ours == pytest.approx(theirs)


def assert_as_scikit_learn(ours, gold, predicted):
    for average in ("micro", "macro"):
        theirs = precision_recall_fscore_support(gold, predicted, average=average, zero_division=0)
        assert [ours[f"cats_{average}_{one}"] for one in "prf"] == pytest.approx(theirs[:3])


@given(LABELS, LABELS, st.data())
def test_one_class_each_scores_as_in_scikit_learn(known, annotated, data):
    gold = data.draw(st.lists(st.sampled_from(annotated), min_size=1, max_size=15))
    predicted = data.draw(cats(known, VALUES, len(gold)))
    listed = [{name: float(name == label) for name in annotated} for label in gold]
    ours = scores_of(scoring_of("textcat", known, gold), examples_of(predicted, listed))
    assert_as_scikit_learn(ours, gold, [max(one, key=one.get) for one in predicted])


@given(LABELS, LABELS, st.data())
def test_several_labels_each_score_as_in_scikit_learn(known, annotated, data):
    listed = data.draw(cats(annotated, st.sampled_from([0, 1]), 8))
    values = data.draw(cats(known, VALUES, 8))
    gold, predicted = (
        [{name for name in one if one[name] >= 0.5} for one in side] for side in (listed, values)
    )
    in_gold = sorted(set().union(*gold))
    binarizer = MultiLabelBinarizer().fit(gold + predicted)
    assume(len(binarizer.classes_) > 1 and in_gold and not set.intersection(*gold))
    scoring = scoring_of("textcat_multilabel", known, in_gold, are_complete=True)
    ours = scores_of(scoring, examples_of(values, listed))
    assert_as_scikit_learn(ours, binarizer.transform(gold), binarizer.transform(predicted))
    areas = [
        roc_auc_score([name in one for one in gold], [one.get(name, 0) for one in values])
        for name in in_gold
    ]
    assert ours["cats_score"] == pytest.approx(numpy.mean(areas))


def test_a_label_that_another_categorizer_knows_is_left_to_it():
    nlp = spacy.blank("xx")
    nlp.add_pipe("textcat_multilabel").add_label("urgent")
    (pipe := nlp.add_pipe("textcat")).cfg["labels"] = ["a", "b"]
    assert CategoryScoring(nlp, pipe, GoldCategories(("a", "c", "urgent"))).labels == list("abc")


@pytest.mark.parametrize(("labels", "docs", "right"), [(5, 400, 0.8), (300, 500, 0.3)])
def test_macro_f_is_inside_its_interval_which_is_as_wide_as_fresh_samples_differ(
    labels, docs, right
):
    draw, fresh = numpy.random.default_rng(0), []
    for _ in range(40):
        gold = draw.integers(labels, size=docs)
        said = numpy.where(draw.random(docs) < right, gold, draw.integers(labels, size=docs))
        fresh.append(
            precision_recall_fscore_support(gold, said, average="macro", zero_division=0)[2]
        )
    rows, groups = numpy.arange(labels)[:, None], draw.integers(GROUPS, size=docs)
    block = [(rows == said).astype("f"), (rows == gold).astype("int8"), rows == said]
    scoring, grouped = scoring_of("textcat", list(map(str, range(labels)))), GroupedCounts()
    numpy.add.at(grouped.docs, groups, 1)
    for group, (pair,) in zip(groups.tolist(), scoring.outcomes(block), strict=True):
        count(grouped, group, *pair)
    found = scoring.means(scoring.scores([block]), grouped, [block], groups)["cats_score"]
    assert found.value == pytest.approx(fresh[-1])
    assert found.interval[0] < found.value < found.interval[1]
    assert found.error == pytest.approx(numpy.std(fresh), rel=0.3)


def test_a_classifier_without_a_mistake_in_few_documents_is_not_certain():
    groups = numpy.arange(12)
    is_gold = numpy.arange(3)[:, None] == groups % 3
    block = [is_gold.astype("f"), is_gold.astype("int8"), is_gold]
    scoring, grouped = scoring_of("textcat", list("abc")), GroupedCounts()
    grouped.docs[groups] = 1
    for group, (pair,) in zip(groups.tolist(), scoring.outcomes(block), strict=True):
        count(grouped, group, *pair)
    found = scoring.means(scoring.scores([block]), grouped, [block], groups)
    for name in ("cats_macro_f", "cats_macro_auc"):
        assert found[name].interval == pytest.approx((0.735, 1), abs=0.001)
    assert grouped.estimates()[f"{TABLE}/a"].interval == pytest.approx((0.398, 1), abs=0.001)
