"""A run whose config reads its data itself, and the run's other choices about data."""

import json

import fsspec
import pandas
import pytest
import spacy
from numpy.random import default_rng

import oarlock
from oarlock import InputError
from support import configs
from support.corpora import jsonl

pytestmark = pytest.mark.usefixtures("in_process")
CODE = """
import json, fsspec, spacy
from spacy.training import Example

@spacy.registry.readers("lines")
def lines(path: str, shout: bool = False):
    def read(nlp):
        for file in fsspec.open_files(path):
            with file as stream:
                for record in map(json.loads, stream):
                    text = record["text"] + " !" if shout else record["text"]
                    yield Example.from_dict(nlp.make_doc(text), {"entities": record["spans"]})
    return read

@spacy.registry.batchers("noting")
def noting(log: str):
    def batch(examples):
        examples = list(examples)
        with open(log, "a") as file:
            file.writelines(example.text + "\\n" for example in examples)
        return [examples]
    return batch
"""


def records(numbers):
    return jsonl(*({"text": f"Ada sails {n} miles", "spans": [[0, 3, "PER"]]} for n in numbers))


@pytest.fixture
def run(tmp_path):
    (tmp_path / "code.py").write_text(CODE)
    for name, numbers in (("a", range(40)), ("b", range(40, 60)), ("dev", range(90, 99))):
        (tmp_path / f"{name}.jsonl").write_text(records(numbers))

    def call(more=None, **options):
        own = {
            "corpora.train": {"@readers": "lines", "path": "${paths.train}"},
            "training.batcher": {"@batchers": "noting", "log": str(tmp_path / "seen")},
            "training.max_steps": 1,
        }
        configs.tiny(["ner"], own, more or {}).to_disk(tmp_path / "config.cfg")
        files = {"config": tmp_path / "config.cfg", "code": tmp_path / "code.py"}
        return oarlock.run(**files, output=tmp_path / "out", workers=1, **options)

    return call


def test_it_gets_every_file_and_nothing_that_is_held_out(run, tmp_path):
    run(train=[tmp_path / "a.jsonl", tmp_path / "b.jsonl"])
    seen = set((tmp_path / "seen").read_text().splitlines())
    held = set(pandas.read_parquet(tmp_path / "out/corpus/dev")["text"])
    assert held and not seen & held and len(seen | held) == 60


def test_one_that_reads_other_files_gets_no_dev_text_and_no_gate(run, tmp_path):
    (tmp_path / "other.jsonl").write_text(records(range(80, 99)))
    data = {"train": tmp_path / "a.jsonl", "dev": tmp_path / "dev.jsonl"}
    elsewhere = {"corpora.train.path": str(tmp_path / "other.jsonl")}
    run(elsewhere, **data)
    seen = set((tmp_path / "seen").read_text().splitlines())
    assert seen == {f"Ada sails {n} miles" for n in range(80, 90)}
    with pytest.raises(InputError, match=r"the gate cannot tell.*paths\.train"):
        run(elsewhere, **data, gate={}, dry_run=True)
    named = {"corpora.train.path": str(data["train"])}
    assert run(named, **data, gate={}, dry_run=True).data["test"]["docs"]


@pytest.mark.parametrize("given", ["list", "glob", "url"])
def test_an_edit_to_any_of_its_files_starts_a_new_training(run, tmp_path, given):
    last = "memory://data/b.jsonl" if given == "url" else str(tmp_path / "b.jsonl")
    train = {"list": [tmp_path / "a.jsonl", last], "glob": tmp_path / "[ab]*.jsonl", "url": last}[
        given
    ]
    for numbers in (range(20), range(21)):
        with fsspec.open(last, "w") as file:
            file.write(records(numbers))
        reused = [run(train=train, dev=tmp_path / "dev.jsonl").reused for _ in range(2)]
        assert reused == [False, True]


@pytest.mark.parametrize(
    ("more", "options", "message"),
    [
        ({"corpora.train.shout": True}, {}, "cannot be kept apart. Give --dev"),
        ({"training.max_epochs": -1}, {}, "none can be held out. Give --dev"),
        ({}, {"rename": {"PER": "P"}}, "--rename has no effect"),
        ({}, {"overrides": {"paths.train": "other"}}, "takes its data from --train"),
    ],
)
def test_what_cannot_reach_it_is_refused(run, tmp_path, more, options, message):
    with pytest.raises(InputError, match=message):
        run(more, train=tmp_path / "a.jsonl", **options)
    assert run(more, train=tmp_path / "a.jsonl", dev=tmp_path / "dev.jsonl").model_best


@pytest.mark.parametrize("in_two_steps", [False, True])
def test_the_pieces_of_a_document_stay_on_one_side(tmp_path, in_two_steps):
    texts = [" ".join(f"Ada sails {n}x{m} ." for m in range(5)) for n in range(80)]
    file = tmp_path / "a.json"  # All on one line.
    file.write_text(json.dumps([{"text": text, "spans": [[0, 3, "PER"]]} for text in texts]))
    given = {"train": file, "max_tokens": 4}
    if in_two_steps:
        given = {"train": oarlock.preprocess(file, tmp_path / "corpus", max_tokens=4).corpus}
    oarlock.run(**given, output=tmp_path / "out", dry_run=True, workers=1)
    train, dev = (pandas.read_parquet(tmp_path / "out/corpus" / role) for role in ("train", "dev"))
    documents = [set(side["text"].str.extract(r"(\d+)x")[0]) for side in (train, dev)]
    assert len(train) + len(dev) == 400 and all(documents) and not set.intersection(*documents)


@pytest.mark.parametrize("labels", [{"spans": [[0, 3, "PER"]]}, {}])
def test_vectors_are_used_by_a_generated_config(tmp_path, labels):
    nlp = spacy.blank("en")
    for word in ("Ada", "sails"):
        nlp.vocab.set_vector(word, default_rng(len(word)).random(8, "float32"))
    nlp.to_disk(tmp_path / "vectors")
    made = ({"text": f"Ada sails {n}", **(labels or {"label": "AB"[n % 2]})} for n in range(60))
    (tmp_path / "a.jsonl").write_text(jsonl(*made))
    overrides = {"paths.vectors": str(tmp_path / "vectors"), "training.max_steps": 1}
    result = oarlock.run(train=tmp_path / "a.jsonl", output=tmp_path / "out", overrides=overrides)
    model = spacy.load(result.model_best)
    before = model("Ada sails").tensor.copy()
    model.vocab.vectors.data[:] = 0
    assert (model("Ada sails").tensor != before).any()
    assert model.get_pipe("tok2vec").listening_components == model.pipe_names[1:]


def test_no_score_is_given_for_what_the_data_does_not_annotate(corpora, tmp_path):
    configs.tiny(["parser", "ner"], corpora, {"training.max_steps": 5}).to_disk(tmp_path / "b.cfg")
    base = oarlock.train(tmp_path / "b.cfg", tmp_path / "base", workers=1).model_best
    (tmp_path / "a.conll").write_text("Oslo B-LOC\n\nAda B-PER\nsails O\n\n")
    (tmp_path / "b.conll").write_text("Riga B-LOC\n\nEir B-PER\nsails O\n\n")
    data = {"train": tmp_path / "a.conll", "dev": tmp_path / "b.conll"}
    steps = {"training.max_steps": 1}
    result = oarlock.run(**data, base=base, output=tmp_path / "out", overrides=steps, workers=1)
    for scores in (result.scores, spacy.load(result.model_best).meta["performance"]):
        assert not scores.get("sents_f") and scores["ents_f"] is not None
    assert result.scores["dep_las"] is None and "sents_f" not in result.scores["intervals"]
    with pytest.raises(InputError, match="is for 'xx'"):
        oarlock.run(**data, base=base, output=tmp_path / "other", lang="de", workers=1)
