import math
from itertools import islice

import pyarrow as pa
import pytest
import spacy
from hypothesis import given
from hypothesis import strategies as st
from spacy.training import Corpus, Example
from spacy.training.loop import create_train_batches, subdivide_batch

from oarlock.corpus.docs import to_row
from oarlock.corpus.schema import to_batch
from oarlock.corpus.views import join_in_groups
from oarlock.train.rank import examples as examples_module
from oarlock.train.rank.data import (
    MicroBatcher,
    Stub,
    batches,
    deal,
    sub_batches_of,
    worthwhile_shares,
)
from oarlock.train.rank.examples import StagedRows, TableExamples
from support import documents

GROWING = {"@schedules": "compounding.v1", "start": 10, "stop": 90, "compound": 1.1}
BATCHERS = [
    {
        "@batchers": "spacy.batch_by_words.v1",
        "size": GROWING,
        "tolerance": 0.2,
        "discard_oversize": True,
    },
    {"@batchers": "spacy.batch_by_padded.v1", "size": 60, "buffer": 16, "discard_oversize": False},
    {"@batchers": "spacy.batch_by_sequence.v1", "size": 7},
]
lengths = st.lists(st.integers(1, 300), min_size=1, max_size=40)


def batcher(block):
    return spacy.registry.resolve({"made": block})["made"]


@pytest.mark.parametrize("block", BATCHERS)
@pytest.mark.parametrize("reading", [{}, {"max_length": 9}, {"gold_preproc": True}, {"limit": 11}])
def test_given_the_same_order_the_plan_is_spacys(block, reading, tmp_path, monkeypatch):
    monkeypatch.setattr(examples_module, "KEPT_TOKENS", 50)
    nlp, docs = spacy.blank("en"), documents.make(30, seed=5)
    docs[3].spans.clear()
    with docs[3].retokenize() as retokenizer:  # Now its predicted Doc is longer than its gold.
        retokenizer.merge(docs[3][-2:])
    theirs = Corpus(documents.save(docs, tmp_path / "d.spacy"), **reading)
    expected = islice(create_train_batches(nlp, theirs, batcher(block), -1), 40)
    table = pa.table(to_batch([to_row(doc) for doc in docs]))
    source = TableExamples(
        StagedRows(table, 1, reading.get("limit", 0)),
        reading,
        lambda: spacy.blank("en"),
        lambda: None,
    )
    planned = islice(batches(lambda: source.epoch(nlp, False), batcher(block), -1, 0), 40)
    for (epoch, batch), (their_epoch, their_batch) in zip(planned, expected, strict=True):
        built = [source.example(nlp, stub) for stub in batch]
        assert epoch == their_epoch
        assert [len(stub) for stub in batch] == [len(eg) for eg in their_batch]
        assert [eg.y.to_json() for eg in built] == [eg.y.to_json() for eg in their_batch]


@given(lengths, st.integers(1, 5))
def test_pieces_are_spacys(sizes, accumulate):
    vocab = spacy.vocab.Vocab()
    docs = [spacy.tokens.Doc(vocab, ["a"] * size) for size in sizes]
    batch = [Example(doc, doc) for doc in docs]
    assert sub_batches_of(batch, accumulate) == list(subdivide_batch(batch, accumulate))


@given(lengths, st.integers(1, 6), st.integers(1, 3))
def test_shares_hold_each_item_once_and_differ_by_less_than_an_item(sizes, shares, accumulate):
    batch = [Stub(index, size) for index, size in enumerate(sizes)]
    dealt = deal(sub_batches_of(batch, accumulate), shares)
    held = [[stub for part in share for stub in part] for share in dealt]
    assert sorted(stub.index for share in held for stub in share) == list(range(len(sizes)))
    loads = [sum(map(len, share)) for share in held]
    assert max(loads) - min(loads) <= max(sizes)


@pytest.mark.parametrize(
    ("size", "length", "expected"), [(80, 20, 1), (200, 20, 4), (5000, 20, 8), (1000, 900, 1)]
)
def test_batches_too_small_to_split_get_fewer_shares(size, length, expected):
    block = {**BATCHERS[0], "size": size, "discard_oversize": False}
    assert worthwhile_shares(batcher(block), length, 100, 8) == expected


def parts_of(batcher, sizes):
    batch = [Stub(index, size) for index, size in enumerate(sizes)]
    pieces = sub_batches_of(batch, 3)
    return batcher.parts(pieces, pieces)


@given(lengths, st.integers(1, 2000))
def test_merged_parts_hold_each_item_once_and_keep_to_their_limit(sizes, most):
    parts = parts_of(MicroBatcher(most), sizes)
    assert sorted(stub.index for part in parts for stub in part.items) == list(range(len(sizes)))
    assert all(part.tokens <= most or len(part.items) == 1 for part in parts)
    assert len(parts) == 1 or sum(sizes) > most


def test_the_limit_grows_back_after_memory_has_run_out_and_tries_a_true_one_ever_less():
    def failures(memory_at):
        batcher, failed = MicroBatcher(math.inf), []
        for step in range(2000):
            while (largest := parts_of(batcher, [10] * 60)[0]).tokens > memory_at(step):
                batcher.shrink(largest)
                failed.append(step)
            batcher.note_step()
        return failed, len(parts_of(batcher, [10] * 60))

    assert failures(lambda step: 100 if step == 5 else 600) == ([5, 5, 5], 1)
    assert failures(lambda step: 400) == ([0, 50, 150, 350, 750, 1550], 2)


@given(st.integers(1, 30), st.integers(1, 4), st.integers(1, 7))
def test_staged_rows_are_joined_as_the_view_joins_them(count, sentences, batch):
    rows = [{"words": [str(number)]} for number in range(count)]
    table = pa.Table.from_batches(pa.Table.from_pylist(rows).to_batches(batch))
    expected, staged = (
        list(join_in_groups(rows, range(1, sentences + 1))),
        StagedRows(table, sentences),
    )
    assert list(staged.read(0, 99)) == expected and staged.count == len(expected)
    for number in range(count):
        (run,) = staged.read(at := staged.number_of(number), at + 1)
        assert str(number) in run["words"]
