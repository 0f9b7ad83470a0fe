"""Audits of data with known mistakes."""

import json
import random

import pandas
import pytest

import oarlock
from oarlock import InputError
from oarlock.corpus import near_duplicates as twins
from oarlock.corpus.manifest import Corpus
from oarlock.preprocess import assembly
from oarlock.storage.location import Location
from support import commands, documents, topics
from support.browser import HOSTILE, chromium
from support.corpora import jsonl, read, read_path


@pytest.fixture
def audit(in_process):
    return lambda *given, **options: oarlock.audit(*given, folds=2, workers=1, **options)


def spoilt(file, label="ORG"):
    """Line 3 lacks an entity, line 5 has a wrong label, and line 7 a wrong boundary."""
    records = [
        {
            "text": f"{doc.text} {n}",
            "spans": [[e.start_char, e.end_char, e.label_] for e in doc.ents],
        }
        for n, doc in enumerate(documents.make(240, seed=3))
    ]
    records[2] = {"text": "Ada sails to Oslo.", "spans": [[0, 3, "PER"]]}
    records[4] = {"text": f"Eir sails to Riga. {label}", "spans": [[0, 3, "PER"], [13, 17, label]]}
    records[6] = {"text": "Ben Holt rowed to Oslo.", "spans": [[0, 3, "PER"], [18, 22, "LOC"]]}
    file.write_text(jsonl(*records))
    return file


def test_each_kind_of_mistake_comes_first_and_the_data_stays(audit, ner_config, tmp_path):
    before = (data := spoilt(tmp_path / "data.jsonl")).read_bytes()
    near = json.loads(before.splitlines()[9])["text"].upper()
    (tmp_path / "test.jsonl").write_text(jsonl({"text": "Nothing like it"}, {"text": f"={near}!"}))
    out, options = tmp_path / "out", {"config": ner_config, "test": tmp_path / "test.jsonl"}
    result = audit(data, out, to="prodigy", overrides={"training.max_steps": 60}, **options)
    table = pandas.read_csv(out / "suspects.csv", keep_default_na=False)
    assert sorted(table[:3][["line", "kind", "given", "suggested"]].values.tolist()) == [
        [3, "missed entity", "", "LOC: Oslo"],
        [5, "wrong label", "ORG: Riga", "LOC: Riga"],
        [7, "wrong boundary", "PER: Ben", "PER: Ben Holt"],
    ]
    assert table["score"].is_monotonic_decreasing and len(table) == result.suspects
    phrases = pandas.read_csv(out / "phrases.csv", keep_default_na=False).values.tolist()
    assert ["Oslo", "", 1, str(data), 3] in phrases and ["Riga", "ORG", 1, str(data), 5] in phrases
    (leak,) = pandas.read_csv(out / "leaks.csv").itertuples()
    assert (leak.line, leak.twin_line, leak.text) == (2, 10, f"'={near}!")
    review = read_path(tmp_path, out / "review.jsonl")
    assert review.column("text") == table["text"].tolist() and [("Ada", "PER")] in review.ents
    assert data.read_bytes() == before


def test_changed_classes_come_first(audit, tmp_path):
    draw, words = random.Random(0), {"sea": "wave tide salt reef", "land": "hill road farm barn"}
    rows = [
        [f"{' '.join(draw.choices(words[c].split(), k=4))} n{n}", c]
        for n in range(100)
        for c in words
    ]
    for at in (10, 50, 120):
        rows[at][1] = "land"
    pandas.DataFrame(rows, columns=["text", "label"]).to_csv(tmp_path / "data.csv", index=False)
    assert audit(tmp_path / "data.csv", tmp_path / "out", lang="en").suspects == 3
    table = pandas.read_csv(tmp_path / "out/suspects.csv")
    assert sorted(table[["line", "given", "suggested"]].values.tolist()) == [
        [at + 2, "land", "sea"] for at in (10, 50, 120)
    ]


def test_what_cannot_be_audited_is_refused(audit, tmp_path):
    (tmp_path / "plain.jsonl").write_text(jsonl({"text": "No labels here."}))
    with pytest.raises(InputError, match="no entities, spans or categories"):
        audit(tmp_path / "plain.jsonl", tmp_path / "out", lang="en")
    with pytest.raises(InputError, match="a folder of its own"):
        audit(tmp_path / "plain.jsonl", tmp_path / "out/folds")


@pytest.mark.parametrize("block", [7, 1000])
def test_twins_are_those_that_all_pairs_give(in_process, tmp_path, monkeypatch, block):
    monkeypatch.setattr(twins, "BLOCK_DOCS", block)
    monkeypatch.setattr(assembly, "GROUP_BYTES", 5000)
    draw = random.Random(1)
    words = ["".join(draw.choices("abcdefghé海", k=5)) for _ in range(300)]
    train = [draw.choices(words, k=20) for _ in range(150)] + [["a"], ["!!"]]
    test = [
        [draw.choice(words) if draw.random() < n / 150 else w for w in t]
        for n, t in enumerate(train)
    ]
    test[-2:] = train[-2:]

    def corpus(name, texts):
        found = read(tmp_path, name, jsonl(*({"text": " ".join(text)} for text in texts)))
        return Corpus.open(Location.of(found.folder))

    def runs(text):
        return {" ".join(text)[at : at + 4] for at in range(6 * len(text) - 4)} or {1}

    found = twins.find_near_duplicates(corpus("test.jsonl", test), corpus("train.jsonl", train))
    alike = [
        len(runs(a) & runs(b)) / len(runs(a) | runs(b)) for a, b in zip(test, train, strict=True)
    ]
    sure, possible = ({n for n, one in enumerate(alike) if one > limit} for limit in (0.85, 0.55))
    assert len(sure) > 5 and sure <= set(found.positions) <= possible
    assert found.others.tolist() == found.positions.tolist()


def test_a_run_tells_seen_mentions_from_new_ones_and_scores_without_twins(
    in_process, ner_config, corpora, annotated, tmp_path
):
    copied = max(documents.load(annotated["paths.train"]), key=len)
    twin = {
        "text": f"{copied.text} ok",
        "spans": [[e.start_char, e.end_char, e.label_] for e in copied.ents],
    }
    new = [
        {"text": f"Later ADA met them, {n}", "spans": [[6, 9, "PER"], [14, 18, "LOC"]]}
        for n in range(3)
    ]
    (tmp_path / "test.jsonl").write_text(jsonl(twin, *new))
    (tmp_path / "new.jsonl").write_text(jsonl(*new))
    sets = {role: corpora[f"paths.{role}"] for role in ("train", "dev")}
    result = oarlock.run(
        **sets, test=tmp_path / "test.jsonl", config=ner_config, output=tmp_path / "out", workers=1
    )
    found = result.scores["novelty"]
    seen, unseen = found["mentions"].values()
    assert (seen["gold"], unseen["gold"], found["twins"]) == (len(copied.ents) + 3, 3, 1)
    hits = sum(one["gold"] * one["recall"] for one in (seen, unseen))
    assert hits == pytest.approx(result.scores["counts"]["ents_f"]["tp"])
    alone = oarlock.evaluate(result.model_best, tmp_path / "new.jsonl").scores["ents_f"]
    assert (
        found["without_twins"]["ents_f"] == pytest.approx(alone) and alone < result.scores["ents_f"]
    )


@pytest.mark.slow
def test_the_commands_page_keeps_text_as_text_and_fits_a_phone(ner_config, tmp_path):
    data = spoilt(tmp_path / "<b>.jsonl", HOSTILE)
    given = ["--test", data, "--config", ner_config, "--folds", 2, "--training.max_steps", 60]
    commands.oarlock("audit", data, *given, "-o", tmp_path / "out")
    with chromium() as browser:
        for width in (1280, 375):
            page, heard = browser.new_page(viewport={"width": width, "height": 800}), []
            for event in ("console", "pageerror", "request"):
                page.on(event, lambda one, heard=heard: heard.append(getattr(one, "url", one)))
            page.goto(address := (tmp_path / "out/report.html").as_uri())
            page.select_option("#kind", "wrong label")
            assert "<script>window.hacked" in page.inner_text("#suspects")
            shown = page.evaluate("[window.hacked, document.documentElement.scrollWidth]")
            assert (shown, heard) == ([None, width], [address])


def test_the_few_rows_with_no_class_or_two_are_audited_too(audit, tmp_path):
    records = topics.records("class", 300, 1)
    records[4]["label"] = []
    records[8]["label"] = sorted(set(topics.LABELS) - set(records[8]["label"]))[:2]
    audit(topics.save(records, tmp_path / "data.jsonl"), tmp_path / "out", lang="xx")
    assert {5, 9} <= set(pandas.read_csv(tmp_path / "out/suspects.csv")["line"])
