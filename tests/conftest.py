import gc
import os
import signal
import sys
from pathlib import Path

SITE = str(Path(__file__).with_name("support") / "site")
# Before NumPy is loaded: a trainer in this process must round as a rank does.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", OARLOCK_BLAS="numpy")
# Tests start many processes, which should compile neither modules nor kernels again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
os.environ.setdefault("NUMBA_CACHE_DIR", str(Path(__file__).parents[1] / ".pytest_cache/kernels"))
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [SITE, os.environ.get("PYTHONPATH")]))
os.environ["TEST_WITH_TORCH"] = "1"  # This process, and pytest's workers, do load it.
sys.path.append(SITE)

import pytest
from hypothesis import HealthCheck, settings

import oarlock
from oarlock import spec
from oarlock.runtime.cluster import Cluster
from support import configs, documents, steps
from support.training import outcome, unsupervised

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
# A shell's background job ignores Ctrl-C, and the commands that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    """Garbage collections need not search the libraries that have been loaded."""
    gc.freeze()
    gc.unfreeze = lambda: None  # Oarlock calls it for each model that it loads in this process.


@pytest.fixture(scope="session", autouse=True)
def own_home(tmp_path_factory):
    """Keep tests away from the developer's Prefect server, database and cache."""
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("PREFECT_API_")]:
            patch.delenv(name)
        patch.delenv("TEST_WITH_TORCH")
        patch.setenv("PREFECT_HOME", str(home / "prefect"))
        patch.setenv("XDG_CACHE_HOME", str(home / "cache"))
        yield


@pytest.fixture(scope="session")
def client(own_home):
    """A real cluster of three workers."""
    with Cluster(spec.ClusterOptions(workers=3)) as cluster:
        yield cluster.client()


@pytest.fixture
def in_process():
    """Trainings and partitions run in this process, and no worker or child starts for them."""
    with unsupervised():
        yield


@pytest.fixture
def with_torch(monkeypatch):
    """Processes that the test starts can use PyTorch."""
    monkeypatch.setenv("TEST_WITH_TORCH", "1")


@pytest.fixture(scope="session")
def shared():
    folder = Path(__file__).parents[2] / "shared"
    if not (folder / "data").is_dir():
        pytest.skip("needs the corpora in ../shared")
    return folder


@pytest.fixture(scope="session")
def annotated(tmp_path_factory):
    """Train and dev files with every kind of annotation."""
    folder = tmp_path_factory.mktemp("annotated")
    documents.save(train := documents.make(120, seed=1), folder / "train.spacy")
    # `run` would leave copies out, and then not train as `train` does.
    taken = {doc.text for doc in train}
    dev = [doc for doc in documents.make(80, seed=2) if doc.text not in taken]
    documents.save(dev[:40], folder / "dev.spacy")
    return {"paths.train": str(folder / "train.spacy"), "paths.dev": str(folder / "dev.spacy")}


@pytest.fixture(scope="session")
def corpora(annotated):
    """The same as corpora, which a training need not read first."""
    with unsupervised():
        return {key: oarlock.preprocess(f, f"{f}-corpus").corpus for key, f in annotated.items()}


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """Documents for `support.steps`."""
    return steps.make_data(tmp_path_factory.mktemp("steps"))


@pytest.fixture(scope="session")
def ner_config(tmp_path_factory, annotated):
    file = tmp_path_factory.mktemp("config") / "ner.cfg"
    configs.tiny(["ner"], annotated).to_disk(file)
    return file


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    return configs.save_tiny_encoder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture(scope="session")
def undisturbed(ner_config, corpora, tmp_path_factory):
    """What a training of `ner_config` on two ranks must end with, whatever happens to it."""
    output = tmp_path_factory.mktemp("undisturbed")
    with unsupervised():
        oarlock.train(ner_config, output, overrides=corpora, ranks=2)
    return outcome(output)
