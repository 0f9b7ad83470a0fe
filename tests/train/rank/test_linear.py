"""Classifiers that a solver fits, as plain spaCy runs them, and their scores with few rows."""

import random

import numpy
import pandas
import pytest
import spacy

import oarlock
from oarlock.run import training
from oarlock.train.rank.linear import fitting
from support import topics

pytestmark = pytest.mark.usefixtures("in_process")


def run(tmp_path, records, **options):
    train = topics.save(records, tmp_path / "train.jsonl")
    return oarlock.run(train=train, output=tmp_path / "out", lang="xx", workers=1, **options)


@pytest.mark.parametrize("task", ["class", "labels"])
def test_spacy_gives_the_solvers_probabilities_in_any_letter_case(tmp_path, monkeypatch, task):
    def kept(*arguments):
        solved.append(fit(*arguments))
        return solved[0]

    solved, fit = [], fitting._fit
    monkeypatch.setattr(fitting, "_fit", kept)
    dev = [*topics.records(task, 30, 2), {"text": "nothing known", "label": ["A"]}]
    dev.append(topics.joined(dev[:20]))
    result = run(
        tmp_path, topics.records(task, 80, 1), dev=topics.save(dev, tmp_path / "dev.jsonl")
    )
    nlp = spacy.load(result.model_best)
    empty = [""] if task == "labels" else []  # spaCy's own word pairs fail on it in a batch.
    docs = list(nlp.pipe([*(record["text"].upper() for record in dev), *empty]))
    theirs = numpy.array([list(doc.cats.values()) for doc in docs])
    assert theirs[: len(dev)] == pytest.approx(solved[0][1], abs=0.005)
    assert numpy.isfinite(theirs).all()


def test_a_label_is_no_surer_for_a_text_that_is_repeated(tmp_path):
    nlp = spacy.load(run(tmp_path, records := topics.records("labels", 80, 1)).model_best)
    text = records[0]["text"]
    assert nlp(" ".join([text] * 50)).cats == pytest.approx(nlp(text).cats, abs=0.005)


def test_few_rows_are_all_learnt_and_each_is_scored_by_a_model_that_has_not(tmp_path, monkeypatch):
    monkeypatch.setattr(training, "WEAK", 0)
    draw, records = random.Random(0), topics.records("class", 200, 1)
    for record in records:
        record["label"] = draw.choice(topics.LABELS)
    result = run(tmp_path, records)
    counts = result.scores["counts"]["cats_f_per_type"].values()
    assert sum(one["tp"] + one["fn"] for one in counts) == 200
    assert (
        result.scores["cats_score"] == pytest.approx(result.best_score) and result.best_score < 0.4
    )
    assert (
        oarlock.evaluate(result.model_best, tmp_path / "out/corpus/dev").scores["cats_score"] > 0.9
    )
    assert "on the cross-validated data" in result.message
    assert run(tmp_path, records).reused


def test_near_duplicates_do_not_flatter_the_folds(tmp_path, monkeypatch):
    monkeypatch.setattr(training, "WEAK", 0)
    draw, records = random.Random(0), []
    for record in topics.records("class", 70, 1):
        label = draw.choice(topics.LABELS)
        records += [{"text": f"{record['text']} {n}", "label": label} for n in range(3)]
    assert run(tmp_path, records).scores["cats_score"] < 0.5


def test_a_large_held_out_dev_set_is_learnt_only_beside_a_test_set(tmp_path, monkeypatch):
    for module in (training, fitting):
        monkeypatch.setattr(module, "FEW_DEV_DOCS", 5)
    monkeypatch.setattr(training, "WEAK", 0)
    draw, records = random.Random(0), topics.records("class", 200, 1)
    records = [{**record, "label": draw.choice(topics.LABELS)} for record in records]
    test = topics.save(topics.records("class", 20, 2), tmp_path / "test.jsonl")
    for sets, is_learnt in (({}, False), ({"test": test}, True)):
        result = run(tmp_path, records, **sets)
        on_dev = oarlock.evaluate(result.model_best, tmp_path / "out/corpus/dev").scores
        assert result.best_score < 0.6
        assert (on_dev["cats_score"] > 0.9) == is_learnt


def test_a_given_dev_set_is_never_learnt(tmp_path):
    dev = [{"text": f"zzz {n}", "label": "A" if n % 2 else "B"} for n in range(20)]
    dev = [
        {**one, "text": f"{one['text']} {'qqqq' if one['label'] == 'A' else 'wwww'}"} for one in dev
    ]
    result = run(
        tmp_path, topics.records("class", 80, 1), dev=topics.save(dev, tmp_path / "d.jsonl")
    )
    nlp = spacy.load(result.model_best)
    assert nlp("qqqq").cats == pytest.approx(nlp("wwww").cats)


def test_no_network_is_started_for_many_labels_of_few_rows(tmp_path, capsys):
    draw = random.Random(0)
    records = [{**one, "label": str(draw.randrange(30))} for one in topics.records("class", 150, 1)]
    assert run(tmp_path, records).best_score < 0.7
    assert "a network" not in capsys.readouterr().err


@pytest.mark.parametrize("seed", range(3))
def test_a_held_out_dev_set_has_its_share_of_every_class(tmp_path, seed):
    records = topics.records("class", 290, seed)
    for number, record in enumerate(records):
        record["label"] = str(number % 20) if number < 200 else "common"
    run(tmp_path, records, dry_run=True)
    dev = pandas.read_parquet(tmp_path / "out/corpus/dev")["cats"]
    counts = pandas.Series(
        [one["label"] for cats in dev for one in cats if one["value"]]
    ).value_counts()
    assert counts.pop("common") == 9
    assert counts.tolist() == [1] * 20
