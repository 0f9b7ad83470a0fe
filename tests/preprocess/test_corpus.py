"""What a corpus holds, what is reported about it, and the options that change it."""

import duckdb
import pandas
import pytest

import oarlock
from oarlock import spec
from oarlock.corpus.manifest import Corpus
from oarlock.corpus.schema import hash_of
from oarlock.preprocess import sequence
from oarlock.preprocess.splits import Side, Splitter
from oarlock.recipe.checks import overlaps
from oarlock.runtime.cluster import Cluster
from oarlock.storage.location import Location
from support import configs
from support.corpora import jsonl, read, read_path


def marked(text, label="X"):
    return {"text": text, "label": [[0, len(text.split()[0]), label]] if label else []}


def test_pandas_and_duckdb_open_the_folder_as_it_is(tmp_path):
    (tmp_path / "a.jsonl").write_text(jsonl(marked("Oslo now"), {"text": ""}, marked("Riga", None)))
    oarlock.preprocess(tmp_path / "a.jsonl", tmp_path / "corpus")
    assert pandas.read_parquet(tmp_path / "corpus")["text"].tolist() == ["Oslo now", "Riga"]
    rows = duckdb.sql(f"select ents, line from '{tmp_path}/corpus/**/*.parquet'").fetchall()
    assert rows == [(["B-X", "O"], 1), (["O"], 3)]
    problems = pandas.read_json(tmp_path / "corpus/_problems.jsonl", lines=True)
    assert problems[["line", "kind", "action"]].to_numpy().tolist() == [[2, "empty", "rejected"]]


def test_the_tokenizer_is_the_configs_or_the_languages(tmp_path):
    content = jsonl(marked("l'eau can't"))
    configs.tiny(["ner"], {"nlp.lang": "fr"}).to_disk(tmp_path / "fr.cfg")
    french = read(tmp_path, "a.jsonl", content, config=tmp_path / "fr.cfg").column("words")
    assert french == read(tmp_path, "a.jsonl", content, lang="fr").column("words")
    assert french[0][:2] == ["l'", "eau"]
    assert read(tmp_path, "a.jsonl", content).column("words") == [["l'eau", "ca", "n't"]]


@pytest.mark.parametrize("keys_per_pass", [2, 1000])
def test_duplicates_are_reported_and_the_annotated_copy_is_kept(
    tmp_path, monkeypatch, keys_per_pass
):
    monkeypatch.setattr(sequence, "KEYS_PER_PASS", keys_per_pass)
    content = jsonl(marked("a", None), marked("b"), marked("a"), marked("b"), marked("c"))
    kept = read(tmp_path, "a.jsonl", content)
    assert (kept.manifest["duplicates"], kept.manifest["conflicting_duplicates"]) == (2, 1)
    assert kept.result.docs == 5 and any("more than one way" in w for w in kept.result.warnings)
    unique = read(tmp_path, "a.jsonl", content, dedupe=True, strict=True)
    assert unique.ents == [[("b", "X")], [("a", "X")], [("c", "X")]]
    assert unique.kinds == [(1, "duplicate", "dropped"), (4, "duplicate", "dropped")]
    assert (unique.result.records, unique.result.dropped) == (5, 2)


def test_rare_labels_and_unreviewed_runs_are_reported(tmp_path):
    reviewed = [marked(f"w{n}", "X" if n % 2 else None) for n in range(200)] + [
        marked("odd", "Typo")
    ]
    assert len(read(tmp_path, "a.jsonl", jsonl(*reviewed)).result.warnings) == 1
    content = jsonl(*reviewed, *(marked(f"u{n}", None) for n in range(60)))
    rare, run = read(tmp_path, "a.jsonl", content).result.warnings
    assert "Typo (1)" in rare and "60 documents in a row" in run and "line 202" in run
    fixed = read(tmp_path, "a.jsonl", content, rename={"Typo": "X"}, drop_unlabelled=True).result
    assert (fixed.labels["ents"], fixed.docs, fixed.dropped, fixed.warnings) == (
        {"X": 101},
        101,
        160,
        [],
    )


def test_categories_can_be_merged_and_dropped(tmp_path):
    content = "text,label\none,a\ntwo,b\nthree,c\nfour,d\n"
    got = read(tmp_path, "a.csv", content, rename={"b": "a"}, drop_labels=["d"])
    assert got.cats == [{"a": 1, "c": 0}, {"a": 1, "c": 0}, {"a": 0, "c": 1}, {"a": 0, "c": 0}]


def test_the_split_keeps_duplicates_together_and_moves_nothing_as_data_grows(tmp_path):
    def split(count):
        lines = "".join(f"{hash_of(b'%d' % (n % (count // 2)))}\n" for n in range(count))
        whole = Corpus.open(Location.of(read(tmp_path, "a.txt", lines).folder))
        splitter = Splitter(whole, Cluster(spec.ClusterOptions()))
        corpora = {
            role: splitter.part(side, Location.of(tmp_path / role), "Splitting")
            for role, side in (("train", Side(None)), ("dev", Side(0)))
        }
        assert sum(corpus.docs for corpus in corpora.values()) == count and not overlaps(corpora)
        assert f"{corpora['dev'].docs} of" in overlaps({**corpora, "train": whole})[0]
        return [{row["text"] for row in corpus.rows()} for corpus in corpora.values()]

    (train, dev), (more_train, more_dev) = split(600), split(2000)
    assert train < more_train and dev < more_dev and 70 < len(more_dev) < 130


def test_a_corpus_is_an_input_too_and_other_peoples_folders_are_left_alone(tmp_path):
    first = read(tmp_path, "a.jsonl", jsonl({"id": "x", "note": 1, **marked("Oslo now")}))
    assert read_path(tmp_path, first.folder).rows == first.rows
    with pytest.raises(oarlock.InputError, match="holds the input"):
        oarlock.preprocess(tmp_path / "a.jsonl", tmp_path)
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/notes.txt").write_text("keep")
    with pytest.raises(oarlock.InputError, match="which Oarlock did not write"):
        oarlock.preprocess(tmp_path / "a.jsonl", tmp_path / "mine")


def test_a_deleted_part_is_written_again(tmp_path):
    first = read(tmp_path, "a.jsonl", jsonl(marked("Oslo now")))
    next(first.folder.glob("*.parquet")).unlink()
    assert not oarlock.preprocess(tmp_path / "a.jsonl", first.folder).reused
    assert len(pandas.read_parquet(first.folder)) == 1


@pytest.mark.parametrize("other", ["CAFÉ", "cafe\u0301", "café.", "ｃafé"])
def test_labels_that_look_alike_are_reported(tmp_path, other):
    got = read(tmp_path, "a.csv", f"text,label\none,café\ntwo,{other}\nthree,tea\n")
    (warning,) = [warning for warning in got.result.warnings if "look alike" in warning]
    assert ascii(other) in warning and "tea" not in warning
