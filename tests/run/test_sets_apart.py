"""What a run trains on, chooses on and scores has nothing in common."""

import json

import pandas
import pytest

import oarlock
from oarlock import InputError
from oarlock.corpus.manifest import Corpus
from oarlock.corpus.near_duplicates import find_near_duplicates
from oarlock.storage.location import Location
from support import topics

SMALL = {"components.textcat.model.length": 1024}


@pytest.fixture
def run(in_process, tmp_path):
    def call(**given):
        for role in given.keys() & {"train", "dev", "test"}:
            if isinstance(given[role], list):
                given[role] = topics.save(given[role], tmp_path / f"{role}.jsonl")
        return oarlock.run(output=tmp_path / "out", lang="xx", **{"overrides": SMALL, **given})

    return call


def texts(folder, name):
    return set(pandas.read_parquet(folder / "out/corpus" / name, columns=["text"])["text"])


def edited(records, edit):
    return [{**record, "text": edit(record["text"])} for record in records]


def test_copies_of_dev_and_test_texts_are_left_out_and_counted(run, capsys):
    train, dev, test = (topics.records("class", 100, seed) for seed in (1, 2, 3))
    clean = run(train=train, dev=dev, test=test)
    copies = edited(dev[:5], str.upper) + edited(test, lambda text: f"{text.replace(' ', '  ')} ")
    result = run(train=train + copies, dev=dev, test=test)
    said = capsys.readouterr().err
    assert "105 of 205 training documents copy a dev or test text" in said and "line 101" in said
    assert result.data["train"]["docs"] == 100
    assert result.scores["cats_score"] == clean.scores["cats_score"]
    with pytest.raises(InputError, match="Every training document is also a test document"):
        run(train=train, test=train)
    sizes = run(train=train, dev=train).data
    assert sizes["train"]["docs"] + sizes["dev"]["docs"] == 100


def test_held_out_sets_keep_near_duplicates_on_one_side_and_stay_as_data_comes(run, tmp_path):
    first = topics.records("class", 500, 1)
    first += edited(first, lambda text: f"{text}!") + edited(first, lambda text: f"{text} ok")
    gate = {"min_documents": 20, "margin": 0.2}
    result = run(train=first, gate=gate)
    before = {name: texts(tmp_path, name) for name in ("train", "dev", "gate")}
    assert sum(map(len, before.values())) == 1500 == len(set().union(*before.values()))
    assert f"Scored on {len(before['gate'])} documents" in result.gate["checks"][0]["text"]
    corpora = {name: Corpus.open(Location.of(tmp_path / "out/corpus" / name)) for name in before}
    for one, other in [("dev", "train"), ("gate", "train"), ("gate", "dev")]:
        assert not len(find_near_duplicates(corpora[one], corpora[other]).positions)
    run(train=first + topics.records("class", 300, 2), gate=gate)
    assert all(before[name] < texts(tmp_path, name) for name in before)


def test_texts_from_a_few_templates_still_get_a_dev_set(run, capsys):
    templates = topics.records("class", 4, 1)
    train = [{**one, "text": f"{one['text']} {n}"} for one in templates for n in range(50)]
    assert run(train=train).data["dev"]["docs"] > 10
    assert "these texts are so alike" in capsys.readouterr().err


@pytest.mark.parametrize("test_is_dev", [False, True])
def test_the_gate_does_not_score_the_dev_set_that_chose_the_model(run, tmp_path, test_is_dev):
    dev = topics.records("class", 100, 2)
    test = {"test": dev} if test_is_dev else {}
    result = run(train=topics.records("class", 200, 1), dev=dev, gate={"min_documents": 20}, **test)
    chose, scored = texts(tmp_path, "dev-half"), texts(tmp_path, "gate")
    assert len(chose | scored) == 100 and chose.isdisjoint(scored)
    assert (result.data["dev"]["docs"], result.data["test"]["docs"]) == (len(chose), len(scored))


@pytest.mark.parametrize("odd", [[], ["A", "B"]])
@pytest.mark.parametrize("overrides", [SMALL, {**SMALL, "training.max_steps": 5}])
def test_a_few_odd_rows_do_not_choose_the_task(run, capsys, odd, overrides):
    train = topics.records("class", 200, 1)
    train[6]["label"] = odd
    result = run(train=train, dev=topics.records("class", 50, 2), overrides=overrides)
    assert result.scores["cats_score_desc"] == "macro F"
    said = capsys.readouterr().err
    assert "1 of 200 training documents are left out" in said and "train.jsonl, line 7" in said


@pytest.mark.parametrize("overrides", [SMALL, {**SMALL, "training.max_steps": 400}])
def test_a_class_that_the_model_never_learnt_counts_in_dev_and_test(run, overrides):
    train = topics.relabelled(topics.records("class", 600, 1), {"D": None})
    dev = topics.records("class", 100, 2)
    result = run(train=train, dev=dev, overrides=overrides)
    assert result.scores["cats_f_per_type"]["D"]["f"] == 0
    assert (
        0.5 < result.best_score == pytest.approx(result.scores["cats_score"])
        and result.best_score < 0.75
    )


def test_a_class_that_the_test_set_lacks_does_not_count(run):
    test = topics.relabelled(topics.records("class", 100, 2), {"D": None})
    overrides = {"components.textcat.model.length": 1 << 14}
    result = run(train=topics.records("class", 900, 1), test=test, overrides=overrides)
    assert result.scores["cats_score"] == 1
    assert "cats_score (macro F) 1.0000" in result.message


def test_no_text_of_a_given_corpus_is_picked(run, tmp_path):
    sets = {role: topics.records("class", 60, n) for n, role in enumerate(("train", "dev", "test"))}
    corpora = {
        role: oarlock.preprocess(topics.save(one, tmp_path / "a.jsonl"), tmp_path / role).corpus
        for role, one in sets.items()
    }
    result, new = run(**corpora), topics.records("class", 3, 9)
    labelled = edited([record for one in sets.values() for record in one], str.title)
    pool = topics.save(labelled + new, tmp_path / "pool.jsonl")
    oarlock.annotate(result.model_best, pool, tmp_path / "picked.jsonl", pick=50)
    picked = map(json.loads, (tmp_path / "picked.jsonl").read_text().splitlines())
    assert {record["text"] for record in picked} == {record["text"] for record in new}


def test_a_model_that_scores_0_says_so_and_is_not_promoted(run):
    train = topics.records("class", 100, 1)
    test = topics.relabelled(
        topics.records("class", 100, 2), dict(zip("ABCD", "WXYZ", strict=True))
    )
    assert "learnt nothing" in run(train=train, test=test).message
    with pytest.raises(oarlock.GateFailed, match="scores 0"):
        run(train=train, test=test, gate={"min_documents": 5})
