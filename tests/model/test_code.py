"""Custom code that imports modules beside it or is a package, and `annotate`'s further columns."""

import csv
import json
import shutil
import sys
import zipfile

import pandas
import pytest
import spacy

import oarlock
from oarlock import InputError, spec
from oarlock.model.code import Code
from oarlock.registry.wheel import package
from support import commands, configs, topics

COMPONENT = """
from spacy.language import Language
from spacy.tokens import Doc, Span

@Language.component("{name}")
def shout(doc):
    {importing}
    doc._.shouted = louder(doc.text)
    for token in doc:
        token.lemma_ = token.text[:2]
    return doc

Doc.set_extension("shouted", default=None, force=True)
Span.set_extension("size", getter=len, force=True)
"""


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def project(folder, name="shout"):
    main = COMPONENT.format(name=name, importing="from own_helpers import louder")
    helpers = {"own_helpers.py": "from own_text.case import louder", "unused.py": "1 / 0"}
    write(folder, {"main.py": main, "own_text/case.py": "louder = str.upper", **helpers})
    return folder / "main.py"


def test_only_what_is_imported_travels_and_counts(tmp_path):
    before = Code.read(main := project(tmp_path))
    assert [name for name, _ in before.modules] == ["own_helpers.py", "own_text/case.py"]
    write(tmp_path, {"unused.py": "2 / 0"})
    assert Code.read(main).digest == before.digest
    write(tmp_path, {"own_text/case.py": "louder = str.title"})
    assert Code.read(main).digest != before.digest


@pytest.mark.parametrize("given", ["own_package", "own_package/inner/first.py"])
def test_a_package_loads_without_its_files_and_gives_way_to_its_next_version(tmp_path, given):
    for value in (1, 2):
        files = {"__init__.py": "from .inner import first", "values.py": f"VALUE = {value}"}
        files |= {"inner/__init__.py": "", "inner/first.py": "from ..values import VALUE"}
        write(tmp_path / "own_package", files)
        code = Code.read(tmp_path / given)
        shutil.rmtree(tmp_path / "own_package")
        code.load()
        assert value == sys.modules["own_package.inner.first"].VALUE


@pytest.mark.parametrize("fault", ["1 / 0", "def ("])
def test_a_fault_in_a_module_is_named_with_its_line(tmp_path, fault):
    write(tmp_path, {"main.py": "import own_faulty", "own_faulty.py": f"\n{fault}"})
    with pytest.raises(InputError, match=r"own_faulty\.py, line 2"):
        Code.read(tmp_path / "main.py").load()


def test_a_folder_that_is_no_package_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"has no __init__\.py"):
        Code.read(tmp_path)


@pytest.mark.slow
def test_modules_reach_the_workers_and_the_wheel(client, corpora, tmp_path):
    main = project(tmp_path / "project")
    own = {"nlp.pipeline": ["tok2vec", "ner", "own"], "components.own": {"factory": "shout"}}
    config = configs.tiny(["ner"], corpora, {"training.max_steps": 10}, own)
    oarlock.train(config, tmp_path / "out", code=main, client=client, ranks=2)
    shutil.rmtree(tmp_path / "project")
    made = package(spec.Package(tmp_path / "out", tmp_path / "dist"))
    with zipfile.ZipFile(made.wheel) as wheel:
        wheel.extractall(tmp_path / "site")
    script = f"import {made.name} as model; print(model.load()('hush')._.shouted)"
    assert (
        commands.run(sys.executable, "-c", script, cwd=tmp_path / "site").stdout.strip() == "HUSH"
    )


@pytest.fixture
def ruled(tmp_path, in_process):
    main = project(tmp_path / "project", "shout_too")
    Code.read(main).load()
    nlp = spacy.blank("xx")
    nlp.add_pipe("entity_ruler").add_patterns([{"label": "ORG", "pattern": "Acme", "id": "Q1"}])
    nlp.add_pipe("shout_too")
    nlp.to_disk(tmp_path / "model")
    return tmp_path / "model", main


def test_annotate_adds_the_columns_that_are_asked_for(ruled, tmp_path):
    model, main = ruled
    wanted = {"lemmas": ["Ac", "se"], "ent_ids": ["Q1"], "_.shouted": "ACME SELLS", "_.size": [1]}
    given = {"code": main, "columns": list(wanted)}
    texts = topics.save([{"text": "Acme sells", "lemmas": "mine"}], tmp_path / "texts.jsonl")
    oarlock.annotate(model, texts, tmp_path / "found.jsonl", **given)
    record = json.loads((tmp_path / "found.jsonl").read_text())
    assert wanted.items() <= record.items() and record["input_lemmas"] == "mine"
    oarlock.annotate(model, texts, tmp_path / "found.csv", **given)
    (row,) = csv.DictReader((tmp_path / "found.csv").read_text("utf-8-sig").splitlines())
    assert (row["ent_ids"], row["_.shouted"]) == ('["Q1"]', "ACME SELLS")
    frame = oarlock.annotate(model, pandas.DataFrame({"text": ["Acme sells"]}), **given)
    assert (frame["lemmas"][0], frame["_.size"][0]) == (["Ac", "se"], "[1]")
    for column, said in (("lemma", "Did you mean lemmas"), ("_.loud", "extension 'loud'")):
        with pytest.raises(InputError, match=said):
            oarlock.annotate(model, texts, tmp_path / "other.csv", code=main, columns=[column])


@pytest.mark.parametrize("task", ["ner", "spancat", "textcat"])
def test_min_score_leaves_out_just_the_unsure_predictions(in_process, corpora, tmp_path, task):
    model = oarlock.train(configs.tiny([task], corpora), tmp_path / "out").model_best

    def found(name, **options):
        oarlock.annotate(model, corpora["paths.dev"], tmp_path / name, **options)
        records = list(map(json.loads, (tmp_path / name).read_text().splitlines()))
        if task == "textcat":
            return [one for one in records if one["label"] is not None]
        return [one for r in records for one in (r["ents"] if task == "ner" else r["spans"]["sc"])]

    every = found("all.jsonl")
    scores = sorted({one["score"] for one in every})
    least = scores[len(scores) // 2]
    assert scores[0] < least
    assert found("sure.jsonl", min_score=least) == [one for one in every if one["score"] >= least]
