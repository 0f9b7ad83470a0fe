"""Scores for each value of a column, and models' speeds and sizes."""

import json
import random
from pathlib import Path

import pytest

import oarlock
from oarlock import InputError
from oarlock.evaluate import slices, speed
from support import configs, documents, topics
from support.training import unsupervised

pytestmark = pytest.mark.usefixtures("in_process")


def with_channels(records):
    """Half of the labels of the channel `phone` are wrong."""
    draw, made = random.Random(0), []
    for record in records:
        channel = draw.choice(["web", "web", "mail", "phone", None])
        if channel == "phone" and draw.random() < 0.5:
            (record,) = topics.relabelled([record], dict(zip("ABCD", "BCDA", strict=True)))
        made.append({**record, "Channel": channel, "meta": {"number": len(made)}})
    return made


@pytest.fixture(scope="module", params=["ents", "class", "labels"])
def trained(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("slices")
    train = topics.save(topics.records(request.param, 200, 1), folder / "train.jsonl")
    test = topics.save(
        records := with_channels(topics.records(request.param, 150, 2)), folder / "test.jsonl"
    )
    overrides = (
        {"training.max_steps": 80, "training.eval_frequency": 80} if request.param == "ents" else {}
    )
    with unsupervised():
        result = oarlock.run(
            train=train,
            test=test,
            output=folder / "out",
            lang="xx",
            by="channel",
            overrides=overrides,
        )
    return result, test, records


def test_a_slices_scores_are_those_of_its_documents_alone(trained, tmp_path):
    result, test, records = trained
    found = oarlock.evaluate(result.model_best, test, by=["channel"]).slices["channel"]
    assert list(found) == list(result.scores["slices"]["channel"])
    assert next(iter(found)) == "phone"
    assert set(found) == {"web", "mail", "phone", "(none)"}
    for value, scores in found.items():
        own = [one for one in records if (one["Channel"] or "(none)") == value]
        alone = oarlock.evaluate(result.model_best, topics.save(own, tmp_path / "alone.jsonl"))
        assert scores["documents"] == len(own)
        assert scores["intervals"].keys() & {"ents_f", "cats_score"}
        for name, interval in scores["intervals"].items():
            assert scores[name] == pytest.approx(alone.scores[name]), name
            assert scores[name] == pytest.approx(result.scores["slices"]["channel"][value][name])
            assert interval == pytest.approx(alone.intervals[name], abs=0.06), name


def test_the_report_has_the_slices_and_the_size(trained):
    page = Path(trained[0].report).read_text()
    assert page.index("<th>phone</th>") < page.index("<th>web</th>")
    assert f"takes {trained[0].scores['megabytes']:.1f} MB" in page


def test_many_values_are_pooled(trained, monkeypatch):
    monkeypatch.setattr(slices, "MOST_COUNTED", 40)
    result, test, _ = trained
    found = oarlock.evaluate(result.model_best, test, by=["meta.number"])
    assert list(found.slices["meta.number"]) == ["(other)"]
    assert found.slices["meta.number"]["(other)"]["documents"] == 150


def test_a_misspelt_column_is_named_before_anything_is_written(trained, tmp_path):
    result, test, _ = trained
    with pytest.raises(InputError, match=r"no column 'chanel'\. Did you mean Channel"):
        oarlock.evaluate(result.model_best, test, tmp_path / "metrics.json", by="chanel")
    assert not list(tmp_path.iterdir())


def test_compare_has_slices_speeds_and_sizes(trained, capsys, monkeypatch):
    monkeypatch.setattr(speed, "MOST_ROUNDS", 2)
    result, test, _ = trained
    found = oarlock.compare(result.model_best, result.model_best, test, by="channel")
    assert sum(one.documents for one in found.slices["channel"].values()) == 150
    assert {one.difference for one in found.slices["channel"]["web"].scores.values()} == {0}
    assert found.megabytes["b"] == pytest.approx(result.scores["megabytes"], abs=0.01)
    assert f"B {found.speed['b']:,.0f}," in capsys.readouterr().err


def test_each_file_of_a_partly_parsed_treebank_scores_as_it_does_alone(corpora, tmp_path):
    config = configs.tiny(["tagger", "parser"], corpora, {"training.max_steps": 10})
    model = oarlock.train(config, tmp_path / "out").model_best
    parsed, partly = documents.make(20, seed=3), documents.make(20, seed=4)
    for doc in partly:
        doc[0].dep_ = ""
    files = [tmp_path / "parsed.spacy", tmp_path / "partly.spacy"]
    for docs, file in zip((parsed, partly), files, strict=True):
        documents.save(docs, file)
    oarlock.evaluate(model, files, tmp_path / "metrics.json", by="file")
    found = json.loads((tmp_path / "metrics.json").read_text())["slices"]["file"]
    for file in files:
        alone = oarlock.evaluate(model, file).scores
        for name in ("tag_acc", "dep_uas", "dep_las"):
            assert found[str(file)][name] == pytest.approx(alone[name])
