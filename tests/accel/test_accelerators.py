"""Each accelerator alone, and all together, beside the code that they replace."""

import sys
from itertools import islice

import numpy
import pytest
import spacy
from spacy.lookups import Lookups

import oarlock
from oarlock.accel import Target, accelerate, transformer
from oarlock.accel.arrays.pipeline import ARRAYS
from oarlock.accel.cpu import matrices, vectors
from oarlock.accel.cpu.accelerators import ACCELERATORS
from oarlock.accel.shared.rules import ATTRIBUTE_RULER, LEMMATIZER
from oarlock.collective.connections import Connections
from oarlock.collective.shared import SharedCollective
from oarlock.corpus.manifest import Corpus
from oarlock.model.device import Cpu
from oarlock.predict.predictor import Predictor
from oarlock.runtime.rank import Activity
from oarlock.storage.location import Location
from oarlock.train.rank.assignment import Assignment
from oarlock.train.rank.setup import set_up
from support import commands, configs, documents
from support.stepping_rank import whole, without_hidden_dropout
from support.training import state, weights

RULES = [ATTRIBUTE_RULER, LEMMATIZER]
TRANSFORMERS = [transformer.TRANSFORMER, transformer.SAVING]
ABSENT = [] if vectors.HAS_AVX512 else [matrices.PRODUCTS]
IN_TRAINING = [one for one in ACCELERATORS if one not in [*RULES, *TRANSFORMERS, *ABSENT, ARRAYS]]
TEXTS = [doc.text for doc in documents.make(30, seed=5)]


def annotations(predictor):
    docs = predictor.predict_batch([predictor.nlp.make_doc(text) for text in TEXTS])
    found = [doc.to_json() for doc in docs]
    return [one.pop("cats", {}) for one in found], found


@pytest.fixture(scope="module")
def steps(corpora):
    config = configs.tiny(
        ["tagger", "parser", "ner", "textcat"], corpora, {"training.optimizer.eps": 1e-3}
    )
    config = config.to_str()
    train = Corpus.open(Location.of(corpora["paths.train"]))

    def take(accelerators):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Cpu, "accelerators", lambda _: accelerators)
            Cpu().activate()
            alone = SharedCollective(Connections.alone())
            replica = set_up(Assignment(config, train.root, {"train": train}), alone, Activity())
        for parser in replica.parsers.values():
            without_hidden_dropout(parser)
        for step, (_, batch) in enumerate(islice(replica.batches, 6)):
            replica.backprop(batch, step, 0.0, lambda: None)
            replica.gradients.allreduce(set())
            replica.optimize()
        found = {name: whole(one, one.weights) for name, one in replica.tensors.items()}
        return replica.predictor.accelerated, found, *annotations(replica.predictor)

    return take, take([])


@pytest.mark.parametrize("one", IN_TRAINING, ids=lambda one: one.name)
def test_an_accelerator_alone_trains_and_predicts_as_spacy_does(steps, one):
    take, (nothing, expected, expected_cats, expected_docs) = steps
    names, found, cats, docs = take([one])
    assert (nothing, names) == ([], [one.name])
    for name, values in expected.items():
        numpy.testing.assert_allclose(found[name], values, atol=2e-5, err_msg=name)
    assert cats == [pytest.approx(one, abs=1e-5) for one in expected_cats] and docs == expected_docs


@pytest.mark.parametrize("one", RULES, ids=lambda one: one.name)
def test_remembered_rules_annotate_as_spacys_do(one):
    found = []
    for accelerators in ([], [one]):
        nlp, lookups = spacy.blank("en"), Lookups()
        nlp.add_pipe("attribute_ruler").add([[{"LOWER": "sails"}]], {"POS": "VERB"})
        lookups.add_table("lemma_rules", {"verb": [["s", ""]]})
        nlp.add_pipe("lemmatizer", config={"mode": "rule"}).initialize(lookups=lookups)
        names = accelerate(target := Target(nlp), accelerators)
        with pytest.warns(UserWarning, match="W108"):
            found.append(annotations(Predictor(target, Cpu()))[1])
    assert names == [one.name] and found[0] == found[1]
    assert "sail" in {token["lemma"] for doc in found[0] for token in doc["tokens"]}


@pytest.mark.slow
def test_no_accel_replaces_nothing_learns_as_well_and_is_another_training(
    in_process, ner_config, corpora, annotated, tmp_path, capsys
):
    options = {"config": ner_config, "output": tmp_path, "workers": 1, "ranks": 2}
    options.update(train=corpora["paths.train"], dev=annotated["paths.dev"])
    fast = oarlock.run(**options, overrides={"training.max_steps": 80})
    before = weights(fast.model_best)
    assert "Accelerated in prediction: embedding" in capsys.readouterr().err
    plain = oarlock.run(**options, overrides={"training.max_steps": 80}, no_accel=True, debug=True)
    said = capsys.readouterr().err
    assert "Changed: --no-accel" in said and weights(plain.model_best) != before
    assert {line for line in said.splitlines() if "Accelerated" in line} == {
        "Accelerated in training: nothing.",
        "Accelerated in prediction: nothing.",
    }
    assert plain.scores["ents_f"] == pytest.approx(fast.scores["ents_f"], abs=0.03)
    assert plain.scores["ents_f"] > 0.9 and state(tmp_path)["finished"]


def test_no_accel_reads_the_files_again_and_gives_the_same_corpus(in_process, tmp_path):
    (tmp_path / "a.txt").write_text("\n".join(TEXTS))
    found = []
    for no_accel in (False, True):
        result = oarlock.preprocess(tmp_path / "a.txt", tmp_path / "c", no_accel=no_accel)
        assert not result.reused
        found.append(Corpus.open(Location.of(result.corpus)).fingerprint)
    assert found[0] == found[1]


@pytest.mark.parametrize(("device", "other"), [("Gpu", "cpu"), ("Cpu", "cuda")])
def test_a_device_loads_no_kernel_of_the_other(device, other):
    script = (
        "import sys, oarlock.train.rank.loop, oarlock.evaluate.tasks\n"
        f"from oarlock.model.device import {device}\n"
        f"assert {device}().accelerators()\n"
        f"print([name for name in sys.modules if name.startswith('oarlock.accel.{other}')])"
    )
    assert commands.run(sys.executable, "-c", script).stdout == "[]\n"
