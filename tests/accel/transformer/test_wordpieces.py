"""Wordpieces and their alignment are those of spacy-transformers, for each kind of tokenizer."""

import numpy
import pytest
import spacy
from hypothesis import given
from hypothesis import strategies as st
from spacy.tokens import Doc
from spacy_transformers.align import get_alignment_via_offset_mapping
from spacy_transformers.data_classes import WordpieceBatch
from spacy_transformers.layers.transformer_model import huggingface_tokenize
from spacy_transformers.span_getters import configure_strided_spans
from spacy_transformers.truncate import truncate_oversize_splits
from tokenizers import (
    BertWordPieceTokenizer,
    ByteLevelBPETokenizer,
    SentencePieceBPETokenizer,
    processors,
)
from transformers import PreTrainedTokenizerFast

from oarlock import log
from oarlock.accel.transformer import wordpieces
from oarlock.accel.transformer.wordpieces import WordpieceTokenizer

VOCAB = spacy.blank("xx").vocab
WORDS = [
    "sail",
    "s",
    "Oslo",
    "ab",
    ",",
    " ",
    "\n",
    "\u200b",
    "é",
    "e\u0301",
    "😀",
    "中文",
    "<pad>",
    "ﬁ",
]
SPANS = configure_strided_spans(window=6, stride=4)
docs = st.lists(st.tuples(st.sampled_from(WORDS), st.booleans()), min_size=1, max_size=20).map(
    lambda tokens: Doc(VOCAB, *map(list, zip(*tokens, strict=True)))
)


@pytest.fixture(
    scope="module",
    params=[BertWordPieceTokenizer, ByteLevelBPETokenizer, SentencePieceBPETokenizer],
)
def tokenizer(request):
    made, special = request.param(), ["<pad>", "<s>", "</s>", "[UNK]", "<unk>"]
    made.train_from_iterator(
        ["sails to Oslo, abs ab,"] * 3, special_tokens=special, show_progress=False
    )
    made.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 1))
    return PreTrainedTokenizerFast(
        tokenizer_object=made._tokenizer, pad_token="<pad>", model_max_length=14
    )


@given(doc=docs)
def test_each_token_has_the_wordpieces_that_spacy_gives_it(tokenizer, doc):
    (spans,) = SPANS([doc])
    encoded = huggingface_tokenize(tokenizer, [span.text for span in spans])
    align = get_alignment_via_offset_mapping(spans, encoded["offset_mapping"])
    padded, align = truncate_oversize_splits(WordpieceBatch.from_batch_encoding(encoded), align, 14)
    is_real = padded.attention_mask.ravel() == 1
    (ours,) = WordpieceTokenizer(tokenizer, SPANS, remembers=False)([doc])
    assert numpy.concatenate(ours.spans).tolist() == padded.input_ids.ravel()[is_real].tolist()
    assert ours.counts.tolist() == align.lengths.tolist()
    assert ours.places.tolist() == (is_real.cumsum() - 1)[align.data.ravel()].tolist()


def test_a_text_is_tokenised_once_in_bounded_memory(tokenizer, monkeypatch):
    monkeypatch.setattr(wordpieces, "REMEMBERED", 40)
    piecer = WordpieceTokenizer(tokenizer, SPANS, remembers=True)
    first, spaced, other = (
        Doc(VOCAB, ["ab", "s"], [False, False]),
        Doc(VOCAB, ["ab", "s"]),
        Doc(VOCAB, ["abs"]),
    )
    found = list(piecer([first, spaced, other, first.copy()]))
    assert len(set(map(id, found))) == 3 and next(piecer([first])) is found[0] is found[3]
    list(piecer([Doc(VOCAB, ["s"] * length) for length in range(1, 9)]))
    assert next(piecer([first])) is not found[0]


def test_a_span_that_is_cut_short_is_reported_once(tokenizer, capsys):
    with log.Reporter():
        list(
            WordpieceTokenizer(tokenizer, SPANS, remembers=False)(
                [Doc(VOCAB, ["Oslo,Oslo,ab,"] * 20)]
            )
        )
    assert capsys.readouterr().err.count("more than the transformer's 14 wordpieces") == 1
