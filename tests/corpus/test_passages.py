"""Texts are recognised in another corpus, however that has cut them into documents."""

import random
import textwrap

import pytest

import oarlock
from oarlock.corpus.manifest import Corpus
from oarlock.corpus.passages import find_repeated
from oarlock.storage.location import Location
from support import topics
from support.training import unsupervised

ALPHABETS = {"latin": "abcdefghij", "cyrillic": "абвгдежзик", "han": "山川田人口木水火金土"}


@pytest.fixture
def repeated(tmp_path):
    def corpus(name, texts):
        file = topics.save([{"text": text, "label": "A"} for text in texts], tmp_path / "in.jsonl")
        with unsupervised():
            oarlock.preprocess(file, tmp_path / name, lang="xx", format="jsonl")
        return Corpus.open(Location.of(tmp_path / name))

    return lambda test, train: find_repeated(corpus("test", test), corpus("train", train)).tolist()


def sentences(count, script, seed):
    draw = random.Random(seed)
    lengths = (15, 40) if script == "han" else (60, 150)
    letters = (
        "".join(draw.choices(ALPHABETS[script], k=draw.randint(*lengths))) for _ in range(count)
    )
    return [" ".join(textwrap.wrap(one, 5)) + " ." for one in letters]


def in_runs(texts, size):
    return [" ".join(texts[at : at + size]) for at in range(0, len(texts), size)]


@pytest.mark.parametrize("script", list(ALPHABETS))
@pytest.mark.parametrize(("in_test", "in_train"), [(1, 10), (10, 1), (10, 7)])
def test_exactly_the_texts_that_training_has_are_found(repeated, script, in_test, in_train):
    leaked, fresh, other = (sentences(700, script, seed) for seed in range(3))
    test = in_runs(leaked, in_test) + in_runs(fresh, in_test)
    train = [text.upper().replace(" .", ".") for text in in_runs(other + leaked, in_train)]
    assert repeated(test, train) == list(range(700 // in_test))


def test_a_long_formula_with_a_new_name_is_new_and_so_is_a_short_text(repeated):
    formula = "Please send the invoice for last month to {}"
    test = [formula.format("Ada Lovelace"), "Thank you", "...", formula.format("Ben Holt")]
    assert repeated(test, [f"Thank you. {formula.format('Ben Holt')}. Goodbye.", "!"]) == [3]
    assert repeated(["Yes", "No"], ["Yes", "No"]) == []
