"""What a run chooses for its data, and scores that are of text as it really comes."""

import random

import pytest
import spacy
from hypothesis import given
from hypothesis import strategies as st
from spacy.tokens import Doc
from spacy.training import Example

import oarlock
from oarlock import InputError
from oarlock.corpus.docs import to_doc, to_row
from oarlock.corpus.manifest import Corpus
from oarlock.corpus.views import in_real_text, join_rows
from oarlock.storage.location import Location
from support import configs, documents, topics
from support.commands import OARLOCK, background
from support.corpora import jsonl, read

pytestmark = pytest.mark.usefixtures("in_process")
VOCAB = spacy.blank("en").vocab
TOPICS = {"sea": "wave tide sail", "sky": "cloud rain wind", "land": "field road hill"}


def topical(count, seed, multi=False):
    draw = random.Random(seed)
    for number in range(count):
        chosen = draw.sample(sorted(TOPICS), draw.choice([1, 2]) if multi else 1)
        words = [draw.choice(TOPICS[one].split()) for one in chosen]
        yield {"text": f"We saw the {' and the '.join(words)} at {number}", "label": chosen}


def steps(count):
    return {"training.max_steps": count, "training.eval_frequency": count}


@pytest.fixture
def run(tmp_path):
    def call(content, name="a.jsonl", **options):
        (tmp_path / name).write_text(content)
        result = oarlock.run(train=tmp_path / name, output=tmp_path / "out", workers=1, **options)
        return result, spacy.util.load_config(tmp_path / "out/config.cfg")

    return call


@pytest.mark.parametrize("multi", [False, True])
def test_a_classifier_is_solved_and_spacy_gives_its_scores(run, tmp_path, multi):
    given = topics.save(topical(60, 1, multi), tmp_path / "dev.jsonl")
    result, config = run(jsonl(*topical(300, 0, multi)), dev=given)
    assert config["oarlock"]["solver"] == "svm" and result.last_step == 0
    nlp, dev = spacy.load(result.model_best), Corpus.open(Location.of(tmp_path / "out/corpus/dev"))
    golds = [to_doc(nlp.vocab, row) for row in dev.rows()]
    theirs = nlp.evaluate([Example(nlp.make_doc(gold.text), gold) for gold in golds])["cats_score"]
    assert (
        theirs == pytest.approx(result.best_score) == result.scores["cats_score"] and theirs > 0.95
    )
    assert nlp("a tide").cats["sea"] > 0.5
    paths = {f"paths.{role}": tmp_path / "out/corpus" / role for role in ("train", "dev")}
    again = oarlock.train(tmp_path / "out/config.cfg", tmp_path / "again", overrides=paths)
    assert (again.best_score, again.last_step) == (result.best_score, 0)


def test_two_classes_and_gradient_steps_on_request(run):
    content = jsonl(*(one for one in topical(200, 0) if one["label"] != ["sky"]))
    assert run(content)[0].scores["cats_score"] == 1
    result, config = run(content, overrides={"training.max_steps": 3})
    assert "solver" not in config["oarlock"] and result.last_step == 3


def test_a_network_is_kept_where_it_does_better(run, monkeypatch):
    from oarlock.recipe import choices

    def shorter(config, *others):
        theirs(config, *others)
        config["training"].update(max_steps=150, eval_frequency=50)

    theirs = choices._limit_network
    monkeypatch.setattr(choices, "_limit_network", shorter)
    draw = random.Random(0)
    pairs = [(draw.choice(["up", "down"]), draw.choice(["left", "right"])) for _ in range(300)]
    records = (
        {"text": f"{a} x {b} x {n}", "label": str((a == "up") == (b == "left"))}
        for n, (a, b) in enumerate(pairs)
    )
    result, config = run(content := jsonl(*records), lang="en")
    assert config["nlp"]["pipeline"] == ["tok2vec", "textcat"] and result.best_score > 0.9
    assert run(content, lang="en")[0].reused


@pytest.mark.slow
def test_a_stop_during_the_networks_turn_does_not_make_it_final(run, monkeypatch):
    from oarlock.recipe import choices
    from oarlock.train.rank.loop import Trainer

    def hopeless(config, *others):
        theirs(config, *others)
        config["training"].update(max_steps=1)

    def stopped(_):
        raise oarlock.Interrupted("Stopped by SIGTERM.")

    theirs, draw = choices._limit_network, random.Random(0)
    monkeypatch.setattr(choices, "_limit_network", hopeless)
    records = topics.records("class", 600, 1)
    for record in draw.sample(records, 300):
        record["label"] = draw.choice(topics.LABELS)
    content = jsonl(*records)
    with monkeypatch.context() as patch, pytest.raises(oarlock.Interrupted):
        patch.setattr(Trainer, "run", stopped)
        run(content, lang="en")
    result, config = run(content, lang="en")
    assert config["oarlock"]["solver"] == "svm" and result.last_step == 0
    assert run(content, lang="en")[0].reused


@pytest.mark.slow
def test_a_solver_shows_its_fits_and_stops_within_one(tmp_path):
    (tmp_path / "code.py").write_text(
        "import time\n"
        "from sklearn.svm import LinearSVC\n"
        "fit, fits = LinearSVC.fit, []\n"
        "def endless(*arguments):\n"
        "    time.sleep(3600 if fits else 0)\n"
        "    fits.append(1)\n"
        "    return fit(*arguments)\n"
        "LinearSVC.fit = endless\n"
    )
    train = topics.save(topics.records("class", 200, 1), tmp_path / "train.jsonl")
    command = ["run", "--train", train, "--code", tmp_path / "code.py", "-o", tmp_path / "out"]
    with background(*OARLOCK, *command, "--lang", "en", log=tmp_path / "log") as running:
        running.wait_for("1/41 fits")
        running.process.terminate()
        assert running.process.wait(60) == 75
    assert "A solver saves no checkpoint" in running.output


def test_a_frozen_encoder_gets_a_head_on_its_own_output(run, encoder):
    result, _ = run(jsonl(*topical(150, 0)), encoder=encoder)
    assert spacy.load(result.model_best).pipe_names == ["transformer", "textcat"]
    assert result.last_step == 0 and result.scores["cats_score"] == pytest.approx(result.best_score)
    assert result.best_score > 0.5


def test_a_file_of_vectors_is_converted_once(run, tmp_path):
    (tmp_path / "v.txt").write_text("2 3\nwave 1 0 0\ncloud 0 1 0\n")
    options = {"vectors": tmp_path / "v.txt", "overrides": {"training.max_steps": 1}}
    result, _ = run(content := jsonl(*topical(60, 0)), **options)
    assert spacy.load(result.model_best).vocab["cloud"].vector.tolist() == [0, 1, 0]
    assert run(content, **options)[0].reused
    with pytest.raises(InputError, match="spacy download nowhere"):
        run(content, vectors="nowhere")


def test_a_folder_keeps_its_recipe_and_language_until_it_is_asked(run):
    german = "Wir haben gestern Abend das Wetter über dem Meer beobachtet und nichts gesehen"
    english = list(topical(100, 0))
    other = jsonl(*({**one, "text": f"{german} {one['text'][11:]}"} for one in english))
    assert run(jsonl(*english))[1]["nlp"]["lang"] == run(other)[1]["nlp"]["lang"] == "en"
    assert run(other, restart=True)[1]["nlp"]["lang"] == "de"
    spans = jsonl(*({**one, "spans": [[0, 2, "WHO"]]} for one in english))
    assert "ner" in run(spans, dry_run=True)[1]["nlp"]["pipeline"]


def test_chinese_is_found_and_scored_without_spaces(run, tmp_path):
    def conll(*words):
        lines = (f"{w} {'B-LOC' if w in ('北京', '北') else 'O'}\n" for w in words)
        return "".join(lines)

    content = "\n".join(
        conll(*"我们今天早上一起去", "北京", *f"看望老朋友{n}。") for n in range(60)
    )
    result, config = run(content, "a.conll", overrides=steps(30))
    assert config["nlp"]["lang"] == "zh" and result.scores["token_f"] < 1 == result.scores["ents_f"]
    assert [
        ent.text for ent in spacy.load(result.model_best)("我们今天早上一起去北京看望老朋友。").ents
    ] == ["北京"]
    with pytest.raises(InputError, match=r"only 0.0% of the gold entities.*'en'. Give --lang"):
        run(content, "a.conll", lang="en")


def test_the_suggester_covers_long_spans_and_a_low_ceiling_is_said(run, tmp_path, capsys):
    text = "one two three four five six seven {}"
    nested = jsonl(
        *({"text": text.format(n), "spans": [[0, 27, "ALL"], [4, 7, "TWO"]]} for n in range(60))
    )
    result, config = run(nested, overrides=steps(80))
    assert config["nlp"]["pipeline"][1:] == ["ner", "spancat"] and result.scores["spans_sc_f"] > 0.9
    assert "can produce only" not in capsys.readouterr().err
    run(nested, overrides={"training.max_steps": 1, "components.spancat.suggester.sizes": [1]})
    assert "suggester can produce only 50.0% of the gold spans" in capsys.readouterr().err
    assert "can produce only 50.0%" in (tmp_path / "out/report.html").read_text()


def test_long_nested_spans_get_a_finder_and_land_in_doc_spans(run):
    text = "one two three four five six seven eight nine {}"
    nested = jsonl(
        *({"text": text.format(n), "spans": [[0, 44, "ALL"], [4, 7, "TWO"]]} for n in range(60))
    )
    result, config = run(nested, overrides=steps(40))
    assert config["nlp"]["pipeline"][1:] == ["ner", "span_finder", "spancat"]
    doc = spacy.load(result.model_best)(text.format(99))
    assert {(span.start, span.end, span.label_) for span in doc.spans["sc"]} == {
        (0, 9, "ALL"),
        (1, 2, "TWO"),
    }
    assert [ent.label_ for ent in doc.ents] == ["ALL"]
    spans = 2 * result.data["dev"]["docs"]
    assert result.scores["counts"]["spans_sc_f"] == {"tp": spans, "fp": 0, "fn": 0}
    assert run(nested, overrides=steps(40))[0].reused


@pytest.mark.slow
def test_a_parser_learns_to_split_and_one_that_cannot_is_not_flattered(run, tmp_path):
    lone = [sentence.as_doc() for doc in documents.make(120, seed=1) for sentence in doc.sents]
    oarlock.export(documents.save(lone, tmp_path / "a.spacy"), tmp_path / "given.conllu")
    content = (tmp_path / "given.conllu").read_text()
    result, config = run(content, "a.conllu", overrides=steps(60))
    assert config["oarlock"]["sentences"] > 1 and result.scores["sents_f"] > 0.9
    assert (
        len(list(spacy.load(result.model_best)("Ada sails to Oslo. Eir rowed past Riga.").sents))
        == 2
    )
    paths = {f"paths.{role}": str(tmp_path / "a.conllu") for role in ("train", "dev")}
    configs.tiny(["parser"], paths).to_disk(tmp_path / "plain.cfg")
    plain = oarlock.train(tmp_path / "plain.cfg", tmp_path / "plain").model_best
    nlp = spacy.load(plain)
    runs = [Doc.from_docs(lone[first : first + 10]) for first in range(0, len(lone), 10)]
    on_runs = nlp.evaluate([Example(nlp.make_doc(run.text), run) for run in runs])["sents_f"]
    assert on_runs < nlp.meta["performance"]["sents_f"]
    assert oarlock.evaluate(plain, tmp_path / "a.conllu").scores["sents_f"] == pytest.approx(
        on_runs
    )


SPANISH = """\
1\tVa\tir\tVERB\t_\t_\t0\troot\t_\t_
2-3\tal\t_\t_\t_\t_\t_\t_\t_\t_
2\ta\ta\tADP\t_\t_\t4\tcase\t_\t_
3\tel\tel\tDET\t_\t_\t4\tdet\t_\t_
4\tmar\tmar\tNOUN\t_\t_\t1\tobl\t_\tSpaceAfter=No
5\t.\t.\tPUNCT\t_\t_\t1\tpunct\t_\t_
"""


@pytest.mark.parametrize("comment", ["# text = Va al mar.\n", "", "# text = Something else\n"])
def test_the_real_text_is_kept_beside_the_rebuilt_one(tmp_path, comment):
    (row,) = Corpus.open(Location.of(read(tmp_path, "a.conllu", comment + SPANISH).folder)).rows(
        ["text", "words", "spaces", "heads", "deps", "source_text", "source_starts"]
    )
    assert (row["text"], row["source_text"]) == ("Va a el mar.", "Va al mar.")
    real = in_real_text(row)
    assert (real["words"], real["heads"]) == (["Va", "al", "mar", "."], [0, 2, 0, 0])


@given(st.integers(0, 1000), st.integers(2, 5))
def test_a_run_of_sentences_is_what_spacy_makes_of_them(seed, count):
    docs = documents.make(count, seed, VOCAB)
    for doc in docs:
        doc.cats = {}
    ours, theirs = (
        to_doc(VOCAB, join_rows(list(map(to_row, docs)))),
        spacy.tokens.Doc.from_docs(docs),
    )
    assert ours.to_json() == theirs.to_json()
