"""Static vectors that are fitted on the spelling of the training words."""

import random
from string import ascii_lowercase

import numpy
import pytest
import spacy
from spacy.strings import get_string_id

import oarlock
from oarlock.accel.arrays import tokens
from oarlock.accel.arrays.pipeline import ARRAYS
from oarlock.accel.cpu.accelerators import ACCELERATORS
from oarlock.corpus.manifest import Corpus
from oarlock.errors import InputError
from oarlock.storage.location import Location
from oarlock.train.rank.spelling import SpellingVectors
from support import configs, topics
from support.training import outcome

pytestmark = pytest.mark.usefixtures("in_process")


def records(count, seed, stem="zolam"):
    """Only letters in the middle of a word, which is never met twice, say that it is a drug."""
    draw, made = random.Random(seed), []
    for _ in range(count):
        words = ["".join(draw.choices(ascii_lowercase, k=10)) for _ in range(5)]
        at = draw.randrange(5)
        if stem:
            words[at] = words[at][:2] + stem + words[at][7:]
        made.append({"text": " ".join(words), "spans": [[11 * at, 11 * at + 10, "DRUG"]]})
    return made


def fitted(given, folder, **options):
    corpus = oarlock.preprocess(topics.save(given, folder / "a.jsonl"), folder / "c", lang="xx")
    return SpellingVectors.fit(Corpus.open(Location.of(corpus.corpus)), **options)


def config_of(tmp_path, **section):
    paths = {
        f"paths.{role}": str(topics.save(records(200, seed), tmp_path / f"{role}.jsonl"))
        for seed, role in enumerate(("train", "dev"))
    }
    config = configs.tiny(["ner"], paths, {"training.max_steps": 60})
    config["oarlock"] = {"hide_words": 1, "spelling_vectors": True, **section}
    return config


def test_a_hidden_word_has_a_vector_that_its_own_label_has_not_shaped(tmp_path):
    given = records(300, 0, stem=None)
    held_out = fitted(given, tmp_path).held_out
    keys = numpy.array([get_string_id(w) for one in given for w in one["text"].split()], "uint64")
    labels = [one["spans"][0][0] == 11 * at for one in given for at in range(5)]
    seen, hidden = (
        abs(numpy.corrcoef(held_out.look_up(some, None)[:, 0], labels)[0, 1])
        for some in (keys, ~keys)
    )
    assert seen > 0.8
    assert hidden < 0.1


def test_spacy_gives_a_word_the_vector_that_training_has_used(tmp_path):
    spelling, nlp = fitted(given := records(50, 0), tmp_path), spacy.blank("xx")
    spelling.give_to(nlp)
    keys = nlp(given[0]["text"].upper()).to_array("LOWER")
    wanted = nlp.vocab.vectors.get_batch(keys)
    assert spelling.held_out.look_up(keys, None) == pytest.approx(wanted, abs=1e-4)


@pytest.mark.parametrize("record", [{"text": "one"}, {"text": "a", "spans": [[0, 1, "A"]]}])
def test_one_word_is_enough_to_fit(tmp_path, record):
    assert numpy.isfinite(fitted([record], tmp_path).held_out.vectors).all()


def test_documents_beyond_the_readers_limit_are_not_fitted(tmp_path):
    assert len(fitted(records(50, 0), tmp_path, limit=10).held_out.keys) == 2 * 10 * 5


@pytest.mark.parametrize("no_accel", [False, True])
def test_new_words_are_found_by_their_middle_in_plain_spacy(tmp_path, monkeypatch, no_accel):
    monkeypatch.setattr(tokens, "REMEMBERED", 100)
    result = oarlock.train(config_of(tmp_path), tmp_path / "out", no_accel=no_accel)
    nlp, test = spacy.load(result.model_best), records(100, 7)
    found = [[[e.start_char, e.end_char, e.label_] for e in nlp(one["text"]).ents] for one in test]
    right = sum(one["spans"][0] in spans for one, spans in zip(test, found, strict=True))
    scored = oarlock.evaluate(result.model_best, topics.save(test, tmp_path / "test.jsonl"))
    assert right > 90
    assert scored.counts["ents_f"]["tp"] == right


def test_without_them_the_middle_of_a_word_is_not_seen(tmp_path):
    result = oarlock.train(config_of(tmp_path, spelling_vectors=False), tmp_path / "out")
    assert result.best_score < 0.5


def test_arrays_and_docs_hide_the_same_vectors(tmp_path, monkeypatch):
    oarlock.train(config_of(tmp_path), tmp_path / "arrays", ranks=2)
    others = [one for one in ACCELERATORS if one is not ARRAYS]
    monkeypatch.setattr("oarlock.accel.cpu.accelerators.ACCELERATORS", others)
    oarlock.train(config_of(tmp_path), tmp_path / "docs", ranks=2)
    assert outcome(tmp_path / "docs") == outcome(tmp_path / "arrays")


def test_they_do_not_replace_the_users_vectors(tmp_path):
    config = config_of(tmp_path)
    config["initialize"]["vectors"] = str(tmp_path)
    with pytest.raises(InputError, match="spelling_vectors false"):
        oarlock.train(config, tmp_path / "out")
