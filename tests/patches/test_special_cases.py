"""A tokenizer does without its language's special cases only where that changes no token."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import spacy

from oarlock import spec
from oarlock.formats.record import Record
from oarlock.model.code import Code
from oarlock.model.loading import ModelSpec, TokenizerSpec
from oarlock.patches.internals import init_config
from oarlock.patches.special_cases import without_special_cases
from oarlock.preprocess.convert import Converter
from oarlock.recipe.recipe import load_recipe

TEXT = "Dr. Lund can't moor (e.g. at 5p.m.), gimme room."
CODE = """
import spacy

@spacy.registry.callbacks("cut_gimme")
def make():
    def cut(nlp):
        nlp.tokenizer.add_special_case("gimme", [{"ORTH": "gim"}, {"ORTH": "me"}])
        return nlp
    return cut
"""


def words(nlp):
    return [token.text for token in nlp.make_doc(TEXT)]


def test_they_are_left_out_only_in_the_block_and_on_its_thread():
    with without_special_cases(), ThreadPoolExecutor() as threads:
        assert not spacy.blank("en").tokenizer.rules
        assert threads.submit(spacy.blank, "en").result().tokenizer.rules
    assert "n't" in words(spacy.blank("en"))


def test_a_saved_model_tokenizes_as_it_does_in_spacy(tmp_path):
    nlp = spacy.blank("en")
    nlp.tokenizer.add_special_case("gimme", [{"ORTH": "gim"}, {"ORTH": "me"}])
    nlp.add_pipe("entity_ruler").add_patterns([{"label": "PERSON", "pattern": "Dr. Lund"}])
    nlp.to_disk(tmp_path)
    loaded = ModelSpec.of(tmp_path, spec.Prediction()).build()
    assert loaded(TEXT).to_json() == nlp(TEXT).to_json() and loaded(TEXT).ents
    assert loaded.tokenizer.to_bytes(exclude=["vocab"]) == nlp.tokenizer.to_bytes(exclude=["vocab"])


@pytest.mark.parametrize("callback", [None, "nlp.after_creation", "initialize.before_init"])
def test_checks_and_preprocessing_have_the_configs_tokens(tmp_path, callback):
    config = init_config(lang="en", pipeline=["ner"])
    code = Code("code.py", CODE if callback else "")
    if callback:
        section, name = callback.split(".")
        config[section][name] = {"@callbacks": "cut_gimme"}
    config.to_disk(tmp_path / "config.cfg")
    tokenizer = TokenizerSpec.of(tmp_path / "config.cfg", None, code)
    expected = words(tokenizer.build())
    assert tokenizer.is_standard == (not callback)
    assert "n't" in expected and ("gim" in expected) == bool(callback)
    (row,) = Converter(tokenizer).convert(Record(TEXT))
    assert row["words"] == expected
    if callback != "initialize.before_init":
        recipe = load_recipe(tmp_path / "config.cfg", spec.TrainingOptions(), code)
        assert bool(recipe.nlp.tokenizer.rules) == bool(callback)
        assert words(recipe.tokenizing) == expected
