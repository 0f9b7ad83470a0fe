"""Training with other people's packages."""

import json
import re
import sys
from functools import partial
from types import SimpleNamespace

import numpy
import pytest
import spacy
import torch
from thinc.api import SGD, PyTorchGradScaler, PyTorchWrapper_v2

import oarlock
from oarlock.collective.tcp import TcpCollective
from oarlock.patches import internals
from oarlock.patches.tensors import named_tensors, scalers_of
from oarlock.train.rank.gradients import Gradients
from support import commands, configs, documents
from support.groups import on_ranks
from support.training import outcome


def test_a_transformer_learns_resumes_exactly_and_is_evaluated(
    in_process, encoder, corpora, tmp_path
):
    changes = {"training.optimizer.learn_rate": 0.01, "corpora.dev.limit": 0}
    configs.transformer(encoder, corpora, changes).to_disk(tmp_path / "config.cfg")

    def train(output, steps):
        overrides = {"training.max_steps": steps}
        return oarlock.train(
            tmp_path / "config.cfg", tmp_path / output, overrides=overrides, ranks=2
        )

    whole = train("whole", 40)
    assert whole.best_score > 0.6 and spacy.load(whole.model_best)("Ada sails to Oslo.").ents
    train("resumed", 6)
    train("resumed", 40)
    assert "transformer" in outcome(tmp_path / "whole")["model-last"]
    assert outcome(tmp_path / "resumed") == outcome(tmp_path / "whole")
    scores = oarlock.evaluate(whole.model_best, corpora["paths.dev"], workers=1).scores
    assert scores["ents_f"] == pytest.approx(whole.best_score, abs=0.01)


@pytest.mark.slow
def test_nothing_that_the_transformer_libraries_print_leaks_through(
    with_torch, encoder, annotated, tmp_path
):
    configs.transformer(encoder, annotated).to_disk(tmp_path / "config.cfg")
    data = ["--train", annotated["paths.train"], "--dev", annotated["paths.dev"]]
    said = commands.oarlock("run", *data, "--config", tmp_path / "config.cfg", "-o", tmp_path / "o")
    assert "Scores on 40 documents" in said.stderr
    assert not re.search(r"\w+Warning|Loading weights|\[transformers\]|\\x0d", said.stderr)


@pytest.mark.slow
def test_distilbert_trains_on_two_ranks_and_resumes_exactly(with_torch, annotated, tmp_path):
    config = configs.transformer("distilbert/distilbert-base-uncased", annotated)
    config.to_disk(tmp_path / "config.cfg")

    def train(output, steps, **options):
        overrides = {"training.max_steps": steps}
        return oarlock.train(
            tmp_path / "config.cfg", tmp_path / output, overrides=overrides, ranks=2, **options
        )

    assert train("dry", 20, dry_run=True).model_best is None
    whole = train("whole", 20)
    assert whole.best_score > 0.7
    assert spacy.load(whole.model_best)("Ada sails to Oslo.").ents
    train("resumed", 6)
    train("resumed", 20)
    assert "transformer" in outcome(tmp_path / "whole")["model-last"]
    assert outcome(tmp_path / "resumed") == outcome(tmp_path / "whole")


@pytest.mark.filterwarnings("ignore:CUDA is not available")
def test_a_mixed_precision_config_has_its_dry_run_without_a_gpu(
    in_process, encoder, corpora, tmp_path
):
    config = configs.transformer(encoder, corpora)
    config["components"]["transformer"]["model"]["mixed_precision"] = True
    config.to_disk(file := tmp_path / "config.cfg")
    assert oarlock.train(file, tmp_path / "out", gpus=2, workers=1, dry_run=True).model_best is None
    with pytest.raises(oarlock.InputError, match="mixed_precision on"):
        oarlock.train(file, tmp_path / "out", workers=1)


def test_in_mixed_precision_backprops_add_up_and_all_ranks_skip_the_same_step(monkeypatch):
    # Thinc's scaler works on the CPU too, but for a check that it is on a GPU.
    monkeypatch.setattr(PyTorchGradScaler, "_scale_tensor", lambda self, t, *_: t * self._scale)

    def work(group):
        layer = torch.nn.Linear(1, 1, bias=False)
        layer.weight.data.fill_(0)
        model = PyTorchWrapper_v2(layer, grad_scaler=PyTorchGradScaler(True, init_scale=1024.0))
        tensors = named_tensors({"layer": SimpleNamespace(model=model)})
        gradients, (scaler,), seen = Gradients(tensors, {}, group, 2), scalers_of(tensors), []

        def backprop(value):
            model.begin_update(numpy.ones((1, 1), "f"))[1](numpy.full((1, 1), value, "f"))

        for values in ([1, 2], [1, numpy.inf if group.rank else 1], [1]):
            gradients.collect(group.rank, [partial(backprop, value) for value in values])
            gradients.allreduce(set())
            model.finish_update(SGD(1.0, L2=0, grad_clip=0, use_averages=False))
            seen.append((layer.weight.item(), internals.scaler_state(scaler)))
        internals.set_scaler_state(scaler, [8.0, 3.0])
        return seen, internals.scaler_state(scaler)

    steps = [(-6, [1024, 1]), (-6, [512, 0]), (-8, [512, 1])]
    assert on_ranks(TcpCollective, 2, work) == [(steps, [8, 3])] * 2


@pytest.mark.slow
def test_mlflow_gets_one_run_with_every_evaluation(annotated, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.chdir(tmp_path)
    mlflow = pytest.importorskip("mlflow")
    logger = {"training.logger": {"@loggers": "spacy.MLflowLogger.v1"}}
    configs.tiny(["ner"], annotated, logger).to_disk(tmp_path / "config.cfg")
    result = oarlock.train(tmp_path / "config.cfg", tmp_path / "out", ranks=2)
    tracking = mlflow.MlflowClient()
    (run,) = tracking.search_runs(["0"])
    history = tracking.get_metric_history(run.info.run_id, "score")
    assert len(history) == 5 and max(point.value for point in history) == result.best_score
    assert run.info.status == "FINISHED"
    metas = [json.loads(file.read_text()) for file in (tmp_path / "mlruns").rglob("meta.json")]
    assert max(m["performance"]["ents_f"] for m in metas) == pytest.approx(result.best_score)


@pytest.mark.slow
@pytest.mark.parametrize("frozen", [False, True])
def test_a_curated_transformer_trains_on_two_ranks(
    with_torch, annotated, tmp_path, frozen, curated
):
    model = {
        "@architectures": "spacy-curated-transformers.BertTransformer.v1",
        "piece_encoder": {"@architectures": "spacy-curated-transformers.CharEncoder.v1"},
        "with_spans": {"@architectures": "spacy-curated-transformers.WithStridedSpans.v1"},
        "vocab_size": 140,
        "hidden_width": 16,
        "intermediate_width": 16,
        "num_attention_heads": 2,
        "num_hidden_layers": 1,
    }
    listener = {
        "@architectures": "spacy-curated-transformers.LastTransformerLayerListener.v1",
        "width": 16,
        "pooling": {"@layers": "reduce_mean.v1"},
    }
    config = configs.tiny(["tagger", "ner"], annotated, {"training.max_steps": 200})
    config["components"]["tok2vec"] = {
        "factory": "curated_transformer",
        "model": model,
        "frozen": frozen,
    }
    for name in ("tagger", "ner"):
        config["components"][name]["model"]["tok2vec"] = listener
    (tmp_path / "vocab").write_text(
        "\n".join(["[CLS]", "[SEP]", "[UNK]", *map(chr, range(33, 127))])
    )
    loader = {
        "@model_loaders": "spacy-curated-transformers.CharEncoderLoader.v1",
        "path": str(tmp_path / "vocab"),
    }
    config["initialize"]["components"]["tok2vec"] = {"piecer_loader": loader}
    config.to_disk(tmp_path / "config.cfg")
    # In some shares the last listener has no gold.
    docs = documents.make(120, seed=1)
    for doc in docs[::2]:
        doc.set_ents([], default="missing")
    train = "--paths.train", documents.save(docs, tmp_path / "train.spacy")
    options = *train, "-o", tmp_path / "out", "--ranks", 2, "--json"
    done = commands.oarlock("train", tmp_path / "config.cfg", *options, env=curated)
    assert json.loads(done.stdout)["best_score"] > (0.4 if frozen else 0.6)


@pytest.fixture(scope="module")
def curated(tmp_path_factory):
    folder = tmp_path_factory.mktemp("curated")
    packages = "spacy-curated-transformers<1", "curated-transformers<0.2", "curated-tokenizers<0.1"
    commands.run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", folder, *packages)
    return {"PYTHONPATH": str(folder)}
