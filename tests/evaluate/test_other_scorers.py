"""The scorers that the usual pipeline lacks, beside a custom one that has a weight."""

import numpy
import pytest
import spacy
from spacy.kb import InMemoryLookupKB
from spacy.lookups import Lookups
from spacy.training import Corpus, Example

import oarlock
from oarlock.model.code import Code
from support import documents

pytestmark = pytest.mark.slow
CUSTOM = """
import spacy

@spacy.registry.scorers("mean_length")
def make():
    return lambda examples, **_: {"mean_length": sum(map(len, examples)) / len(examples)}
"""


def knowledge(vocab):
    kb = InMemoryLookupKB(vocab, 64)
    for number, entity in enumerate(("QPER", "QLOC")):
        kb.add_entity(entity, 10, numpy.random.default_rng(number).normal(size=64))
    for alias in documents.PEOPLE + documents.PLACES[:-1]:
        kb.add_alias(" ".join(alias), ["QPER", "QLOC"], [0.5, 0.4])
    return kb


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("other")
    (folder / "code.py").write_text(CUSTOM)
    Code.read(folder / "code.py").load()
    spacy.util.fix_random_seed(0)
    nlp = spacy.blank("en")
    for name in ("sentencizer", "span_finder", "textcat_multilabel"):
        nlp.add_pipe(name)
    nlp.add_pipe("entity_linker").set_kb(knowledge)
    examples = [Example(documents.bare(doc), doc) for doc in documents.make(20, 1, nlp.vocab)]
    optimizer = nlp.initialize(lambda: examples)
    for _ in range(3):
        nlp.update(examples, sgd=optimizer, annotates=["sentencizer"])
    patterns = [{"label": "PER", "pattern": name} for name in ("Ada", "Cleo", "Ben")]
    nlp.add_pipe("entity_ruler", before="entity_linker").add_patterns(patterns)
    nlp.add_pipe("span_ruler").add_patterns(patterns)
    nlp.add_pipe("attribute_ruler").add([[{"ORTH": "Ada"}]], {"POS": "PROPN", "TAG": "PRO"})
    (lookups := Lookups()).add_table("lemma_lookup", {"sails": "sail"})
    nlp.add_pipe("lemmatizer", config={"mode": "lookup"}).initialize(lookups=lookups)
    nlp.add_pipe("sentencizer", "custom", config={"scorer": {"@scorers": "mean_length"}})
    nlp.config["training"]["score_weights"]["mean_length"] = 1.0
    nlp.to_disk(folder / "model")

    docs = documents.make(700, seed=6)
    for doc in docs:
        doc.spans["ruler"] = list(doc.ents)
    for doc in docs[1::5]:
        del doc.cats["past"]
    for doc in docs[2::5]:
        doc.spans.clear()
        with doc.retokenize() as retokenizer:
            retokenizer.merge(doc[-2:])
    docs[3::5] = map(documents.bare, docs[3::5])
    documents.save(docs, folder / "test.spacy")
    return folder


@pytest.fixture(scope="module")
def expected(folder):
    nlp = spacy.load(folder / "model")
    return nlp.evaluate(list(Corpus(folder / "test.spacy")(nlp)))


@pytest.mark.parametrize("workers", [1, 2, 3])
def test_they_equal_spacys_and_have_intervals(folder, expected, client, workers):
    where = {"code": folder / "code.py", "client": client, "workers": workers}
    result = oarlock.evaluate(folder / "model", folder / "test.spacy", **where)
    assert result.scores.keys() == expected.keys()
    for key in expected.keys() - {"speed"}:
        # AUC ranks raw scores, whose last bit depends on the batch.
        is_auc = "auc" in key or key == "cats_score"
        wanted = pytest.approx(expected[key], abs=1e-3) if is_auc else expected[key]
        assert result.scores[key] == wanted, key
    for key in ("nel_micro_f", "cats_score", "ents_f", "lemma_acc", "mean_length"):
        low, high = result.intervals[key]
        assert low < result.scores[key] < high, key
