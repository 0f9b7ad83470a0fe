"""Documents as wordpieces, aligned to their tokens as spacy-transformers aligns them."""

import hashlib
from collections import OrderedDict
from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy
from spacy.attrs import IDX, LENGTH, ORTH
from spacy.tokens import Doc, Span
from spacy.util import minibatch

from oarlock import log

REMEMBERED = 1_000_000
"""A training keeps this many wordpieces of the documents that it met last, in about 50 MB."""
DOCS_AT_ONCE = 64


@dataclass(frozen=True, slots=True)
class Wordpieces:
    """The wordpieces of one document, and the tokens that they belong to."""

    spans: list[numpy.ndarray]
    """The ids of each span, with the special ones around them."""
    places: numpy.ndarray
    """For each token in turn, where its wordpieces stand, counting through all the spans."""
    counts: numpy.ndarray
    """The number of wordpieces that each token has."""

    def __len__(self) -> int:
        return sum(map(len, self.spans))


class WordpieceTokenizer:
    """A function from documents to their wordpieces, which can remember the latest documents."""

    def __init__(self, tokenizer: Any, get_spans: Callable, remembers: bool) -> None:
        # The tokenizer is copied, because the settings of its last call are saved with the model.
        self._tokenizer = deepcopy(tokenizer.backend_tokenizer)
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._tokenizer.encode_special_tokens = tokenizer.split_special_tokens
        self._longest = tokenizer.model_max_length
        self._get_spans = get_spans
        self._known: OrderedDict[bytes, Wordpieces] = OrderedDict()
        self._room = REMEMBERED if remembers else 0
        self._has_warned = False

    def __call__(self, docs: list[Doc]) -> Iterator[Wordpieces]:
        """Yield each document's wordpieces.

        A few are made at a time, so that a GPU can work on the first while the next are tokenised.
        """
        for batch in minibatch(docs, DOCS_AT_ONCE):
            spans = [list(filter(len, doc_spans)) for doc_spans in self._get_spans(batch)]
            tables = [doc.to_array([IDX, LENGTH, ORTH]) for doc in batch]
            keys = list(map(_key, tables, spans))
            by_key = {key: self._known[key] for key in keys if key in self._known}
            new = {key: at for at, key in enumerate(keys) if key not in by_key}
            texts = [span.text for at in new.values() for span in spans[at]]
            encodings = iter(self._tokenizer.encode_batch(texts))
            for key, at in new.items():
                doc_encodings = list(islice(encodings, len(spans[at])))
                by_key[key] = self._known[key] = self._aligned(tables[at], spans[at], doc_encodings)
                self._room -= len(by_key[key]) + 1
            while self._room < 0:
                _, oldest = self._known.popitem(last=False)
                self._room += len(oldest) + 1
            yield from (by_key[key] for key in keys)

    def _aligned(self, table: numpy.ndarray, spans: list[Span], encodings: list[Any]) -> Wordpieces:
        """Give each wordpiece to the tokens that it overlaps, or else to the token before it."""
        ids = []
        offsets = [numpy.empty((0, 2), "int64")]
        for span, encoding in zip(spans, encodings, strict=True):
            if len(encoding) > self._longest:
                self._warn()
            ids.append(numpy.array(encoding.ids[: self._longest], "int32"))
            in_span = numpy.array(encoding.offsets[: self._longest], "int64").reshape(-1, 2)
            offsets.append(in_span + span.start_char)
        starts, ends = numpy.concatenate(offsets).T
        token_starts, lengths, _ = table.view("int64").T
        first = (token_starts + lengths).searchsorted(starts, "right")
        overlapped = token_starts.searchsorted(ends) - first
        # A wordpiece between tokens goes to the one before. Special ones are empty, and go to none.
        first -= overlapped == 0
        shared_by = numpy.maximum(overlapped, 1) * (starts < ends)
        places = numpy.arange(len(starts), dtype="int32").repeat(shared_by)
        tokens = (first - shared_by.cumsum() + shared_by)[places] + numpy.arange(len(places))
        counts = numpy.bincount(tokens, minlength=len(table)).astype("int32")
        return Wordpieces(ids, places[tokens.argsort(kind="stable")], counts)

    def _warn(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                f"A span has more than the transformer's {self._longest} wordpieces. As in spaCy, "
                "the rest of it is not seen. A smaller window in get_spans avoids that."
            )


def _key(table: numpy.ndarray, spans: list[Span]) -> bytes:
    bounds = str([(span.start, span.end) for span in spans]).encode()
    return hashlib.blake2b(bounds + table.tobytes(), digest_size=16).digest()
