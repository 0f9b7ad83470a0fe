"""A row is a document, a token or a span, in any container."""

import datetime
import io
import zipfile

import pandas
import pytest

from oarlock import InputError
from oarlock.formats import archive, excel
from support.corpora import jsonl, read, read_path, workbook, zipped

pytestmark = pytest.mark.usefixtures("in_process")
WORDS = [["Ada", "Holt", "saw", "Oslo", "."], ["NA", ",", "7", "rowed", "."], ["To", "Riga", "!"]]
TAGS = [["B-PER", "I-PER", "O", "B-LOC", "O"], ["O"] * 5, ["O", "B-LOC", "O"]]
TEXTS = list(map(" ".join, WORDS))
ENTS = [[("Ada Holt", "PER"), ("Oslo", "LOC")], [], [("Riga", "LOC")]]
NUMBERS = [number for number, words in enumerate(WORDS) for _ in words]
FIRST = [
    f"Sentence: {n}" if not at else None for n, one in enumerate(WORDS) for at in range(len(one))
]
FLAT = {"Word": [w for words in WORDS for w in words], "Tag": [t for tags in TAGS for t in tags]}
SPANS = {"start": [0, None, 3, 13], "end": [8, None, 7, 17], "label": ["PER", None, "LOC", "LOC"]}
TABLES = {
    "lists": {"tokens": WORDS, "ner_tags": TAGS},
    "lists by other names": {"sentence": WORDS, "gold": TAGS},
    "literals": {"text": list(map(repr, WORDS)), "labels": list(map(repr, TAGS))},
    "tags with spaces": {"text": TEXTS, "label": list(map(" ".join, TAGS))},
    "tags with commas": {"sentence": TEXTS, "word_labels": list(map(",".join, TAGS))},
    "tokens with spaces": {"tokens": TEXTS, "tags": list(map(" ".join, TAGS))},
    "token rows": {"sentence_id": NUMBERS, **FLAT},
    "token rows, named once": {"Sentence #": FIRST, "POS": ["NN"] * 13, **FLAT},
    "token rows, by id": {"id": NUMBERS, "text": FLAT["Word"], "label": FLAT["Tag"]},
    "token rows, to a stop": FLAT,
    "span rows": {"text": [*TEXTS, TEXTS[0]], **SPANS},
    "span rows, quoted": {
        "sentence": [*TEXTS, TEXTS[0]],
        "text": ["Ada Holt", None, "Riga", "Oslo"],
        **SPANS,
    },
}
CONTAINERS = {
    "csv": lambda frame, file: frame.to_csv(file),
    "tsv": lambda frame, file: frame.to_csv(file, sep="\t", index=False),
    "xlsx": lambda frame, file: frame.to_excel(file, startrow=2, index=False),
    "parquet": lambda frame, file: frame.to_parquet(file),
    "jsonl": lambda frame, file: frame.to_json(file, orient="records", lines=True),
    "json": lambda frame, file: frame.to_json(file, orient="records", indent=1),
    "columns.json": lambda frame, file: frame.to_json(file),
    "csv.zip": lambda frame, file: frame.to_csv(file, sep=";", index=False),
}


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("table", TABLES)
def test_every_table_in_every_container(tmp_path, table, container):
    if (table, container) == ("token rows, to a stop", "tsv"):
        pytest.skip("those are token columns, whose sentences end at blank lines")
    CONTAINERS[container](pandas.DataFrame(TABLES[table]), file := tmp_path / f"a.{container}")
    got = read_path(tmp_path, file)
    assert (got.column("words"), got.ents, got.cats) == (WORDS, ENTS, [{}] * 3) and not got.problems


@pytest.mark.parametrize("head", ["word,tag\n", ""])
def test_empty_rows_end_sentences(tmp_path, head):
    got = read(tmp_path, "a.csv", head + 'Ada,B-PER\n",",O\nrows,O\n,\nTo,O\nRiga,B-LOC\n\nNo,O\n')
    assert got.column("words") == [["Ada", ",", "rows"], ["To", "Riga"], ["No"]]


def test_a_large_table_of_tokens_is_not_cut_inside_a_sentence(tmp_path):
    rows = (
        {"sentence_id": n // 7, "word": f"w{n}", "tag": "OB-X"[n % 2 : 1 + 3 * (n % 2)]}
        for n in range(7000)
    )
    got = read(tmp_path, "a.jsonl", jsonl(*rows))
    assert set(map(len, got.column("words"))) == {7} and got.column("line")[-1] == 6994


def test_numbered_tags_in_token_rows_need_their_names(tmp_path):
    content = "sentence_id,word,label\n1,Ada,1\n1,rows,0\n1,far,0\n"
    with pytest.raises(InputError, match="--label-names"):
        read(tmp_path, "a.csv", content)
    assert read(tmp_path, "a.csv", content, label_names=["O", "B-PER"]).ents == [[("Ada", "PER")]]


@pytest.mark.parametrize(
    "content",
    [
        "text,start,end,label\nhello there all,1200,1900,A\nfine thanks,2000,2500,B\n",
        "text,start,end,label\nhello there all,1.5,3.25,A\nfine thanks,3.25,4.5,B\n",
        "text,label\nhello,A\nfine,B\n",
    ],
)
def test_times_are_not_spans_and_short_texts_are_not_tokens(tmp_path, content, capsys):
    assert read(tmp_path, "a.csv", content).cats == [{"A": 1, "B": 0}, {"A": 0, "B": 1}]
    assert ("were not read as spans" in capsys.readouterr().err) == ("start" in content)


@pytest.mark.parametrize(
    "line", ["{text}\t{label}", "{label}\t{text}", "{n}\t{text}\t{label}", "{text};{label}"]
)
def test_a_table_without_a_header(tmp_path, line):
    rows = [
        ("Is it open", "question"),
        ("Too slow", "review"),
        ("When do you", "question"),
        ("So bad", "review"),
    ]
    content = "\n".join(line.format(n=n, text=t, label=label) for n, (t, label) in enumerate(rows))
    got = read(tmp_path, "a.txt", content)
    assert got.column("text") == [text for text, _ in rows]
    assert [max(cats, key=cats.get) for cats in got.cats] == [label for _, label in rows]


def test_columns_without_a_header_are_chosen_by_number(tmp_path):
    content = "a,x,one two\na,y,three four\nb,x,five six\na,x,seven eight\n"
    with pytest.raises(InputError, match="--text-column"):
        read(tmp_path, "a.csv", content)
    got = read(tmp_path, "a.csv", content, text_column="3", label_columns=["2"])
    assert got.rows[0]["text"] == "one two" and got.cats[0] == {"x": 1, "y": 0}


def test_a_workbook_with_a_title_gaps_numbers_and_other_sheets(tmp_path):
    head = [None, "Label", "Text"]
    content = workbook(
        About=[["Exported in May"]],
        May=[
            ["Requests"],
            [],
            head,
            [None, 1, "Calm\nsea"],
            [],
            [None, 2.0, datetime.date(2024, 5, 1)],
        ],
        June=[head, [None, "1", 7]],
    )
    got = read(tmp_path, "a.xlsx", content)
    assert got.column("text") == ["Calm\nsea", "2024-05-01", "7"] and got.column("line") == [
        4,
        6,
        2,
    ]
    assert got.result.labels["cats"] == {"1": 2, "2": 1}
    assert "sheets May, June, and not from About" in got.result.warnings[0]


def test_an_archive_is_read_like_a_folder(tmp_path):
    files = {"x/a?.txt": "Ada rows", "x/a?.ann": "T1\tPER 0 3\tAda", "__MACOSX/x/._a": "\0\0"}
    files.update({"README.md": "About", "b.xlsx": workbook(S=[["text"], ["Calm sea"]])})
    got = read(tmp_path, "a.zip", zipped(files))
    assert got.column("text") == ["Calm sea", "Ada rows"] and got.ents[1] == [("Ada", "PER")]
    assert [problem["file"] for problem in got.problems] == [f"{tmp_path}/a.zip/README.md"]


@pytest.mark.parametrize("is_zipped", [False, True])
def test_a_folder_for_each_class(tmp_path, is_zipped):
    files = {
        "in/pos/1.txt": "Fine.\nVery.",
        "in/neg/1.txt": "Bad.",
        "in/neg/2.txt": "",
        "in/urls.txt": "x",
    }
    (given := tmp_path / "a.zip").write_bytes(zipped(files))
    if not is_zipped:
        zipfile.ZipFile(given).extractall(given := tmp_path / "folder")
    got = read_path(tmp_path, given, format="folders")
    assert got.column("text") == ["Bad.", "Fine.\nVery."] and len(got.problems) == 2
    assert got.cats == [{"neg": 1, "pos": 0}, {"neg": 0, "pos": 1}]


@pytest.mark.parametrize(("name", "module"), [("a.zip", archive), ("a.xlsx", excel)])
def test_what_unpacks_to_more_than_the_limit_is_refused_unread(tmp_path, name, module):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as packed:
        packed.writestr("xl/a.txt", "x")
        packed.infolist()[0].file_size = module.MAX_UNPACKED_BYTES + 1
    with pytest.raises(InputError, match=f"{name} unpacks to .* the limit is"):
        read(tmp_path, name, data.getvalue())


@pytest.mark.parametrize("missing", ["-1", "-1.0"])
def test_minus_one_is_no_class_where_numbers_have_names(tmp_path, missing):
    content = f"text,label\nbad food,0\ngood food,1\nsome food,{missing}\n"
    found = read(tmp_path, "a.csv", content, label_names=["bad", "good"])
    assert set(found.manifest["labels"]["cats"]) == {"bad", "good"}
