"""What release 0.1.0 offered and stored keeps working. `record.py` made the stored folders."""

import json
import re
import runpy
import shutil
import tarfile
from dataclasses import asdict

import pandas
import pytest

import oarlock
from oarlock import spec
from oarlock.formats.record import ReadOptions
from oarlock.preprocess.edits import Edits
from oarlock.registry.history import history
from oarlock.storage.fingerprint import fingerprint
from release.record import RELEASE, interface
from support.training import outcome, state, weights


@pytest.fixture
def made(tmp_path):
    with tarfile.open(RELEASE / "made.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    for name in ("script.py", "job.toml"):
        shutil.copy(RELEASE / name, tmp_path)
    return tmp_path


def recorded(folder, name):
    return json.loads((folder / f"{name}.json").read_text())


def test_every_name_argument_field_flag_and_flow_parameter_is_still_there(made):
    now = interface()
    for name, before in recorded(made, "interface").items():
        if name == "annotate":  # Its output has become optional.
            before = [re.sub("output=.*", "output=None", one) for one in before]
        assert set(before) <= set(now[name]), name
        by_position = [one for one in before if one.startswith("POSITIONAL")]
        assert now[name][: len(by_position)] == by_position, name


def test_reading_options_keep_their_fingerprints():
    assert fingerprint(ReadOptions()) == "f85850e1f193651e6580"
    assert fingerprint(Edits()) == "b102b1ece386810dccd9"


def test_a_script_goes_on_from_its_checkpoint_corpus_and_table(
    in_process, made, monkeypatch, capsys
):
    before, table = recorded(made, "script"), pandas.read_parquet(made / "table")
    scored = state(made / "trained")["evaluations"]
    monkeypatch.chdir(made)
    after = runpy.run_path("script.py")["main"](16)
    assert "Resuming from step 16" in capsys.readouterr().err and after["train"]["last_step"] == 16
    assert state(made / "trained")["evaluations"] == scored
    # One more step changes little, while a fresh start would score near zero.
    assert after["evaluate"]["scores"]["ents_f"] > 0.8 * before["evaluate"]["scores"]["ents_f"]
    assert after["preprocess"]["labels"] == before["preprocess"]["labels"]
    assert pandas.read_parquet(made / "table").equals(table)
    assert all(set(before[name]) <= set(after[name]) for name in before)


def test_a_job_file_finds_its_gated_run_unchanged(in_process, made):
    before, models = recorded(made, "run"), outcome(made / "gated")
    after = asdict(oarlock.run(made / "job.toml"))
    assert after["reused"] and after["unchanged"]
    assert (after["scores"], after["gate"]) == (before["scores"], before["gate"])
    assert outcome(made / "gated") == models
    assert weights(made / "gated/model-current") == models["model-best"]
    (entry,) = history(spec.History(made / "gated")).trainings
    assert (entry["verdict"], entry["current"], after["outcome"]) == ("promoted", True, "Unchanged")
    assert entry["scores"]["ents_f"] == before["scores"]["ents_f"] and entry["date"]
    assert recorded(made / "gated", "metrics-current") == before["scores"]
