"""Reviewed records that replace those of the data, and copies that disagree."""

import json
import random

import pytest

import oarlock
from oarlock import InputError
from oarlock.corpus.manifest import Corpus
from oarlock.corpus.marks import marks_of, span_marks
from oarlock.corpus.schema import DOC_COLUMNS, SCHEMA
from oarlock.storage.location import Location
from support import topics

pytestmark = pytest.mark.usefixtures("in_process")
DATA = [
    {"id": 1, "text": "Nike sells shoes", "spans": [[0, 4, "BRAND"]], "channel": "web"},
    {"id": 2, "text": "I like Gucci", "spans": []},
    {"id": 3, "text": "Apple pie is sweet", "spans": [[0, 5, "BRAND"]]},
    {"id": 4, "text": "spam spam", "spans": []},
]


def rows_of(corpus):
    return list(Corpus.open(Location.of(corpus)).rows(SCHEMA.names))


def labels_of(corpus):
    found = []
    for row in rows_of(corpus):
        marks = marks_of(row)
        spans = [row["text"][mark.start : mark.end] for mark in span_marks(marks)]
        found.append((row["text"], spans + [mark.label for mark in marks if mark.kind == "cats"]))
    return found


def corrected(folder, corrections, data=DATA, **options):
    data = topics.save(data, folder / "data.jsonl") if isinstance(data, list) else data
    given = topics.save(corrections, folder / "reviewed.jsonl")
    return oarlock.preprocess(data, folder / "corpus", corrections=given, **options)


def test_labels_are_added_and_removed_and_a_record_is_rejected_in_place(tmp_path, capsys):
    result = corrected(
        tmp_path,
        [
            {"text": "spam spam", "answer": "reject"},
            {"text": "Apple pie is sweet", "answer": "accept"},
            {"text": "I like Gucci", "spans": [[7, 12, "BRAND"]], "answer": "accept"},
            {"text": "Nike sells shoes", "spans": [], "answer": "ignore"},
            {"text": "Never seen", "spans": [], "answer": "accept"},
        ],
    )
    assert labels_of(result.corpus) == [
        ("Nike sells shoes", ["Nike"]),
        ("I like Gucci", ["Gucci"]),
        ("Apple pie is sweet", []),
    ]
    assert rows_of(result.corpus)[2]["ents"] == ["O"] * 4
    assert result.corrections == {"matched": 3, "unmatched": 1, "unusable": 1}
    assert (result.records, result.dropped, result.rejected) == (4, 1, 0)
    said = capsys.readouterr().err
    assert "3 matched, 1 did not" in said and "reviewed.jsonl, line 5" in said


def test_removing_every_label_needs_no_other_correction_to_show_their_kind(tmp_path):
    result = corrected(tmp_path, [{"text": "Nike sells shoes", "answer": "accept"}])
    first = rows_of(result.corpus)[0]
    assert (first["ents"], first["id"], json.loads(first["meta"])) == (
        ["O"] * 3,
        "1",
        {"channel": "web"},
    )


def test_an_id_finds_a_record_whose_text_is_mended_but_not_one_that_is_renumbered(tmp_path):
    mended = {"id": 3, "text": "Adidas is new", "spans": [[0, 6, "BRAND"]]}
    renumbered = {"id": 1, "text": "I like Gucci", "spans": [[7, 12, "BRAND"]]}
    assert labels_of(corrected(tmp_path, [mended, renumbered]).corpus)[:3] == [
        ("Nike sells shoes", ["Nike"]),
        ("I like Gucci", ["Gucci"]),
        ("Adidas is new", ["Adidas"]),
    ]


def test_an_id_that_several_texts_have_corrects_none(tmp_path):
    data = [*DATA, {"id": 1, "text": "Another first", "spans": []}]
    result = corrected(tmp_path, [{"id": 1, "text": "Which", "spans": []}], data)
    assert result.corrections["unmatched"] == 1 and result.docs == 5


def test_corrected_entities_leave_a_treebanks_tags_and_tokens(tmp_path):
    lines = [
        "1\tSan-Remo\t_\tPROPN\t_\t_\t2\tnsubj\t_\t_",
        "2\tsings\t_\tVERB\t_\t_\t0\troot\t_\t_",
    ]
    (data := tmp_path / "data.conllu").write_text("\n".join(lines) + "\n\n")
    result = corrected(tmp_path, [{"text": "San-Remo sings", "spans": [[0, 8, "LOC"]]}], data)
    (row,) = rows_of(result.corpus)
    assert (row["ents"], row["pos"], row["heads"]) == (["B-LOC", "O"], ["PROPN", "VERB"], [1, 1])


@pytest.mark.parametrize("is_corpus", [False, True])
def test_a_class_is_corrected_in_a_table_or_a_corpus(tmp_path, is_corpus):
    (data := tmp_path / "data.csv").write_text("text,label\nhello,A\nbye,B\nwhat,C\n")
    if is_corpus:
        data = oarlock.preprocess(data, tmp_path / "first").corpus
    options = [{"id": label} for label in "ABC"]
    choice = {"text": "hello", "options": options, "accept": ["B"], "answer": "accept"}
    result = corrected(tmp_path, [choice, {"text": "bye", "label": "C"}], data)
    assert labels_of(result.corpus) == [("hello", ["B"]), ("bye", ["C"]), ("what", ["C"])]
    assert all(len(row["cats"]) == 3 for row in rows_of(result.corpus))


def test_an_excerpt_of_a_long_record_is_corrected(tmp_path):
    data = [{"text": "Nike sells shoes. Gucci sells bags.", "spans": [[0, 4, "BRAND"]]}]
    fix = {"text": "Gucci sells bags.", "spans": [[0, 5, "BRAND"]]}
    result = corrected(tmp_path, [fix], data, max_tokens=4)
    assert [labels for _, labels in labels_of(result.corpus)] == [["Nike"], ["Gucci"]]


def test_corrections_among_the_data_are_refused(tmp_path):
    topics.save(DATA, tmp_path / "data.jsonl")
    fixes = topics.save(DATA[:1], tmp_path / "fixes.jsonl")
    with pytest.raises(InputError, match="both data and a correction"):
        oarlock.preprocess(tmp_path, tmp_path / "corpus", corrections=fixes)


@pytest.mark.parametrize("tool", ["prodigy", "doccano"])
@pytest.mark.parametrize("task", ["ents", "labels"])
def test_an_export_of_the_right_labels_mends_any_wrong_ones(tmp_path, task, tool):
    draw, right = random.Random(0), topics.records(task, 40, 1)
    key = "spans" if task == "ents" else "label"
    wrong = [{**one, key: draw.choice(right)[key][:1]} for one in right]
    wanted = oarlock.preprocess(topics.save(right, tmp_path / "right.jsonl"), tmp_path / "right")
    oarlock.export(wanted.corpus, file := tmp_path / "export.jsonl", to=tool)
    answer = {"answer": "accept"} if tool == "prodigy" else {}
    reviewed = [json.loads(line) | answer for line in file.read_text().splitlines()]
    draw.shuffle(reviewed)
    assert labels_of(corrected(tmp_path, reviewed, wrong).corpus) == labels_of(wanted.corpus)


def test_a_run_corrects_every_set_and_an_empty_folder_is_no_fault(tmp_path):
    sets = {"train": topics.records("class", 60, 1), "test": topics.records("class", 20, 2)}
    files = {role: topics.save(some, tmp_path / f"{role}.jsonl") for role, some in sets.items()}
    (reviewed := tmp_path / "reviewed").mkdir()
    options = {"output": tmp_path / "out", "lang": "xx", "corrections": reviewed, **files}
    assert oarlock.run(**options).corrections is None
    topics.save(
        [{**some[0], "answer": "reject", "label": []} for some in sets.values()],
        reviewed / "a.jsonl",
    )
    result = oarlock.run(**options)
    assert result.corrections["matched"] == 2
    assert (
        result.data["train"]["docs"] + result.data["dev"]["docs"],
        result.data["test"]["docs"],
    ) == (59, 19)
    assert oarlock.run(**options).unchanged


def test_of_copies_that_disagree_the_later_annotated_one_is_kept(tmp_path, capsys):
    first = topics.save(DATA, tmp_path / "a.jsonl")
    later = topics.save([{**DATA[0], "spans": []}, DATA[2]], tmp_path / "b.jsonl")
    (raw := tmp_path / "c.txt").write_text("Nike sells shoes\n")
    result = oarlock.preprocess([first, later, raw], tmp_path / "corpus", dedupe=True)
    rows = rows_of(result.corpus)
    assert [(row["id"], row["file"][-7]) for row in rows] == [*zip("2341", "aaab", strict=True)]
    assert "The later copy of each is kept" in capsys.readouterr().err


@pytest.mark.parametrize("tool", ["prodigy", "doccano"])
def test_a_review_that_confirms_the_tags_changes_no_data(tmp_path, tool):
    data = tmp_path / "data.conll"
    data.write_text("Nike B-BRAND\nsells O\n. O\n\nNo O\nname O\n\nBo B-PER\nLund I-PER\n")
    oarlock.export(data, review := tmp_path / "review.jsonl", to=tool)
    plain = oarlock.preprocess(data, tmp_path / "plain")
    reviewed = oarlock.preprocess(data, tmp_path / "reviewed", corrections=review)
    before, after = (Corpus.open(Location.of(one.corpus)) for one in (plain, reviewed))
    assert list(after.rows(DOC_COLUMNS)) == list(before.rows(DOC_COLUMNS))
    assert after.fingerprint == before.fingerprint


def test_a_correction_may_nest_spans_where_the_data_has_tags(tmp_path):
    (data := tmp_path / "data.conll").write_text("Bo B-ORG\nLund I-ORG\nLtd I-ORG\n")
    nested = {"text": "Bo Lund Ltd", "spans": [[0, 11, "ORG"], [0, 7, "PER"]]}
    (row,) = rows_of(corrected(tmp_path, [nested], data).corpus)
    assert {span["label"] for span in row["spans"][0]["spans"]} == {"ORG", "PER"}
