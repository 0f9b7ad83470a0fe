"""A tokenizer does without its language's special cases only where that changes no token."""

from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import spacy

from oarlock import spec
from oarlock.formats.record import Record
from oarlock.model.code import Code
from oarlock.model.loading import ModelSpec, TokenizerSpec
from oarlock.patches import special_cases
from oarlock.patches.internals import init_config
from oarlock.patches.special_cases import without_special_cases
from oarlock.preprocess.convert import Converter
from oarlock.recipe.recipe import load_recipe
from oarlock.storage.fingerprint import folder_fingerprint
from oarlock.storage.location import Location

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


@pytest.fixture
def ahead(monkeypatch):
    monkeypatch.setattr(special_cases, "_ahead", {})
    special_cases.build_ahead("en")
    return special_cases._ahead["en"]


def test_a_pipeline_with_the_tokenizer_that_was_built_ahead_is_saved_alike(ahead, tmp_path):
    config = init_config(lang="en", pipeline=["ner"])
    for name in ("reused", "own"):
        spacy.util.fix_random_seed(0)
        with special_cases.reusing_tokenizer():
            nlp = spacy.util.load_model_from_config(config, auto_fill=True)
        assert (nlp.tokenizer is ahead) == (name == "reused")
        assert nlp.vocab is nlp.tokenizer.vocab is nlp.get_pipe("ner").vocab
        nlp.initialize()
        nlp(TEXT)
        nlp.to_disk(tmp_path / name)
    assert len({folder_fingerprint(Location.of(tmp_path / n)) for n in ("reused", "own")}) == 1


@pytest.mark.parametrize("change", [None, "case", "norms", "vectors"])
def test_a_model_takes_that_tokenizer_only_if_it_is_its_own(ahead, tmp_path, change):
    nlp = spacy.blank("en")
    if change == "case":
        nlp.tokenizer.add_special_case("gimme", [{"ORTH": "gim"}, {"ORTH": "me"}])
    elif change == "norms":
        nlp.vocab.lookups.add_table("lexeme_norm", {"Dr.": "doctor"})
    elif change == "vectors":
        nlp.vocab.set_vector("Dr.", numpy.ones(3, "float32"))
    nlp.to_disk(tmp_path)
    loaded = ModelSpec.of(tmp_path, spec.Prediction()).build()
    assert (loaded.tokenizer is ahead) == (change is None)
    ours, theirs = (one(TEXT) for one in (loaded, spacy.load(tmp_path)))
    attributes = ["ORTH", "NORM", "SHAPE", "PREFIX", "SUFFIX", "ID", "IS_STOP"]
    assert ours.to_array(attributes).tolist() == theirs.to_array(attributes).tolist()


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
