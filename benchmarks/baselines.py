"""The textbook models that Oarlock's defaults have to beat. The CRF needs python-crfsuite."""

import re
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from oarlock.corpus.manifest import Corpus
from oarlock.corpus.schema import entities
from oarlock.storage.location import Location


def _rows(folders: list[Path], columns: list[str]) -> list[dict]:
    return [row for folder in folders for row in Corpus.open(Location.of(folder)).rows(columns)]


def scikit_learn(train: list[Path], test: Path) -> str:
    """A linear SVM on TF-IDF of words, word pairs and character n-grams."""
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.metrics import f1_score, roc_auc_score
    from sklearn.pipeline import make_pipeline, make_union
    from sklearn.svm import LinearSVC

    def read(folders: list[Path]) -> tuple[list[str], list[str]]:
        rows = _rows(folders, ["text", "cats"])
        best = (max(row["cats"], key=lambda cat: cat["value"]) for row in rows)
        return [row["text"] for row in rows], [cat["label"] * (cat["value"] > 0) for cat in best]

    learnt, (texts, classes), start = read(train), read([test]), time.perf_counter()
    features = make_union(
        TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True),
        TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True),
    )
    model = make_pipeline(features, LinearSVC(random_state=0)).fit(*learnt)
    if "" in classes:  # One label that holds or not, which spaCy scores by AUC.
        score = roc_auc_score(classes, model.decision_function(texts))
    else:
        score = f1_score(classes, model.predict(texts), average="macro")
    return f"{time.perf_counter() - start:.0f} s, cats_score {100 * score:.2f}"


def _shape(word: str) -> str:
    kinds = (
        "X" if c.isupper() else "x" if c.islower() else "d" if c.isdigit() else c for c in word
    )
    return re.sub(r"(.)\1+", r"\1", "".join(kinds))


def _features(words: list[str]) -> list[list[str]]:
    """Each word's affixes of two to four letters, and the words and shapes within two places."""
    lower, shapes = [word.lower() for word in words], list(map(_shape, words))
    found = []
    for at, word in enumerate(lower):
        own = ["bias"]
        for size in (2, 3, 4):
            own += [f"prefix={word[:size]}", f"suffix={word[-size:]}"]
        for near in range(max(at - 2, 0), min(at + 3, len(words))):
            own += [f"word{near - at}={lower[near]}", f"shape{near - at}={shapes[near]}"]
        found.append(own)
    return found


def crf(train: list[Path], test: Path) -> str:
    """A linear-chain CRF, on the gold tokens."""
    import pycrfsuite

    start = time.perf_counter()
    trainer = pycrfsuite.Trainer(
        params={"c1": 0.1, "c2": 0.05, "max_iterations": 100}, verbose=False
    )
    for row in _rows(train, ["words", "ents"]):
        trainer.append(_features(row["words"]), [tag or "O" for tag in row["ents"]])
    right = found = gold = 0
    with TemporaryDirectory() as folder:
        trainer.train(file := f"{folder}/crf")
        tagger = pycrfsuite.Tagger()
        tagger.open(file)
        for row in _rows([test], ["words", "ents"]):
            theirs = set(entities(tagger.tag(_features(row["words"]))))
            wanted = set(entities(row["ents"]))
            right, found, gold = (
                right + len(theirs & wanted),
                found + len(theirs),
                gold + len(wanted),
            )
    return f"{time.perf_counter() - start:.0f} s, ents_f {200 * right / (found + gold):.2f}"
