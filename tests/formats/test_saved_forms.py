"""A file as people really save it gives the corpus of the clean one."""

import gzip
import json
import tarfile
import uuid

import fsspec
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from oarlock import InputError
from oarlock.formats.record import ReadOptions
from oarlock.formats.sources import find_sources
from oarlock.model.loading import TokenizerSpec
from oarlock.preprocess.convert import Converter
from oarlock.preprocess.reading import ReadTask
from oarlock.preprocess.survey import Item
from oarlock.storage.location import Location
from support.corpora import jsonl, read, read_path, workbook, zipped

RECORDS = [{"text": "Zoë’s café", "label": [[0, 3, "PER"]]}, {"text": "Calm sea", "label": []}]
CLEAN = {
    "a.conll": "Zoë\tB-PER\nrows\tO\n\nCalm\tO\n",
    "a.conllu": "# sent_id = 1\n1\tZoë\tZoë\tPROPN\t_\t_\t0\troot\t_\t_\n\n",
    "a.jsonl": jsonl(*RECORDS),
    "a.json": json.dumps(RECORDS, indent=1, ensure_ascii=False),
    "a.csv": 'text,label\n"Zoë’s café, again",good\nCalm sea,bad\n',
    "a.txt": "Zoë’s café\nCalm sea\n",
    "a.iob": "Zoë|B-PER rows|O\nCalm|O sea|O\n",
    "a.py": f"TRAIN_DATA = {[(one['text'], {'entities': one['label']}) for one in RECORDS]}\n",
    "fasttext.txt": "__label__good Zoë’s café\n__label__bad Calm sea\n",
    "pubtator.txt": "1|t|Zoë rows.\n1|a|Calm sea.\n1\t0\t3\tZoë\tPER\tQ1\n",
    "webanno.tsv": (
        "#FORMAT=WebAnno TSV 3.3\n#T_SP=custom.Name|value\n\n\n#Text=Zoë rows\n"
        "1-1\t0-3\tZoë\tPER[1]\t\n1-2\t4-8\trows\tPER[1]\t\n"
    ),
    "tokens.csv": "sentence,word,tag\n1,Zoë,B-PER\n,rows,O\n2,Calm,O\n,sea,O\n",
    "spans.csv": "text,start,end,label\nZoë rows to Oslo,0,3,PER\nZoë rows to Oslo,12,16,LOC\n",
    "bare.tsv": "Zoë rows far\tgood\nCalm sea\tbad\nFine day\tgood\n",
}
FORMS = {
    "BOM": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "UTF-16": lambda text: text.encode("utf-16"),
    "UTF-16 without a mark": lambda text: text.encode("utf-16-be"),
    "Windows-1252": lambda text: text.encode("cp1252"),
    "no last line end": lambda text: text.rstrip().encode(),
    "blank lines around": lambda text: f"\n \n{text}\n\n".encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
    "zstd": lambda text: pa.compress(text.encode(), "zstd", asbytes=True),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", CLEAN)
def test_encodings_line_ends_and_compression(tmp_path, name, form):
    saved = read(tmp_path, name, FORMS[form](CLEAN[name]))
    assert saved.content == read(tmp_path, name, CLEAN[name]).content and not saved.problems
    assert saved.rows[0]["words"][0] == "Zoë"
    is_named = any("not UTF-8, so read as" in warning for warning in saved.result.warnings)
    assert is_named == form.startswith(("UTF-16", "Windows"))


def test_the_encoding_is_settled_by_a_late_letter_and_can_be_given(tmp_path):
    text = "plain line\n" * 40_000 + "Zoë’s café\n"
    for encoding in ("utf-8", "cp1252"):
        assert read(tmp_path, "a.txt", text.encode(encoding)).rows[-1]["text"] == "Zoë’s café"
    russian = "Привет, большой мир"
    assert "--encoding" in read(tmp_path, "a.txt", russian.encode("cp1251")).result.warnings[0]
    assert (
        read(tmp_path, "a.txt", russian.encode("cp1251"), encoding="cp1251").rows[0]["text"]
        == russian
    )


@pytest.mark.parametrize(
    "content",
    [
        "text;label\nZoë’s café, again;good\nCalm sea;bad\n",
        "sep=;\ntext;label\nZoë’s café, again;good\nCalm sea;bad\n",
        'Reviews, May\n\nTEXT, Label \n"Zoë’s café, again", good\n,\n\nCalm sea,bad\n',
        ',label,Text,\n0,good,"Zoë’s café, again",\n1,bad,Calm sea,\n',
        "text\tlabel\nZoë’s café, again\tgood\ntext\tlabel\nCalm sea\tbad\n",
        'label, text\ngood, "Zoë’s café, again"\nbad, Calm sea\n',
    ],
    ids=["semicolons", "sep line", "title and gaps", "index column", "header again", "padded"],
)
def test_tables_as_spreadsheets_save_them(tmp_path, content):
    assert (
        read(tmp_path, "b.csv", content).content == read(tmp_path, "a.csv", CLEAN["a.csv"]).content
    )


def test_one_broken_character_rejects_one_record(tmp_path):
    content = "Zoë\nbad \udcff\nÅse\n".encode(errors="surrogateescape")
    with pytest.raises(InputError, match=r"line 2: the file looks like UTF-8.*--encoding utf-8"):
        read(tmp_path, "a.txt", content)
    got = read(tmp_path, "a.txt", content, encoding="utf-8")
    assert got.column("text") == ["Zoë", "Åse"] and got.kinds == [(2, "bad-encoding", "rejected")]


def test_folders_globs_and_urls_are_read_in_sorted_order(tmp_path):
    bucket = f"memory://{uuid.uuid4().hex}"
    for name in ("b/2.txt", "a [1].txt", "b/1.txt", ".hidden.txt", "README.md"):
        for root in (tmp_path / "in", bucket):
            with fsspec.open(f"{root}/{name}", "w", expand=False) as file:
                file.write(name[:-4])
    assert read_path(tmp_path, tmp_path / "in").column("text") == [
        "a [1]",
        "b/1",
        "b/2",
    ]
    assert read_path(tmp_path, [f"{tmp_path}/in/**/?.txt", tmp_path / "in/b"]).result.docs == 2
    assert [str(s) for s in find_sources([f"{bucket}/b/*.txt"])] == [
        f"{bucket}/b/{n}.txt" for n in "12"
    ]
    assert len(find_sources([bucket])) == 4


def test_a_large_file_in_an_archive_is_read_through_its_url(tmp_path):
    lines = [f"Line number {number}" for number in range(12_000)]
    with tarfile.open(tmp_path / "all.tar", "w") as archive:
        (tmp_path / "lines.txt").write_text("\n".join(lines))
        archive.add(tmp_path / "lines.txt", "lines.txt")
    assert read_path(tmp_path, f"tar://lines.txt::{tmp_path}/all.tar").column("text") == lines


PIECES = [
    *(bytes([byte]) for byte in b"\t\n\r \"',;[]{}:#-_|=0159\\\x00\xff\xc3"),
    *(
        b"null",
        b"true",
        b"-1",
        b"1e999",
        b"99999999999999999999",
        b"B-",
        b"I-X",
        b"[]",
        b"{}",
        b'""',
    ),
]
SEEDS = {
    **CLEAN,
    "b.jsonl": jsonl(
        {
            "text": "a b",
            "tokens": [{"start": 0, "end": 1, "head": 1, "dep": "x"}, {"start": 2, "end": 3}],
            "spans": [{"start": 0, "end": 1, "label": "X", "text": "a"}],
            "cats": {"c": 1},
            "answer": "accept",
        },
        {"tokens": ["a", "b"], "ner_tags": ["B-X", "O"], "heads": [1, 1], "deps": ["x", "ROOT"]},
        {"data": {"text": "a"}, "annotations": [{"result": [{"value": {"choices": ["c"]}}]}]},
    ),
    "c.jsonl": jsonl(
        {"content": "a b", "annotation": [{"label": ["X"], "points": [{"start": 0, "end": 0}]}]}
    ),
    "d.jsonl": jsonl({"tokenized_text": ["a", "b"], "ner": [[0, 1, "X"]]}),
    "e.jsonl": jsonl({"text": "a b", "entities": {"X": ["a"]}}, ["a b", [["b", "X"]]]),
    "b.json": json.dumps(
        [
            {
                "paragraphs": [
                    {
                        "sentences": [
                            {"tokens": [{"orth": "a", "ner": "U-X", "head": 0, "dep": "root"}]}
                        ]
                    }
                ]
            }
        ]
    ),
    "c.json": json.dumps(
        [{"document": "a", "tokens": [{"start": 0, "end": 1, "entityLabel": "X"}]}]
    ),
    "d.json": json.dumps([{"text": "a", "annotator": 1, "lead_time": 1, "c": {"choices": ["x"]}}]),
    "a.zip": zipped({"a.jsonl": jsonl(*RECORDS)}),
    "a.xlsx": workbook(Sheet=[["text", "label"], ["Calm sea", "bad"]]),
    "b.csv": "tokens,ner_tags\n\"['a' 'b']\",\"['B-X' 'O']\"\n",
}


@settings(max_examples=900)
@given(
    name=st.sampled_from(sorted(SEEDS)),
    edits=st.lists(
        st.tuples(st.integers(0, 9999), st.integers(0, 6), st.sampled_from(PIECES)), max_size=4
    ),
)
def test_a_damaged_file_gives_a_result_or_a_clear_error(tmp_path, name, edits):
    data = seed if isinstance(seed := SEEDS[name], bytes) else seed.encode()
    for place, length, piece in edits:
        place %= len(data) + 1
        data = data[:place] + piece + data[place + length :]
    (tmp_path / name).write_bytes(data)
    job = ReadTask(
        Location.of(tmp_path / "pieces"),
        uuid.uuid4().hex,
        ReadOptions(),
        Converter(TokenizerSpec()),
        False,
    )
    try:
        (segment,) = job.run([Item(find_sources([tmp_path / name])[0], "key").whole])
    except InputError as error:
        assert name in str(error)
    else:
        assert segment.facts.get("records", 0) == segment.rows + segment.facts.get("rejected", 0)
