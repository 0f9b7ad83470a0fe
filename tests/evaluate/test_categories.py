"""Categories scored as arrays, beside spaCy's scorer."""

import pytest
import spacy
from hypothesis import given
from hypothesis import strategies as st
from spacy.tokens import Doc
from spacy.training import Example

from oarlock.evaluate import categories

NLP = spacy.blank("xx")
PIPES = [
    NLP.add_pipe("textcat", "two"),
    NLP.add_pipe("textcat", "three"),
    NLP.add_pipe("textcat_multilabel", config={"threshold": 0.25}),
]
for pipe, labels in zip(PIPES, ("ab", "abc", "abc"), strict=True):
    pipe.cfg.update(labels=list(labels), positive_label="b")
predicted = st.tuples(*[st.sampled_from([0, 0.125, 0.25, 0.5, 1])] * 3)
gold = st.tuples(*[st.sampled_from([0, 1, None])] * 4)


@given(st.sampled_from(PIPES), st.lists(st.tuples(predicted, gold), max_size=12))
def test_every_score_is_spacys_with_ties_and_missing_labels(pipe, pairs):
    examples = [Example(Doc(NLP.vocab), Doc(NLP.vocab)) for _ in pairs]
    for example, sides in zip(examples, pairs, strict=True):
        for doc, values in zip((example.x, example.y), sides, strict=True):
            doc.cats = {n: v for n, v in zip("abcd", values, strict=False) if v is not None}
    blocks = [categories.block_of(pipe, some) for some in (examples[:5], examples[5:])]
    ours, theirs = categories.scores(pipe, blocks), pipe.score(examples)
    assert list(ours) == list(theirs)
    assert ours.pop(categories.TABLE) == theirs.pop(categories.TABLE)
    assert ours.pop("cats_auc_per_type") == pytest.approx(theirs.pop("cats_auc_per_type"))
    assert ours == pytest.approx(theirs)
