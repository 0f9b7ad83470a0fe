"""`oarlock.run`, with no Prefect server."""

import json
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import spacy

import oarlock
from oarlock.runtime.workers import Gpus
from support import commands, configs, documents
from support.commands import wait_until
from support.corpora import jsonl
from support.jobs import write_job
from support.training import FAULTS, fault, outcome, unsupervised, weights


def sets(paths):
    return {role: paths[f"paths.{role}"] for role in ("train", "dev")}


@pytest.fixture(scope="module")
def generated(tmp_path_factory):
    folder = tmp_path_factory.mktemp("generated")
    file = documents.save(documents.make(200, seed=1), folder / "all.spacy")
    options = {"train": file, "output": folder / "<out>", "overrides": {"training.max_steps": 2}}
    with unsupervised():
        return oarlock.run(**options, workers=1), options


def test_a_config_is_made_for_the_annotations_found_and_dev_is_held_out(generated):
    result, options = generated
    assert result.data["train"]["docs"] + result.data["dev"]["docs"] == 200
    assert "also in the training data" not in (options["output"] / "oarlock.log").read_text()
    assert spacy.util.load_config(f"{result.model_best}/config.cfg")["nlp"]["pipeline"] == [
        *("tok2vec", "tagger", "morphologizer", "trainable_lemmatizer", "parser", "ner", "textcat")
    ]


def test_the_result_has_the_scores_and_shows_as_a_table(generated):
    result, options = generated
    assert result.scores == json.loads((options["output"] / "metrics.json").read_text())
    value = f"{100 * result.scores['ents_f']:.2f}"
    assert f"<td>ents_f</td><td>{value}</td>" in result._repr_html_()
    assert "&lt;out&gt;/model-best" in result._repr_html_() and f"ents_f={value}" in repr(result)


def test_a_second_call_reuses_everything_and_adds_all_it_says_to_the_log(generated, capsys):
    first, options = generated
    before = (options["output"] / "oarlock.log").read_text()
    again = oarlock.run(**options, workers=1)
    assert again.reused and again.unchanged and again.scores == first.scores
    log, said = (options["output"] / "oarlock.log").read_text(), capsys.readouterr().err
    assert log.startswith(before) and "Nothing has changed" in said
    assert all(line in log[len(before) :] for line in said.splitlines())
    assert re.search("Accelerated in prediction: .*Winograd", before) and "(s)" not in log


@pytest.mark.slow
def test_two_runs_train_at_once_in_threads_on_one_client(client, annotated, corpora, tmp_path):
    """The first is held in mid-training for as long as the whole of the second takes."""
    held = {"code": FAULTS, "overrides": fault("wait", 0, 5, tmp_path / "marker")}
    configs.tiny(["ner"], annotated).to_disk(tmp_path / "config.cfg")
    common = {"config": tmp_path / "config.cfg", "client": client, "workers": 1}
    with ThreadPoolExecutor(2) as threads:
        first = threads.submit(
            oarlock.run, output=tmp_path / "a", **sets(corpora), **common, **held
        )
        try:
            wait_until(lambda: (tmp_path / "marker").exists() or first.done())
            second = threads.submit(oarlock.run, output=tmp_path / "b", **sets(annotated), **common)
            assert second.result(120).scores["ents_f"] > 0.8 and not first.done()
        finally:
            (tmp_path / "marker").write_text("go on")
        assert first.result().scores["ents_f"] == second.result().scores["ents_f"]
    assert outcome(tmp_path / "a") == outcome(tmp_path / "b")
    for own, other in ("ab", "ba"):
        log = (tmp_path / own / "oarlock.log").read_text()
        assert f"Wrote {tmp_path}/{own}/report.html" in log and f"{tmp_path}/{other}/" not in log
        assert log.count("Training on 1 worker") == 1 and "Going on from" not in log
        assert re.search("Accelerated in training: .*Winograd.*oracle", log)


@pytest.mark.slow
@pytest.mark.parametrize("where", ["client=client", "workers=2"])
def test_a_fresh_process_starts_two_runs_together_without_prefect(
    ner_config, annotated, undisturbed, tmp_path, where
):
    write_job(tmp_path / "job.toml", ner_config, annotated, ranks=2)
    (tmp_path / "script.py").write_text(
        "import os, sys, oarlock\n"
        "from concurrent.futures import ThreadPoolExecutor\n"
        "from distributed import Client\n"
        "if __name__ == '__main__':\n"
        "    local = {'threads_per_worker': 1, 'dashboard_address': '127.0.0.1:0'}\n"
        f"    client = Client(n_workers=2, **local) if 'client' in {where!r} else None\n"
        "    before = os.environ.get('OMP_NUM_THREADS')\n"
        "    with ThreadPoolExecutor(2) as threads:\n"
        f"        list(threads.map(lambda o: oarlock.run('job.toml', output=o, {where}), 'ab'))\n"
        "    print('prefect' in sys.modules, os.environ.get('OMP_NUM_THREADS') == before)\n"
    )
    done = commands.run(sys.executable, "script.py", cwd=tmp_path, env={"OMP_NUM_THREADS": "2"})
    assert done.stdout == "False True\n" and "Going on from" not in done.stderr
    assert outcome(tmp_path / "a") == outcome(tmp_path / "b") == undisturbed


def test_fine_tuning_learns_a_new_label_and_keeps_the_old_ones(in_process, corpora, tmp_path):
    configs.tiny(["tagger", "ner"], corpora, {"training.max_steps": 80}).to_disk(tmp_path / "b.cfg")
    base = oarlock.train(tmp_path / "b.cfg", tmp_path / "base", workers=1).model_best
    for name, seed in (("train", 11), ("dev", 12)):
        records = [
            {
                "text": doc.text,
                "spans": [[t.idx, t.idx + len(t), "MOVE"] for t in doc if t.pos_ == "VERB"],
            }
            for doc in documents.make(100, seed)
        ]
        (tmp_path / f"{name}.jsonl").write_text(jsonl(*records))
    data = {role: tmp_path / f"{role}.jsonl" for role in ("train", "dev")}
    steps = {"training.max_steps": 100, "training.eval_frequency": 50}
    result = oarlock.run(**data, base=base, output=tmp_path / "out", overrides=steps, workers=1)
    assert list(result.scores["ents_per_type"]) == ["MOVE"] and result.scores["ents_f"] > 0.9
    assert set(result.scores["retained"]["ents_per_type"]) == {"PER", "LOC"}
    assert result.scores["retained"]["ents_f"] > 0.9
    doc = spacy.load(result.model_best)("Ada sails to Oslo.")
    assert [ent.label_ for ent in doc.ents] == ["PER", "MOVE", "LOC"] and doc[1].tag_ == "VER"
    before, after = weights(base), weights(result.model_best)
    assert [name for name in before if before[name] != after[name]] == ["ner"]


@pytest.mark.slow
def test_for_gpus_a_transformer_is_generated_and_a_folder_keeps_its_recipe(
    in_process, encoder, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(Gpus, "of", lambda options: Gpus())  # The recipe is then trained on a CPU.

    def generated(more=None, **options):
        overrides = {"training.max_steps": 1, **(more or {})}
        data = {"train": tmp_path / "train.jsonl", "dev": tmp_path / "dev.jsonl"}
        oarlock.run(**data, output=tmp_path / "out", overrides=overrides, **options)
        config = spacy.util.load_config(tmp_path / "out/config.cfg")
        assert config["training"]["batcher"]["discard_oversize"] is False
        return config["nlp"]["pipeline"]

    record = {"text": "Ada sails", "spans": [{"start": 0, "end": 3, "label": "PER"}]}
    (tmp_path / "train.jsonl").write_text(json.dumps(record))
    (tmp_path / "dev.jsonl").write_text(json.dumps({**record, "text": "Eir rows"}))
    assert generated() == generated(gpus=1) == ["tok2vec", "ner"]
    assert "Use --restart to train a transformer" in capsys.readouterr().err
    narrow = {"components.tok2vec.model.encode.width": 16}
    assert generated(narrow, gpus=1, restart=True) == ["tok2vec", "ner"]
    named = {"components.transformer.model.name": encoder}
    assert generated(named, gpus=1, restart=True) == ["transformer", "ner"]
    assert generated(named) == ["transformer", "ner"]
    assert "the training is finished" in capsys.readouterr().err
