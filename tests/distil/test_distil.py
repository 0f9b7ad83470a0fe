"""A teacher, the text that it labels, and its student."""

import json
import random
import signal

import pandas
import pytest
import spacy
from hypothesis import given
from hypothesis import strategies as st
from spacy.tokens import DocBin

import oarlock
from oarlock import InputError
from oarlock.corpus.schema import entities
from oarlock.distil import teaching
from oarlock.predict.ensemble import voted
from oarlock.preprocess.unlabelled import LONGEST_PASSAGE, passages_of
from support import configs, documents, topics
from support.commands import OARLOCK, background, run
from support.training import outcome, unsupervised, weights

SHORT = {"training.max_steps": 40, "training.eval_frequency": 40}
QUICK = {**SHORT, "training.optimizer.learn_rate": 0.005}


def texts_of(records):
    return [{"text": record["text"]} for record in records]


def job(folder, task, gold=60):
    """The gold has few of the cues, and the unlabelled text has them all."""
    (folder / "texts").mkdir(exist_ok=True)
    topics.save(texts_of(topics.records(task, 200, 2)), folder / "texts/a.jsonl")
    return {
        "train": topics.save(topics.records(task, gold, 1), folder / "train.jsonl"),
        "test": topics.save(topics.records(task, 100, 3), folder / "test.jsonl"),
        "unlabelled": folder / "texts",
        "output": folder / "out",
        "lang": "xx",
        "workers": 1,
    }


def saved_ruler(folder, labels):
    """A model that knows every cue, and calls the first filler OTHER."""
    nlp = spacy.blank("xx")
    cues = [{"label": labels[one], "pattern": cue} for one in labels for cue in topics.CUES[one]]
    patterns = [*cues, {"label": "OTHER", "pattern": topics.FILLERS[0]}]
    nlp.add_pipe("entity_ruler").add_patterns(patterns)
    nlp.to_disk(folder)
    return str(folder)


@pytest.fixture(scope="module")
def distilled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("distilled")
    teacher = saved_ruler(folder / "ruler", {label: label for label in topics.LABELS})
    options = {**job(folder, "ents", gold=20), "teacher": teacher}
    options["overrides"] = {**QUICK, "training.max_steps": 120}
    with unsupervised():
        return options, oarlock.run(**options)


def test_a_student_learns_what_only_its_teacher_knew(distilled):
    options, result = distilled
    found = result.scores["distillation"]
    assert found["teacher"]["ents_f"] == 1
    assert found["student"]["ents_f"] == result.scores["ents_f"] > 0.9
    assert found["gold_only"]["ents_f"] < 0.7
    assert min(found[role]["speed"] for role in ("teacher", "student")) > 0
    assert set(spacy.load(result.model_best).get_pipe("ner").labels) == set(topics.LABELS)
    assert spacy.load(options["output"] / "model-teacher").pipe_names == ["entity_ruler"]
    assert "Teacher and student" in (options["output"] / "report.html").read_text()


@pytest.mark.parametrize("ending", ["jsonl", "csv", "conllu", "spacy"])
def test_a_teachers_labels_are_marked_in_every_export(distilled, in_process, tmp_path, ending):
    options, _ = distilled
    oarlock.export(options["output"] / "corpus/student", file := tmp_path / f"all.{ending}")
    if ending == "spacy":
        docs = DocBin(store_user_data=True).from_disk(file).get_docs(spacy.blank("xx").vocab)
        text = " ".join(doc.user_data.get("labelled_by", "") for doc in docs)
    else:
        text = file.read_text()
    assert text.count("model: ") == 200


def test_texts_that_only_a_teacher_has_labelled_can_still_be_picked(
    distilled, in_process, tmp_path
):
    options, result = distilled
    inputs = [options["unlabelled"], options["train"]]
    oarlock.annotate(result.model_best, inputs, tmp_path / "next.csv", pick=300)
    assert len(pandas.read_csv(tmp_path / "next.csv")) == 200


@pytest.mark.usefixtures("in_process")
class TestInProcess:
    def test_held_out_texts_are_kept_out_and_only_new_files_are_labelled(
        self, tmp_path, monkeypatch
    ):
        from oarlock.distil.labelling import Labeller

        def counted(self, rows):
            labelled.extend(rows)
            return finish(self, rows)

        options, labelled, finish = job(tmp_path, "class"), [], Labeller.finish
        monkeypatch.setattr(Labeller, "finish", counted)
        first = oarlock.run(**options)
        assert len(labelled) == first.data["unlabelled"]["docs"] == 200
        assert oarlock.run(**options).unchanged and len(labelled) == 200
        test, new = topics.records("class", 100, 3), topics.records("class", 7, 4)
        dev = pandas.read_parquet(tmp_path / "out/corpus/dev")["text"]
        around = " ".join(topics.FILLERS[:40])
        leaks = [
            test[0]["text"].upper(),
            f"{test[1]['text']} ok",
            f"{around} {test[2]['text']}",
            dev[0],
        ]
        topics.save([*texts_of(new), *({"text": one} for one in leaks)], tmp_path / "texts/b.jsonl")
        oarlock.run(**options)
        assert len(labelled) == 200 + len(new) + len(leaks)
        learnt = set(pandas.read_parquet(tmp_path / "out/corpus/student")["text"])
        assert learnt >= {one["text"] for one in new} and learnt.isdisjoint([*leaks, *dev])
        del options["unlabelled"]
        assert "distillation" not in oarlock.run(**options).scores
        assert not (tmp_path / "out/model-teacher").exists()

    @pytest.mark.slow
    @pytest.mark.parametrize("task", ["ents", "parse", "spans"])
    def test_with_no_teacher_an_ensemble_votes(self, tmp_path, monkeypatch, annotated, task):
        monkeypatch.setattr(teaching, "ENSEMBLE_SIZE", 3)
        options = job(tmp_path, "ents")
        pipeline = {"ents": ["ner"], "spans": ["spancat"], "parse": ["tagger", "parser"]}[task]
        configs.tiny(pipeline).to_disk(config := tmp_path / "tiny.cfg")
        if task == "parse":
            texts = [{"text": doc.text} for doc in documents.make(100, seed=5)]
            topics.save(texts, tmp_path / "texts/a.jsonl")
            options |= {"train": annotated["paths.train"], "test": annotated["paths.dev"]}
        key = {"ents": "ents_f", "spans": "spans_sc_f", "parse": "dep_las"}[task]
        result = oarlock.run(
            **options,
            config=config,
            overrides={"training.max_steps": 400 if task == "spans" else 100},
        )
        found, teacher = result.scores["distillation"], tmp_path / "out/model-teacher"
        assert found["teacher"][key] > 0.3 and found["student"][key] > 0.3
        assert oarlock.evaluate(teacher, options["test"]).scores[key] == found["teacher"][key]
        members = [teacher, *teacher.glob("oarlock-ensemble-1/*")]
        assert len({str(weights(member)) for member in members}) == 3
        assert spacy.load(teacher).pipe_names[1:] == pipeline

    @pytest.mark.parametrize("task", ["labels", "ents"])
    @pytest.mark.slow
    def test_an_encoder_is_trained_to_teach_a_model_without_one(self, tmp_path, encoder, task):
        options = {**job(tmp_path, task), "teacher": encoder}
        overrides = SHORT if task == "ents" else None
        result = oarlock.run(**options, overrides=overrides)
        assert "transformer" in spacy.load(tmp_path / "out/model-teacher").pipe_names
        assert "transformer" not in spacy.load(result.model_best).pipe_names
        assert result.scores["distillation"]["model_labelled_documents"] == 200
        assert oarlock.run(**options, overrides=overrides).unchanged

    def test_text_that_can_teach_nothing_is_refused_before_any_training(self, tmp_path):
        options = job(tmp_path, "class")
        (tmp_path / "empty.txt").touch()
        with pytest.raises(InputError, match=r"--unlabelled.*empty\.txt"):
            oarlock.run(**{**options, "unlabelled": tmp_path / "empty.txt"})
        with pytest.raises(InputError, match=r"100 of the 100 unlabelled texts copy.*Give --unl"):
            oarlock.run(**{**options, "unlabelled": options["test"]})
        english = "We watched the weather over the sea last night, and saw nothing but {}"
        german = "Wir haben gestern das Wetter über dem Meer beobachtet und nur {} gesehen"
        records = topics.records("class", 60, 1)
        gold = [{**one, "text": english.format(one["text"][:11])} for one in records]
        topics.save(gold, options["train"])
        topics.save([{"text": german.format(n)} for n in range(40)], tmp_path / "texts/a.jsonl")
        with pytest.raises(
            InputError, match="unlabelled text is in 'de', and the labelled data in 'en'"
        ):
            oarlock.run(**{**options, "lang": "en"})
        assert not (tmp_path / "out/distillation").exists()

    def test_a_teacher_with_other_labels_is_refused_and_the_remedy_works(self, tmp_path):
        options = job(tmp_path, "ents")
        names = {"A": "ANIMAL", "B": "B", "C": "C", "D": "D"}
        options["teacher"] = saved_ruler(tmp_path / "ruler", names)
        with pytest.raises(InputError, match=r"has ANIMAL, B.*the gold has A, B.*--rename OLD=NEW"):
            oarlock.run(**options)
        assert oarlock.run(**options, rename={"A": "ANIMAL"}, dry_run=True).model_best is None
        with pytest.raises(InputError, match="does not predict cats"):
            oarlock.run(**{**options, **job(tmp_path, "class")})

    @pytest.mark.parametrize(
        ("changes", "message"),
        [
            ({"teacher": "x", "unlabelled": None}, "needs text to label"),
            ({"encoder": "x"}, "give the encoder as --teacher"),
            ({"teacher": "xx_core_web_lg"}, "spacy download xx_core_web_lg"),
        ],
    )
    def test_options_that_cannot_work_are_refused(self, tmp_path, changes, message):
        with pytest.raises(InputError, match=message):
            oarlock.run(**{**job(tmp_path, "class"), **changes})

    def test_a_folder_of_the_users_with_the_teachers_name_is_left_alone(self, tmp_path):
        options = job(tmp_path, "class")
        (tmp_path / "out/model-teacher").mkdir(parents=True)
        (mine := tmp_path / "out/model-teacher/notes.txt").write_text("mine")
        with pytest.raises(InputError, match="model-teacher was not written by Oarlock"):
            oarlock.run(**options)
        oarlock.run(**{**options, "unlabelled": None})
        assert mine.read_text() == "mine"

    def test_a_model_labelled_test_set_is_refused(self, distilled, tmp_path):
        options, _ = distilled
        changes = {"output": tmp_path, "test": options["output"] / "distillation/corpus/labelled"}
        with pytest.raises(InputError, match="is model-labelled"):
            oarlock.run(**{**options, **changes})

    @pytest.mark.slow
    def test_a_search_tries_students(self, distilled, tmp_path):
        options, _ = distilled
        result = oarlock.tune(
            **{**options, "output": tmp_path}, tries={"training.dropout": [0.1, 0.9]}
        )
        assert result.settings == {"training.dropout": 0.1}
        assert result.scores["distillation"]["student"]["ents_f"] > 0.9


@given(st.integers(0, 10_000), st.integers(0, 900))
def test_passages_are_short_and_lose_nothing_but_white_space(seed, count):
    parts = ["word ", "End. ", "\n\n", "x" * 300, "。", " ", "Mr. "]
    text = "a" + "".join(random.Random(seed).choices(parts, [30, 3, 1, 1, 1, 2, 1], k=count))
    passages = list(passages_of(text))
    assert all(0 < len(one) <= LONGEST_PASSAGE and not one.isspace() for one in passages)
    assert "".join("".join(passages).split()) == "".join(text.split())


@given(st.integers(0, 10_000))
def test_a_vote_keeps_exactly_the_entities_that_most_members_found(seed):
    draw = random.Random(seed)
    rows = tuple(
        {"words": ["w"] * 6, "ents": draw.choices(["O", "B-X", "I-X", "B-Y"], [2, 5, 3, 1], k=6)}
        for _ in range(5)
    )
    found = [entity for row in rows for entity in entities(row["ents"])]
    assert entities(voted(rows)[0]["ents"]) == sorted(
        {one for one in found if found.count(one) > 2}
    )


@pytest.mark.slow
def test_a_distillation_that_is_killed_in_each_stage_ends_with_the_same_student(tmp_path):
    options = job(tmp_path, "ents")
    topics.save(texts_of(topics.records("ents", 6000, 2)), tmp_path / "texts/a.jsonl")
    command = [*OARLOCK, "run", "--lang", "xx", "--workers", 2, "--training.max_steps", 600]
    command += [
        word for name in ("train", "test", "unlabelled") for word in (f"--{name}", options[name])
    ]
    run(*command, "-o", tmp_path / "undisturbed")
    moments = [
        "(seed 1): dev score",
        "Accelerated in prediction",
        "  0     200",
        "Scores on 100 documents",
    ]
    for number, moment in enumerate(moments):
        with background(
            *command, "-o", tmp_path / "out", log=tmp_path / f"{number}.log"
        ) as running:
            running.wait_for(moment)
            running.signal_all(signal.SIGKILL)
            assert running.process.wait() == -signal.SIGKILL
    run(*command, "-o", tmp_path / "out")
    assert outcome(tmp_path / "out") == outcome(tmp_path / "undisturbed")
    ours, theirs = (
        json.loads((tmp_path / n / "metrics.json").read_text()) for n in ("out", "undisturbed")
    )
    assert ours["distillation"]["teacher"]["ents_f"] == theirs["distillation"]["teacher"]["ents_f"]
