"""Each option for reading has its effect or is refused, and each remedy works."""

import gzip
import re
from dataclasses import fields

import pytest
import spacy

import oarlock
from oarlock import InputError, spec
from oarlock.corpus.manifest import Corpus
from oarlock.corpus.schema import DOC_COLUMNS
from oarlock.preprocess.pieces import key_of
from oarlock.run.data import preprocess
from oarlock.run.job import make_job
from oarlock.run.opening import open_run
from oarlock.storage.location import Location
from support import documents
from support.corpora import jsonl, read, read_path

pytestmark = pytest.mark.usefixtures("in_process")
RECORDS = [
    {"text": "Ada sails. Ben rows.", "spans": [[0, 3, "PER"]]},
    {"text": "Ada sails. Ben rows.", "spans": []},
    {"text": "Nobody came.", "spans": []},
]
EDITS = {
    "rename": {"PER": "WHO"},
    "drop_labels": ["PER"],
    "drop_unlabelled": True,
    "dedupe": True,
    "max_tokens": 3,
}
READING = {
    "encoding": "cp1251",
    "delimiter": ";",
    "text_column": "body",
    "label_columns": ["label"],
    "label_names": ["A"],
}


@pytest.fixture
def kinds(tmp_path):
    """The same documents as each kind of input."""
    corpus = read(tmp_path, "a.jsonl", jsonl(*RECORDS)).folder
    for ending in ("spacy", "conllu"):
        oarlock.export(corpus, tmp_path / f"a.{ending}")
    return {"corpus": corpus, **{e: tmp_path / f"a.{e}" for e in ("jsonl", "spacy", "conllu")}}


def test_these_tests_know_every_option():
    known = {*EDITS, *READING, "format", "strict", "lang", "corrections"}
    assert {one.name for one in fields(spec.Annotations)} == known


@pytest.mark.parametrize("kind", ["corpus", "jsonl", "spacy", "conllu"])
def test_a_run_edits_every_kind_of_input(kinds, kind, tmp_path):
    (other := tmp_path / "dev.conll").write_text("Another O\nBergen B-LOC\n")

    def fingerprint(name, **options):
        given = {"train": kinds[kind], "dev": other, "output": tmp_path / name, **options}
        with open_run(make_job(None, given)) as run:
            return preprocess(run).by_role["train"].fingerprint

    plain = fingerprint("plain")
    (fixes := tmp_path / "fixes.jsonl").write_text(jsonl({**RECORDS[2], "spans": [[0, 6, "PER"]]}))
    edits = {**EDITS, "corrections": fixes}
    assert [
        name for name, value in edits.items() if fingerprint(name, **{name: value}) == plain
    ] == []


@pytest.mark.parametrize("kind", ["corpus", "spacy", "conllu", "jsonl"])
def test_an_option_that_no_file_has_a_use_for_is_refused(kinds, kind, tmp_path):
    used = {"conllu": {"encoding"}, "jsonl": READING.keys() - {"delimiter"}}.get(kind, ())
    for name in READING.keys() - used:
        with pytest.raises(InputError, match="has no effect on"):
            oarlock.preprocess(kinds[kind], tmp_path / "out", **{name: READING[name]})
        with pytest.raises(InputError, match="has no effect on"):
            oarlock.run(train=kinds[kind], output=tmp_path / "run", **{name: READING[name]})


def test_an_option_is_taken_if_one_file_has_a_use_for_it(kinds, tmp_path):
    assert read_path(tmp_path, [kinds["spacy"], kinds["jsonl"]], encoding="cp1251").result.docs == 6


def test_a_label_that_is_to_be_renamed_and_does_not_occur_is_named(kinds, tmp_path):
    said = read_path(tmp_path, kinds["jsonl"], rename={"PERS": "P", "PER": "P"}).result.warnings
    assert any("labelled 'PERS', to be renamed" in line for line in said)


def test_every_column_of_a_doc_counts_in_the_fingerprint():
    row = {"text": "a", "words": ["a"]}
    changes = {"text": "b", "user_data": b"x", "spans": [{"name": "sc", "spans": []}]}
    keys = {key_of({**row, name: changes.get(name, ["x"])})[:2] for name in DOC_COLUMNS}
    assert len(keys - {key_of(row)[:2]}) == len(DOC_COLUMNS)
    assert key_of({**row, "norms": None}) == key_of(row)


def test_user_data_changes_the_fingerprint_but_is_no_conflict(tmp_path):
    found = []
    for source in ("one", "other"):
        docs = documents.make(1, seed=0) + documents.make(1, seed=0)
        docs[0].user_data["source"] = source
        found.append(read_path(tmp_path, documents.save(docs, tmp_path / "a.spacy")).manifest)
    assert found[0]["fingerprint"] != found[1]["fingerprint"]
    assert found[0]["duplicates"] == 1 and found[0]["conflicting_duplicates"] == 0


@pytest.mark.parametrize("damage", ["cut", "flip", "delete", "pieces too"])
def test_a_damaged_corpus_is_repaired_by_the_command_that_made_it(tmp_path, damage):
    file, corpus = documents.save(documents.make(50, seed=0), tmp_path / "a.spacy"), tmp_path / "c"
    oarlock.preprocess(file, corpus)
    whole = list(Corpus.open(Location.of(corpus)).rows())
    (part,) = corpus.glob("part-*")
    data = bytearray(part.read_bytes())
    data[100:110] = bytes(10)
    part.write_bytes(data if damage == "flip" else data[:200])
    if damage == "delete":
        part.unlink()
    for piece in corpus.glob("_oarlock/pieces/*") if damage == "pieces too" else ():
        piece.write_text("x")
    with pytest.raises(InputError, match="missing or damaged"):
        oarlock.export(corpus, tmp_path / "out.jsonl")
    assert not oarlock.preprocess(file, corpus).reused
    assert list(Corpus.open(Location.of(corpus)).rows()) == whole


def test_advice_for_an_option_that_the_command_lacks_can_be_followed(tmp_path):
    (tmp_path / "a.csv").write_text("phrase,label\nhello,A\n")
    spacy.blank("en").to_disk(tmp_path / "model")
    for call in (
        lambda data: oarlock.evaluate(tmp_path / "model", data),
        lambda data: oarlock.export(data, tmp_path / "out.jsonl"),
    ):
        with pytest.raises(InputError, match="--label-column to `oarlock preprocess`"):
            call(tmp_path / "a.csv")
        assert call(read_path(tmp_path, tmp_path / "a.csv", text_column="phrase").folder).docs == 1
    with pytest.raises(InputError) as caught:
        read_path(tmp_path, tmp_path / "a.csv")
    assert "oarlock preprocess" not in str(caught.value)


@pytest.mark.parametrize("no_accel", [False, True])
def test_a_run_of_marks_that_would_stall_the_tokenizer_is_rejected(tmp_path, no_accel):
    tangled = [
        "(" * 200_000,
        "a" + ")" * 9000,
        "a" + "'s" * 9000,
        "a:" * 50_000,
        f"a{'.' * 90_000}a",
    ]
    plain = ["(" + "aB3+/" * 2000 + ").", "字" * 9000, "( " * 9000, "a", "b"]
    content = jsonl(*({"text": text} for text in tangled + plain))
    found = read(tmp_path, "a.jsonl", content, no_accel=no_accel)
    assert found.column("text") == plain
    assert found.kinds == [(line, "too-tangled", "rejected") for line in range(1, 6)]
    spacy.blank("en").to_disk(tmp_path / "model")
    assert (
        oarlock.annotate(tmp_path / "model", tmp_path / "a.jsonl", tmp_path / "out").rejected == 5
    )


@pytest.mark.parametrize("name", ["a.txt.gz", "a.conll.gz", "a.jsonl.gz"])
def test_a_packed_file_of_line_breaks_is_refused(tmp_path, name):
    with pytest.raises(InputError, match=re.escape("over 1,000,000 lines")):
        read(tmp_path, name, gzip.compress(b"\n" * 10**7) * 10)
