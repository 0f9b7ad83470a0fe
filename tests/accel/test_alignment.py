"""A settled example answers as spaCy's does."""

import random
from itertools import pairwise

import pytest
import spacy
from spacy.tokens import Doc, Span
from spacy.training import Example

from oarlock.accel.shared.alignment import AlignedExample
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
        settled = AlignedExample(blank, gold)
        answers(settled)[2].clear()
        assert answers(settled) == answers(Example(blank, gold))
        assert answers(settled.predicted_as(predicted)) == answers(Example(predicted, gold))


def test_entities_among_unknown_blocked_and_space_tokens():
    draw, vocab = random.Random(0), spacy.blank("en").vocab
    for _ in range(500):
        words = draw.choices(["a", "ΟΣ", "b", " ", "\n"], k=draw.randrange(9))
        spaces = [[draw.random() < 0.7 for _ in words] for _ in range(2)]
        gold, blank = Doc(vocab, words, spaces[0]), Doc(vocab, words, draw.choice(spaces))
        cuts = sorted({0, len(words), *draw.choices(range(len(words) + 1), k=3)})
        kinds = {"entities": [], "blocked": [], "missing": [], "outside": []}
        for start, end in pairwise(cuts):
            kinds[draw.choice(list(kinds))].append(Span(gold, start, end, draw.choice("AB")))
        gold.set_ents(kinds.pop("entities"), **kinds)
        found = [kind(blank, gold).get_aligned_ents_and_ner() for kind in (AlignedExample, Example)]
        assert found[0] == found[1]
