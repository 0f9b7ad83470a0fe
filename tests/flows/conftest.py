import pytest

from support import configs


@pytest.fixture
def paced(annotated, tmp_path):
    """Writes a config whose steps take long enough to be disturbed."""

    def write(seconds):
        pause = {"training.before_update": {"@callbacks": "pause", "seconds": seconds}}
        configs.tiny(["ner"], annotated, pause).to_disk(tmp_path / "paced.cfg")
        return tmp_path / "paced.cfg"

    return write
