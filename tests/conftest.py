import os
import signal
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import oarlock
from oarlock.runtime.cluster import Pool
from support import configs, documents
from support.training import outcome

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


@pytest.fixture(scope="session", autouse=True)
def own_home(tmp_path_factory):
    """Keep tests away from the developer's Prefect server, database and cache."""
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("PREFECT_API_")]:
            patch.delenv(name)
        patch.setenv("PREFECT_HOME", str(home / "prefect"))
        patch.setenv("XDG_CACHE_HOME", str(home / "cache"))
        yield


@pytest.fixture(scope="session")
def client(own_home):
    """A real cluster of three workers."""
    with Pool(workers=3) as pool:
        yield pool.client()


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
    documents.save(documents.make(120, seed=1), folder / "train.spacy")
    documents.save(documents.make(40, seed=2), folder / "dev.spacy")
    return {"paths.train": str(folder / "train.spacy"), "paths.dev": str(folder / "dev.spacy")}


@pytest.fixture(scope="session")
def ner_config(tmp_path_factory, annotated):
    file = tmp_path_factory.mktemp("config") / "ner.cfg"
    configs.tiny(["ner"], annotated).to_disk(file)
    return file


@pytest.fixture(scope="session")
def undisturbed(client, ner_config, tmp_path_factory):
    """What a training of `ner_config` on two ranks must end with, whatever happens to it."""
    output = tmp_path_factory.mktemp("undisturbed")
    oarlock.train(ner_config, output, ranks=2, workers=2, client=client)
    return outcome(output)
