"""Columns give the tokens, features and gold that spaCy's Examples have."""

import numpy
import pyarrow as pa
import pytest
import spacy

from oarlock.accel.arrays import tokens
from oarlock.accel.arrays.tokens import ArrayTokenizer, reads_only_words
from oarlock.accel.shared.recognizer import RecognizerLearner
from oarlock.accel.shared.tagger import TaggerLearner
from oarlock.corpus.docs import to_row
from oarlock.corpus.reader import examples_of
from oarlock.corpus.schema import to_batch
from support import messy

ATTRIBUTES = ["NORM", "PREFIX", "SUFFIX", "SHAPE", "SPACY", "IS_SPACE", "ORTH"]


def table_of(docs):
    rows = list(map(to_row, docs))
    return pa.Table.from_batches([to_batch(rows[:7]), to_batch(rows[7:])])


def plain_examples(nlp, docs, found):
    return list(examples_of(nlp, (docs[at] for at in numpy.flatnonzero(found.is_plain))))


@pytest.mark.parametrize("lang", ["en", "es", "xx"])
def test_plain_documents_get_spacys_features_and_alignment(lang, monkeypatch):
    monkeypatch.setattr(tokens, "REMEMBERED", 300)
    nlp = spacy.blank(lang)
    tokenize = ArrayTokenizer(nlp, ATTRIBUTES)
    for seed in range(6):
        docs = messy.make(80, seed, spacy.blank(lang).vocab)
        found = tokenize(table_of(docs).slice(1))
        examples = plain_examples(nlp, docs[1:], found)
        assert 40 < len(examples) < 79
        assert found.ends.tolist() == numpy.cumsum([len(eg) for eg in examples]).tolist()
        expected = numpy.concatenate([eg.x.to_array(ATTRIBUTES) for eg in examples])
        numpy.testing.assert_array_equal(found.features, expected)
        first, last = found.overlapping
        assert (last - first + 1).tolist() == [
            n for eg in examples for n in eg.alignment.x2y.lengths
        ]


def test_it_leaves_no_word_in_the_vocabulary_and_takes_no_documents_too():
    nlp = spacy.blank("en")
    table = table_of(messy.make(20, 0, spacy.blank("en").vocab))
    before = len(nlp.vocab.strings)
    tokenize = ArrayTokenizer(nlp, ATTRIBUTES)
    assert len(tokenize(table).ends) and len(nlp.vocab.strings) == before
    assert not len(tokenize(table, numpy.zeros(20, bool)).ends)


def test_another_tokenizer_and_attributes_of_the_context_are_left_to_spacy():
    nlp = spacy.blank("zh")
    docs = messy.make(40, 0, nlp.vocab)
    is_plain = ArrayTokenizer(nlp, ATTRIBUTES)(table_of(docs)).is_plain
    assert is_plain.tolist() == [doc.has_unknown_spaces for doc in docs]
    assert reads_only_words(ATTRIBUTES) and not reads_only_words(["NORM", "SENT_START"])


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("factory", ["ner", "tagger"])
def test_gold_from_the_columns_is_that_of_the_examples(factory, seed):
    nlp = spacy.blank("en")
    pipe = nlp.add_pipe(factory)
    for label in "AB" if factory == "ner" else "NV":
        pipe.add_label(label)
    nlp.initialize()
    learner = (RecognizerLearner if factory == "ner" else TaggerLearner)(pipe)
    table = table_of(docs := messy.make(100, seed, nlp.vocab))
    found = ArrayTokenizer(nlp, ATTRIBUTES)(table, learner.can_read(table))
    expected = numpy.concatenate(list(map(learner.gold_of, plain_examples(nlp, docs, found))))
    assert (expected[:, 0] < 0).any() and len(expected) > 300
    numpy.testing.assert_array_equal(learner.gold_in(found), expected)
