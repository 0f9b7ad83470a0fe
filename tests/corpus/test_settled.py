"""A settled example answers as spaCy's does."""

import random

import pytest
from spacy.tokens import Doc
from spacy.training import Example

from oarlock.corpus.settled import Settled
from support import documents


def answers(example):
    fields = ("TAG", "ENT_IOB", "SENT_START", "MORPH", "LEMMA")
    ents, tags = example.get_aligned_ents_and_ner()
    spans = [example.get_aligned_spans_x2y([example.x[start:]]) for start in (0, 1)]
    return [
        [example.get_aligned(field, as_string) for field in fields for as_string in (False, True)],
        [(span.start, span.end, span.label_) for some in (ents, *spans) for span in some],
        tags,
        [example.get_aligned_parse(projectivize) for projectivize in (False, True)],
        [side.data.tolist() for side in (example.alignment.x2y, example.alignment.y2x)],
    ]


def retokenized(doc, draw):
    words = [token.text for token in doc]
    if draw.random() < 0.5:
        at = draw.randrange(len(words) - 1)
        words[at : at + 2] = draw.choice(
            [[words[at] + words[at + 1]], [words[at], " ", words[at + 1]]]
        )
    return Doc(doc.vocab, words)


@pytest.mark.parametrize("seed", range(4))
def test_with_the_same_and_with_other_tokens(seed):
    draw = random.Random(seed)
    for gold in documents.make(25, seed):
        blank, predicted = retokenized(gold, draw), retokenized(gold, draw)
        settled = Settled(blank, gold)
        answers(settled)[2].clear()
        assert answers(settled) == answers(Example(blank, gold))
        assert answers(settled.predicted_as(predicted)) == answers(Example(predicted, gold))
