"""Training with other people's packages, where they are installed."""

import json

import pytest
import spacy

import oarlock
from support import configs
from support.training import outcome

pytestmark = pytest.mark.slow


def test_distilbert_trains_on_two_ranks_and_resumes_exactly(annotated, tmp_path):
    pytest.importorskip("spacy_transformers")
    transformer = {
        "factory": "transformer",
        "model": {
            "@architectures": "spacy-transformers.TransformerModel.v3",
            "name": "distilbert/distilbert-base-uncased",
        },
    }
    listener = {
        "@architectures": "spacy-transformers.TransformerListener.v1",
        "pooling": {"@layers": "reduce_mean.v1"},
    }
    changes = {
        "nlp.pipeline": ["transformer", "ner"],
        "components.transformer": transformer,
        "components.ner.model.tok2vec": listener,
        "components.ner.model.use_upper": False,
        "training.optimizer.learn_rate": 1e-4,
        "training.eval_frequency": 20,
        "corpora.dev.limit": 10,
    }
    config = configs.tiny(["ner"], annotated, changes)
    del config["components"]["tok2vec"]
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
