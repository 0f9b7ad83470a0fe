import json

import pytest
import spacy
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from spacy.tokens import Doc, DocBin, Span, SpanGroup

import oarlock
from oarlock.corpus import docbin
from oarlock.corpus.docs import to_row
from support import commands, documents
from support.corpora import read_path

VOCAB = spacy.blank("en").vocab
ATTRIBUTES = [
    "ORTH",
    "SPACY",
    "NORM",
    "TAG",
    "POS",
    "MORPH",
    "LEMMA",
    "HEAD",
    "DEP",
    "SENT_START",
    "ENT_IOB",
    "ENT_TYPE",
    "ENT_KB_ID",
    "ENT_ID",
]


@st.composite
def docs(draw):
    size = draw(st.integers(1, 7))

    def each(values):
        return draw(st.none() | st.lists(values, min_size=size, max_size=size))

    word = st.text("aZé’🌊\n _#", min_size=1, max_size=3)
    words = ["First", *draw(st.lists(word, min_size=size - 1, max_size=size - 1))]
    parse = {"sent_starts": each(st.sampled_from([True, False, None]))}
    if deps := each(st.sampled_from(["obj", "ROOT", None])):
        heads = [draw(st.integers(0, i)) if dep else None for i, dep in enumerate(deps)]
        parse = {"deps": deps, "heads": heads}
    doc = Doc(
        VOCAB,
        words,
        each(st.booleans()),
        tags=each(st.sampled_from(["NN", ""])),
        pos=each(st.sampled_from(["NOUN", "X", ""])),
        lemmas=each(word),
        ents=each(st.sampled_from(["O", "B-A", "B-B-C", None])),
        **parse,
    )
    for token in doc:
        token.set_morph(draw(st.sampled_from([None, "", "Case=Nom|Number=Sing"])))
        if token.ent_type and draw(st.booleans()):
            token.ent_kb_id_, token.ent_id_, token.norm_ = "Q1", "id", "norm"
    if draw(st.booleans()):
        spans = [
            Span(doc, 0, end, "S", kb_id="Q2", span_id="s")
            for end in range(1, draw(st.integers(1, size)))
        ]
        doc.spans["group"] = SpanGroup(doc, name="group", attrs={"scores": [0.5]}, spans=spans)
    doc.cats = draw(st.dictionaries(st.sampled_from("abc"), st.floats(0, 1)))
    doc.user_data.update(draw(st.sampled_from([{}, {("._.", "source", None, None): "log"}])))
    return doc


def everything(doc):
    groups = {
        name: (group.attrs, [(s.start, s.end, s.label_, s.kb_id_, s.id_) for s in group])
        for name, group in doc.spans.items()
    }
    return (
        doc.to_array(ATTRIBUTES).tolist(),
        doc.has_unknown_spaces,
        groups,
        doc.cats,
        doc.user_data,
    )


@settings(max_examples=20, phases=[Phase.generate])
@given(st.lists(docs(), min_size=5, max_size=12))
def test_spacy_files_lose_nothing(tmp_path_factory, given_docs):
    folder = tmp_path_factory.mktemp("round")
    corpus = read_path(folder, documents.save(given_docs, folder / "in.spacy"))
    oarlock.export(corpus.folder, folder / "out.spacy")
    before, after = (
        list(map(everything, DocBin(store_user_data=True).from_disk(folder / name).get_docs(VOCAB)))
        for name in ("in.spacy", "out.spacy")
    )
    assert after == before
    assert read_path(folder, folder / "out.spacy").content == corpus.content


@pytest.fixture
def corpus(tmp_path):
    made = documents.make(20, seed=0)
    made[0].set_ents([], missing=[made[0][-1:]], default="unmodified")
    return read_path(tmp_path, documents.save(made, tmp_path / "in.spacy"))


def test_jsonl_is_read_back_whole_by_oarlock_and_by_spacy(corpus, tmp_path):
    assert oarlock.export(corpus.folder, tmp_path / "out.jsonl").left_out == []
    assert read_path(tmp_path, tmp_path / "out.jsonl").content == corpus.content
    last = json.loads((tmp_path / "out.jsonl").read_text().splitlines()[-1])
    assert Doc(VOCAB).from_json(last).to_json() == documents.make(20, seed=0)[-1].to_json()


def test_conllu_is_read_by_spacy_convert_as_by_oarlock(corpus, tmp_path):
    left_out = oarlock.export(corpus.folder, tmp_path / "out.conllu").left_out
    assert left_out == ["cats", "ent_kb_ids", "spans"]
    ours = read_path(tmp_path, tmp_path / "out.conllu")
    commands.spacy("convert", tmp_path / "out.conllu", tmp_path)
    theirs = read_path(tmp_path, tmp_path / "out.spacy")
    for name in ("words", "tags", "pos", "morphs", "lemmas", "heads", "deps"):
        assert ours.column(name) == theirs.column(name)
    for name in ("words", "ents", "deps"):
        assert sum(ours.column(name), []) == sum(corpus.column(name), [])  # noqa: RUF017


def test_export_does_not_replace_someone_elses_file(corpus, tmp_path):
    with pytest.raises(oarlock.InputError, match="did not write"):
        oarlock.export(corpus.folder, tmp_path / "in.spacy")
    with pytest.raises(oarlock.InputError, match="must end in"):
        oarlock.export(corpus.folder, tmp_path / "out.xml")


LABELS = st.from_regex(r"[A|=\\#_-]([p|=\\ -]|SpaceAfter=No|name=)*[A|\\]", fullmatch=True)


@st.composite
def labelled(draw):
    words = draw(st.lists(st.text("aé#_|=\\-1🌊", min_size=1, max_size=3), min_size=2, max_size=6))
    tags = []
    for _ in words:
        more = [f"I-{tags[-1][2:]}"] if tags and tags[-1] not in ("O", None) else []
        tags.append(draw(st.sampled_from(["O", None, *more]) | LABELS.map("B-{}".format)))
    spaces = [*(draw(st.booleans()) for _ in words[1:]), False]
    return Doc(
        VOCAB,
        words,
        spaces,
        ents=[*tags[:-1], tags[-1] or "O"],
        tags=[draw(LABELS) for _ in words],
        deps=["ROOT", *(draw(LABELS) for _ in words[1:])],
        heads=[draw(st.integers(0, max(index - 1, 0))) for index in range(len(words))],
    )


@pytest.mark.parametrize("ending", ["conllu", "jsonl", "spacy"])
@settings(max_examples=10, phases=[Phase.generate])
@given(st.lists(labelled(), min_size=8, max_size=12))
def test_every_export_reads_back_with_any_labels(in_process, tmp_path_factory, ending, given_docs):
    folder = tmp_path_factory.mktemp("round")
    before = read_path(folder, documents.save(given_docs, folder / "in.spacy"))
    oarlock.export(before.folder, folder / f"out.{ending}")
    after = read_path(folder, folder / f"out.{ending}")
    for name in ("text", "words", "ents", "tags", "heads", "deps"):
        assert after.column(name) == before.column(name)
    assert not after.problems


def test_a_spacy_file_that_is_written_in_pieces_holds_the_same_docs(monkeypatch, tmp_path):
    monkeypatch.setattr(docbin, "MOST_STRINGS", 10)
    monkeypatch.setattr(docbin, "BATCH_DOCS", 17)
    rows = [to_row(doc) for doc in documents.make(60, seed=2)]
    with open(tmp_path / "all.spacy", "wb") as stream:
        docbin.write_docbin(rows, stream)
    assert [to_row(doc) for doc in documents.load(tmp_path / "all.spacy")] == rows
