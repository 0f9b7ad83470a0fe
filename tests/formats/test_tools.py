"""Tags as people spell them, and the exports of other tools."""

import json

import pytest
import spacy
from spacy.tokens import DocBin
from spacy.training import docs_to_json

from oarlock import InputError
from support import documents
from support.corpora import jsonl, read, read_path

pytestmark = pytest.mark.usefixtures("in_process")
WORDS = ["Ada", "van", "Holt", "saw", "Oslo", "Riga", "and", "then", "she", "left"]
TEXT = " ".join(WORDS)
TAGS = ["B-PER", "I-PER", "I-PER", "O", "B-LOC", "B-LOC", "O", "O", "O", "O"]
SPANS = [[0, 12, "PER"], [17, 21, "LOC"], [22, 26, "LOC"]]
ENTS = [(TEXT[start:end], label) for start, end, label in SPANS]
PLACES = [(TEXT.index(word), TEXT.index(word) + len(word)) for word in WORDS]
SPELLINGS = {
    "zero": [tag if tag != "O" else "0" for tag in TAGS],
    "underscore": [tag.replace("-", "_") for tag in TAGS],
    "after": ["-".join(tag.split("-")[::-1]) for tag in TAGS],
    "lower case": [tag[0].lower() + tag[1:] for tag in TAGS],
    "BMES": ["B-PER", "M-PER", "E-PER", "O", "S-LOC", "S-LOC", *TAGS[6:]],
}
LAYOUTS = {
    "columns": lambda pairs: "".join(f"{w} {t}\n" for w, t in pairs),
    "tag first": lambda pairs: "".join(f"{t}\t{w}\n" for w, t in pairs),
    "index first": lambda pairs: "".join(f"{n + 40}\t{w}\t{t}\n" for n, (w, t) in enumerate(pairs)),
    "sentence first": lambda pairs: "".join(
        f"doc7 {n} {w} {t}\n" for n, (w, t) in enumerate(pairs)
    ),
    "bars": lambda pairs: "".join(f"{w}|{t}\n" for w, t in pairs),
    "word|tag": lambda pairs: " ".join(f"{w}|{t}" for w, t in pairs),
    "word|POS|tag": lambda pairs: " ".join(f"{w}|NN|{t}" for w, t in pairs),
    "word/tag": lambda pairs: " ".join(f"{w}/{t}" for w, t in pairs),
    "lists": lambda pairs: jsonl({"tokens": WORDS, "tags": [t for _, t in pairs]}),
    "pair of lists": lambda pairs: json.dumps([[WORDS, [t for _, t in pairs]]]),
    "a span each": lambda pairs: jsonl(
        {"text": TEXT, "label": [[*at, t] for at, (_, t) in zip(PLACES, pairs, strict=True)]}
    ),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_spelling_in_every_layout(tmp_path, layout, spelling):
    got = read(
        tmp_path, "a.txt", LAYOUTS[layout](list(zip(WORDS, SPELLINGS[spelling], strict=True)))
    )
    assert (got.column("words"), got.ents) == ([WORDS], [ENTS]) and not got.problems


def test_plain_labels_that_resemble_tags_stay_as_they_are(tmp_path):
    got = read(tmp_path, "a.conll", "a O\nb E_MAIL\nc O\nd VITAMIN-B\ne O\nf PER\ng O\n")
    assert [label for _, label in got.ents[0]] == ["E_MAIL", "VITAMIN-B", "PER"]
    spans = [[0, 3, "B-CELL"], [4, 7, "T-CELL"], [8, 12, "E-MAIL"]]
    got = read(tmp_path, "a.jsonl", jsonl({"text": TEXT, "label": spans}))
    assert [label for _, label in got.ents[0]] == ["B-CELL", "T-CELL", "E-MAIL"]


def test_tags_without_labels_and_sentences_by_their_number(tmp_path):
    assert read(tmp_path, "a.tsv", "a\tB\nb\tI\nc\tO\n").ents == [[("a b", "ENTITY")]]
    lines = "".join(
        f"{n // 5}\t{w}\t{t}\n" for n, (w, t) in enumerate(zip(WORDS, TAGS, strict=True))
    )
    assert read(tmp_path, "a.tsv", lines).column("words") == [WORDS[:5], WORDS[5:]]


@pytest.mark.parametrize("misc", ["{}", "Tag={}", "SpaceAfter=Yes|{}", "NER={}"])
def test_entities_in_conllu(tmp_path, misc):
    rows = zip(WORDS, TAGS, strict=True)
    lines = (f"{n}\t{w}" + "\t_" * 7 + f"\t{misc.format(t)}\n" for n, (w, t) in enumerate(rows, 1))
    assert read(tmp_path, "a.conllu", "".join(lines)).ents == [ENTS]


def flat(**controls):
    return {"id": 1, "annotator": 1, "annotation_id": 3, "lead_time": 2.5, "text": TEXT, **controls}


def task(*results, text=TEXT):
    named = [{"from_name": name, "value": value} for name, value in results]
    return {"id": 1, "data": {"text": text}, "annotations": [{"result": named}]}


QUOTED = [{"start": a, "end": b, "text": TEXT[a:b], "labels": [name]} for a, b, name in SPANS]
EXPORTS = {
    "Dataturks": jsonl(
        {
            "content": TEXT,
            "annotation": [
                {"label": [name], "points": [{"start": a, "end": b - 1}]} for a, b, name in SPANS
            ],
        }
    ),
    "UBIAI": json.dumps(
        [
            {
                "document": TEXT,
                "tokens": [{"start": a, "end": b, "entityLabel": name} for a, b, name in SPANS],
            }
        ]
    ),
    "GLiNER": jsonl(
        {"tokenized_text": WORDS, "ner": [[0, 2, "PER"], [4, 4, "LOC"], [5, 5, "LOC"]]}
    ),
    "pair": json.dumps([[TEXT, SPANS]]),
    "pair on a line": jsonl([TEXT, SPANS]),
    "Python": f"import spacy\n# Data\nA = ['PER']\nB = {[(TEXT, {'entities': SPANS})]}",
    "Python, bare": repr([(TEXT, {"entities": SPANS})]),
    "Python, a line each": repr((TEXT, {"entities": SPANS})) + ",\n",
    "strings": jsonl({"text": TEXT, "entities": [{"entity": s, "type": name} for s, name in ENTS]}),
    "string pairs": jsonl({"text": TEXT, "entities": ENTS}),
    "strings by label": jsonl(
        {"text": TEXT, "entities": {"PER": "Ada van Holt", "LOC": ["Oslo", "Riga"], "ORG": []}}
    ),
    "labels by string": jsonl({"text": TEXT, "entities": dict(ENTS)}),
    "JSON-MIN": json.dumps([flat(names=QUOTED)]),
    "PubTator": "7|t|Ada van Holt saw\n7|a|Oslo Riga and then she left\n7\tCID\tD1\tD2\n"
    + "".join(f"7\t{a}\t{b}\t{TEXT[a:b]}\t{name}\n" for a, b, name in SPANS),
    "WebAnno": "#FORMAT=WebAnno TSV 3.2\n#T_SP=x.POS|PosValue|coarseValue\n"
    + "#T_SP=x.NamedEntity|identifier|value\n\n\n"
    + "".join(
        f"1-{n}\t{a + 90}-{b + 90}\t{TEXT[a:b]}\tNN\t*\t_\t{label}\t\n"
        for n, ((a, b), label) in enumerate(
            zip(PLACES, [*["PER[4]"] * 3, "_", "LOC", "LOC", *"____"], strict=True), 1
        )
    ),
}


@pytest.mark.parametrize("tool", EXPORTS)
def test_exports(tmp_path, tool):
    got = read(tmp_path, "export.txt", EXPORTS[tool])
    assert (got.column("text"), got.ents, got.cats) == ([TEXT], [ENTS], [{}]) and not got.problems


@pytest.mark.parametrize("indent", [None, 2])
def test_spacy_2s_json_gives_the_docs_that_spacy_wrote(tmp_path, indent):
    docs = documents.make(6, seed=3)
    got = read(tmp_path, "a.json", json.dumps([docs_to_json(docs)], indent=indent, skipkeys=True))
    expected = read_path(tmp_path, documents.save(docs, tmp_path / "a.spacy"))
    for name in ("text", "words", "ents", "tags", "pos", "lemmas", "heads", "deps", "cats"):
        assert got.column(name) == expected.column(name)


def test_a_string_that_occurs_twice_or_never_is_reported(tmp_path):
    def record(text, *strings):
        return {"text": text, "entities": [[string, "LOC"] for string in strings]}

    content = jsonl(
        record("Cork or Cork", "Cork"),
        record("Cork now", "Split"),
        record("Cork or Cork", "Cork", "Cork"),
        record("New York , York , Yorkshire", "York", "New York"),
    )
    got = read(tmp_path, "a.jsonl", content)
    assert got.kinds == [(1, "span-ambiguous", "repaired"), (2, "span-not-found", "repaired")]
    assert got.column("ents") == [
        [None, "O", None],
        [None, None],
        ["B-LOC", "O", "B-LOC"],
        ["B-LOC", "I-LOC", "O", "B-LOC", "O", "O"],
    ]


def test_python_is_never_run(tmp_path):
    code = f"DATA = [('a b', {{'entities': []}}),\n(open({str(tmp_path / 'ran')!r}, 'w'), {{}})]"
    assert read(tmp_path, "a.py", code).kinds == [(2, "bad-record", "rejected")]
    assert not (tmp_path / "ran").exists()
    with pytest.raises(InputError, match=r"lines 1, 2. Give each list"):
        read(tmp_path, "a.py", "TRAIN = [('a', {})]\nTEST = [('b', {})]")


def test_fasttext_has_labels_at_either_end(tmp_path):
    got = read(tmp_path, "a.txt", "__label__a __label__b one, two\nthree\t__label__a\n")
    assert got.column("text") == ["one, two", "three"] and got.cats == [
        {"a": 1, "b": 1},
        {"a": 1, "b": 0},
    ]


@pytest.mark.parametrize(
    "record",
    [
        task(("mood", {"choices": ["Sad"]}), ("Topic", {"taxonomy": [["Sea", "Boats"]]})),
        flat(mood={"choices": ["Sad"]}, Topic=[{"taxonomy": [["Sea", "Boats"]]}]),
    ],
)
def test_two_controls_of_label_studio_are_not_one_set_of_classes(tmp_path, record):
    with pytest.raises(InputError, match=r"'mood', 'topic' are separate.*--label-column"):
        read(tmp_path, "a.json", json.dumps([record]))
    assert read_path(tmp_path, tmp_path / "a.json", label_columns=["Topic"]).cats == [
        {"Sea/Boats": 1}
    ]


@pytest.mark.parametrize(
    "place", ["/data/upload/1/a b.txt", "s3://bucket/a", "http://127.0.0.1:9/a"]
)
def test_a_text_held_elsewhere_is_refused(tmp_path, place):
    for record in (task(("c", {"choices": ["x"]}), text=place), {**flat(label="x"), "text": place}):
        with pytest.raises(InputError, match=r"a.json, line 1: the export holds only where"):
            read(tmp_path, "a.json", json.dumps([record]))


def test_only_doccanos_joined_labels_are_split(tmp_path):
    def labels(head, *names):
        rows = "".join(
            f"Text {n},{name}{',[]' * (head.count(',') - 1)}\n" for n, name in enumerate(names)
        )
        return list(read(tmp_path, "a.csv", f"{head}\n{rows}").cats[0])

    assert labels("text,label", "a#b", "a", "C#") == ["C#", "a", "b"]
    assert labels("text,label,Comments", "a#b") == ["a", "b"]
    assert labels("text,label", "FOOD#PRICE", "FOOD#TASTE") == ["FOOD#PRICE", "FOOD#TASTE"]


def test_a_yes_to_one_span_says_nothing_of_the_other_tokens(tmp_path):
    record = {
        "text": "Ada saw Oslo",
        "spans": [[0, 3, "PER"]],
        "answer": "accept",
        "_view_id": "ner",
    }
    others = [{**record, "_view_id": "ner_manual"}, {**record, "no_missing": True}]
    got = read(tmp_path, "a.jsonl", jsonl(record, *others))
    assert got.column("ents") == [["B-PER", None, None], *[["B-PER", "O", "O"]] * 2]
    assert got.rows[0]["spans"] is None


def test_a_spacy_file_without_the_strings_of_its_norms(tmp_path):
    docs = DocBin(docs=[spacy.blank("en")("Ada can't")])
    docs.strings -= {"ada", "can", "not"}
    docs.to_disk(tmp_path / "a.spacy")
    assert read_path(tmp_path, tmp_path / "a.spacy").column("words") == [["Ada", "ca", "n't"]]
