"""Files and frames whose meaning a reader could change, and refusals whose advice must work."""

import io
import json
import re
import shlex
import warnings
import zipfile
from itertools import chain, permutations

import dask.dataframe
import numpy
import openpyxl
import pandas
import pytest

from oarlock import InputError
from oarlock.formats.record import ReadOptions
from oarlock.preprocess.language import language_of
from oarlock_flows.arguments import parse
from support.corpora import jsonl, read, read_path, workbook

pytestmark = pytest.mark.usefixtures("in_process")
TEXTS = [
    f"the {thing} was {how} today"
    for thing in ("soup", "ferry", "rain")
    for how in ("fine", "late")
]
ROWS = [(text, "good" if "fine" in text else "bad") for text in TEXTS]


def table(rows, delimiter=","):
    return "".join(delimiter.join(map(str, row)) + "\n" for row in rows)


def classes(got):
    return [
        (row["text"], max(cats, key=cats.get)) for row, cats in zip(got.rows, got.cats, strict=True)
    ]


def test_a_file_of_which_most_is_rejected_stops_with_its_commonest_cause(tmp_path):
    rows = [("text", "label"), ROWS[0], ("", "bad"), *[("one, two", "good")] * 5]
    with pytest.raises(InputError, match=r"6 of the 7 records.*5 of them.*line 4.*Put quotes"):
        read(tmp_path, "a.csv", table(rows))
    skipped = [
        {"text": "a", "spans": [], "answer": answer} for answer in ("accept", *["ignore"] * 5)
    ]
    assert read(tmp_path, "a.jsonl", jsonl(*skipped)).result.docs == 1


@pytest.mark.parametrize(
    "header", [("Phrase", "Verdict"), ("remarks", "good"), ("What they said", "x")]
)
@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.xlsx"])
def test_a_header_is_no_document_whatever_its_names(tmp_path, header, name):
    rows = [header, *ROWS]
    content = workbook(one=rows) if name == "a.xlsx" else table(rows, ",\t"[name == "a.tsv"])
    got = read(tmp_path, name, content)
    assert classes(got) == ROWS and "was taken for a header" in got.result.warnings[0]


@pytest.mark.parametrize("title", [[("Weekly report", ""), ("", "")], [("# Exported today",)]])
@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.xlsx"])
def test_a_title_may_stand_above_such_a_header(tmp_path, title, name):
    rows = [*title, ("remarks", "good"), *ROWS]
    content = workbook(one=rows) if name == "a.xlsx" else table(rows, ",\t"[name == "a.tsv"])
    got = read(tmp_path, name, content)
    assert classes(got) == ROWS and "remarks, good" in got.result.warnings[0]


@pytest.mark.parametrize("name", ["a.csv", "a.tsv"])
def test_a_text_below_such_a_header_may_have_several_lines(tmp_path, name):
    rows = [("remarks", "good"), ('"two\nlines here"', "bad"), *ROWS]
    got = read(tmp_path, name, table(rows, ",\t"[name == "a.tsv"]))
    assert classes(got) == [("two\nlines here", "bad"), *ROWS]


@pytest.mark.parametrize("delimiter", [",", ", ", ";", "\t"])
def test_token_rows_without_a_header_read_alike_with_any_delimiter(tmp_path, delimiter):
    sentence = [("Edda", "B-PER"), ("Lunt", "I-PER"), ("rows", "O"), ("on", "O"), ("", "O")]
    got = read(tmp_path, "a.csv", table([("-DOCSTART-", "O"), ("", "O"), *sentence * 3], delimiter))
    assert got.column("text") == ["Edda Lunt rows on"] * 3
    assert got.ents == [[("Edda Lunt", "PER")]] * 3


@pytest.mark.parametrize("pair", [[0, 4], [0.0, 4.0], ["0", "4"]])
def test_a_pair_of_offsets_may_be_spelt_as_any_whole_numbers(tmp_path, pair):
    record = {"text": "Edda rows", "entities": [{"span": pair, "type": "PER"}]}
    assert read(tmp_path, "a.jsonl", jsonl(record)).ents == [[("Edda", "PER")]]


def test_a_short_first_record_is_no_header(tmp_path):
    rows = [("Thanks!", "good"), *ROWS]
    assert classes(read(tmp_path, "a.csv", table(rows))) == rows


def test_single_quotes_hold_a_delimiter_and_an_apostrophe_is_text(tmp_path):
    content = "text,label\n'one, two',A\nit's here,B\n'don''t, ever',A\n"
    assert read(tmp_path, "a.csv", content).column("text") == [
        "one, two",
        "it's here",
        "don't, ever",
    ]
    assert read(tmp_path, "b.csv", "text,label\n'tis so,A\n'Hi',B\n").column("text") == [
        "'tis so",
        "'Hi'",
    ]


def test_a_column_that_is_passed_over_for_the_label_is_named(tmp_path):
    got = read(
        tmp_path, "a.csv", table([("text", "topic", "label"), *((*row, row[1]) for row in ROWS)])
    )
    assert "from 'label', and not from 'topic'" in got.result.warnings[0]


@pytest.mark.parametrize(
    "labelled",
    [
        {"entities": [{"offset": [4, 12], "type": "X"}]},
        {"mentions": [{"span": [4, 12], "label": "X"}]},
        {"entities": [{"start": 1, "stop": 2, "entity": "X", "text": "New York"}]},
        {"entities": [{"start": 1, "end": 3, "label": "X", "text": "New York"}]},
        {"label": {"X": {"New York": [[4, 11]]}}},
        {"entities": {"X": {"New York": [[4, 12]]}}},
        {"entities": [{"offset": 4, "length": 8, "category": "X"}]},
        {"entities": [{"span": [4, 12], "length": 8, "label": "X"}]},
        {"entities": [{"BeginOffset": 4, "EndOffset": 12, "Type": "X"}]},
        {"entities": [{"start": 4, "end": 12, "entity": "X", "value": "NYC"}]},
        {"entities": [{"start": 1, "end": 3, "type": "X", "mention": "New York"}]},
        {"entities": [["X", 4, 12]]},
        {"entities": [[4, 12, "X", "Q60"]]},
        *(
            {"entities": [list(chain(*order))]}
            for place in ([4, 12], [1, 3])
            for order in permutations([place, ["X"], ["New York"]])
        ),
    ],
)
def test_other_ways_to_give_a_spans_place(tmp_path, labelled):
    got = read(tmp_path, "a.jsonl", jsonl({"text": "See New York and New York", **labelled}))
    assert (got.rows[0]["ents"], got.problems) == (["O", "B-X", "I-X", "O", "O", "O"], [])


def test_a_quote_under_any_key_shows_that_an_end_is_the_last_character(tmp_path):
    span = {"start_idx": 3, "end_idx": 4, "type": "L", "entity": "北京"}
    record = {"text": "孙蕾在北京工作", "entities": [span]}
    assert read(tmp_path, "a.jsonl", jsonl(record), lang="zh").ents == [[("北京", "L")]]


@pytest.mark.parametrize("shift", [0, -1])
@pytest.mark.parametrize("has_text", [False, True])
def test_offsets_may_count_a_records_own_tokens(tmp_path, shift, has_text):
    def record(text, *spans):
        entities = [{"start": start, "end": end + shift, "type": "X"} for start, end in spans]
        return {"tokens": text.split(), "entities": entities, "text": text if has_text else None}

    records = [record(f"Edda Lunt rows {how} to Oslo", (0, 2), (5, 6)) for how in "abcde"]
    got = read(tmp_path, "a.jsonl", jsonl(*records, record("Nobody rows", (1, 4))))
    assert got.ents[:5] == [[("Edda Lunt", "X"), ("Oslo", "X")]] * 5
    assert got.rows[5]["ents"] == [None, None]
    assert got.kinds == [(6, "span-not-found", "repaired")]
    assert "counting tokens" in got.result.warnings[0]


def test_offsets_that_fit_as_characters_do_not_count_tokens(tmp_path):
    record = {"tokens": ["Bo", "rows", "to", "Oslo"], "entities": [[0, 2, "X"]]}
    assert read(tmp_path, "a.jsonl", jsonl(record)).ents == [[("Bo", "X")]]


@pytest.mark.parametrize("orient", ["dict", "list", "split", "records", "index"])
def test_a_table_reads_alike_in_each_of_pandas_orientations(tmp_path, orient):
    frame = pandas.DataFrame(ROWS, columns=["text", "label"])
    assert classes(read(tmp_path, "a.json", json.dumps(frame.to_dict(orient)))) == ROWS
    tagged = pandas.DataFrame({"tokens": [["Bo", "sang"], ["Oslo"]]})
    tagged["ner_tags"] = [["B-PER", "O"], ["B-LOC"]]
    got = read(tmp_path, "b.json", json.dumps(tagged.to_dict(orient)))
    assert got.ents == [[("Bo", "PER")], [("Oslo", "LOC")]]


@pytest.mark.parametrize("name", ["a.json", "a.py"])
def test_a_sentence_may_be_a_list_of_tagged_words(tmp_path, name):
    sentences = [[["Bo", "NNP", "B-PER"], ["sang", "VBD", "O"]], [["No", "O"]]]
    content = json.dumps(sentences) if name == "a.json" else f"DATA = {sentences}"
    got = read(tmp_path, name, content)
    assert (got.column("text"), got.ents) == (["Bo sang", "No"], [[("Bo", "PER")], []])


def test_a_list_of_texts_is_not_taken_for_a_sentences_tokens(tmp_path):
    records = [{"text": TEXTS[at : at + 2], "labels": ["good", "bad"]} for at in (0, 2, 4)]
    with pytest.raises(InputError, match=r"line 1: the tokens are whole texts.*Give each text a"):
        read(tmp_path, "a.jsonl", jsonl(*records))


def test_no_text_column_is_advised_where_no_key_holds_a_text(tmp_path):
    with pytest.raises(InputError, match=r"'good', 'bad' .* with a record for each text"):
        read(tmp_path, "a.json", json.dumps({"good": TEXTS[::2], "bad": TEXTS[1::2]}))


@pytest.mark.parametrize(
    ("cells", "labels"),
    [
        (["a, b", "a", "b", "b,c"], ["a", "b", "c"]),
        (["a|b", "a", "b"], ["a", "b"]),
        (["a;b", "a", "b"], ["a", "b"]),
        (["Sea|Boats", "Sea", "Land"], ["Land", "Sea", "Sea|Boats"]),
        (["1,5", "1", "5"], ["1", "1,5", "5"]),
    ],
)
def test_a_cell_holds_several_labels_if_most_of_them_also_stand_alone(tmp_path, cells, labels):
    rows = [("text", "labels"), *zip(TEXTS, cells, strict=False)]
    got = read(tmp_path, "a.tsv", table(rows, "\t"))
    assert list(got.cats[0]) == labels
    assert ("read as several" in got.result.warnings[0]) == (cells[0] not in labels)


@pytest.mark.parametrize("wrap", [tuple, set])
def test_a_cell_may_spell_a_tuple_or_a_set_of_labels(tmp_path, wrap):
    rows = [("text", "labels"), (TEXTS[0], wrap("ab")), (TEXTS[1], wrap("b")), (TEXTS[2], ())]
    got = read(tmp_path, "a.tsv", table(rows, "\t"))
    assert got.cats == [{"a": 1, "b": 1}, {"a": 0, "b": 1}, {"a": 0, "b": 0}]


def test_a_list_without_quotes_is_no_class(tmp_path):
    rows = [("text", "labels"), (TEXTS[0], "[a, b]"), (TEXTS[1], "[b]")]
    with pytest.raises(InputError, match=r"line 2: the classes look like lists.*Put quotes"):
        read(tmp_path, "a.tsv", table(rows, "\t"))


@pytest.mark.parametrize("names", [(), ("x", "y", "z")])
@pytest.mark.parametrize("name", ["a.tsv", "a.jsonl"])
def test_a_list_of_zeros_and_ones_has_a_place_for_each_class(tmp_path, name, names):
    rows = list(zip(TEXTS, [[1, 0, 1], [0, 0, 0], [0, 1.0, 0]], strict=False))
    content = table([("text", "labels"), *rows], "\t")
    if name == "a.jsonl":
        content = jsonl(*({"text": text, "labels": vector} for text, vector in rows))
    got = read(tmp_path, name, content, label_names=names)
    assert got.cats == [dict(zip(names or "012", vector, strict=True)) for _, vector in rows]


def test_lists_of_class_numbers_are_no_vectors(tmp_path):
    records = ({"text": TEXTS[at], "labels": one} for at, one in enumerate([[0, 1], [1], [0]]))
    got = read(tmp_path, "a.jsonl", jsonl(*records))
    assert got.cats == [{"0": 1, "1": 1}, {"0": 0, "1": 1}, {"0": 1, "1": 0}]


def test_a_number_with_and_without_its_decimal_is_named(tmp_path):
    got = read(tmp_path, "a.csv", table([("text", "label"), (TEXTS[0], 1), (TEXTS[1], 1.0)]))
    assert "look alike: '1' and '1.0'" in " ".join(got.result.warnings)


def test_offsets_that_may_count_tokens_from_one_are_refused(tmp_path):
    records = [
        {
            "tokens": f"Edda Lunt rows {how} to Oslo .".split(),
            "entities": [[1, 2, "X"], [6, 6, "X"]],
        }
        for how in "abcde"
    ]
    with pytest.raises(InputError, match="Offsets must count the characters"):
        read(tmp_path, "a.jsonl", jsonl(*records))


def test_offsets_after_an_emoji_count_as_their_tool_does(tmp_path):
    text = "🎉北京工作"
    for labelled in ({"label": [[2, 4, "L"]]}, {"entities": [[1, 3, "L"]]}):
        assert read(tmp_path, "a.jsonl", jsonl({"text": text, **labelled}), lang="zh").ents == [
            [("北京", "L")]
        ]


def test_nested_spans_are_kept_and_not_called_repaired(tmp_path, capsys):
    lines = (
        "New B-ORG B-LOC\nYork I-ORG I-LOC\nRowing I-ORG O\nClub I-ORG O\nwon O O\n\nBo B-PER O\n"
    )
    spans = jsonl({"text": "New York Rowing Club won", "spans": [[0, 20, "ORG"], [0, 8, "LOC"]]})
    for name, content in (("a.conll", lines), ("a.jsonl", spans)):
        got = read(tmp_path, name, content, strict=True)
        assert got.ents[0] == [("New York Rowing Club", "ORG")]
        assert [span["label"] for span in got.rows[0]["spans"][0]["spans"]] == ["LOC", "ORG"]
        assert got.kinds == [(1, "overlap", "kept")]
        assert "0 repaired, 0 rejected, 1 with nested spans" in capsys.readouterr().err


@pytest.mark.parametrize("empty", ["", "\n", ",\n"])
def test_rows_without_a_word_part_sentences(tmp_path, empty):
    rows = f"word,tag\n-DOCSTART-,O\n{empty},O\nBo,B-PER\nsang,O\n,O\nOslo,B-LOC\n"
    got = read(tmp_path, "a.csv", rows)
    assert (got.column("text"), got.problems) == (["Bo sang", "Oslo"], [])


def test_a_workbooks_merged_labels_errors_formulas_and_wider_sheets(tmp_path):
    book = openpyxl.Workbook()
    for row in [("text", "label"), ("a b", "A"), ("c d",), ("e", "#N/A"), ("f", "=B2"), ("g", "B")]:
        book.active.append(row)
    book.active.merge_cells("B2:B3")
    wider = book.create_sheet()
    wider.append(("note", "text", "label"))
    wider.append(("=1+1", "h", "B"))
    book.save(tmp_path / "a.xlsx")
    got = read_path(tmp_path, tmp_path / "a.xlsx")
    assert classes(got) == [("a b", "A"), ("c d", "A"), ("g", "B"), ("h", "B")]
    assert got.kinds == [(4, "bad-cell", "rejected"), (5, "bad-cell", "rejected")]


@pytest.mark.parametrize("labels", [["A"], [[0, 3, "A"]]])
def test_a_partition_without_any_label_is_negative_as_in_pandas(tmp_path, labels):
    frame = pandas.DataFrame({"text": TEXTS, "label": [labels] * 3 + [[]] * 3})
    with dask.config.set({"dataframe.convert-string": False}):
        parted = dask.dataframe.from_pandas(frame, npartitions=2)
        assert read_path(tmp_path, parted).content == read_path(tmp_path, frame).content


def test_a_multi_index_and_numpys_strings_give_their_labels(tmp_path):
    frame = pandas.DataFrame(ROWS, columns=["text", "label"]).assign(part=1)
    assert classes(read_path(tmp_path, frame.set_index(["part", "label"]))) == ROWS
    for wrap in (numpy.array, lambda labels: list(numpy.array(labels))):
        listed = frame.assign(label=[wrap([label]) for _, label in ROWS])
        assert classes(read_path(tmp_path, listed)) == ROWS
        assert classes(read(tmp_path, "a.csv", listed.to_csv(index=False))) == ROWS


def test_a_warning_names_the_frame(tmp_path):
    got = read_path(tmp_path, pandas.DataFrame(ROWS * 2, columns=["text", "label"]))
    assert "such as the inputs frame, line 7" in " ".join(got.result.warnings)


def test_two_members_with_one_name_are_refused(tmp_path):
    with (
        zipfile.ZipFile(data := io.BytesIO(), "w") as archive,
        warnings.catch_warnings(action="ignore"),
    ):
        for text in TEXTS[:2]:
            archive.writestr("a.txt", text)
    with pytest.raises(InputError, match=r"several files called 'a\.txt'"):
        read(tmp_path, "a.zip", data.getvalue())


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ("انا مش عارف هو عايز ايه بس احنا هنروح النهارده", "ar"),
        ("Ez îro diçim bajêr û ew li malê dimîne", "kmr"),
    ],
)
def test_a_language_that_spacy_has_under_another_code(tmp_path, text, code):
    (file := tmp_path / "a.txt").write_text(f"{text}\n" * 40)
    assert language_of([str(file)], ReadOptions()) == code


GERMAN = table([("text", "label"), *((f"Grüße {text}", label) for text, label in ROWS)]).encode()
SPANNED = [{"text": text, "things": [[4, 8, "X"]]} for text in TEXTS[:2] + TEXTS[4:]]
REFUSED = {
    "damaged.csv": (GERMAN.replace("ü".encode(), b"\xfc", 1), 5),
    "two-classes.csv": (
        table((label, text, "ab"[at % 2]) for at, (text, label) in enumerate(ROWS)),
        6,
    ),
    "two-classes.xlsx": (workbook(one=[(text, label, label[0]) for text, label in ROWS]), 6),
    "two-tags.conll": ("Bo B-PER B-NAME\nsang O O\n\nOslo B-LOC B-NAME\nwon O O\n", 2),
    "two-bare.conll": ("Bo PER NAME\nsang O O\nwell O O\n\nOslo LOC NAME\nhas O O\nwon O O\n", 2),
    "other-key.jsonl": (jsonl(*SPANNED), 4),
    "numbers.jsonl": (jsonl({"tokens": ["Bo", "sang"], "ner_tags": [1, 0]}), 1),
}


@pytest.mark.parametrize("name", REFUSED)
def test_the_options_that_a_refusal_advises_give_a_corpus(tmp_path, name):
    content, docs = REFUSED[name]
    with pytest.raises(InputError) as refusal:
        read(tmp_path, name, content)
    advice = re.search(r"(--[a-z-]+ [\w,-]+ ?)+", str(refusal.value))[0]
    options = parse(["preprocess", "-", "-o", "-", *shlex.split(advice)])
    given = {key: options[key] for key in options.keys() - {"command", "inputs", "output"}}
    got = read(tmp_path, name, content, **given)
    assert got.result.docs == docs and got.result.labels
    assert "Ã" not in "".join(got.column("text"))


def test_a_text_column_is_named_as_advised(tmp_path):
    content = jsonl(*({"words_said": text, "label": label} for text, label in ROWS))
    with pytest.raises(InputError, match=r"'words_said'.*--text-column"):
        read(tmp_path, "a.jsonl", content)
    assert classes(read(tmp_path, "a.jsonl", content, text_column="words_said")) == ROWS


def test_several_sets_in_one_object_are_saved_apart_as_advised(tmp_path):
    sets = {"train": ROWS[:4], "val": ROWS[4:5], "test": ROWS[5:]}
    with pytest.raises(InputError, match=r"'train', 'val', 'test'\. Save each as a file"):
        read(tmp_path, "a.json", json.dumps(sets))
    assert classes(read(tmp_path, "train.json", json.dumps(sets["train"]))) == ROWS[:4]
