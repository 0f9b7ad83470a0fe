"""Frames, Docs, a Language and a Config, where the functions otherwise take paths."""

import dask.dataframe as dd
import pandas
import pyarrow as pa
import pytest
import spacy

import oarlock
from oarlock import InputError
from support import configs, documents
from support.corpora import Read
from support.training import outcome, unsupervised

DOCS = documents.make(60, seed=6)
FRAME = pandas.DataFrame(
    {
        "Text": [doc.text for doc in DOCS],
        "spans": [[(e.start_char, e.end_char, e.label_) for e in doc.ents] for doc in DOCS],
        "label": pandas.Categorical(max(doc.cats, key=doc.cats.get) for doc in DOCS),
    },
    index=pandas.Index(range(160, 100, -1), name="id"),
)
LOADS = """
import os
from spacy.language import Language

@Language.factory("counted")
def counted(nlp, name):
    with open({!r}, "a") as file:
        print(os.getppid(), file=file)
    return lambda doc: doc
"""


@pytest.fixture(scope="module")
def model(corpora, tmp_path_factory):
    config = configs.tiny(["ner", "textcat"], corpora)
    with unsupervised():
        return oarlock.train(config, tmp_path_factory.mktemp("model") / "out", workers=1).model_best


def as_arrow(frame):
    spans = [[dict(zip(("start", "end", "label"), s, strict=True)) for s in r] for r in frame.spans]
    return pa.Table.from_pandas(frame.assign(spans=spans).reset_index())


@pytest.mark.parametrize(
    "make", [lambda f: f, as_arrow, lambda f: dd.from_pandas(f, 3, sort=False)]
)
def test_each_kind_of_frame_reads_as_its_documents(in_process, tmp_path, make):
    found = Read(oarlock.preprocess(make(FRAME), tmp_path / "corpus"))
    assert found.ents == [[(e.text, e.label_) for e in doc.ents] for doc in DOCS]
    assert found.cats == [doc.cats for doc in DOCS] and found.column("id")[0] == "160"
    assert [path.name for path in tmp_path.iterdir()] == ["corpus"]


def test_docs_and_a_config_train_as_their_files_do_and_are_reused(in_process, tmp_path):
    config, file = configs.tiny(["ner"], {"training.max_steps": 5}), tmp_path / "docs.spacy"
    config.to_disk(tmp_path / "config.cfg")
    documents.save(DOCS, file)
    dev = documents.make(20, seed=5)
    dev_file = documents.save(dev, tmp_path / "dev.spacy")
    oarlock.run(train=file, dev=dev_file, config=tmp_path / "config.cfg", output=tmp_path / "a")
    for reused in (False, True):
        result = oarlock.run(train=iter(DOCS), dev=dev, config=config, output=tmp_path / "b")
        assert result.reused == reused
    assert outcome(tmp_path / "a") == outcome(tmp_path / "b")
    scores = oarlock.evaluate(spacy.load(result.model_best), dev).scores
    assert scores["ents_f"] == result.scores["ents_f"] > 0


def assert_as_spacy(model, frame):
    docs = spacy.load(model).pipe(frame["Text"])
    for doc, row in zip(docs, frame.itertuples(), strict=True):
        ents = [(e["start"], e["end"], e["label"], e["text"]) for e in row.ents]
        assert ents == [(e.start_char, e.end_char, e.label_, e.text) for e in doc.ents]
        assert row.label == max(doc.cats, key=doc.cats.get) and 0 < row.score <= 1


def test_a_frame_comes_back_with_its_index_and_columns(in_process, model):
    frame = FRAME.set_axis([7] * len(FRAME))
    found = oarlock.annotate(spacy.load(model), frame)
    assert list(found) == ["Text", "spans", "input_label", "ents", "label", "score"]
    assert found.index.equals(frame.index) and list(frame) == list(FRAME)
    assert_as_spacy(model, found)
    table = oarlock.annotate(model, as_arrow(FRAME))
    assert table["ents"].to_pylist() == found["ents"].tolist()
    gaps = oarlock.annotate(model, pandas.Series([None, " ", "Ada sails."]))
    assert gaps["ents"][:2].tolist() == [None, []] and gaps["label"].isna().tolist() == [1, 1, 0]
    assert oarlock.annotate(model, frame[:0]).shape == (0, 6)


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        (FRAME[["label"]], {}, "no column 'text', only 'label'"),
        (pandas.Series(["a", 5]), {}, "position 1: it is a int"),
        (FRAME, {"pick": 3}, "pick has no effect"),
        ("texts.txt", {}, "Give an output"),
        ([{"text": "a"}], {"output": "never.csv"}, "holds a dict"),
        (FRAME[:0], {"output": "never.csv"}, "has no rows"),
    ],
)
def test_what_cannot_be_annotated_is_refused(in_process, model, inputs, options, message):
    with pytest.raises(InputError, match=message):
        oarlock.annotate(model, inputs, **options)


@pytest.mark.slow
def test_a_dask_frame_is_lazy_and_each_worker_loads_the_model_once(client, model, tmp_path):
    (code := tmp_path / "code.py").write_text(LOADS.format(str(loads := tmp_path / "loads")))
    exec(code.read_text(), {})
    (nlp := spacy.load(model)).add_pipe("counted")
    nlp.to_disk(tmp_path / "model")
    loads.unlink()
    frame = dd.from_pandas(FRAME[["Text"]].sort_index(), 12)
    lazy = oarlock.annotate(tmp_path / "model", frame, code=code)
    assert not loads.exists() and lazy.divisions == frame.divisions
    workers = list(client.scheduler_info()["workers"])[:2]
    found = client.compute(lazy[lazy["score"] > 0], workers=workers).result()
    parents = loads.read_text().split()
    assert len(found) == len(FRAME) and len(parents) == len(set(parents))
    assert_as_spacy(model, found)
    lazy.to_parquet(tmp_path / "out", compute_kwargs={"scheduler": client})
    assert_as_spacy(model, pandas.read_parquet(tmp_path / "out"))


def test_map_takes_frames(tmp_path):
    for name, frame in (
        ("a", FRAME[["Text"]]),
        ("b", dd.from_pandas(FRAME[["Text"]], 12, sort=False)),
    ):
        oarlock.map(lambda batch: batch, frame, tmp_path / name, workers=1)
        assert pandas.read_parquet(tmp_path / name)["Text"].tolist() == FRAME["Text"].tolist()
