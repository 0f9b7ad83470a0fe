"""Training and prediction on real GPUs."""

import pytest
import spacy
import torch
from spacy.training import Corpus

import oarlock
from oarlock.runtime.cuda import usable_devices
from support import configs
from support.training import FAULTS, fault

pytestmark = pytest.mark.gpu
FAILED = "failed its check"


@pytest.fixture(scope="module")
def gpus():
    return min(len(usable_devices()), 2)


def test_a_pipeline_learns_survives_a_kill_and_scores_as_on_the_cpu(
    with_torch, gpus, annotated, tmp_path, capsys
):
    changes = {"training.accumulate_gradient": 2, **fault("kill", 0, 25, tmp_path / "marker")}
    pipeline = ["tagger", "parser", "ner", "spancat", "textcat"]
    configs.tiny(pipeline, annotated, changes).to_disk(tmp_path / "config.cfg")
    result = oarlock.train(
        tmp_path / "config.cfg", tmp_path / "out", code=FAULTS, gpus=gpus, ranks=2
    )
    said = capsys.readouterr().err
    assert "GPUs: " in said and "Going on from step 21" in said and result.best_score > 0.7
    assert spacy.load(result.model_best)("Ada sails to Oslo.").ents
    on_gpu, on_cpu = (
        oarlock.evaluate(result.model_best, annotated["paths.dev"], gpus=count).scores
        for count in (1, 0)
    )
    for key in ("ents_f", "dep_las", "tag_acc"):
        assert on_gpu[key] == pytest.approx(on_cpu[key], abs=0.01)
    assert FAILED not in said + capsys.readouterr().err


@pytest.mark.parametrize("precision", ["fp32", "bf16", "mixed"])
def test_a_transformer_learns_resumes_and_scores_as_on_the_cpu(
    with_torch, gpus, encoder, annotated, tmp_path, capsys, precision
):
    if precision == "mixed" and not torch.cuda.is_available():
        pytest.skip("the stand-in has no float16")
    config = configs.transformer(encoder, annotated, {"training.optimizer.learn_rate": 0.01})
    config["components"]["transformer"]["model"]["mixed_precision"] = precision == "mixed"
    options = {"precision": precision.replace("mixed", "fp32")}
    config["training"]["gpu_allocator"] = "pytorch"
    config.to_disk(tmp_path / "config.cfg")
    for steps in (10, 60):
        overrides = {"training.max_steps": steps}
        result = oarlock.train(
            tmp_path / "config.cfg",
            tmp_path / "out",
            overrides=overrides,
            gpus=gpus,
            ranks=2,
            **options,
        )
    on_gpu = oarlock.evaluate(result.model_best, annotated["paths.dev"], gpus=1, **options).scores
    assert result.best_score > 0.6 and FAILED not in capsys.readouterr().err
    nlp = spacy.load(result.model_best)
    expected = nlp.evaluate(Corpus(annotated["paths.dev"])(nlp))["ents_f"]
    assert on_gpu["ents_f"] == pytest.approx(expected, abs=0.03 * (precision != "fp32") + 1e-9)
