"""What cannot have been meant stops the reading, and honest data never does."""

import re

import pytest
import spacy
from spacy.tokens import Doc, Span

from oarlock import InputError
from support import documents
from support.corpora import jsonl, read, read_path

pytestmark = pytest.mark.usefixtures("in_process")
TEXTS = [f"Boat {name} sails far" for name in "abcdefghijklmnopqrst"]


def table(head, *columns):
    return "\n".join([head, *(",".join(map(str, row)) for row in zip(*columns, strict=False))])


def records(**fields):
    return jsonl(*({"text": text, **fields} for text in TEXTS))


MISREAD = [
    ("a.csv", table("text,label", TEXTS, ["B-PER", "I-PER", "O"] * 7), "classes look like IOB"),
    ("a.csv", table("text,label", TEXTS, ["O B-PER I-PER", "O O"] * 10), "classes look like IOB"),
    ("a.csv", table("text,label", TEXTS, ["NN", "DT", "VBZ", "JJ"] * 5), "parts of speech"),
    ("a.csv", table("text,label", TEXTS, range(20)), "20 classes for 20 documents"),
    ("a.csv", table("text,label", range(20), "ab" * 10), "running numbers"),
    ("a.conll", "".join(f"{n} O\n" for n in range(20)), "running numbers"),
    (
        "a.csv",
        table("text,label", [f"docs/{n}.pdf" for n in range(20)], "ab" * 10),
        "names of files",
    ),
    ("a.jsonl", jsonl(*({"text": repr([[text, "x"]])} for text in TEXTS)), "texts are lists"),
    ("a.jsonl", records(label=[[1, 2, "X"]]), "20 of 20 spans are lost"),
    (
        "a.jsonl",
        records(gold=[{"start": 0, "end": 4, "type": "X"}]),
        "'gold' looks like annotation",
    ),
    ("a.jsonl", records(notes={"all": [{"span": [0, 4], "tag": "X"}]}), "'notes' looks like"),
    ("a.txt", "".join(f"{text}\tkind {n}\tx\n" for n, text in enumerate(TEXTS)), "looks annotated"),
    ("a.txt", "The_DT boat_NN sails_VBZ\n" * 5, "looks annotated"),
    ("a.txt", "The DT\nboat NN\nsails VBZ\n", "looks annotated"),
    ("a.txt", "Fly to [Oslo](city) now\n" * 5, "looks annotated"),
]


@pytest.mark.parametrize(("name", "content", "cause"), MISREAD, ids=[one[2] for one in MISREAD])
def test_a_misreading_stops_and_the_format_overrides_that(tmp_path, name, content, cause):
    with pytest.raises(InputError, match=rf"{name}, line \d+: .*{cause}") as caught:
        read(tmp_path, name, content)
    given = re.search(r"--format (\w+)", str(caught.value))[1]
    assert any(cause in one for one in read(tmp_path, name, content, format=given).result.warnings)


def test_the_column_that_an_error_names_is_read(tmp_path):
    content = records(gold=[{"start": 0, "end": 4, "type": "X"}])
    with pytest.raises(InputError, match="Give --label-column gold"):
        read(tmp_path, "a.jsonl", content)
    assert read(tmp_path, "a.jsonl", content, label_columns=["gold"]).ents[0] == [("Boat", "X")]


def test_one_misread_file_among_good_ones_is_found_in_any_format(tmp_path):
    doc = Doc(spacy.blank("en").vocab, ["Ada", "Holt"])
    doc.ents = [Span(doc, 0, 1, "B-PER"), Span(doc, 1, 2, "I-PER")]
    good = documents.save(documents.make(300, seed=0), tmp_path / "a.spacy")
    with pytest.raises(InputError, match=r"b.spacy, line 1: the entity labels look like IOB"):
        read_path(tmp_path, [good, documents.save([doc] * 3, tmp_path / "b.spacy")])


HONEST = [
    ("a.txt", "Take I-95 north, O driver, said-I"),
    ("a.csv", table("text,label", TEXTS, ["O", "A", "B", "AB"] * 5)),
    ("a.csv", table("text,label", TEXTS, ["B-movie", "E-commerce", "drama"] * 7)),
    ("a.csv", table("text,label", TEXTS, ["NUM", "LOC", "HUM", "DESC", "ENTY"] * 4)),
    ("a.csv", table("text,label", TEXTS, [n // 2 for n in range(20)])),
    (
        "a.csv",
        table("text,label", [f"http://shop{n}.example/a.html" for n in range(20)], "ab" * 10),
    ),
    ("a.jsonl", records(label="a", meta={"source": {"start": 1, "end": 2, "type": "x"}})),
    (
        "a.jsonl",
        records(span={"from": 3, "type": "audio"}, answers=[{"text": "a", "answer_start": 1}]),
    ),
    ("a.txt", "\tAn indented line, and more.\n\tAnother, with text, in it.\n\tA third; one.\n"),
    ("a.txt", "Well, yes\nOh dear, yes\nI see, no\nIs it, no\nSo it is, yes\n"),
    ("a.txt", "[Applause]\n[Laughter] and/or so\n(a) See [this](https://example.org)\n"),
    ("a.txt", "Chapter 1\nChapter 2\nPlan B\nVitamin D\nI said 0\n"),
    ("a.txt", '("Hello," he said.)\nShe left.\nx = [1]\n'),
]


@pytest.mark.parametrize(("name", "content"), HONEST, ids=range(len(HONEST)))
def test_honest_data_is_read_line_for_line(tmp_path, name, content):
    got = read(tmp_path, name, content)
    assert got.result.docs == len(content.splitlines()) - name.endswith("csv")
    assert name != "a.txt" or got.column("text") == content.splitlines()
