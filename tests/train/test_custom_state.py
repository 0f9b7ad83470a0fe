"""What custom code keeps outside its weights is saved alike on any workers, and after a resume."""

import pytest

import oarlock
from support import configs
from support.training import FAULTS, outcome

NORMALISED = """
import spacy, torch
from thinc.api import PyTorchWrapper, Softmax, chain, with_array

@spacy.registry.architectures("normalised")
def normalised(tok2vec):
    norm = PyTorchWrapper(torch.nn.BatchNorm1d(tok2vec.get_dim("nO")))
    model = chain(tok2vec, with_array(norm), with_array(Softmax(nI=tok2vec.get_dim("nO"))))
    model.attrs["softmax_normalize"] = True
    return model
"""


@pytest.fixture(params=["counts", "batch normalisation"])
def train(request, corpora, tmp_path):
    model = {"@architectures": "spacy.Tagger.v2", "tok2vec": configs.LISTENER}
    block, code = {"factory": "counting_tagger", "model": model}, FAULTS
    if request.param == "batch normalisation":
        pytest.importorskip("torch")
        block = {"factory": "tagger", "model": {**model, "@architectures": "normalised"}}
        (code := tmp_path / "code.py").write_text(NORMALISED)
    changes = {"components.tagger": block, "training.batcher.size": 300}
    configs.tiny(["tagger"], corpora, changes).to_disk(config := tmp_path / "config.cfg")

    def call(name, steps=20, **options):
        overrides = {"training.max_steps": steps}
        result = oarlock.train(config, tmp_path / name, code=code, overrides=overrides, **options)
        counts = [file.read_text() for file in (tmp_path / name).glob("model-*/tagger/docs")]
        return result.ranks, sorted(counts), outcome(tmp_path / name)

    return call


def test_a_resumed_training_ends_as_an_undisturbed_one(in_process, train, capsys):
    train("resumed", steps=10, ranks=1)
    assert train("resumed", ranks=1) == train("whole", ranks=1)
    assert "Resuming from step 11" in capsys.readouterr().err


def test_it_gets_one_rank_which_sees_every_document(in_process, train):
    with pytest.raises(oarlock.InputError, match=r"tagger keeps outside its weights.*--ranks 1"):
        train("asked", ranks=2)
    assert train("chosen", workers=2) == train("one", ranks=1)


@pytest.mark.slow
def test_a_spare_worker_saves_it_too(with_torch, train, capsys):
    assert train("spare", ranks=1, workers=2) == train("alone", ranks=1, workers=1)
    assert "1 spare worker evaluates" in capsys.readouterr().err
