"""Each format, and each kind of fault in it, with the right value."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from oarlock import InputError
from support.corpora import jsonl, read, read_path

ENTS = [[("Ada Holt", "PER"), ("Oslo", "SEA-PORT"), ("Riga", "SEA-PORT")]]
WORDS = ["Ada", "Holt", "saw", "Oslo", "Riga"]
TEXT = " ".join(WORDS)
SPANS = [[0, 8, "PER"], [13, 17, "SEA-PORT"], [18, 22, "SEA-PORT"]]
IOB2 = ["B-PER", "I-PER", "O", "B-SEA-PORT", "B-SEA-PORT"]


@pytest.mark.parametrize(
    "tags",
    [
        IOB2,
        ["I-PER", "I-PER", "O", "I-SEA-PORT", "B-SEA-PORT"],
        ["B-PER", "L-PER", "O", "U-SEA-PORT", "U-SEA-PORT"],
        ["B-PER", "E-PER", "O", "S-SEA-PORT", "S-SEA-PORT"],
    ],
    ids=["IOB2", "IOB1", "BILUO", "BIOES"],
)
@pytest.mark.parametrize(
    ("head", "line"),
    [
        ("", "{word}\t{tag}"),
        ("word tag\n", "{word}  {tag}"),
        ("-DOCSTART- -X- -X- O\n\n", "{word} NNP B-NP {tag}"),
        ("# sent_id = 1\n# text = x\n", "{number}\t{word}\t{tag}\tO#O\t-"),
    ],
    ids=["WNUT", "header", "CoNLL-2003", "Universal NER"],
)
def test_token_columns(tmp_path, tags, head, line):
    lines = [
        line.format(number=i + 1, word=w, tag=t)
        for i, (w, t) in enumerate(zip(WORDS, tags, strict=True))
    ]
    got = read(tmp_path, "data", head + "\n".join(lines))
    assert got.column("words") == [WORDS] and got.ents == ENTS and not got.problems


def test_hashes_and_quotes_are_tokens_and_any_blank_line_ends_a_sentence(tmp_path):
    got = read(tmp_path, "a.tsv", '#\tO\n"\tO\n#Oslo\tB-LOC\n\t\n# note\n1 000\tO\n \n\n\n"\tO')
    assert got.column("words") == [["#", '"', "#Oslo"], ["1 000"], ['"']]
    assert got.column("line") == [1, 6, 10] and not got.problems


def test_faults_in_columns_are_reported_with_their_lines(tmp_path):
    text = "a B-X\nb O\n\n" * 5 + "c I-X\n\nd X?\ne O\n\nlonely\nf O\n"
    got = read(tmp_path, "a.conll", text)
    assert got.column("ents")[5:] == [["B-X"], [None, "O"]]
    assert got.kinds == [
        (16, "tag-starts-entity", "repaired"),
        (18, "bad-tag", "repaired"),
        (21, "bad-columns", "rejected"),
    ]


def test_two_columns_of_tags_need_an_option(tmp_path):
    text = "Oslo B-ORG B-LOC\nBank I-ORG I-LOC\n"
    with pytest.raises(InputError, match=r"columns 2 and 3 hold entity tags.*--label-column"):
        read(tmp_path, "a.conll", text)
    assert read(tmp_path, "a.conll", text, label_columns=["3"]).ents == [[("Oslo Bank", "LOC")]]


CONLLU = """\
# sent_id = s1
1-2\tDon't\t_\t_\t_\t_\t_\t_\t_\t_
1\tDo\tdo\tAUX\tVB\tMood=Imp\t3\taux\t_\t_
2\tn't\tnot\tPART\t_\t_\t3\tadvmod\t_\t_
3\tsink\t_\tVERB\tVB\t_\t0\troot\t_\t_
3.1\tsink\tsink\tVERB\t_\t_\t_\t_\t_\t_
4\tVega\tVega\tPROPN\tNNP\t_\t3\tobj\t_\tNE=B-SHIP_NAME|SpaceAfter=No
5\t!\t!\tPUNCT\t.\t_\t3\tpunct\t_\t_
"""


def test_conllu(tmp_path):
    (row,) = read(tmp_path, "a.txt", CONLLU).rows
    assert (row["id"], row["text"]) == ("s1", "Don't sink Vega!")
    assert row["tags"] == ["VB", "PART", "VB", "NNP", "."]
    assert row["lemmas"] == ["do", "not", None, "Vega", "!"]
    assert row["morphs"] == ["Mood=Imp", "", "", "", ""]
    assert (row["heads"], row["deps"][2]) == ([2] * 5, "ROOT")
    assert row["ents"] == ["O", "O", "O", "B-SHIP_NAME", "O"]


def test_faults_in_conllu(tmp_path):
    got = read(tmp_path, "a.conllu", CONLLU.replace("0\troot", "4\troot").replace("AUX", "aux"))
    assert got.rows[0]["heads"] is None and got.rows[0]["pos"][:2] == [None, "PART"]
    assert [kind for _, kind, _ in got.kinds] == ["bad-tag", "bad-tree"]
    with pytest.raises(InputError, match=r"b.conllu, line 2: .*tabs"):
        read(tmp_path, "b.conllu", CONLLU.replace("\t", " "))


def studio(result, **more):
    return {"id": 7, "data": {"body": TEXT}, "annotations": [{"result": result, **more}]}


STUDIO = studio(
    [{"type": "labels", "value": {"start": s, "end": e, "labels": [name]}} for s, e, name in SPANS]
    + [{"type": "relation", "from_id": "a"}]
)
DIALECTS = {
    "doccano": {"id": 7, "text": TEXT, "label": SPANS},
    "doccano relations": {
        "text": TEXT,
        "entities": [{"start_offset": s, "end_offset": e, "label": name} for s, e, name in SPANS],
    },
    "prodigy": {
        "text": TEXT,
        "answer": "accept",
        "spans": [{"start": s, "end": e, "label": name} for s, e, name in SPANS],
    },
    "spacy": [TEXT, {"entities": SPANS}],
    "hugging face": {"tokens": WORDS, "ner_tags": IOB2},
    "label studio": STUDIO,
    "capitals": {"Text": TEXT, "SPANS": [{"Start": s, "End": e, "Label": n} for s, e, n in SPANS]},
}
CONTAINERS = {
    "lines": lambda record: jsonl(record, record),
    "array": lambda record: json.dumps([record, record]),
    "indented": lambda record: json.dumps([record, record], indent=2),
    "a record on each line": lambda record: f"[\n{json.dumps(record)},\n{json.dumps(record)}\n]",
    "wrapped": lambda record: json.dumps({"classes": ["PER"], "annotations": [record, record]}),
}


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("container", CONTAINERS)
def test_json_dialects(tmp_path, dialect, container):
    got = read(tmp_path, "export", CONTAINERS[container](DIALECTS[dialect]))
    assert got.column("text") == [TEXT] * 2 and got.ents == ENTS * 2 and not got.problems


def test_records_that_nobody_accepted_are_counted_and_empty_ones_are_negative(tmp_path):
    accepted = DIALECTS["prodigy"]
    records = [{**accepted, "answer": "reject"}, {**accepted, "answer": "ignore"}, accepted]
    got = read(
        tmp_path, "a.jsonl", jsonl(*records, {"text": "No", "answer": "accept"}, {"text": "Unseen"})
    )
    assert got.column("ents")[1:] == [["O"], None] and got.result.rejected == 2
    tasks = [
        studio([], was_cancelled=True),
        {"data": {"body": "x"}, "predictions": []},
        studio([]),
        STUDIO,
    ]
    got = read(tmp_path, "a.json", json.dumps(tasks))
    assert got.column("ents") == [["O"] * 5, IOB2] and got.result.rejected == 2


@pytest.mark.parametrize(
    ("records", "expected"),
    [
        ([{"label": []}, {"label": ["a", "b"]}, {"label": ["c"]}], ["000", "110", "001"]),
        ([{"label": "a", "answer": "accept"}, {"label": "a", "answer": "reject"}], ["1", "0"]),
        ([{"options": [{"id": "a"}, {"id": "b"}], "accept": ["b"], "answer": "accept"}], ["01"]),
        ([{"cats": {"a": True, "b": 0}}, {"cats": {"a": 0.0}}, {}], ["10", "0", ""]),
        ([studio([{"value": {"choices": [name]}}]) for name in "ab"], ["10", "01"]),
    ],
    ids=["only positive", "yes or no", "choice", "missing stays missing", "label studio"],
)
def test_categories(tmp_path, records, expected):
    got = read(tmp_path, "a.jsonl", jsonl(*({"text": "Some text", **record} for record in records)))
    assert ["".join(f"{cats[name]:.0f}" for name in sorted(cats)) for cats in got.cats] == expected


def test_a_file_with_no_usable_record_is_an_error_that_gives_the_cause(tmp_path):
    with pytest.raises(InputError, match=r"a.jsonl, line 1: category 'size' is 3"):
        read(tmp_path, "a.jsonl", jsonl({"text": "x", "cats": {"size": 3}}))


def test_bad_lines_are_rejected_alone(tmp_path):
    good = '{"text": "fine", "score": NaN}\n'
    bad = ['{"text": "cut', "[" * 100_000, '{"text": "' + "x" * (17 << 20) + '"}', '{"text": " "}']
    bad += ['{"text": "\\ud800"}', '{"text": "x", "deep": ' + "[" * 400 + "]" * 400 + "}", "7"]
    got = read(tmp_path, "a.jsonl", good + "\n".join(bad) + "\n" + good * 6)
    assert got.column("line") == [1, *range(9, 15)]
    assert [kind for _, kind, _ in got.kinds] == [
        "bad-json",
        "too-deep",
        "too-large",
        "empty",
        "bad-encoding",
        "bad-record",
        "bad-record",
    ]
    with pytest.raises(InputError, match=r"line 2: .*leave out --strict"):
        read_path(tmp_path, tmp_path / "a.jsonl", strict=True)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('[\n{"text": "a"},\n{"text": "b" "c"}]', "line 3: this is not valid JSON"),
        ('[\n{"text": "a"},\n', "ends inside its array"),
        ("[" * 100_000, "nested too deeply"),
        ('[{"words_of_wisdom": "a"}]', "--text-column"),
        (jsonl({"tokens": ["a"], "ner_tags": [0]}), "--label-names"),
    ],
    ids=["syntax", "cut short", "deep", "no text", "numbered tags"],
)
def test_json_that_cannot_be_read_names_the_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, "a.json", content)


def test_brat(tmp_path):
    folder = tmp_path / "brat"
    folder.mkdir()
    notes = (
        "T1\tORG 0 4;5 9\tNord Line\nT2\tLOC 13 17\tOslo\nR1\tIn Arg1:T1 Arg2:T2\n#1\tNote T1\tx\n"
    )
    files = {
        "a": ("Nord\nLine in Oslo", notes),
        "b": ("Calm.\r\nFog.\r\nRiga", "T1\tLOC 11 15\tRiga\r\n"),
        "c": ("Nothing", ""),
        "d": ("left and right arm", "T1\tPART 0 4;15 18\tleft arm\n"),
    }
    for name, (text, annotation) in files.items():
        (folder / f"{name}.txt").write_bytes(text.encode())
        (folder / f"{name}.ann").write_bytes(annotation.encode())
    (folder / "annotation.conf").write_text("[entities]\n")
    got = read_path(tmp_path, folder)
    assert got.column("text") == [text for text, _ in files.values()]
    assert got.ents == [[("Nord\nLine", "ORG"), ("Oslo", "LOC")], [("Riga", "LOC")], [], []]
    assert got.column("ents")[2:] == [["O"], [None, "O", "O", None]]
    assert [kind for _, kind, _ in got.kinds] == [
        "not-annotations",
        "offsets-recounted",
        "discontinuous-span",
    ]
    assert read_path(tmp_path, folder / "a.txt").ents == got.ents[:1]


def test_text_in_a_table_stays_text(tmp_path):
    texts = ["007", "1e5", "NA", "null", "=SUM(A1)", "[1]", " padded ", "2024-01-02", "True"]
    got = read(tmp_path, "a.csv", "text,label\n" + "".join(f"{text},01\n" for text in texts))
    assert got.column("text") == texts and got.cats[0] == {"01": 1.0}


def test_quotes_in_a_table(tmp_path):
    got = read(tmp_path, "a.csv", 'text,label\n"two\nlines, ""quoted""",a\nnext,b\nx,y,z\n')
    assert got.column("text") == ['two\nlines, "quoted"', "next"] and got.column("line") == [2, 4]
    assert got.kinds == [(5, "bad-columns", "rejected")]
    got = read(tmp_path, "a.tsv", 'text\tlabel\n"Open\ta\nplain\tb\nsix feet 2"\ta\n')
    assert got.column("text") == ['"Open', "plain", 'six feet 2"']
    with pytest.raises(InputError, match="line 2: the quotes of this row do not pair up"):
        read(tmp_path, "b.csv", 'text,label\n"Open, ever,a\nplain,b\n')


def test_columns_can_be_chosen(tmp_path):
    content = "post,Rude,Spam\nhello,0,1\nbye,1,\n"
    with pytest.raises(InputError, match=r"line 1: .*--text-column"):
        read(tmp_path, "a.csv", content)
    assert (
        "--label-column" in read(tmp_path, "a.csv", content, text_column="post").result.warnings[0]
    )
    got = read(tmp_path, "a.csv", content, text_column="Post", label_columns=["Rude", "Spam"])
    assert got.cats == [{"Rude": 0.0, "Spam": 1.0}, {"Rude": 1.0}]


@pytest.mark.parametrize("spell", [json.dumps, repr, lambda items: repr(items).replace(",", "")])
def test_lists_in_a_tables_cells(tmp_path, spell):
    cells = [spell(values).replace('"', '""') for values in (WORDS, IOB2)]
    assert read(tmp_path, "a.csv", 'tokens,ner_tags\n"{}","{}"\n'.format(*cells)).ents == ENTS


def test_parquet_with_hugging_faces_class_names(tmp_path):
    names = sorted(set(IOB2))
    features = {"ner_tags": {"feature": {"names": names, "_type": "ClassLabel"}, "_type": "List"}}
    table = pa.table({"id": ["x"], "tokens": [WORDS], "ner_tags": [list(map(names.index, IOB2))]})
    pq.write_table(table, tmp_path / "bare")
    assert read_path(tmp_path, tmp_path / "bare", label_names=names).ents == ENTS
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(table.replace_schema_metadata(metadata), tmp_path / "named")
    got = read_path(tmp_path, tmp_path / "named")
    assert got.ents == ENTS and got.column("id") == ["x"]


def test_plain_text_is_a_document_on_each_line_or_one_for_the_file(tmp_path):
    content = "First, text, here.\n\nSecond  one.\n"
    assert read(tmp_path, "a.txt", content).column("text") == ["First, text, here.", "Second  one."]
    assert read(tmp_path, "a.txt", content, format="document").column("text") == [content]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.xlsx", b"PK\x03\x04" + bytes(200) + b"x", "Save it as CSV"),
        ("a.spacy", b"\x78\x9cjunk", "not a whole .spacy file"),
        ("a.parquet", b"PAR1junk", "not a whole Parquet file"),
        ("a.gz", b"\x1f\x8b\x08junkjunkjunk", "damaged or cut short"),
        ("a.ann", b"T1\tX 0 1\ta", "no .txt file beside it"),
        ("a.xml", b"<a>b</a>", "--format"),
        ("a.txt", b"a\0b\n", "--encoding"),
        ("a.zip", b"PK\x03\x04junk", "cannot be unpacked"),
    ],
)
def test_files_that_cannot_be_read_name_the_cause(tmp_path, name, content, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read(tmp_path, name, content)


def test_a_label_studio_span_without_a_start_is_reported_and_not_taught_as_absent(tmp_path):
    values = [
        {"start": 0, "end": 8, "labels": ["PER"]},
        {"start": None, "end": 17, "labels": ["X"]},
    ]
    got = read(tmp_path, "a.json", json.dumps([studio([{"value": value} for value in values])]))
    assert got.column("ents") == [["B-PER", "I-PER", None, None, None]]
    assert got.kinds == [(1, "bad-span", "repaired")]
