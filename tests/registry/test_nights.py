"""What a job that runs every night says and keeps."""

import json
import re
import shutil
import zipfile

import pytest
import spacy

import oarlock
from oarlock import InputError, spec
from oarlock.registry.decisions import rollback
from oarlock.registry.history import history
from oarlock.registry.wheel import package
from oarlock.storage.fingerprint import folder_fingerprint
from oarlock.storage.location import Location
from oarlock_flows.parameters import merged
from support import nights
from support.commands import run
from support.training import FAULTS, fault, weights


@pytest.fixture
def night(in_process, ner_config, tmp_path):
    data = nights.begin(tmp_path)

    def call(**options):
        given = {"config": ner_config, "gate": nights.GATE, "name": "Harbour news", **options}
        given["checks"] = {"new_labels": "warn"}
        try:
            result = oarlock.run(**data, output=tmp_path / "out", workers=1, **given)
        except oarlock.GateFailed as failure:
            return failure.result, True
        finally:
            nights.assert_reports_match(tmp_path / "out")
        return result, False

    return call


def verdicts(folder):
    return [one["verdict"] for one in history(spec.History(folder)).trainings]


def test_a_week(night, tmp_path, capsys):
    out = tmp_path / "out"
    first, _ = night(keep=1)
    assert (first.outcome, first.version) == ("Promoted", "1.0.0") and "ents_f is" in first.message
    meta = spacy.load(out / "model-current").meta
    assert (meta["name"], meta["version"]) == ("harbour_news", "1.0.0")
    assert meta["oarlock"]["scores"]["ents_f"] == first.scores["ents_f"]
    with pytest.raises(InputError, match="no previous model"):
        rollback(spec.Rollback(out))
    oldest = weights(out / "model-current")
    nights.add(tmp_path, "tuesday", 2)
    capsys.readouterr()
    assert night(keep=1)[0].outcome == "Promoted"
    assert f"train files added: {tmp_path}/data/tuesday.jsonl" in capsys.readouterr().err
    marks = spacy.load(out / "model-current").meta["oarlock"]["fingerprints"]
    assert [marks[key] == one for key, one in meta["oarlock"]["fingerprints"].items()] == [
        False,
        True,
        True,
    ]

    nights.add(tmp_path, "wednesday", 3, "PERSON", 600)
    result, failed = night(keep=1)
    assert failed and result.outcome == "Rejected" and "shown to be worse" in result.message
    assert result.gate["labels"][0][0] == "PER"
    said = capsys.readouterr().err
    for text in (said[: said.index("Best dev score")], (out / "report.html").read_text()):
        assert "PERSON is new" in text and "wednesday.jsonl. It looks like PER" in text
        rarer = re.search(r"much rarer in the train data: PER \(was (.*?)\)", text)[1]
        was, total_before, now, total_now = map(int, re.findall(r"\d+", rarer.replace(",", "")))
        assert now / total_now < was / total_before / 2
    nights.add(tmp_path, "wednesday", 3, "PERSON", 600)  # Exported again, with the same content.
    result, failed = night(keep=1)
    assert (
        failed and result.outcome == "Unchanged" and "Since the last" not in capsys.readouterr().err
    )

    rollback(spec.Rollback(out))
    assert verdicts(out) == ["promoted", "rolled back", "rejected"]
    result, failed = night(keep=1)
    assert not failed and result.outcome == "Unchanged" and "rollback stands" in result.message
    (tmp_path / "data/wednesday.jsonl").unlink()
    result, failed = night(keep=1)  # It trains the very model that was rolled back.
    assert not failed and weights(out / "model-current") == oldest
    with pytest.raises(InputError, match="rolled back already"):
        rollback(spec.Rollback(out))
    rows = history(spec.History(out)).trainings
    assert [(one["kept"], one["current"]) for one in rows[:2]] == [(False, True), (False, False)]
    assert (
        rows[0]["scores"]["ents_f"] == first.scores["ents_f"]
        and "the train data" in rows[1]["changes"]
    )


def test_an_unfinished_training_has_no_papers_and_a_finished_one_gets_its_own_back(night, tmp_path):
    out, first = tmp_path / "out", night(gate=None)[0]
    assert first.outcome == "Completed" and "ents_f" in first.message
    with pytest.raises(Exception, match="a bug in the callback"):
        night(gate=None, code=FAULTS, overrides=fault("raise", 0, 25, tmp_path / "marker"))
    assert (out / "model-best").exists() and not (out / "metrics.json").exists()
    assert verdicts(out) == ["trained", "unfinished", "failed"]
    with pytest.raises(InputError, match="not finished"):
        package(spec.Package(out, tmp_path / "dist"))
    again = night(gate=None)[0]
    assert (again.outcome, again.version, again.scores) == ("Unchanged", "1.0.0", first.scores)
    assert night(gate=None, overrides={"training.max_steps": 50})[0].version == "2.0.0"


def test_a_stamp_keeps_a_models_identity_and_an_edit_does_not(night, tmp_path):
    night()
    model = tmp_path / "out/model-best"
    (entry,) = history(spec.History(tmp_path / "out")).trainings
    assert folder_fingerprint(Location.of(model)) == entry["digest"]
    (model / "meta.json").write_text((model / "meta.json").read_text().replace("1.0.0", "9.0.0"))
    with pytest.raises(InputError, match="changed since"):
        night()


@pytest.mark.slow
def test_the_wheel_needs_no_oarlock_and_gives_the_score_on_its_card(night, ner_config, tmp_path):
    (code := tmp_path / "my-code.py").write_text(
        "import yaml\nfrom spacy.language import Language\n"
        "@Language.component('unchanged')\ndef unchanged(doc):\n    return doc\n"
    )
    own = {"nlp.pipeline": ["tok2vec", "ner", "own"], "components.own": {"factory": "unchanged"}}
    night(code=code, overrides=own)
    code.unlink()
    made = package(spec.Package(tmp_path / "out", tmp_path / "dist"))
    with zipfile.ZipFile(made.wheel) as wheel:
        card = wheel.read(f"{made.name}-1.0.0.dist-info/METADATA").decode()
    assert made.name == "xx_harbour_news" and "requires-dist: pyyaml" in card.lower()
    oarlock.export(tmp_path / "test.jsonl", tmp_path / "test.spacy", lang="xx")
    run(shutil.which("python3"), "-m", "venv", tmp_path / "venv")
    python, clean = tmp_path / "venv/bin/python", {"PYTHONPATH": ""}
    run(python, "-m", "pip", "install", "-q", "--no-compile", made.wheel, env=clean)
    run(python, "-c", "import oarlock", env=clean, code=1, cwd=tmp_path)
    scoring = ["benchmark", "accuracy", made.name, "test.spacy", "-o", "m.json"]
    run(python, "-m", "spacy", *scoring, env=clean, cwd=tmp_path)
    score = json.loads((tmp_path / "m.json").read_text())["ents_f"]
    assert rf"| ents\_f | {100 * score:.2f} |" in card


STORED = {
    "overrides": {"training.max_steps": 600, "a.block": {"x": 1}, "a.none": None},
    "gate": {"margin": 0.1, "floors": {"ents_f": 0.5, "ents_p": 0.5}},
    "cluster": {"kind": "slurm", "workers": 4, "options": {"queue": "q", "cores": 1}},
}


@pytest.mark.parametrize(
    ("name", "given", "expected"),
    [
        *((name, section, section) for name, section in STORED.items()),
        ("overrides", {"system": {"seed": 1}}, {**STORED["overrides"], "system.seed": 1}),
        (
            "overrides",
            {"training.max_steps": None, "a.block": {"y": 2}, "b.c": None},
            {"a.block": {"y": 2}, "a.none": None, "b.c": None},
        ),
        ("gate", {"margin": None, "floors": {"ents_p": None}}, {"floors": {"ents_f": 0.5}}),
        ("gate", None, None),
        ("cluster", {"address": "tcp://a:1"}, {"workers": 4, "address": "tcp://a:1"}),
        (
            "cluster",
            {"options": {"cores": 2}},
            {**STORED["cluster"], "options": {"queue": "q", "cores": 2}},
        ),
    ],
)
def test_a_runs_parameters_add_to_the_deployments(name, given, expected):
    assert merged(STORED, {name: given}) == {name: expected}
