"""Predictions equal those of `nlp.pipe` on the saved model."""

import random

import numpy
import pytest
import spacy
from spacy.lookups import Lookups
from spacy.tokens import Doc
from spacy.training import Example

from oarlock import spec
from oarlock.accel import Target, accelerate
from oarlock.accel.shared import greedy, rules, transitions
from oarlock.errors import OarlockError
from oarlock.model.device import Cpu, Gpu
from oarlock.model.loading import ModelSpec
from oarlock.predict.predictor import Predictor
from support import configs, documents
from support.marks import slow
from support.parsers import random_docs, random_parser


def assert_predicts_as_spacy(model, texts):
    predictor = Predictor.of(ModelSpec.of(model, spec.Prediction()))
    assert greedy.PREDICTIONS.name in predictor.accelerated
    ours = predictor.predict_batch([predictor.nlp.make_doc(text) for text in texts])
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


def assert_parses_as_spacy(parser, docs):
    attributes = ["HEAD", "DEP", "SENT_START", "ENT_IOB", "ENT_TYPE", "ENT_KB_ID"]
    expected = list(parser.pipe([doc.copy() for doc in docs]))
    assert transitions.fits(parser.model)
    greedy.parse(parser, docs)
    for ours, theirs in zip(docs, expected, strict=True):
        assert ours.to_array(attributes).tolist() == theirs.to_array(attributes).tolist()
        assert [t.left_edge.i for t in ours] == [t.left_edge.i for t in theirs]


@pytest.mark.parametrize("factory", ["ner", "parser"])
@pytest.mark.parametrize("seed", [*range(12), *map(slow, range(12, 35))])
def test_the_kernels_take_spacys_moves(factory, seed, monkeypatch):
    monkeypatch.delattr(greedy, "_step_by_step")
    labels = ["A-B", "ORG", "obj||ORG"][: seed % 3 + 1]
    parser = random_parser(factory, seed, labels, use_upper=seed % 4 > 0)
    assert_parses_as_spacy(parser, random_docs(parser.vocab, seed))


@pytest.mark.parametrize(
    ("factory", "label", "model", "preset"),
    [
        ("ner", "A", {"extra_state_tokens": True}, {}),
        ("ner", "A", {}, {"ENT_IOB": 3}),
        ("ner", "A", {}, {"ENT_IOB": 2}),
        ("ner", "A", {}, {"ENT_KB_ID": 400}),
        ("parser", "A", {"extra_state_tokens": True}, {}),
        ("parser", "subtok", {}, {}),
    ],
)
def test_other_features_and_presets_are_parsed_as_spacy_does(factory, label, model, preset):
    parser = random_parser(factory, 0, [label], **model)
    docs = random_docs(parser.vocab, 0)
    for attribute, value in preset.items():
        docs[-1].from_array([attribute], numpy.array([value, 0, 0] * 50, "uint64"))
    assert_parses_as_spacy(parser, docs)


def test_a_released_pipeline():
    pytest.importorskip("en_core_web_sm")
    text = "Ada wasn't sure that\n\nthe better ships had left Cork. Let's see, she said in May."
    assert_predicts_as_spacy("en_core_web_sm", [text, text.upper(), text * 9, ""])


def ruled(nlp, docs, accelerator):
    target = Target(nlp)
    assert accelerate(target, [accelerator])
    docs = Predictor(target, Cpu()).predict_batch([doc.copy() for doc in docs])
    return [doc.to_array(["LEMMA", "POS", "TAG", "MORPH"]).tolist() for doc in docs]


@pytest.mark.parametrize("seed", range(20))
def test_remembered_attribute_rules_set_what_spacys_do(seed):
    draw, nlp = random.Random(seed), spacy.blank("en")
    values = {"ORTH": ["a", "A", "b", " "], "TAG": ["X", "Y", ""], "DEP": ["p", "q"]}
    asked = {**values, "LOWER": ["a", {"IN": ["a", "b"]}], "LEMMA": ["l0"], "OP": ["+"]}
    asked.update(IS_SPACE=[True, False], IS_SENT_START=[True])
    ruler = nlp.add_pipe("attribute_ruler")
    for number in range(25):
        names = [draw.sample(sorted(asked), draw.randint(0, 3)) for _ in range(draw.randint(1, 3))]
        pattern = [{name: draw.choice(asked[name]) for name in token} for token in names]
        settings = {"LEMMA": f"l{number}", "TAG": "Y", "POS": "X", "MORPH": f"Case=c{number}"}
        some = dict(draw.sample(sorted(settings.items()), draw.randint(1, 2)))
        ruler.add([pattern], some, index=draw.choice([0, -1, len(pattern) // 2]))
    docs = []
    for length in (0, 1, 30, 30):
        words, tags, deps = (draw.choices(options, k=length) for options in values.values())
        lemmas = draw.choices(["l0", "other"], k=length)
        docs.append(Doc(nlp.vocab, words, tags=tags, deps=deps, lemmas=lemmas))
    expected = [ruler(doc.copy()).to_array(["LEMMA", "POS", "TAG", "MORPH"]) for doc in docs]
    assert any(ruler.match(doc) for doc in docs)
    assert ruled(nlp, docs, rules.ATTRIBUTE_RULER) == [rows.tolist() for rows in expected]


def test_a_rule_whose_index_is_outside_its_match_fails_as_in_spacy():
    nlp = spacy.blank("en")
    nlp.add_pipe("attribute_ruler").add([[{"ORTH": "a"}]], {"POS": "X"}, index=1)
    with pytest.raises(ValueError, match="E1001"):
        ruled(nlp, [nlp.make_doc("a b")], rules.ATTRIBUTE_RULER)


@pytest.mark.parametrize("overwrite", [False, True])
def test_remembered_lemmas_replace_those_that_spacy_replaces(overwrite):
    nlp, lookups = spacy.blank("en"), Lookups()
    lookups.add_table("lemma_rules", {"verb": [["s", ""]], "noun": [["ls", ""]]})
    config = {"mode": "rule", "overwrite": overwrite}
    (lemmatizer := nlp.add_pipe("lemmatizer", config=config)).initialize(lookups=lookups)
    pos, morphs = ["VERB", "NOUN", "VERB", "VERB"], ["", "", "VerbForm=Inf", ""]
    docs = [
        Doc(nlp.vocab, ["sails"] * 4, pos=pos, morphs=morphs, lemmas=lemmas)
        for lemmas in (["", "", "", "given"], ["given"] * 4)
    ]
    expected = [lemmatizer(doc.copy()).to_array(["LEMMA", "POS", "TAG", "MORPH"]) for doc in docs]
    assert ruled(nlp, docs, rules.LEMMATIZER) == [rows.tolist() for rows in expected]


def test_a_batch_that_a_gpu_cannot_hold_is_halved_until_one_document_is_too_much():
    class OutOfMemoryError(Exception):
        pass

    def short_of_memory(docs):
        if sum(map(len, docs)) > 5:
            raise OutOfMemoryError
        for doc in docs:
            doc.cats["seen"] = doc.cats.get("seen", 0) + 1

    (nlp := spacy.blank("xx")).add_pipe("sentencizer")
    (gpu := Gpu()).free_memory = lambda: None
    predictor = Predictor(Target(nlp, runners={"sentencizer": short_of_memory}), gpu)
    texts = ["a " * length for length in (5, 1, 4, 2, 2, 3, 1)]
    docs = predictor.predict_batch(list(map(nlp.make_doc, texts)))
    assert [(doc.text, doc.cats) for doc in docs] == [(text, {"seen": 1}) for text in texts]
    with pytest.raises(OarlockError, match="in sentencizer, on a document of 6 tokens"):
        predictor.predict_batch([docs[1], nlp.make_doc("a " * 6)])
