import pytest

from oarlock.doctor import facts, faults_of, versions
from oarlock.runtime import cuda
from support.devices import stand_in

DEVICE = {"name": "any", "memory": 1}


@pytest.fixture(scope="module")
def healthy(tmp_path_factory):
    (marker := tmp_path_factory.mktemp("doctor") / "marker").touch()
    return {**facts([str(marker)]), "threads": 1, "gpus": 0, "memory": 8 << 30}


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({"versions": {**versions(), "spacy": "3.7.0"}}, "spacy is 3.7.0 here and 3.8"),
        ({"threads": 4, "cores": 2}, "4 worker threads share 2 cores"),
        ({"memory": 1 << 29}, "under 1 GB for each thread"),
        ({"storage": {"/data": "is not the client's"}}, "/data is not the client's. Mount it"),
        ({"gpus": 1, "cuda": {"fault": "No driver."}}, "no usable GPU. No driver."),
        ({"gpus": 2, "cuda": {"fault": None, "devices": [DEVICE]}}, "offers 2 GPUs and sees 1"),
        (
            {"gpus": 1, "cuda": {"fault": None, "devices": [DEVICE], "nccl": None}},
            "NCCL is missing",
        ),
        (
            {"gpus": 1, "cuda": {"fault": None, "devices": [DEVICE], "torch fault": "Wrong CUDA."}},
            "Transformers cannot run here. Wrong CUDA.",
        ),
    ],
)
def test_each_fault_is_named_alone(healthy, change, fault):
    assert faults_of(healthy, [healthy], versions()) == []
    (found,) = faults_of(worker := {**healthy, **change}, [worker], versions())
    assert fault in found


def test_a_folder_without_the_clients_marker_is_not_shared(tmp_path):
    assert facts([str(tmp_path / "marker")])["storage"] == {str(tmp_path): "is not the client's"}


@pytest.mark.parametrize(
    ("built_for", "fault"),
    [(None, "is built for CPUs"), ("13.0", "for CUDA 13.0, and CuPy is for CUDA 12")],
)
def test_pytorch_must_be_built_for_the_cuda_of_cupy(built_for, fault, tmp_path, monkeypatch):
    monkeypatch.setattr("torch.version.cuda", built_for)
    with stand_in(tmp_path):
        assert fault in cuda._torch_fault({})
