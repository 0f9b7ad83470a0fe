import spacy
from hypothesis import given
from hypothesis import strategies as st
from spacy.scorer import get_ner_prf
from spacy.tokens import Doc
from spacy.training import Example

from oarlock.evaluate.mistakes import (
    MOST_KEPT,
    Mistake,
    Mistakes,
    Outcome,
    highlighted,
    outcomes,
)

VOCAB = spacy.blank("en").vocab


def example(predicted, gold):
    words = [f"w{number}" for number in range(len(gold))]
    return Example(*(Doc(VOCAB, words=words, ents=list(tags)) for tags in (predicted, gold)))


def test_each_kind_of_mistake_is_told_apart_and_shown_in_its_text():
    gold = ["B-A", "B-A", "O", "B-A", "B-A", "I-A", None]
    one = example(["B-A", "O", "B-B", "B-B", "O", "B-A", "B-A"], gold)
    found = {outcome.kind: outcome for outcome in outcomes(one)}
    assert {kind: (o.gold, o.predicted) for kind, o in found.items()} == {
        None: ("A", "A"),
        "missed": ("A", ""),
        "spurious": ("", "B"),
        "wrong label": ("A", "B"),
        "wrong boundary": ("A", "A"),
    }
    assert highlighted(one.x.text, found["wrong boundary"]) == [
        ("w0 w1 w2 w3 ", False, False),
        ("w4 ", True, False),
        ("w5", True, True),
        (" w6 ", False, False),
    ]


def tags(lengths):
    return [
        tag
        for label, n in lengths
        for tag in ([f"B-{label}"] + [f"I-{label}"] * (n - 1) if label else ["O"] * n)
    ][:8]


spans = st.lists(st.tuples(st.sampled_from(["A", "B", ""]), st.integers(1, 3)), min_size=8).map(
    tags
)


@given(spans, spans)
def test_the_outcomes_give_spacys_precision_and_recall(predicted, gold):
    found, scores = (
        list(outcomes(example(predicted, gold))),
        get_ner_prf([example(predicted, gold)]),
    )
    right = sum(outcome.kind is None for outcome in found)
    for side, key in (("predicted", "ents_p"), ("gold", "ents_r")):
        assert right / max(sum(bool(getattr(o, side)) for o in found), 1) == (scores[key] or 0)


def test_the_sample_is_bounded_fair_to_rare_labels_and_the_same_for_any_shards():
    def sample(shards):
        total = Mistakes()
        for shard in range(shards):
            some = Mistakes()
            for number in range(shard, 9000, shards):
                label = f"L{number % 40}" if number else "RARE"
                sample_key = number * 7919 % 9001, number, 0
                some.note(
                    Outcome("task", label, ""),
                    Mistake(sample_key, "task", "missed", label, "", "", []),
                )
            some.trim()
            total.add(some)
        assert total.totals["task", "missed"] == 9000
        return total.sample()

    assert sample(1) == sample(7) and len(sample(1)) <= MOST_KEPT
    assert "RARE" in {mistake.gold for mistake in sample(1)[:41]}
