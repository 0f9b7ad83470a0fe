"""A `.spacy` file's arrays give the rows that its Docs do."""

import random

import pytest
import spacy
from spacy.tokens import Doc, DocBin
from spacy.vocab import Vocab

from oarlock.corpus.docs import to_row
from oarlock.formats.docbin_arrays import plain_rows
from support import documents, messy


def more_annotated(doc, draw):
    for token in doc:
        for name, values in (("lemma_", "ab"), ("pos_", ["NOUN", "X"]), ("norm_", ["n", "ada"])):
            if draw.random() < 0.05:
                setattr(token, name, draw.choice(values))
        if draw.random() < 0.05:
            token.set_morph(draw.choice(["", "Case=Nom"]))
        if draw.random() < 0.05:
            token.is_sent_start = draw.choice([True, False, None])
    doc.cats = draw.choice([{}, {"a": 1, "b": 0.0, "c": None}])
    return doc


@pytest.mark.parametrize("seed", range(12))
def test_each_row_is_that_of_the_doc(seed):
    draw = random.Random(seed)
    vocab = spacy.blank("en").vocab if seed % 2 else Vocab()
    docs = [more_annotated(doc, draw) for doc in messy.make(60, seed, vocab)]
    with_data = Doc(vocab, ["a"], user_data={"key": 1})
    attributes = draw.sample(DocBin().attrs, 8) if seed > 7 else DocBin().attrs
    made = DocBin(attributes, True, [*docs, with_data, *documents.make(1, 0, vocab)])
    if seed == 5:
        made.strings.discard("n")  # As early spaCy 3 did with norms.
    stored, fresh = DocBin(store_user_data=True).from_bytes(made.to_bytes()), Vocab()
    expected = list(map(to_row, stored.get_docs(fresh)))
    assert list(plain_rows(stored, fresh.strings)) == [*expected[:60], None, None]
