"""Hiding rare words in training, and the bias that a generated NER gets for a low recall."""

import numpy
import pytest
import spacy
from spacy.attrs import NORM, PREFIX, SUFFIX

import oarlock
from oarlock.accel.arrays.pipeline import ARRAYS
from oarlock.accel.cpu.accelerators import ACCELERATORS
from oarlock.patches.hiding import RareWords
from oarlock.train.rank import evaluator
from support import configs, topics
from support.training import outcome


def test_a_word_is_hidden_by_its_count_and_keeps_its_first_letter():
    nlp, columns = spacy.blank("xx"), [NORM, PREFIX, SUFFIX]
    rare = RareWords(nlp, ["Once, " + "often " * 9], strength=1)
    features = numpy.tile(nlp("once often never").to_array(columns), (4000, 1))
    numpy.random.seed(0)
    shares = (rare.hide(features, columns) != features).reshape(4000, 3, 3).mean(axis=0)
    wanted = [[1 / 2, 0, 1 / 3], [1 / 10, 0, 1 / 19], [1 / 2, 0, 1 / 3]]
    assert shares == pytest.approx(numpy.array(wanted), abs=0.025)


def test_arrays_and_docs_hide_the_same_words(in_process, corpora, tmp_path, monkeypatch):
    def trained(name, strength):
        config = configs.tiny(["ner"], corpora, {"training.max_steps": 10})
        config["oarlock"] = {"hide_words": strength}
        oarlock.train(config, tmp_path / name, ranks=2)
        return outcome(tmp_path / name)

    on_arrays = trained("arrays", 5)
    assert trained("plain", 0) != on_arrays
    others = [one for one in ACCELERATORS if one is not ARRAYS]
    monkeypatch.setattr("oarlock.accel.cpu.accelerators.ACCELERATORS", others)
    assert trained("docs", 5) == on_arrays


def test_an_ner_that_misses_entities_is_saved_with_the_bias_that_was_scored(in_process, tmp_path):
    train = topics.records("ents", 300, 1)
    for number, record in enumerate(train):
        record["spans"] = record["spans"] if number % 5 < 2 else []
    paths = {
        "paths.train": str(topics.save(train, tmp_path / "train.jsonl")),
        "paths.dev": str(topics.save(topics.records("ents", 100, 2), tmp_path / "dev.jsonl")),
    }
    results = []
    for is_balanced in (False, True):
        config = configs.tiny(
            ["ner"], paths, {"training.max_steps": 150, "training.eval_frequency": 150}
        )
        config["oarlock"] = {"balance_recall": is_balanced}
        results.append(oarlock.train(config, tmp_path / str(is_balanced)))
    plain, balanced = (
        oarlock.evaluate(one.model_best, paths["paths.dev"]).scores for one in results
    )
    assert plain["ents_r"] < evaluator.LOW_RECALL * plain["ents_p"]
    assert balanced["ents_f"] == pytest.approx(results[1].best_score)
    assert balanced["ents_f"] > plain["ents_f"] + 0.05
