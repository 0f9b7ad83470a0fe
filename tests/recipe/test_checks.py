"""Configs and data that would train a useless model, or fail without saying why."""

import sys

import numpy
import pytest
import spacy
from spacy.tokenizer import Tokenizer
from spacy.tokens import Doc

import oarlock
from oarlock import InputError
from support import configs, documents
from support.corpora import jsonl

pytestmark = pytest.mark.usefixtures("in_process")
STATIC = {"components.tok2vec.model.embed.include_static_vectors": True}
ONE_STEP = {"training.max_steps": 1}


@pytest.fixture
def train(tmp_path, corpora):
    def call(pipeline, changes=(), **options):
        configs.tiny(pipeline, corpora, ONE_STEP, dict(changes)).to_disk(tmp_path / "config.cfg")
        return oarlock.train(tmp_path / "config.cfg", tmp_path / "out", ranks=1, **options)

    return call


@pytest.fixture
def vectors(tmp_path):
    nlp = spacy.blank("xx")
    nlp.vocab.set_vector("Ada", numpy.ones(4, "f"))
    nlp.to_disk(tmp_path / "vectors")
    return str(tmp_path / "vectors")


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("paths.vectors", {}, "no layer reads"),
        ("initialize.vectors", {}, "no layer reads"),
        ("paths.vectors", {"initialize.vectors": None}, "does not refer"),
        ("paths.init_tok2vec", {}, r"no \[pretraining\]"),
        ("paths.patterns", {"paths.patterns": None}, "does not refer"),
    ],
)
def test_a_path_that_would_have_no_effect_is_refused(train, vectors, name, changes, cause):
    with pytest.raises(InputError, match=f"--{name} has no effect.*{cause}"):
        train(["ner"], changes, overrides={name: vectors})


def test_a_search_over_vectors_that_no_layer_reads_is_refused(
    ner_config, corpora, vectors, tmp_path, capsys
):
    data = {role: corpora[f"paths.{role}"] for role in ("train", "dev")}
    with pytest.raises(oarlock.OarlockError):
        oarlock.tune(
            **data, config=ner_config, output=tmp_path / "out", tries={"paths.vectors": [vectors]}
        )
    assert "no layer reads" in capsys.readouterr().err


@pytest.mark.slow
def test_vectors_that_are_read_or_that_the_config_itself_names_reach_the_model(train, vectors):
    read = train(["ner"], STATIC, overrides={"paths.vectors": vectors})
    assert spacy.load(read.model_best).vocab.has_vector("Ada")
    only_stored = train(["ner"], {"paths.vectors": vectors})
    assert spacy.load(only_stored.model_best).vocab.has_vector("Ada")


def test_a_layer_without_its_vectors_is_named_before_a_training_begins(train, tmp_path):
    with pytest.raises(InputError, match=r"tok2vec reads static vectors.*--paths\.vectors"):
        train(["ner"], STATIC)
    assert not (tmp_path / "out/trainings").exists()


def test_a_model_that_has_no_vectors_to_give_is_named(train, tmp_path):
    spacy.blank("xx").to_disk(tmp_path / "empty")
    with pytest.raises(InputError, match=r"tok2vec reads static vectors, and \S+empty has none"):
        train(["ner"], STATIC, overrides={"paths.vectors": str(tmp_path / "empty")})


def test_vectors_may_come_from_a_callback(train, vectors):
    copying = {"@callbacks": "spacy.copy_from_base_model.v1", "tokenizer": vectors}
    copying["vocab"] = vectors
    nlp = spacy.load(train(["ner"], {**STATIC, "initialize.before_init": copying}).model_best)
    assert nlp.vocab.has_vector("Ada")
    assert nlp.config["initialize"]["before_init"] == copying


UNSPACED = {
    "ja": ["今日はとても良い天気ですね", "昨日の試合は本当に面白かったです"],
    "zh": ["今天的天气非常好", "昨天的比赛真的很精彩"],
    "th": ["วันนี้อากาศดีมากเลยนะครับ", "การแข่งขันเมื่อวานสนุกมากจริงๆ"],
    "km": ["ថ្ងៃនេះអាកាសធាតុល្អណាស់សម្រាប់យើង", "ការប្រកួតកាលពីម្សិលមិញពិតជាសប្បាយណាស់"],
    "lo": ["ມື້ນີ້ອາກາດດີຫຼາຍສຳລັບພວກເຮົາ", "ການແຂ່ງຂັນມື້ວານນີ້ມ່ວນຫຼາຍແທ້ໆ"],
    "my": ["ဒီနေ့ရာသီဥတုအရမ်းကောင်းတယ်လို့ထင်ပါတယ်", "မနေ့ကပြိုင်ပွဲကတကယ်ကိုပျော်စရာကောင်းပါတယ်"],
    "bo": ["དེ་རིང་གནམ་གཤིས་ཧ་ཅང་ཡག་པོ་འདུག", "ཁ་སང་གི་འགྲན་བསྡུར་དངོས་གནས་སྐྱིད་པོ་བྱུང"],
}


@pytest.fixture
def classify(tmp_path):
    def call(texts, **options):
        sets = {role: tmp_path / f"{role}.jsonl" for role in ("train", "dev")}
        for file, numbers in zip(sets.values(), (range(20), range(20, 25)), strict=True):
            records = [
                {"text": f"{text} {number}", "label": "ab"[at % 2]}
                for number in numbers
                for at, text in enumerate(texts)
            ]
            file.write_text(jsonl(*records), "utf-8")
        return oarlock.run(**sets, output=tmp_path / "out", **options)

    return call


@pytest.mark.parametrize("language", UNSPACED)
def test_a_tokenizer_that_leaves_sentences_whole_is_refused(classify, language):
    with pytest.raises(InputError, match=r"100% of .* without spaces.*'xx'.*--lang zh"):
        classify(UNSPACED[language], lang="xx")


@pytest.mark.parametrize("language", ["km", "lo", "my", "bo"])
def test_a_language_whose_words_spacy_cannot_find_is_cut_into_characters(classify, language):
    first, second = UNSPACED[language]
    nlp = spacy.load(classify([first, second]).model_best)
    assert nlp(first[:-3]).cats["a"] > 0.5 > nlp(second[:-3]).cats["a"]


@pytest.mark.parametrize(
    ("language", "module", "packages"),
    [("ja", "sudachipy", "sudachipy sudachidict_core"), ("th", "pythainlp.tokenize", "pythainlp")],
)
@pytest.mark.slow
def test_the_advice_for_a_missing_tokenizer_works(
    classify, monkeypatch, language, module, packages
):
    monkeypatch.setitem(sys.modules, module, None)
    first, second = UNSPACED[language]
    with pytest.raises(InputError, match=f"pip install {packages}`, or give --lang zh") as caught:
        classify([first, second])
    assert "xx" not in str(caught.value)
    nlp = spacy.load(classify([first, second], lang="zh").model_best)
    assert nlp(first[:-3]).cats["a"] > 0.5 > nlp(second[:-3]).cats["a"]


@pytest.mark.parametrize(
    "texts",
    [
        ["今日 は とても 良い 天気 です ね", "コンピューター の 試合 は 面白かっ た"],
        ["วันนี้ อากาศ ดี มาก", "การแข่งขัน เมื่อวาน สนุก มาก"],
        ["We stayed at the 北京国际会议中心 for a whole week", "It has rained all day"],
    ],
)
def test_words_that_are_apart_already_need_no_other_tokenizer(classify, texts, capsys):
    assert classify(texts, lang="xx").best_score == 1
    assert "without spaces" not in capsys.readouterr().err


def test_a_minority_of_whole_sentences_gets_a_warning(classify, capsys):
    classify(["It is sunny", "The game was fun", "It is warm", UNSPACED["zh"][1]], lang="xx")
    assert "without spaces" in capsys.readouterr().err


def test_an_encoder_cuts_a_classifiers_texts_itself(classify, encoder, capsys):
    classify(UNSPACED["ja"], lang="xx", encoder=encoder, dry_run=True)
    assert "without spaces" not in capsys.readouterr().err


@spacy.registry.callbacks("tests.only_spaces")
def only_spaces():
    def change(nlp):
        nlp.tokenizer = Tokenizer(nlp.vocab)
        return nlp

    return change


@pytest.mark.parametrize(
    "callback",
    [None, "initialize.before_init", "initialize.after_init", "nlp.after_pipeline_creation"],
)
def test_the_ceiling_is_that_of_the_tokenizer_that_a_callback_sets(
    train, tmp_path, capsys, callback
):
    vocab = spacy.blank("xx").vocab
    docs = [
        Doc(vocab, ["C#", "is", f"n{n}"], [True, True, False], tags=["N", "V", "N"])
        for n in range(12)
    ]
    file = str(documents.save(docs, tmp_path / "a.spacy"))
    changes = {"paths.train": file, "paths.dev": file}
    if callback:
        changes[callback] = {"@callbacks": "tests.only_spaces"}
    result = train(["tagger"], changes)
    is_cut = len(spacy.load(result.model_best)("C#")) > 1
    assert is_cut == (callback is None)
    assert ("can produce only" in capsys.readouterr().err) == is_cut


def test_spans_that_an_earlier_component_suggests_have_no_false_ceiling(train, corpora, capsys):
    names = [{"label": "NAME", "pattern": [{"IS_TITLE": True, "OP": "+"}]}]
    changes = {
        "nlp.pipeline": ["tok2vec", "ruler", "spancat"],
        "components.ruler": {"factory": "span_ruler"},
        "initialize.components": {"ruler": {"patterns": names}},
        "components.spancat.suggester": {
            "@misc": "spacy.preset_spans_suggester.v1",
            "spans_key": "ruler",
        },
        "training.annotating_components": ["ruler"],
    }
    model = train(["spancat"], changes).model_best
    assert "spans_sc_f" in oarlock.evaluate(model, corpora["paths.dev"]).scores
    assert "can produce only" not in capsys.readouterr().err


@pytest.fixture
def other_key(tmp_path):
    docs = documents.make(60, seed=1)
    for doc in docs:
        doc.spans["names"] = doc.spans.pop("sc")
    file = str(documents.save(docs, tmp_path / "names.spacy"))
    return {"paths.train": file, "paths.dev": file, "training.max_steps": 40}


@pytest.mark.parametrize("factory", ["spancat", "spancat_singlelabel", "span_finder"])
def test_the_dev_score_follows_the_key_of_the_spans(train, other_key, factory):
    result = train([factory], {**other_key, f"components.{factory}.spans_key": "names"})
    performance = spacy.load(result.model_best).meta["performance"]
    assert result.best_score == pytest.approx(performance["spans_names_f"])
    assert result.best_score > 0.3


def test_weights_that_name_the_key_are_kept(train, other_key):
    weights = {"spans_names_r": 0.5, "spans_sc_f": 0.5}
    changes = {"components.spancat.spans_key": "names", "training.score_weights": weights}
    result = train(["spancat"], {**other_key, **ONE_STEP, **changes})
    kept = spacy.load(result.model_best).config["training"]["score_weights"]
    assert {name: weight for name, weight in kept.items() if weight} == weights


@spacy.registry.misc("tests.yielded_patterns")
def yielded_patterns():
    yield {"label": "SHIP", "pattern": "Fram"}


@pytest.mark.parametrize(
    ("factory", "is_read"), [("entity_ruler", True), ("span_ruler", True), ("entity_ruler", False)]
)
def test_a_ruler_takes_patterns_from_a_generator(train, tmp_path, factory, is_read):
    (file := tmp_path / "patterns.jsonl").write_text(jsonl(*yielded_patterns()))
    block = {"@readers": "srsly.read_jsonl.v1", "path": "${paths.patterns}", "skip": False}
    if not is_read:
        block = {"@misc": "tests.yielded_patterns"}
    changes = {
        "nlp.pipeline": ["ruler", "tok2vec", "ner"],
        "paths.patterns": str(file),
        "components.ruler": {"factory": factory},
        "initialize.components": {"ruler": {"patterns": block}},
    }
    nlp = spacy.load(train(["ner"], changes).model_best)
    assert nlp.get_pipe("ruler").patterns == list(yielded_patterns())
    assert nlp.config["initialize"]["components"]["ruler"]["patterns"] == block
