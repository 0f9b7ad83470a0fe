"""New text beside what a model was trained and tested on."""

import json
import shutil
from collections import Counter

import numpy
import pytest

import oarlock
from oarlock import InputError
from oarlock.drift import comparison
from oarlock.drift.measuring import Measured
from support import topics
from support.training import unsupervised

pytestmark = pytest.mark.usefixtures("in_process")


@pytest.fixture(scope="module", params=["ents", "class", "cross-validated"])
def folder(request, tmp_path_factory):
    root, task = tmp_path_factory.mktemp("drift"), "ents" if request.param == "ents" else "class"
    sets = {"train": topics.save(topics.records(task, 300, 1), root / "train.jsonl")}
    if request.param != "cross-validated":
        sets["test"] = topics.save(topics.records(task, 300, 2), root / "test.jsonl")
    overrides = {"training.max_steps": 80, "training.eval_frequency": 80} if task == "ents" else {}
    with unsupervised():
        oarlock.run(**sets, output=root / "out", lang="xx", overrides=overrides)
    return root / "out", task


def measured(folder, records, tmp_path, **options):
    return oarlock.drift(folder[0], topics.save(records, tmp_path / "new.jsonl"), **options)


def test_more_of_the_same_has_not_drifted(folder, tmp_path):
    result = measured(
        folder, topics.records(folder[1], 300, 3), tmp_path, output=tmp_path / "d.json"
    )
    stored = json.loads((tmp_path / "d.json").read_text())
    assert stored["drifted"] is result.drifted is False
    assert set(stored["measures"]) == {"confidence", "unseen_words", "length"}
    assert set(stored["labels"]) == set(topics.LABELS)
    low, high = stored["labels"]["A"]["intervals"]["new"]
    assert low < stored["labels"]["A"]["new"] < high


def test_new_words_are_drift_and_their_texts_come_first(folder, tmp_path):
    records = topics.records(folder[1], 300, 3)
    for record in records[::3]:
        record["text"] = f"<b>qq</b> xx{record['text'][6:]}"
    result = measured(folder, records, tmp_path, report=tmp_path / "drift.html")
    assert result.drifted and result.measures["unseen_words"]["drifted"]
    assert all("qq" in one["unseen_words"] and one["line"] % 3 == 1 for one in result.texts)
    page = (tmp_path / "drift.html").read_text()
    assert "&lt;b&gt;qq" in page and "<b>qq" not in page


def test_a_label_that_takes_over_is_named(folder, tmp_path):
    cues = set(topics.CUES["A"])
    records = [one for one in topics.records(folder[1], 800, 3) if cues & set(one["text"].split())]
    result = measured(folder, records, tmp_path)
    assert result.labels["A"]["drifted"] and "A (more often)" in result.message
    assert not result.measures["unseen_words"]["drifted"]


def test_longer_texts_are_drift(folder, tmp_path):
    records = topics.records(folder[1], 400, 3)
    joined = [topics.joined(records[at : at + 2]) for at in range(0, 400, 2)]
    assert measured(folder, joined, tmp_path).measures["length"]["drifted"]


def test_a_model_without_a_baseline_gets_one_from_its_folder_or_a_clear_error(folder, tmp_path):
    out = shutil.copytree(folder[0], tmp_path / "out")
    shutil.rmtree(next(out.glob("trainings/*/baseline-1")))
    records = topics.records(folder[1], 100, 3)
    if (out / "corpus/test").exists():
        expected = measured(folder, records, tmp_path).measures
        assert measured((out, None), records, tmp_path).measures == expected
    else:
        with pytest.raises(InputError, match="keeps no record of the texts"):
            measured((out, None), records, tmp_path)


@pytest.mark.parametrize("groups", [(30, 30), (100, 5)])
def test_false_alarms_are_rare_with_many_rare_labels_in_clumps(groups, monkeypatch):
    monkeypatch.setattr(comparison, "DEALS", 500)
    draw, weights = numpy.random.default_rng(0), 1 / numpy.arange(1, 21)

    def sample(count):
        sums = Counter()
        for group in range(count):
            words = int(draw.lognormal(4, 0.7)) + 1
            own = {"documents": 10, "words": words, "unseen": draw.binomial(words, draw.beta(1, 9))}
            own |= {"predictions": 10, "scores": int(1e5 * draw.beta(8, 2))}
            sums.update({(name, group): value for name, value in own.items()})
            for label in draw.choice(20, 2, p=weights / weights.sum()):
                sums[("cats", str(label)), group] += 5
        return Measured(sums)

    def has_alarm():
        found = comparison.compare(*map(sample, groups))
        every = [*found.measures.values(), *found.labels.values(), found.label_mix]
        return any(one["drifted"] for one in every)

    assert sum(has_alarm() for _ in range(100)) <= 5
