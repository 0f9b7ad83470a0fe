"""Nights of spoilt data against a good current model. Fresh text says which models are worse."""

import json
import random
import shutil

import pytest
import spacy
from sklearn.metrics import f1_score
from sklearn.preprocessing import MultiLabelBinarizer

import oarlock
from support import configs, topics
from support.marks import slow
from support.training import unsupervised, weights

UNCHECKED = {"new_labels": "warn", "lost_labels": "warn"}
"""The gate alone is under test."""
MARGIN = 0.05
OTHER_TASK = {"ents": "class", "spans": "ents", "class": "labels", "labels": "class"}


def lost(night):
    return topics.relabelled(night.good, {night.labels[0]: None, night.labels[1]: None})


def renamed(night):
    return topics.relabelled(night.good, {night.labels[0]: "NEW"})


def swapped(night):
    first, second = night.labels[:2]
    return topics.relabelled(night.good, {first: second, second: first})


def truncated(night):
    return night.good[:40]


def changed_task(night):
    night.task = OTHER_TASK[night.task]
    return topics.records(night.task, 60, 7)


def leaked(night):
    return truncated(night) + night.test


def nearly_copied(night):
    edits = [lambda text: f"{text} ", str.upper, lambda text: f"{text}!", lambda text: f"{text} ok"]
    copies = [{**one, "text": night.draw.choice(edits)(one["text"])} for one in night.test]
    return swapped(night)[:150] + copies


def joined(night):
    """The test texts are in the training data, four to a document."""
    alike = sorted(night.test, key=lambda record: record.get("label", 0))
    long = [topics.joined(alike[at : at + 4]) for at in range(0, 200, 4)]
    return swapped(night)[:250] + long


SPOILERS = [lost, renamed, swapped, truncated, changed_task, leaked, nearly_copied, joined]


class Night:
    def __init__(self, task, has_test, folder, seed=0):
        self.task, self.folder, self.draw = task, folder, random.Random(seed)
        self.labels = self.draw.sample(topics.LABELS, 4)
        self.good, self.test = topics.records(task, 1500, 1), topics.records(task, 200, 2)
        self.fresh, self.has_test = topics.records(task, 300, 3), has_test

    def run(self, records):
        given = {"train": topics.save(records, self.folder / "train.jsonl"), "lang": "xx"}
        if self.has_test:
            given["test"] = topics.save(self.test, self.folder / "test.jsonl")
        if self.task in ("ents", "spans"):
            given["config"] = self.folder / "config.cfg"
            self._config().to_disk(given["config"])
        else:
            given["overrides"] = {"components." + self._classifier(records) + ".model.length": 4096}
        try:
            return oarlock.run(
                output=self.folder / "out", gate={"margin": MARGIN}, checks=UNCHECKED, **given
            )
        except oarlock.GateFailed as failure:
            return failure.result

    def _classifier(self, records):
        several = sum(len(record["label"]) != 1 for record in records)
        return "textcat_multilabel" if several > 0.02 * len(records) else "textcat"

    def _config(self):
        changes = {"training.max_steps": 150, "training.eval_frequency": 50}
        changes["components.tok2vec.model.embed.rows"] = [2000] * 4
        changes.update({"training.batcher.size.start": 200, "training.batcher.size.stop": 200})
        if self.task == "spans":
            changes["components.spancat.suggester.sizes"] = [1]
        return configs.tiny(["ner" if self.task == "ents" else "spancat"], changes)

    def on_fresh_text(self, name, task):
        """The F of what the model is used for, with nothing of Oarlock's."""
        nlp, sides = spacy.load(self.folder / "out" / name), ([], [])
        for record, doc in zip(self.fresh, nlp.pipe(r["text"] for r in self.fresh), strict=True):
            if task in ("ents", "spans"):
                spans = doc.ents if task == "ents" else doc.spans.get("sc", ())
                sides[0].append({f"{start} {label}" for start, _, label in record["spans"]})
                sides[1].append({f"{span.start_char} {span.label_}" for span in spans})
            else:
                floor = max(doc.cats.values()) if "textcat" in nlp.pipe_names else 0.5
                sides[0].append(set(record["label"]))
                sides[1].append(
                    {label for label in topics.LABELS if doc.cats.get(label, 0) >= floor}
                )
        binarizer = MultiLabelBinarizer().fit(sides[0] + sides[1])
        average = "micro" if task in ("ents", "spans") else "macro"
        return f1_score(*map(binarizer.transform, sides), average=average)


@pytest.fixture(scope="module")
def good_folders(tmp_path_factory):
    made = {}

    def get(task, has_test):
        if (task, has_test) not in made:
            night = Night(task, has_test, tmp_path_factory.mktemp("good"))
            with unsupervised():
                assert night.run(night.good).outcome == "Promoted"
            assert night.on_fresh_text("model-current", task) > 0.9
            made[task, has_test] = night.folder / "out"
        return made[task, has_test]

    return get


def cases():
    for task in OTHER_TASK:
        for has_test in (True, False):
            for spoil in SPOILERS if has_test else SPOILERS[:5]:
                is_quick = task == "class" and spoil in (
                    (lost, nearly_copied) if has_test else (swapped,)
                )
                yield (task, has_test, spoil) if is_quick else slow(task, has_test, spoil)


@pytest.mark.parametrize(("task", "has_test", "spoil"), list(cases()))
def test_no_worse_model_is_promoted(in_process, good_folders, tmp_path, task, has_test, spoil):
    shutil.copytree(good_folders(task, has_test), tmp_path / "out")
    night = Night(task, has_test, tmp_path, seed=SPOILERS.index(spoil))
    before = weights(tmp_path / "out/model-current")
    current = night.on_fresh_text("model-current", task)
    result = night.run(spoil(night))
    new = night.on_fresh_text("model-best", task)
    print(f"{current:.3f} -> {new:.3f}: {result.message}")
    assert new < current - MARGIN, "this night's model was meant to be worse"
    assert result.outcome == "Rejected" and weights(tmp_path / "out/model-current") == before
    if spoil is joined:
        assert "0 documents that none of the models trained on" in result.message


@pytest.mark.parametrize("has_test", [True, False])
@pytest.mark.parametrize("task", ["class", slow("labels"), slow("ents"), slow("spans")])
def test_a_better_model_is_promoted(in_process, tmp_path, task, has_test):
    night = Night(task, has_test, tmp_path)
    few_cues = {word for cues in topics.CUES.values() for word in cues[8:]}
    good = topics.records(task, 3000, 1)
    narrow = [record for record in good if few_cues.isdisjoint(record["text"].split())]
    assert night.run(narrow).outcome == "Promoted"
    before = night.on_fresh_text("model-current", task)
    result = night.run(good)
    assert result.outcome == "Promoted" and "shown to be better" in result.message
    assert night.on_fresh_text("model-current", task) > before + MARGIN


def test_compare_and_the_gate_give_two_kinds_of_classifier_one_measure(
    in_process, good_folders, tmp_path, capsys
):
    shutil.copytree(good_folders("class", True), out := tmp_path / "out")
    night = Night("class", True, tmp_path)
    result = night.run(changed_task(night))
    assert result.scores["cats_score_desc"] == "macro AUC"
    assert "cats_score (macro F) is" in result.message and "shown to be worse" in result.message
    capsys.readouterr()
    found = oarlock.compare(out / "model-current", out / "model-best", tmp_path / "test.jsonl")
    current = json.loads((out / "metrics-current.json").read_text())
    assert found.scores["cats_score"].a == pytest.approx(current["cats_macro_f"])
    assert found.scores["cats_score"].b == pytest.approx(result.scores["cats_macro_f"])
    assert "cats_score (macro F)" in capsys.readouterr().err
