"""Pipelines with a transformer train, predict and are saved as they are by spaCy."""

import re
from contextlib import ExitStack

import numpy
import pytest
import spacy
import torch
from spacy.language import Language
from spacy.training import Example
from spacy.training.initialize import init_nlp

import oarlock
from oarlock import spec
from oarlock.accel import Target
from oarlock.accel.transformer import layers
from oarlock.accel.transformer.saving import left_out
from oarlock.model.device import Cpu
from oarlock.model.loading import ModelSpec
from oarlock.patches.corrections import Updater
from oarlock.patches.tensors import named_tensors, trained_pipes
from oarlock.predict.predictor import Predictor
from oarlock.runtime.child import Child
from oarlock.storage.fingerprint import folder_fingerprint
from oarlock.storage.location import Location
from oarlock.train.rank.probes import gradients_of, shaken
from support import commands, configs, documents
from support.marks import slow
from support.steps import assert_equals_spacy, assert_identical, take_steps, transformer_config
from support.training import state

TEXTS = ["", " ", "\u200b", *(doc.text for doc in documents.make(30, seed=5)), "", "Oslo  \n past"]


def accelerated(nlp, **options):
    (predictor := Predictor(Target(nlp), Cpu())).accelerate(spec.Prediction(**options))
    return predictor


def weights_of(nlp):
    return named_tensors(trained_pipes(nlp, []))


@pytest.mark.parametrize("size", [slow(1), 2, slow(3)])
def test_ranks_get_spacys_gradient_and_weights(with_torch, data, encoder, size):
    config = transformer_config(encoder, data)
    with ExitStack() as stack:
        ranks = [stack.enter_context(Child("support.stepping_rank")) for _ in range(size)]
        histories = take_steps(ranks, config, data / "odd")
    assert {"transformer", "Adam", "the NER's oracle"} <= set(histories[0][0]["accelerated"])
    assert_identical(histories)
    assert_equals_spacy(histories[0], config)


@pytest.mark.slow
def test_the_weights_end_where_those_of_spacy_train_do(with_torch, data, encoder, tmp_path):
    """Without the NER, whose gradient is corrected, and with the batches in the file's order."""
    changes = {"training.max_epochs": -1, "training.max_steps": 8, "training.optimizer.eps": 1e-4}
    config = transformer_config(encoder, data, **changes, **{"training.dropout": 0.0})
    config["nlp"]["pipeline"].remove("ner")
    del config["components"]["ner"]
    config["training"]["score_weights"] = {}
    config.to_disk(file := tmp_path / "config.cfg")
    commands.spacy("train", file, "-o", tmp_path / "spacy")
    start, expected = (
        weights_of(init_nlp(config)),
        weights_of(spacy.load(tmp_path / "spacy/model-last")),
    )
    for ranks in (1, 2, 3):
        commands.oarlock("train", file, "-o", tmp_path / "ours", "--ranks", ranks)
        for name, tensor in weights_of(spacy.load(tmp_path / "ours/model-last")).items():
            numpy.testing.assert_allclose(tensor.weights, expected[name].weights, 0, 2e-7)
    assert max(abs(start[name].weights - expected[name].weights).max() for name in start) > 1e-4


def inline(config):
    model = config["components"].pop("transformer")["model"]
    model.update(
        {"@architectures": "spacy-transformers.Tok2VecTransformer.v3"}, tokenizer_config={}
    )
    config["components"]["tagger"]["model"]["tok2vec"] = {
        **model,
        "pooling": {"@layers": "reduce_sum.v1"},
    }
    config["components"]["ner"]["model"]["tok2vec"] = {
        **model,
        "pooling": {"@layers": "reduce_mean.v1"},
    }
    config["nlp"]["pipeline"].remove("transformer")


def frozen(config):
    config["training"]["annotating_components"] = ["transformer"]
    config["components"]["transformer"]["max_batch_items"] = 40


def by_sentence(config):
    config["components"]["sentencizer"] = {"factory": "sentencizer"}
    config["nlp"]["pipeline"].insert(0, "sentencizer")
    config["training"]["annotating_components"] = ["sentencizer"]
    spans = {"@span_getters": "spacy-transformers.sent_spans.v1"}
    config["components"]["transformer"]["model"]["get_spans"] = spans


def with_classifier(config):
    pooling = {"@layers": "reduce_max.v1"}
    listener = {**config["components"]["ner"]["model"]["tok2vec"], "pooling": pooling}
    model = {
        "@architectures": "spacy.TextCatCNN.v2",
        "exclusive_classes": True,
        "tok2vec": listener,
    }
    config["components"]["textcat"] = {"factory": "textcat", "model": model}
    config["nlp"]["pipeline"].append("textcat")


@pytest.mark.parametrize("change", [lambda _: None, inline, frozen, by_sentence, with_classifier])
def test_each_arrangement_has_spacys_losses_gradients_and_predictions(
    data, encoder, change, monkeypatch
):
    monkeypatch.setattr(layers, "CPU_WORDPIECES", 200)
    change(config := transformer_config(encoder, data))
    Cpu().activate()
    nlp, settings = init_nlp(config), config["training"]
    texts = (
        [text for text in TEXTS if text.isascii() and "  " not in text.center(3)]
        if change is with_classifier
        else TEXTS
    )
    gold = documents.make(8, 1, nlp.vocab)
    gold[3:3] = [nlp.make_doc("")] * (change is not with_classifier)
    examples = [Example(documents.bare(doc), doc) for doc in gold]
    kept = ["transformer"] * (change is frozen)
    tensors = named_tensors(trained_pipes(nlp, kept))
    updater = Updater(nlp, kept, settings["annotating_components"])

    def outcome(predict):
        gradients = gradients_of([examples], tensors, [], updater)
        losses = updater.update(examples, 0.0, (0,), 1.0)
        for tensor in tensors.values():
            tensor.clear_gradient()
        docs = predict([nlp.make_doc(text) for text in texts])
        found = [doc.to_json() for doc in docs]
        return gradients, losses, [one.pop("cats", {}) for one in found], found

    with shaken(tensors):
        gradients, losses, cats, docs = outcome(lambda docs: list(nlp.pipe(docs)))
        predictor = Predictor(target := Target(nlp), Cpu())
        assert oarlock.accel.accelerate(target, [oarlock.accel.transformer.TRANSFORMER])
        found = outcome(predictor.predict_batch)
    assert found[1:] == (
        pytest.approx(losses, 1e-4),
        [pytest.approx(one, abs=1e-5) for one in cats],
        docs,
    )
    assert found[0].keys() == gradients.keys() and any(doc["ents"] for doc in docs)
    for name, values in gradients.items():
        numpy.testing.assert_allclose(found[0][name], values, 0, 1e-4 * abs(values).max() + 1e-4)


@pytest.mark.parametrize("options", [{}, {"no_accel": True}])
def test_the_transformer_learns_from_a_share_whose_last_listener_has_no_gold(
    data, encoder, options
):
    nlp = init_nlp(transformer_config(encoder, data))
    pipe = nlp.get_pipe("transformer")
    pipe.listener_map = dict(sorted(pipe.listener_map.items(), reverse=True))
    gold = [nlp.make_doc(""), *documents.make(3, 1, nlp.vocab)]
    for doc in gold:
        doc.set_ents([], default="missing")
    accelerated(nlp, **options)
    examples, tensors = [Example(documents.bare(doc), doc) for doc in gold], weights_of(nlp)
    with shaken(tensors):
        found = gradients_of([examples], tensors, [], Updater(nlp, [], []))
    learning = {name.partition("/")[0] for name, values in found.items() if values.any()}
    assert learning == {"transformer", "tagger"}
    assert all(listener._outputs is None for listener in pipe.listeners)


def test_each_copy_of_a_transformer_has_tensors_of_its_own(data, encoder):
    nlp = init_nlp(transformer_config(encoder, data))
    for name in ("ner", "tagger"):
        nlp.replace_listeners("transformer", name, ["model.tok2vec"])
    tables = [name for name in weights_of(nlp) if "word_embeddings" in name]
    assert [name.partition("/")[0] for name in tables] == nlp.pipe_names


@Language.component("reads_wordpieces")
def reads_wordpieces(doc):
    doc.user_data["wordpieces"] = doc._.trf_data.wordpieces.strings
    return doc


def test_a_custom_component_still_finds_spacys_transformer_data(data, encoder):
    nlp = init_nlp(transformer_config(encoder, data))
    nlp.add_pipe("reads_wordpieces")
    predictor = accelerated(nlp)
    (doc,) = predictor.predict_batch([nlp.make_doc("Ada")])
    assert doc.user_data["wordpieces"] == [["[CLS]", "Ada", "[SEP]"]]
    assert "transformer" not in predictor.accelerated


def test_a_model_that_is_completed_later_has_the_weights_of_its_moment(data, encoder, tmp_path):
    nlp = init_nlp(transformer_config(encoder, data))
    nlp.to_disk(tmp_path / "plain")
    with left_out(nlp.get_pipe("transformer").model.layers[0].shims) as put_in:
        nlp.to_disk(tmp_path / "later")
    for tensor in weights_of(nlp).values():
        tensor.weights[...] = 1
    put_in(tmp_path / "later")
    nlp.to_disk(tmp_path / "changed")
    plain, later, changed = (
        folder_fingerprint(Location.of(tmp_path / n)) for n in ("plain", "later", "changed")
    )
    assert plain == later != changed


def test_loading_draws_no_weights_for_the_encoder_and_gives_the_saved_ones(data, encoder, tmp_path):
    init_nlp(transformer_config(encoder, data)).to_disk(tmp_path)
    before = torch.get_rng_state()
    ours = weights_of(ModelSpec.of(tmp_path, spec.Prediction()).build())
    assert torch.equal(before, torch.get_rng_state())
    for name, tensor in weights_of(spacy.load(tmp_path)).items():
        numpy.testing.assert_array_equal(ours[name].weights, tensor.weights)
    assert not torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize("no_accel", [False, True])
def test_bf16_changes_the_states_a_little(data, encoder, no_accel):
    found = []
    for precision in ("fp32", "bf16"):
        nlp = init_nlp(transformer_config(encoder, data))
        predictor = accelerated(nlp, precision=precision, no_accel=no_accel)
        found.append(predictor.probe(list(map(nlp.make_doc, TEXTS[3:9])))["the vectors of tagger"])
    assert found[1].dtype == "float32" and 1e-5 < abs(found[0] - found[1]).max() < 0.05


def test_bf16_is_another_training_and_is_named_in_the_log_and_the_report(
    in_process, encoder, corpora, tmp_path, capsys
):
    changes = {"training.optimizer.learn_rate": 0.01, "training.max_steps": 20}
    configs.transformer(encoder, changes).to_disk(tmp_path / "config.cfg")
    job = {"train": corpora["paths.train"], "dev": corpora["paths.dev"], "ranks": 1}
    job.update(config=tmp_path / "config.cfg", output=(output := tmp_path / "out"))
    oarlock.run(**job, overrides={"training.max_steps": 1})
    assert "bfloat16" not in capsys.readouterr().err + (output / "report.html").read_text()
    result = oarlock.run(**job, precision="bf16")
    said, report = capsys.readouterr().err, (output / "report.html").read_text()
    assert "Changed: --precision" in said and result.scores["ents_f"] > 0.3
    assert set(re.findall(r"(\w+) in bfloat16.*change of recipe", said + report)) == {
        "Training",
        "Predicting",
        "Trained",
        "Predicted",
    }
    assert state(output)["best"]["digest"] == folder_fingerprint(Location.of(result.model_best))


def test_bf16_is_refused_where_it_would_do_nothing(in_process, ner_config, corpora, tmp_path):
    with pytest.raises(
        oarlock.InputError, match="applies to transformers, and this pipeline has none"
    ):
        oarlock.train(ner_config, tmp_path, overrides=corpora, precision="bf16")
    with pytest.raises(oarlock.InputError, match=r"--precision: .*'fp32' or 'bf16'"):
        oarlock.train(ner_config, tmp_path, precision="fp16")
