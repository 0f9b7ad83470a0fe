"""Predictions equal those of `nlp.pipe` on the saved model."""

import random

import pytest
import spacy
from spacy.tokens import Doc
from spacy.training import Example

from oarlock.layers import rules, transitions
from oarlock.pipelines.batches import predict_batch
from oarlock.pipelines.code import Code
from oarlock.pipelines.loaded import pipeline
from oarlock.pipelines.models import ModelSpec
from support import configs, documents


def assert_predicts_as_spacy(model, texts):
    nlp = pipeline(ModelSpec.of(model, Code()))
    assert all(transitions.can_parse(nlp.get_pipe(name)) for name in ("parser", "ner"))
    ours = predict_batch(nlp, [nlp.make_doc(text) for text in texts])
    assert any(doc.ents for doc in ours)
    assert [doc.to_json() for doc in ours] == [d.to_json() for d in spacy.load(model).pipe(texts)]


def test_parser_and_ner_with_preset_entities_and_empty_documents(tmp_path):
    spacy.util.fix_random_seed(0)
    nlp = spacy.util.load_model_from_config(configs.tiny(["tagger", "parser", "ner"]))
    examples = [Example(documents.bare(doc), doc) for doc in documents.make(40, 0, nlp.vocab)]
    optimizer = nlp.initialize(lambda: examples)
    for _ in range(15):
        nlp.update(examples, sgd=optimizer)
    ruler = nlp.add_pipe("entity_ruler", before="ner")
    ruler.add_patterns([{"label": "UNHEARD", "pattern": next(iter(documents.VERBS))}])
    nlp.to_disk(tmp_path)
    assert_predicts_as_spacy(tmp_path, ["", " \n", *(d.text for d in documents.make(60, seed=1))])


def test_a_released_pipeline():
    pytest.importorskip("en_core_web_sm")
    text = "Ada wasn't sure that\n\nthe better ships had left Cork. Let's see, she said in May."
    assert_predicts_as_spacy("en_core_web_sm", [text, text.upper(), text * 9, ""])


@pytest.mark.parametrize("seed", range(8))
def test_remembered_attribute_rules_match_as_spacys_do(seed):
    draw, nlp = random.Random(seed), spacy.blank("en")
    values = {"ORTH": ["a", "A", "b", " "], "TAG": ["X", "Y", ""], "DEP": ["p", "q"]}
    asked = {**values, "LOWER": ["a", {"IN": ["a", "b"]}], "LEMMA": ["l0"], "OP": ["+"]}
    asked.update(IS_SPACE=[True, False], IS_SENT_START=[True])
    ruler = nlp.add_pipe("attribute_ruler")
    for number in range(25):
        names = [draw.sample(sorted(asked), draw.randint(1, 2)) for _ in range(draw.randint(1, 2))]
        pattern = [{name: draw.choice(asked[name]) for name in token} for token in names]
        ruler.add([pattern], {"LEMMA": f"l{number}"}, index=-1)
    docs = []
    for length in (0, 1, 30, 30):
        words, tags, deps = (draw.choices(options, k=length) for options in values.values())
        lemmas = draw.choices(["l0", "other"], k=length)
        docs.append(Doc(nlp.vocab, words, tags=tags, deps=deps, lemmas=lemmas))
    expected = [ruler.match(doc) for doc in docs]
    rules.remember_answers(ruler)
    assert "match" in vars(ruler) and any(expected)
    assert [ruler.match(doc) for doc in docs] == expected
