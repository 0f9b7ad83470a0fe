"""What a training will load is told from its options, and PyTorch is never wrongly ruled out."""

import pytest

from oarlock import spec
from oarlock.run.job import make_job
from oarlock.train.outlook import Outlook
from support import configs


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, Outlook(False, False, False, None)),
        ({"lang": "id"}, Outlook(False, False, False, "id")),
        ({"encoder": "some/model"}, Outlook(True, True, True, None)),
        ({"base": "en_core_web_sm"}, Outlook(True, True, False, None)),
        ({"vectors": "en_core_web_md"}, Outlook(True, True, False, None)),
        ({"code": "functions.py"}, Outlook(True, True, False, None)),
        ({"gpus": 1}, Outlook(True, False, False, None)),
        ({"output": "s3://bucket/out"}, Outlook(True, False, False, None)),
        ({"config": "missing.cfg"}, Outlook(True, False, False, None)),
    ],
)
def test_a_job(tmp_path, options, expected):
    assert Outlook.of(make_job(None, {"train": "a.csv", "output": tmp_path, **options})) == expected


def test_a_config_is_read_where_it_is_named_or_kept(tmp_path):
    file = tmp_path / "config.cfg"
    named, kept = spec.Train(file, tmp_path), make_job(None, {"train": "a.csv", "output": tmp_path})
    configs.tiny(["ner"], {"nlp.lang": "da"}).to_disk(file)
    assert Outlook.of(named) == Outlook.of(kept) == Outlook(False, False, False, "da")
    configs.transformer("some/model", {"nlp.lang": "da"}).to_disk(file)
    assert Outlook.of(named) == Outlook.of(kept) == Outlook(True, True, True, "da")
