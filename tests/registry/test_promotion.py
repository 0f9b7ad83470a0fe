"""The gate in a run's folder."""

import json

import pytest

import oarlock
from oarlock import InputError
from support import commands, documents
from support.corpora import jsonl
from support.jobs import write_job
from support.training import weights


@pytest.fixture(scope="module")
def unseen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unseen")
    docs = [doc for doc in documents.make(500, seed=9) if len(list(doc.sents)) > 1]
    near_copies = (
        {"text": f"{doc.text}!", "spans": [[e.start_char, e.end_char, e.label_] for e in doc.ents]}
        for doc in docs[:60]
    )
    (folder / "part.jsonl").write_text(jsonl(*near_copies))
    return documents.save(docs, folder / "test.spacy"), folder / "part.jsonl"


@pytest.fixture
def run(in_process, ner_config, corpora, annotated, unseen, tmp_path):
    def call(steps, more=(), **gate):
        try:
            result = oarlock.run(
                train=[annotated["paths.train"], *more],
                dev=corpora["paths.dev"],
                test=unseen[0],
                output=tmp_path,
                config=ner_config,
                overrides={"training.max_steps": steps, "system.seed": steps},
                gate={"margin": 0.08, **gate},
                keep=1,
                workers=1,
            )
            assert result.gate["passed"]
        except oarlock.GateFailed as failure:
            result = failure.result
            assert not result.gate["passed"]
        text = " ".join(check["text"] for check in result.gate["checks"])
        return result.gate["passed"], text, result.unchanged

    return call


def shown(folder):
    return {role: weights(folder / f"model-{role}") for role in ("best", "current", "previous")}


def scored_on(text):
    return int(text.split("Scored on ")[1].split()[0])


def test_a_good_model_is_promoted_and_a_bad_one_changes_nothing(run, unseen, tmp_path, capsys):
    passed, text, _ = run(40, more=[unseen[1]])
    first, docs = shown(tmp_path), scored_on(text)
    assert passed and first["current"] == first["best"] and not first["previous"]
    assert docs <= len(documents.load(unseen[0])) - 60

    passed, text, _ = run(1)
    assert not passed and "worse by more than the margin" in text
    assert scored_on(text) == docs, "what the current model trained on is left out too"
    assert shown(tmp_path)["current"] == first["current"] != shown(tmp_path)["best"]
    capsys.readouterr()
    assert run(1) == (False, text, True) and "Predicting" not in capsys.readouterr().err

    assert run(50)[0]
    now = shown(tmp_path)
    assert (now["current"], now["previous"]) == (now["best"], first["current"])
    assert len(list((tmp_path / "trainings").iterdir())) == 1
    passed, text, _ = run(50, min_documents=10_000)
    assert not passed and "Too little evidence" in text and shown(tmp_path) == now
    assert "current model already" in run(50, floors={"ents_f": 0.5})[1] and shown(tmp_path) == now


@pytest.mark.parametrize("gate", [{"floors": {"ents_ff": 0.5}}, {"label_floors": {"PERSON": 0.5}}])
def test_a_misspelt_name_is_found_before_training(run, tmp_path, gate):
    with pytest.raises(InputError, match=r"ents_ff'. Choose from ents_f|'PERSON', which the data"):
        run(40, **gate)
    assert not (tmp_path / "trainings").exists()


@pytest.mark.slow
def test_a_failed_gate_exits_with_3_and_still_reports(ner_config, annotated, tmp_path):
    gate = {"min_documents": 5, "floors": {"ents_f": 0.99}}
    job = write_job(tmp_path / "job.toml", ner_config, annotated, gate=gate, ranks=1)
    done = commands.oarlock("run", job, "--training.max_steps", 1, "--workers", 1, "--json", code=3)
    assert json.loads(done.stdout)["gate"]["passed"] is False and "below its floor" in done.stderr
    assert "Did not pass the gate" in (tmp_path / "out/report.html").read_text()
    assert not (tmp_path / "out/model-current").exists()
