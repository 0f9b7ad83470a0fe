"""What the releases offered and stored keeps working. `record.py` made the stored folders."""

import json
import re
import runpy
import shutil
import tarfile
from dataclasses import asdict
from importlib.metadata import version

import pandas
import pytest

import oarlock
from oarlock import spec
from oarlock.formats.record import ReadOptions
from oarlock.preprocess.edits import Edits
from oarlock.registry.history import history
from oarlock.storage.fingerprint import fingerprint
from release.record import RELEASE, call_installed, interface
from support.training import outcome, state, weights


@pytest.fixture(params=["f56cb66", "b8784d2"])
def made(request, tmp_path):
    with tarfile.open(RELEASE / f"made-{request.param}.tar.xz") as archive:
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
        if name == "oarlock serve":  # It takes further jobs.
            before = [one.replace("job takes None", "job takes +") for one in before]
        before = [one.replace("=Cluster(", "=ClusterOptions(") for one in before]
        if name.startswith("flow "):  # A flow takes by position only what its function does.
            before, now[name] = (
                [one.partition(" ")[2] for one in some] for some in (before, now[name])
            )
        assert set(before) <= set(now[name]), name
        by_position = [one for one in before if one.startswith("POSITIONAL")]
        assert now[name][: len(by_position)] == by_position, name


def test_the_flows_take_by_position_what_the_docs_have_shown():
    now = interface()
    for flow, first in (
        ("preprocess", ["inputs", "output"]),
        ("train", ["config", "output"]),
        ("evaluate", ["model", "data"]),
    ):
        found = [re.match(r"POSITIONAL\w+ (\w+)", one) for one in now[f"flow oarlock-{flow}"][:2]]
        assert [one[1] for one in found] == first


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
    assert after["reused"]
    # The folder has moved, so its report may be written anew, to name the files where they are.
    same = before["scores"].keys() - {"speed", "intervals"}
    assert [after["scores"][key] for key in same] == [before["scores"][key] for key in same]
    assert after["scores"]["intervals"]["ents_f"] == before["scores"]["intervals"]["ents_f"]
    assert after["gate"] == before["gate"]
    assert outcome(made / "gated") == models
    assert weights(made / "gated/model-current") == models["model-best"]
    (entry,) = history(spec.History(made / "gated")).trainings
    assert (entry["verdict"], entry["current"], after["outcome"]) == ("promoted", True, "Unchanged")
    assert entry["scores"]["ents_f"] == before["scores"]["ents_f"] and entry["date"]
    assert recorded(made / "gated", "metrics-current") == before["scores"]


def test_a_new_version_number_retrains_and_promotes_nothing(
    in_process, ner_config, corpora, tmp_path, monkeypatch
):
    job = {"config": ner_config, "train": corpora["paths.train"], "dev": corpora["paths.dev"]}
    job.update(output=tmp_path / "out", gate={"min_documents": 5})
    assert oarlock.run(**job).outcome == "Promoted"
    call_installed(tmp_path, "99.0")
    monkeypatch.syspath_prepend(tmp_path)
    assert version("oarlock") == "99.0"
    again = oarlock.run(**job)
    assert (again.reused, again.unchanged, again.outcome) == (True, True, "Unchanged")
