"""The trainer alone, with no cluster, folder of trainings or supervisor."""

import pytest
import spacy

import oarlock
from oarlock import log
from oarlock.runtime.rank import Rank
from oarlock.storage.location import Location
from oarlock.train.rank.assignment import Assignment
from oarlock.train.rank.loop import train
from support import configs, documents
from support.training import weights


@pytest.fixture
def config(annotated):
    return configs.tiny(["ner"], annotated, {"corpora.train.limit": 60}).to_str()


def test_a_config_and_a_folder_are_enough(config, tmp_path):
    work = Assignment(config, Location.of(tmp_path))
    assert train(work)["steps"] == 41 and work.state.finished and work.state.best["score"] > 0.8
    assert spacy.load(tmp_path / work.state.best["name"])("Ada sails to Oslo.").ents


def test_asked_to_stop_it_saves_and_then_goes_on_to_the_same_weights(config, tmp_path):
    class Stopping(Rank):
        def is_asked_to_stop(self):
            return self.activity.step == 13

    whole, halted = (Assignment(config, Location.of(tmp_path / n), shares=2) for n in "ab")
    train(whole)
    train(halted, rank=(rank := Stopping()))
    assert (halted.state.step, halted.state.finished, rank.activity.steps) == (14, False, 40)
    assert train(halted)["steps"] == 27
    last = [weights(work.folder.path / work.state.last["name"]) for work in (whole, halted)]
    assert last[0] == last[1] != {}


@pytest.mark.parametrize("max_epochs", [0, -1])
def test_what_the_batcher_leaves_out_is_counted_as_spacy_drops_it(
    annotated, tmp_path, capsys, max_epochs
):
    batcher = {"@batchers": "spacy.batch_by_words.v1", "size": 14, "tolerance": 0.0}
    changes = {"training.batcher": {**batcher, "discard_oversize": True}}
    # An epoch that is streamed, and may never end, is counted when it does.
    changes.update(
        {"training.max_epochs": max_epochs, "training.max_steps": 90 if max_epochs else 1}
    )
    config = configs.tiny(["ner"], annotated, changes)
    with log.Reporter():
        train(Assignment(config.to_str(), Location.of(tmp_path)))
    long = sum(len(doc) > 14 for doc in documents.load(annotated["paths.train"]))
    said = capsys.readouterr().err
    assert said.count(f"leaves out {long} of an epoch's 120 training examples") == 1 < long
    assert "Set training.batcher.discard_oversize to false" in said


def test_what_the_readers_max_length_leaves_out_is_counted(
    in_process, corpora, annotated, tmp_path, capsys
):
    configs.tiny(["ner"], corpora, {"corpora.train.max_length": 8}).to_disk(tmp_path / "config.cfg")
    oarlock.train(tmp_path / "config.cfg", tmp_path / "out", dry_run=True)
    docs = documents.load(annotated["paths.train"])
    lost = sum(len(sent) for doc in docs for sent in doc.sents if len(sent) >= 8)
    said = capsys.readouterr().err
    assert f"reader leaves out {lost} of the {sum(map(len, docs)):,} training tokens" in said
    assert "batcher" not in said
