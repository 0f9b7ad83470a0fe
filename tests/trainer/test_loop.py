"""The trainer alone, with no cluster, folder of trainings or supervisor."""

import pytest
import spacy

from oarlock.runtime.rank import Rank
from oarlock.storage.location import Location
from oarlock.trainer.loop import train
from oarlock.trainer.state import Assignment
from support import configs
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
