import pytest

import oarlock
from support import configs
from support.training import outcome


@pytest.fixture(scope="session")
def calm(client, ner_config, tmp_path_factory):
    """What `paced` must end with, whatever happens to it."""
    output = tmp_path_factory.mktemp("calm")
    oarlock.train(ner_config, output, ranks=2, workers=2, client=client)
    return outcome(output)


@pytest.fixture
def paced(annotated, tmp_path):
    """Writes a config whose steps take long enough to be disturbed."""

    def write(seconds):
        pause = {"training.before_update": {"@callbacks": "pause", "seconds": seconds}}
        configs.tiny(["ner"], annotated, pause).to_disk(tmp_path / "paced.cfg")
        return tmp_path / "paced.cfg"

    return write
