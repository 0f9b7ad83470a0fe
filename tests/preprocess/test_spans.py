"""The documented rules for spans that do not fit their text."""

from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from oarlock.corpus.schema import entities
from oarlock.formats.record import CharSpan, Record
from oarlock.model.loading import TokenizerSpec
from oarlock.preprocess.align import Aligner
from oarlock.preprocess.convert import Converter
from oarlock.preprocess.edits import Edits

TEXT = "Nord Line left Bergen today"
TOKENIZER = TokenizerSpec()


def convert(text, spans, **edits):
    record = Record(text=text, spans=[CharSpan(*span) for span in spans])
    rows = Converter(TOKENIZER, Edits(**edits)).convert(record)
    return rows, [problem.kind for problem in record.problems]


@pytest.mark.parametrize(
    ("text", "spans", "tags", "kinds"),
    [
        (TEXT, [(14, 22, "L")], "O O O B-L O", ["span-trimmed"]),
        (TEXT, [(15, 20, "L")], "O O O B-L O", ["span-extended"]),
        (TEXT, [(16, 22, "L", "Bergen")], "O O O B-L O", ["span-moved"]),
        (TEXT, [(15, 18, "L"), (0, 4, "P")], "B-P O O ? O", ["span-inside-token"]),
        (TEXT, [(90, 95, "L"), (0, 4, "P")], "B-P ? ? ? ?", ["span-not-found"]),
        (TEXT, [(0, 4, "L", "Bergen")], "? ? ? ? ?", ["span-not-found"]),
        (TEXT, [(9, 4, "L")], "? ? ? ? ?", ["span-not-found"]),
        (TEXT, [(0, 4, "L"), (0, 9, "P")], "B-P I-P O O O", ["overlap"]),
        (TEXT, [(0, 14, "P"), (10, 21, "L")], "B-P I-P I-P ? O", ["overlap"]),
        (TEXT, [(0, 4, "P"), (0, 4, "P")], "B-P O O O O", ["repeated-span"]),
        ("⛵ 🌊 🌊 at Riga now", [(11, 15, "L")], "O O O O B-L O", ["offsets-recounted"]),
        ("⛵ 🌊 🌊 at Riga now", [(9, 13, "L")], "O O O O B-L O", []),
        ("Ææø Øøå at Riga", [(17, 21, "L", "Riga")], "O O O B-L", ["offsets-recounted"]),
    ],
)
def test_rule(text, spans, tags, kinds):
    (row,), found = convert(text, spans)
    assert (" ".join(tag or "?" for tag in row["ents"]), found) == (tags, kinds)
    assert row["text"] == text


def test_overlapping_spans_both_stay_for_spancat_and_a_dropped_label_displaces_nothing():
    spans = [(0, 4, "L"), (0, 9, "P")]
    (row,), _ = convert(TEXT, spans)
    assert [(s["start"], s["end"], s["label"]) for s in row["spans"][0]["spans"]] == [
        (0, 1, "L"),
        (0, 2, "P"),
    ]
    (row,), kinds = convert(TEXT, spans, drop_labels=("P",), rename={"L": "LOC"})
    assert row["ents"] == ["B-LOC", "O", "O", "O", "O"] and not kinds


offsets = st.integers(-2, len(TEXT) + 2)


@given(st.lists(st.tuples(offsets, offsets, st.sampled_from("AB")), max_size=4))
def test_no_marked_word_is_ever_taught_as_no_entity(spans):
    (row,), _ = convert(TEXT, spans)
    for word, tag in zip(TEXT.split(), row["ents"], strict=True):
        start = TEXT.index(word)
        if any(a < start + len(word) and b > start and a < b for a, b, _ in spans):
            assert tag != "O"


@given(
    st.lists(st.tuples(st.integers(1, 6), st.booleans(), st.booleans()), min_size=1, max_size=30),
    st.integers(1, 12),
)
def test_splitting_a_long_document_cuts_no_span_and_loses_no_text(phrases, limit):
    text, spans = "", []
    for length, marked, ends_sentence in phrases:
        phrase = " ".join(["word"] * length)
        spans += [(len(text), len(text) + len(phrase), "X")] * marked
        text += phrase + (". " if ends_sentence else " ")
    rows, _ = convert(text, spans, max_tokens=limit)
    assert "".join(row["text"] for row in rows) == text
    expected = [length for length, marked, _ in phrases if marked]
    assert [end - start for row in rows for start, end, _ in entities(row["ents"])] == expected
    assert [s["end"] - s["start"] for row in rows for s in row["spans"][0]["spans"]] == expected
    assert max(len(row["words"]) for row in rows) <= max([limit, *expected])


@given(st.lists(st.tuples(offsets, offsets, st.sampled_from("AB")), max_size=3), st.data())
def test_spans_that_need_no_repair_come_out_as_the_repairs_would_leave_them(spans, data):
    edges = st.sampled_from([0, 4, 5, 9, 10, 14, 15, 21, 22, 27])
    quotes = st.sampled_from([None, None, "Nord", "Nord Line", "Bergen"])
    exact = data.draw(st.lists(st.tuples(edges, edges, st.just("A"), quotes), max_size=3))
    for chosen in (exact, exact + spans):
        quick = convert(TEXT, chosen)
        with patch.object(Aligner, "_as_given", return_value=None):
            assert convert(TEXT, chosen) == quick
