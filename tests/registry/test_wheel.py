"""What a wheel holds and requires, and which model it may be made of."""

import re
import sys
import zipfile

import pytest
import spacy

import oarlock
from oarlock import InputError, spec
from oarlock.registry.wheel import package
from oarlock.storage import commits
from oarlock.storage.location import Location
from support import configs
from support.commands import run
from support.marks import slow

pytestmark = pytest.mark.usefixtures("in_process")


@pytest.fixture
def trained(ner_config, corpora, tmp_path):
    def call(**options):
        data = {role: corpora[f"paths.{role}"] for role in ("train", "dev")}
        given = {"config": ner_config, "overrides": {"training.max_steps": 1}, **options}
        oarlock.run(**data, output=tmp_path / "out", ranks=1, **given)
        return spec.Package(tmp_path / "out", tmp_path / "dist")

    return call


def contents(made):
    with zipfile.ZipFile(made.wheel) as wheel:
        return {name: wheel.read(name) for name in wheel.namelist()}


def required(made):
    card = contents(made)[f"{made.name}-{made.version}.dist-info/METADATA"].decode()
    return {name.lower() for name in re.findall(r"Requires-Dist: ([\w-]+)", card)}


def assert_loads(made, folder, env=()):
    with zipfile.ZipFile(made.wheel) as wheel:
        wheel.extractall(folder)
    script = f"import spacy; spacy.load('{made.name}')('Ada sails to Oslo.')"
    run(sys.executable, "-c", script, cwd=folder, env=dict(env))


def holding(made, path):
    return [name for name, content in contents(made).items() if str(path).encode() in content]


CODE = """\
import typing
from contextlib import suppress
from importlib.util import find_spec

import yaml

try:
    import orjson as json
except ImportError:
    import json
try:
    import psutil
except (ImportError, OSError):
    psutil = None
try:
    import jinja2
except ImportError:
    raise SystemExit("Install Jinja.")
try:
    import fsspec
except ImportError:
    import no_such_fallback
with suppress(ModuleNotFoundError):
    import pyarrow
if find_spec("scipy"):
    import scipy
if typing.TYPE_CHECKING:
    import pandas
if __name__ == "__main__":
    import dask


def later():
    import tqdm
"""


@pytest.mark.slow
def test_a_job_that_is_named_for_its_language_gives_a_wheel_with_just_what_it_needs(
    trained, tmp_path
):
    (tmp_path / "code.py").write_text(CODE)
    made = package(trained(name="xx-news", code=tmp_path / "code.py"))
    assert made.name == "xx_news"
    assert required(made) == {"spacy", "pyyaml", "jinja2", "fsspec", "tqdm"}
    assert holding(made, tmp_path.parent) == []
    assert_loads(made, tmp_path / "site")


@pytest.mark.slow
def test_a_local_encoders_folder_is_not_named(with_torch, trained, encoder, tmp_path):
    changes = {"paths.encoder": encoder, "training.max_steps": 1}
    configs.transformer("${paths.encoder}", changes).to_disk(tmp_path / "config.cfg")
    made = package(trained(config=tmp_path / "config.cfg"))
    assert holding(made, tmp_path.parent) == []
    assert_loads(made, tmp_path / "site")


READING = """\
from pathlib import Path
from spacy.language import Language

@Language.factory("reads_a_file")
def make(nlp, name, file: str):
    Path(file).read_text()
    return lambda doc: doc
"""


@pytest.mark.slow
def test_a_path_that_loading_needs_stays_and_is_named(trained, tmp_path, capsys):
    (code := tmp_path / "code.py").write_text(READING)
    changes = {
        "paths.words": str(code),
        "nlp.pipeline": ["tok2vec", "ner", "own"],
        "components.own": {"factory": "reads_a_file", "file": "${paths.words}"},
    }
    configs.tiny(["ner"], changes).to_disk(tmp_path / "config.cfg")
    made = package(trained(config=tmp_path / "config.cfg", code=code))
    assert f"components.own.file is {code}" in capsys.readouterr().err
    assert_loads(made, tmp_path / "site")


@pytest.mark.parametrize(
    ("lang", "tokenizer", "module", "expected"),
    [
        slow("ja", {}, "sudachipy", {"sudachipy", "sudachidict_core"}),
        slow("zh", {"segmenter": "jieba"}, "jieba", {"jieba"}),
        slow("zh", {}, "spacy", set()),
    ],
)
def test_the_wheel_requires_its_tokenizers_packages(
    trained, tmp_path, lang, tokenizer, module, expected
):
    pytest.importorskip(module)
    block = {**spacy.blank(lang).config["nlp"]["tokenizer"], **tokenizer}
    configs.tiny(["ner"], {"nlp.lang": lang, "nlp.tokenizer": block}).to_disk(tmp_path / "a.cfg")
    assert required(package(trained(config=tmp_path / "a.cfg"))) == {"spacy", *expected}


def test_a_rejected_model_is_not_packaged(trained, tmp_path):
    with pytest.raises(oarlock.GateFailed):
        trained(gate={"floors": {"ents_f": 0.99}, "min_documents": 1})
    with pytest.raises(InputError, match="did not pass its gate"):
        package(spec.Package(tmp_path / "out", tmp_path / "dist"))
    assert not (tmp_path / "dist").exists()


def test_nothing_is_packaged_while_a_run_holds_the_folder(trained, tmp_path):
    options = trained()
    held = commits.writing(Location.of(tmp_path / "out"), commits.RUN)
    with held, pytest.raises(InputError, match="when that has ended"):
        package(options)
    assert not (tmp_path / "dist").exists()
