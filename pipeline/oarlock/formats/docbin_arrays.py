"""The rows of a `.spacy` file's documents, from its arrays as they are stored."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy
from spacy.attrs import IDS
from spacy.strings import StringStore
from spacy.tokens import DocBin

from oarlock.corpus.docs import STRING_ATTRIBUTES
from oarlock.corpus.schema import Row

_NOTHING = (None, b"", b"\x80", b"\x90")
"""A document without span groups or user data has one of these in their place."""
_SENTENCE_STARTS = numpy.array([None, True, False], object)


def plain_rows(docs: DocBin, strings: StringStore) -> Iterator[Row | None]:
    """Yield what `to_row` would make of each document, or None if that takes a Doc.

    It does for a parse, from which spaCy derives the sentences, and for spans and user data.
    """
    lengths = numpy.array(list(map(len, docs.tokens)), "int64")
    if not lengths.all() or not len(lengths):
        yield from [None] * len(lengths)
        return
    by_number = dict(zip(docs.attrs, numpy.concatenate(docs.tokens).T, strict=True))
    stored = {name: by_number[number] for name, number in IDS.items() if number in by_number}
    ends = lengths.cumsum()
    firsts, bounds = ends - lengths, list(pairwise([0, *ends.tolist()]))
    absent = numpy.zeros(ends[-1], "uint64")

    def in_docs(of_token: numpy.ndarray) -> list[bool]:
        return numpy.logical_or.reduceat(of_token, firsts).tolist()

    words = _spelt(stored["ORTH"], strings)
    spaces = numpy.concatenate(docs.spaces).ravel()
    columns = _annotation(stored, words, strings, firsts)
    has_columns = [(name, values.tolist(), in_docs(counts)) for name, (values, counts) in columns]
    is_odd = (stored.get("HEAD", absent) != 0) | (stored.get("DEP", absent) != 0)
    is_odd |= stored.get("ENT_IOB", absent) > 3
    spaced = words.copy()
    spaced[spaces] += " "
    listed_words, listed_spaces, listed_spaced = words.tolist(), spaces.tolist(), spaced.tolist()
    for number, ((start, stop), needs_doc) in enumerate(zip(bounds, in_docs(is_odd), strict=True)):
        extras = docs.span_groups[number], *docs.user_data[number : number + 1]
        if needs_doc or any(extra not in _NOTHING for extra in extras):
            yield None
            continue
        row: Row = {"words": listed_words[start:stop]}
        if docs.flags[number].get("has_unknown_spaces"):
            row["text"] = " ".join(row["words"])
        else:
            row["spaces"] = listed_spaces[start:stop]
            row["text"] = "".join(listed_spaced[start:stop])
        for name, values, is_there in has_columns:
            if is_there[number]:
                row[name] = values[start:stop]
        if cats := docs.cats[number]:
            pairs = ((label, value) for label, value in cats.items() if value is not None)
            row["cats"] = [{"label": label, "value": float(value)} for label, value in pairs]
        yield row


def _annotation(
    stored: dict[str, numpy.ndarray], words: numpy.ndarray, strings: StringStore, firsts: Any
) -> Iterator[tuple[str, tuple[numpy.ndarray, numpy.ndarray]]]:
    """Yield each column, with each token's value and whether that gives its row the column."""
    for name, attribute in {**STRING_ATTRIBUTES, "morphs": "MORPH"}.items():
        keys = stored.get(attribute)
        if keys is None or not keys.any():
            continue
        if attribute == "NORM":
            yield name, _norms(keys, words, stored["ORTH"], strings, firsts)
            continue
        values = _spelt(keys, strings)
        values[keys == 0] = None
        if attribute == "MORPH":
            values[values == "_"] = ""
        yield name, (values, keys != 0)
    if (starts := stored.get("SENT_START")) is not None:
        signs = numpy.sign(starts.astype("int32"))
        # spaCy marks the first token of every Doc, which says nothing about its sentences.
        usual = numpy.zeros_like(signs)
        usual[firsts] = 1
        yield "sent_starts", (_SENTENCE_STARTS[signs], starts.astype("int32") != usual)
    if (iob := stored.get("ENT_IOB")) is not None and iob.any():
        tags = numpy.full(len(iob), None, object)
        tags[iob == 2] = "O"
        for code, prefix in ((1, "I-"), (3, "B-")):
            labels = stored.get("ENT_TYPE", iob * 0)[iob == code]
            tags[iob == code] = prefix + _spelt(labels, strings)
        yield "ents", (tags, iob != 0)


def _norms(
    keys: Any, words: Any, word_keys: Any, strings: StringStore, firsts: Any
) -> tuple[numpy.ndarray, numpy.ndarray]:
    """Return the norms. A document that has any keeps them if one is not its word in lower case."""
    _, first, numbers = numpy.unique(word_keys, return_index=True, return_inverse=True)
    lower = numpy.array([word.lower() for word in words[first]], object)[numbers]
    distinct, numbers = numpy.unique(keys, return_inverse=True)
    is_known = numpy.array([key in strings for key in distinct.tolist()])[numbers]
    norms = lower.copy()  # Early spaCy 3 saved norms without their strings.
    norms[is_known] = _spelt(keys[is_known], strings)
    is_empty = norms == ""
    norms[is_empty] = None
    has_any = numpy.logical_or.reduceat(~is_empty, firsts)
    return norms, (norms != lower) & numpy.repeat(has_any, numpy.diff(firsts, append=len(keys)))


def _spelt(keys: numpy.ndarray, strings: StringStore) -> numpy.ndarray:
    """Return the keys' strings as an array of objects. Each distinct key is looked up once."""
    distinct, numbers = numpy.unique(keys, return_inverse=True)
    return numpy.array([strings[key] for key in distinct.tolist()], object)[numbers]
