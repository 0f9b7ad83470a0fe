"""Predictions with their scores, in each form that people take them in, and back again."""

import csv
import io
import json
import math
import shutil
from xml.etree import ElementTree

import numpy
import pytest
import spacy
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

import oarlock
from oarlock import InputError
from oarlock.accel import MOVE_PROBABILITIES, Target
from oarlock.accel.shared import greedy
from oarlock.evaluate import calibration
from oarlock.formats import sheets
from oarlock.model.device import Cpu
from oarlock.predict import confidence
from oarlock.predict.predictor import Predictor
from support import configs, documents
from support.corpora import jsonl, read_path
from support.parsers import random_docs, random_parser
from support.training import unsupervised

pytestmark = pytest.mark.usefixtures("in_process")
TEXTS = ["🙂🙂 Ada sails to Oslo.", "=Ben Holt rowed past Riga.", "'@Eir drifts\nto Riga.", "to to"]


@pytest.fixture(scope="module")
def trained(corpora, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    configs.tiny(["ner", "textcat"], corpora).to_disk(folder / "config.cfg")
    sets = {role: corpora[f"paths.{role}"] for role in ("train", "dev")}
    with unsupervised():
        return oarlock.run(**sets, config=folder / "config.cfg", output=folder / "run", workers=1)


@pytest.fixture
def texts(tmp_path):
    rows = ({"id": f"t{n}", "text": t, "from": "+web", "Score": n} for n, t in enumerate(TEXTS))
    (tmp_path / "texts.jsonl").write_text(jsonl(*rows))
    return tmp_path / "texts.jsonl"


def expected(model):
    docs = list(spacy.load(model).pipe(TEXTS))
    assert docs[0].ents
    return [[(e.text, e.label_) for e in d.ents] for d in docs], [
        max(d.cats, key=d.cats.get) for d in docs
    ]


def lines(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


@pytest.mark.parametrize("seed", range(4))
def test_the_kernels_chances_are_those_of_spacys_own_scores(seed):
    ner = random_parser("ner", seed, ["A", "B"])
    docs = random_docs(ner.vocab, seed)
    greedy.parse(ner, docs)
    for doc, replayed in zip(docs, confidence._replayed(ner, docs), strict=True):
        assert doc.user_data[MOVE_PROBABILITIES] == pytest.approx(replayed, abs=1e-3)
    assert min(docs[-1].user_data[MOVE_PROBABILITIES]) < 0.9


def test_rules_are_sure_and_merged_entities_keep_their_score(trained):
    def scores(nlp):
        _, (rating,) = Predictor(Target(nlp), Cpu()).predict_with_scores(
            [nlp.make_doc(TEXTS[1][1:])]
        )
        return {mark.label: mark.score for mark in rating.marks if mark.kind == "ents"}

    plain = scores(nlp := spacy.load(trained.model_best))
    nlp.add_pipe("merge_entities")
    assert scores(nlp) == plain and 0.5 < plain["PER"] < 1
    nlp.add_pipe("entity_ruler", first=True).add_patterns([{"label": "PORT", "pattern": "Riga"}])
    assert scores(nlp)["PORT"] == 1 > scores(nlp)["PER"]


def test_calibration_mends_scores_that_are_too_sure():
    draw = numpy.random.default_rng(0)
    truth = draw.normal(0.5, 1.5, 20_000)
    right = draw.random(len(truth)) < 1 / (1 + numpy.exp(-truth))

    def histogram(logits):
        steps = (calibration.STEPS / (1 + numpy.exp(-logits))).round().astype(int)
        found = numpy.zeros((calibration.STEPS + 2, 2), "int64")
        numpy.add.at(found, (steps, right.astype(int)), 1)
        found[-1, 0] = 2 * right.sum()
        return found

    raw, softened = (histogram((2 * truth + 1) / by) for by in (1, confidence.SOFTENING))
    slope, offset = calibration.fit({"ents": softened}, ["ents"])["fits"]["ents"]
    assert (slope, offset) == pytest.approx((0.5, -0.5), abs=0.05)
    before = calibration.summary(raw, False)
    after = calibration.summary(histogram(slope * (2 * truth + 1) + offset), True)
    assert after["error"] < 0.015 and before["error"] > 0.1
    assert after["auroc"] == pytest.approx(roc_auc_score(right, truth), abs=1e-3)
    everything = after["thresholds"][0]
    assert (everything["p"], everything["r"]) == pytest.approx((right.mean(), 0.5))


def test_a_run_calibrates_and_reports_it(trained):
    found = trained.scores["confidence"]
    assert found["ents"]["calibrated"] and found["cats"]["calibrated"]
    everything = found["ents"]["thresholds"][0]
    wanted = trained.scores["ents_p"], trained.scores["ents_r"]
    assert (everything["p"], everything["r"]) == pytest.approx(wanted)
    with open(f"{trained.output}/report.html") as page:
        assert "calibrated on the dev set" in page.read()


def test_json_lines_have_spacys_predictions_and_a_model_from_elsewhere_raw_scores(
    trained, texts, tmp_path
):
    result = oarlock.annotate(trained.model_best, texts, tmp_path / "a.jsonl")
    assert (result.corpus, result.docs) == (str(tmp_path / "a.jsonl"), 4)
    assert not list(tmp_path.glob(".*predictions"))
    ours, (ents, classes) = lines(tmp_path / "a.jsonl"), expected(trained.model_best)
    assert [
        [(r["text"][e["start"] : e["end"]], e["label"]) for e in r["ents"]] for r in ours
    ] == ents
    assert [(r["id"], r["from"], r["input_Score"], r["label"]) for r in ours] == [
        (f"t{n}", "+web", n, label) for n, label in enumerate(classes)
    ]
    nlp = spacy.load(trained.model_best)
    slope, offset = nlp.meta.pop("oarlock")["calibration"]["fits"]["ents"]
    nlp.to_disk(tmp_path / "foreign")
    oarlock.annotate(tmp_path / "foreign", texts, tmp_path / "b.jsonl", no_accel=True)
    raw = lines(tmp_path / "b.jsonl")[0]
    assert raw["score"] == pytest.approx(max(raw["cats"].values()), abs=1e-4)
    fitted = slope * confidence.logit(raw["ents"][0]["score"]) + offset
    assert ours[0]["ents"][0]["score"] == pytest.approx(1 / (1 + math.exp(-fitted)), abs=0.01)
    assert "are raw" in confidence.Confidence(nlp, True).describe()


def corrected_in(tool, file):
    """What the tool exports once someone has accepted each prediction."""
    if tool == "label-studio":
        tasks = json.loads(file.read_text())
        return json.dumps(
            [{**t, "id": 900 + n, "annotations": t["predictions"]} for n, t in enumerate(tasks)]
        )
    more = {"answer": "accept", "_task_hash": 1, "_view_id": "blocks"} if tool == "prodigy" else {}
    return jsonl(*({**record, **more} for record in lines(file)))


@pytest.mark.parametrize(
    ("tool", "name"),
    [(None, "p.csv"), ("prodigy", "p.jsonl"), ("doccano", "p.jsonl"), ("label-studio", "p.json")],
)
def test_each_form_reads_back_with_its_ids_and_columns(trained, texts, tmp_path, tool, name):
    oarlock.annotate(trained.model_best, texts, file := tmp_path / name, to=tool)
    if tool:
        file.write_text(corrected_in(tool, file))
    back, (ents, classes) = read_path(tmp_path, file), expected(trained.model_best)
    assert (back.column("text"), back.ents) == (TEXTS, ents)
    assert [max(cats, key=cats.get) for cats in back.cats] == classes
    assert back.column("id") == ["t0", "t1", "t2", "t3"]
    assert {json.loads(meta)["from"] for meta in back.column("meta")} == {"+web"}


def test_offsets_count_as_each_tool_does(tmp_path):
    record = {"text": "🙂 in Port Ellen", "spans": [[5, 15, 'A"<&>']]}
    (source := tmp_path / "gold.jsonl").write_text(jsonl(record))
    for name in ("prodigy.jsonl", "doccano.jsonl", "label-studio.json"):
        oarlock.export(source, tmp_path / name, to=name.partition(".")[0])
    (prodigy,), (doccano,) = lines(tmp_path / "prodigy.jsonl"), lines(tmp_path / "doccano.jsonl")
    (studio,) = json.loads((tmp_path / "label-studio.json").read_text())
    (span,) = prodigy["spans"]
    assert [span[key] for key in ("start", "end", "token_start", "token_end")] == [5, 15, 2, 3]
    assert doccano["label"] == [[6, 16, 'A"<&>']]
    (result,) = studio["predictions"][0]["result"]
    assert (result["value"]["start"], result["value"]["end"]) == (5, 15)
    control = ElementTree.parse(tmp_path / "label-studio.xml").find("Labels")
    assert (control.get("name"), control[0].get("value")) == (result["from_name"], 'A"<&>')


@given(st.lists(st.text("=+-@'\t\r\n a1,\"", max_size=5), min_size=2, max_size=4))
def test_no_cell_is_a_formula_and_each_comes_back(cells):
    sheets.write_csv([cells], stream := io.BytesIO())
    (written,) = csv.reader(io.StringIO(stream.getvalue().decode("utf-8-sig"), newline=""))
    assert all(c.lstrip()[:1] not in tuple("=+-@") or c[1:].isdigit() for c in written)
    assert list(map(sheets.unguarded, written)) == cells


def test_a_corpus_stays_one_and_other_peoples_files_stay(trained, texts, tmp_path):
    oarlock.annotate(trained.model_best, texts, tmp_path / "corpus")
    shutil.move(tmp_path / "corpus", tmp_path / "old.csv")
    assert oarlock.annotate(trained.model_best, texts, tmp_path / "old.csv").reused
    oarlock.export(tmp_path / "old.csv", tmp_path / "plain.jsonl")
    first = lines(tmp_path / "plain.jsonl")[0]
    assert "label" not in first and 0 < first["ents"][0]["score"] <= 1
    for output, options, message in [
        (texts, {}, "Oarlock did not write"),
        (tmp_path / "old.csv", {"to": "doccano"}, "--to writes a file"),
        (tmp_path / "a.jsonl", {"to": "label-studio"}, "must end in .json"),
        (tmp_path / "a.csv", {"pick": 10**6}, "--pick must be 10000 or less"),
    ]:
        with pytest.raises(InputError, match=message):
            oarlock.annotate(trained.model_best, texts, output, **options)


def test_picked_texts_are_doubtful_unlike_and_new(trained, annotated, tmp_path):
    known = [doc.text for doc in documents.load(annotated["paths.train"])]
    easy = [f"{doc.text} " * 2 for doc in documents.make(30, seed=5)]
    odd = [f"zork blip quux frob nitz {word} Ellen van wibble" for word in "aaabcdefgh"]
    other = ["Holt Port past past", "Rijn Rijn steered"]
    pool = jsonl(*({"text": text} for text in [*known, *easy, *odd, *other]))
    (tmp_path / "pool.jsonl").write_text(pool)
    model, source = trained.model_best, tmp_path / "pool.jsonl"
    assert oarlock.annotate(model, source, tmp_path / "few.jsonl", pick=4).docs == 4
    few = [record["text"] for record in lines(tmp_path / "few.jsonl")]
    assert len(set(few) & set(odd)) == 1 and set(few) & set(other)
    result = oarlock.annotate(model, source, tmp_path / "all", pick=500)
    every = read_path(tmp_path, result.corpus).column("text")
    assert every[:4] == few and sorted(every) == sorted({*easy, *odd, *other} - set(known))
