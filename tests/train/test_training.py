"""`train` as a drop-in for `spacy train`."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest
import spacy
from spacy.cli.train import train as spacy_train
from spacy.pipeline import Tok2Vec
from spacy.training.initialize import init_nlp

import oarlock
from oarlock.model.device import Cpu
from oarlock.train.rank import checkpoints, examples, labels
from support import commands, configs, documents
from support.marks import slow
from support.training import FAULTS, fault, outcome, state, weights

WARM_UP = {
    "@schedules": "warmup_linear.v1",
    "initial_rate": 0.01,
    "warmup_steps": 30,
    "total_steps": 41,
}


@pytest.fixture
def supervised(client, corpora, tmp_path):
    """On real ranks, or in this process if the test has asked for that."""

    def call(changes=None, pipeline=("ner",), output="out", **options):
        file = tmp_path / f"{output}.cfg"
        configs.tiny(list(pipeline), corpora, changes or {}).to_disk(file)
        return oarlock.train(
            file, tmp_path / output, **{"ranks": 2, "workers": 2, "client": client, **options}
        )

    return call


@pytest.fixture
def train(supervised, in_process):
    return supervised


@pytest.mark.parametrize(
    ("pipeline", "words", "ranks"),
    [
        (["textcat"], 300, 1),
        (["textcat"], 3000, 2),
        (["ner", "textcat"], 300, 2),
    ],
)
def test_a_bag_of_words_alone_is_split_only_in_large_batches(train, pipeline, words, ranks):
    changes = {"training.batcher.size": words}
    assert train(changes, pipeline, ranks=None, dry_run=True).ranks == ranks


def test_it_learns_and_leaves_plain_spacy_models(supervised, undisturbed, tmp_path, capsys):
    result = supervised()
    assert result.best_score > 0.8
    assert (result.last_step, result.ranks, result.reused) == (40, 2, False)
    nlp = spacy.load(result.model_best)
    assert [ent.label_ for ent in nlp("Ben Holt sails to Riga.").ents] == ["PER", "LOC"]
    assert nlp.meta["performance"]["ents_f"] == pytest.approx(result.best_score)
    assert "oarlock" not in nlp.config.to_str().lower().replace(str(tmp_path), "")
    table = [line.split() for line in capsys.readouterr().err.splitlines()]
    assert [row[1] for row in table if len(row) == 8 and row[0].isdigit()] == [
        "0",
        "10",
        "20",
        "30",
        "40",
    ]

    assert supervised().reused
    assert outcome(tmp_path / "out") == undisturbed, "which one process has trained"


def test_more_steps_resume_and_end_where_one_long_run_would(train, tmp_path, capsys):
    averaged = {"training.optimizer.use_averages": True, "training.accumulate_gradient": 2}
    pipeline = ("parser", "ner")
    train({**averaged, "training.max_steps": 15}, pipeline)
    train(averaged, pipeline)
    assert "Resuming from step 16" in capsys.readouterr().err
    train(averaged, pipeline, output="long")
    assert outcome(tmp_path / "out") == outcome(tmp_path / "long")
    assert state(tmp_path / "out")["evaluations"][-1]["losses"] == pytest.approx(
        state(tmp_path / "long")["evaluations"][-1]["losses"]
    )


def test_a_bag_of_words_resumes_and_is_saved_whole(train, annotated, tmp_path):
    train({"training.max_steps": 15}, ["textcat"], ranks=1, workers=1)
    nlp = spacy.load(train(pipeline=["textcat"], ranks=1, workers=1).model_last)
    train(pipeline=["textcat"], output="long", ranks=1, workers=1)
    assert outcome(tmp_path / "out") == outcome(tmp_path / "long")
    scores = nlp.evaluate(list(spacy.training.Corpus(annotated["paths.dev"])(nlp)))
    for key in ("cats_score", "cats_macro_auc"):
        assert scores[key] == pytest.approx(nlp.meta["performance"][key]) and scores[key] > 0.6


def test_a_change_starts_a_new_training_and_keeps_the_old(train, tmp_path, capsys):
    first = weights(train().model_best)
    assert weights(train({"training.dropout": 0.3}).model_best) != first
    assert "Changed: training.dropout" in capsys.readouterr().err
    assert first in [weights(model) for model in (tmp_path / "out/trainings/0001").glob("model-*")]
    back = train()
    assert back.reused and weights(back.model_best) == first
    assert train({"training.max_steps": 5}).last_step == 5
    assert "Changed: training.max_steps" in capsys.readouterr().err
    for name in ("trainings", "model-best"):
        shutil.rmtree(tmp_path / "out" / name)
    assert not train({"training.max_steps": 5}).reused


def test_only_the_trainings_used_last_are_kept(train, tmp_path, capsys):
    for seed in (1, 2, 1, 3):
        train({"system.seed": seed, "training.max_steps": 1}, ranks=1, workers=1, keep=2)
    assert sorted(path.name for path in (tmp_path / "out/trainings").iterdir()) == ["0001", "0003"]
    assert "trainings/0002: --keep is 2" in capsys.readouterr().err


def test_batch_scale_is_written_into_the_models_config(train):
    result = train({"training.max_steps": 1}, batch_scale=2.5, ranks=1, workers=1)
    size = spacy.load(result.model_best).config["training"]["batcher"]["size"]
    assert (size["start"], size["stop"]) == (150, 150)


def test_patience_and_epochs_end_the_training_where_spacy_would(train, tmp_path):
    result = train({"training.patience": 20, "training.max_steps": 5000})
    scores = [(e["score"], e["step"]) for e in state(tmp_path / "out")["evaluations"]]
    assert (
        result.last_step == min(step for score, step in scores if score == result.best_score) + 20
    )
    batcher = {"@batchers": "spacy.batch_by_sequence.v1", "size": 8}
    epochs = {"training.max_epochs": 2, "training.max_steps": 0, "training.batcher": batcher}
    assert train(epochs, output="epochs").last_step == 2 * 120 // 8 - 1


def test_a_warm_up_raises_no_alarm_and_a_spent_schedule_is_not_continued(train, capsys):
    train({"training.optimizer.learn_rate": WARM_UP})
    more = {"training.optimizer.learn_rate": WARM_UP, "training.max_steps": 60}
    with pytest.raises(oarlock.InputError, match="learning rate is zero from step 41"):
        train(more)
    train({**more, "training.optimizer.learn_rate": {**WARM_UP, "total_steps": 61}})
    assert "Resuming from step 41" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        ("drift", "weights of ner differ at step 30"),
        ("raise", r"Rank 1 failed at step 25 .*faults.py, line \d+.*a bug in the callback"),
    ],
)
def test_training_stops_with_the_cause_and_keeps_the_last_good_checkpoint(
    supervised, tmp_path, kind, cause
):
    with pytest.raises(oarlock.OarlockError, match=cause) as caught:
        supervised(fault(kind, 1, 25, tmp_path / "marker"), code=FAULTS)
    log = (tmp_path / "out/oarlock.log").read_text()
    assert log.endswith(f"Error: {caught.value}\n") and "oarlock/train/rank/loop.py" in log
    assert state(tmp_path / "out")["step"] == 21
    assert spacy.load(tmp_path / "out/model-last")("Ada sails to Oslo.").ents


def test_a_weight_that_is_not_finite_stops_the_training_before_it_is_saved(train, tmp_path):
    with pytest.raises(oarlock.OarlockError, match=r"(is nan|are not finite) at step (25|30)"):
        train(fault("nan", 0, 25, tmp_path / "marker"), code=FAULTS)
    assert state(tmp_path / "out")["step"] == 21
    assert spacy.load(tmp_path / "out/model-last")("Ada sails to Oslo.").ents


def test_a_model_that_cannot_learn_is_an_error(train):
    with pytest.raises(oarlock.OarlockError, match="weights of ner have not moved"):
        train({"training.optimizer.learn_rate": 0.0})
    own = {**configs.tiny(["ner"])["components"]["tok2vec"]["model"]}
    with pytest.raises(oarlock.OarlockError, match="tok2vec has had no gradient"):
        train({"components.ner.model.tok2vec": own}, output="deaf")


def test_data_that_does_not_fit_the_config_is_reported_before_the_first_step(
    train, tmp_path, capsys
):
    (tmp_path / "t.conll").write_text("Ada B-PER\nrows O\n")
    with pytest.raises(oarlock.InputError, match="tagger has nothing to learn from"):
        train({"paths.train": str(tmp_path / "t.conll")}, ("tagger", "ner"))
    result = train({"paths.train": str(tmp_path / "t.conll")}, dry_run=True, gpus=4)
    assert "labels that only the dev set has: LOC" in capsys.readouterr().err
    assert result.model_best is None and not (tmp_path / "out/trainings").exists()


def custom_tagger(mean):
    model = {"@architectures": "spacy.Tagger.v2", "tok2vec": configs.LISTENER}
    block = {"factory": "custom_tagger", "model": model, "mean": mean}
    return {"components.tagger": block, "training.batcher.size": 300, "training.max_steps": 20}


def test_a_component_whose_gradient_does_not_add_up_is_found_at_the_start(train, capsys):
    with pytest.raises(oarlock.InputError, match=r"gradient of tagger.*--ranks 1"):
        train(custom_tagger(mean=True), ("tagger",), code=FAULTS)
    assert (
        train(custom_tagger(mean=True), ("tagger",), "chosen", code=FAULTS, ranks=None).ranks == 1
    )
    assert "Training with one rank" in capsys.readouterr().err
    assert train(custom_tagger(mean=False), ("tagger",), "sum", code=FAULTS).ranks == 2


CUSTOM = """
import json, os, random, spacy
from spacy.training import Corpus

@spacy.registry.readers("reversed")
def reader(path: str):
    return lambda nlp: reversed(list(Corpus(path)(nlp)))

@spacy.registry.batchers("by_text")
def batcher():
    def batch(examples):
        return spacy.util.minibatch([eg for eg in examples if "Eir" not in eg.text], 6)
    return batch

@spacy.registry.augmenters("sometimes_twice")
def augmenter():
    return lambda nlp, example: [example] * random.choice([1, 2])

@spacy.registry.callbacks("stamp")
def stamp():
    def before_to_disk(nlp):
        nlp.meta["stamped"] = True
        return nlp
    return before_to_disk

@spacy.registry.loggers("to_file")
def logger(file: str):
    def setup(nlp, stdout, stderr):
        def log(info):
            if info:
                saved = spacy.load(info["output_path"]).meta["performance"]["ents_f"]
                with open(file, "a") as out:
                    on_disk = abs(saved - info["score"]) < 1e-9
                    print(json.dumps([os.getpid(), info["step"], on_disk]), file=out)
        return log, lambda: None
    return setup
"""


@pytest.mark.parametrize("epochs", [0, slow(-1)])
def test_custom_functions_are_used_and_stay_repeatable(train, annotated, tmp_path, epochs):
    (tmp_path / "code.py").write_text(CUSTOM)
    changes = {
        "corpora.dev": {"@readers": "reversed", "path": annotated["paths.dev"]},
        "corpora.train.augmenter": {"@augmenters": "sometimes_twice"},
        "training.batcher": {"@batchers": "by_text"},
        "training.before_to_disk": {"@callbacks": "stamp"},
        "training.logger": {"@loggers": "to_file", "file": str(tmp_path / "log")},
        "training.max_epochs": epochs,
    }
    result = train(changes, code=tmp_path / "code.py")
    assert result.best_score > 0.6 and spacy.load(result.model_best).meta["stamped"]
    pids, steps, on_disk = zip(
        *map(json.loads, (tmp_path / "log").read_text().splitlines()), strict=True
    )
    assert len(set(pids)) == 1 and steps == (0, 10, 20, 30, 40) and all(on_disk)

    for steps in (13, 40):
        train(
            {**changes, "training.max_steps": steps},
            output="again",
            code=tmp_path / "code.py",
            workers=1,
        )
    assert outcome(tmp_path / "again") == outcome(tmp_path / "out")


def test_sourced_components_are_frozen_or_trained_on(train, tmp_path):
    base = train(pipeline=("tagger", "ner"), output="base").model_best
    changes = {
        "components.tok2vec": {"source": base},
        "components.tagger": {"source": base},
        "components.ner": {"source": base, "replace_listeners": ["model.tok2vec"]},
        "training.frozen_components": ["tok2vec", "tagger"],
    }
    before, after = weights(base), weights(train(changes, ("tagger", "ner")).model_last)
    assert [name for name in before if before[name] != after[name]] == ["ner"]
    assert state(tmp_path / "out")["evaluations"][0]["score"] > 0.8


@pytest.mark.slow
def test_two_trainings_that_share_a_cluster_both_finish(supervised, tmp_path):
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda name: supervised(output=name), ["one", "two"]))
    assert outcome(tmp_path / "one") == outcome(tmp_path / "two")


@pytest.mark.slow
def test_plain_spacy_trains_from_a_corpus(annotated, tmp_path):
    oarlock.preprocess(annotated["paths.train"], tmp_path / "corpus")
    reader = {
        "corpora.train.@readers": "oarlock.Corpus.v1",
        "paths.train": str(tmp_path / "corpus"),
    }
    configs.tiny(["ner"], annotated, reader).to_disk(tmp_path / "ours.cfg")
    configs.tiny(["ner"], annotated).to_disk(tmp_path / "theirs.cfg")
    for name in ("ours", "theirs"):
        commands.spacy("train", tmp_path / f"{name}.cfg", "-o", tmp_path / name)
    assert outcome(tmp_path / "ours") == outcome(tmp_path / "theirs")


def test_parsers_end_with_the_actions_that_spacy_gives_them(train, annotated, tmp_path):
    ours = train({"training.max_steps": 3}, ("parser", "ner")).model_last
    spacy_train(tmp_path / "out.cfg", tmp_path / "theirs", overrides=annotated)
    one, other = map(spacy.load, (ours, tmp_path / "theirs/model-last"))
    for name in ("parser", "ner"):
        assert one.get_pipe(name).move_names == other.get_pipe(name).move_names


@pytest.mark.slow
def test_examples_that_are_built_for_each_use_train_like_kept_ones(train, tmp_path, monkeypatch):
    pipeline = ("morphologizer", "trainable_lemmatizer", "parser", "ner", "spancat", "textcat")
    train({"training.max_steps": 25}, pipeline)
    monkeypatch.setattr(examples, "KEPT_TOKENS", 100)
    train({"training.max_steps": 25}, pipeline, output="built")
    assert outcome(tmp_path / "built") == outcome(tmp_path / "out")


def test_labels_that_come_late_are_spacys_and_no_other_document_is_built(
    train, tmp_path, monkeypatch
):
    docs = documents.make(150, seed=4)
    for at, label in ((70, "Z$"), (140, "A")):
        doc, span = docs[at], docs[at][:1]
        span.label_, doc[0].tag_ = label, label
        doc[1].set_morph(f"Late={label[0]}")
        doc.spans["sc"], doc.cats[label] = [span], 0.0
        doc.set_ents([span])
    paths = {"paths.train": str(documents.save(docs, tmp_path / "late.spacy"))}
    built, build = [], examples.to_doc
    monkeypatch.setattr(examples, "KEPT_TOKENS", 20)
    monkeypatch.setattr(examples, "to_doc", lambda *given: built.append(1) or build(*given))
    pipeline = ("tagger", "morphologizer", "ner", "spancat")
    ours = spacy.load(train({"training.max_steps": 1, **paths}, pipeline).model_last)
    config = spacy.util.load_config(
        tmp_path / "out.cfg", {**paths, "paths.dev": paths["paths.train"]}
    )
    theirs = init_nlp(config)
    assert ours.pipe_labels == theirs.pipe_labels and "Z$" in ours.pipe_labels["spancat"]
    assert ours.get_pipe("ner").move_names == theirs.get_pipe("ner").move_names
    assert len(built) < 2 * len(docs)  # spaCy goes through them twice for each component.


def test_a_short_sample_in_place_of_long_documents_changes_nothing(train, tmp_path, monkeypatch):
    pipeline = ("tagger", "morphologizer", "ner", "spancat", "textcat")
    train({"training.max_steps": 2}, pipeline)
    monkeypatch.setattr(labels, "SAMPLED_TOKENS", 30)
    seen, initialize = [], Tok2Vec.initialize

    def noting(self, get_examples, **more):
        seen.extend(map(len, islice(get_examples(), 10)))
        initialize(self, get_examples, **more)

    monkeypatch.setattr(Tok2Vec, "initialize", noting)
    train({"training.max_steps": 2}, pipeline, output="short")
    assert outcome(tmp_path / "short") == outcome(tmp_path / "out") and set(seen) == {3}


def test_a_model_that_is_too_large_to_copy_is_saved_and_resumed_alike(train, tmp_path, monkeypatch):
    train({"training.max_steps": 20})
    monkeypatch.setattr(Cpu, "most_copied_bytes", 0)
    monkeypatch.delattr(checkpoints, "_write_arrays")
    for steps in (10, 20):
        train({"training.max_steps": steps}, output="large")
    assert weights(tmp_path / "large/model-last") == weights(tmp_path / "out/model-last")


@pytest.mark.slow
def test_custom_functions_reach_real_ranks(supervised, annotated, tmp_path):
    test_custom_functions_are_used_and_stay_repeatable(supervised, annotated, tmp_path, 0)
