"""Rows to spaCy Docs and back."""

from collections.abc import Sequence
from typing import Any

import numpy
import srsly
from spacy.language import Language
from spacy.tokens import Doc, Span, SpanGroup
from spacy.vocab import Vocab

from oarlock.corpus.schema import Row, joined
from oarlock.patches.imports import remember_msgpack_hooks

STRING_ATTRIBUTES = {
    "tags": "TAG",
    "pos": "POS",
    "lemmas": "LEMMA",
    "deps": "DEP",
    "ent_kb_ids": "ENT_KB_ID",
    "ent_ids": "ENT_ID",
    "norms": "NORM",
}
_IOB = {"I": 1, "O": 2, "B": 3}
_SENTENCE_START = {True: 1, False: -1, None: 0}

remember_msgpack_hooks()


def to_doc(vocab: Vocab, row: Row) -> Doc:
    """Return a row as a Doc, with all of its annotation."""
    doc = Doc(vocab, words=row["words"], spaces=row.get("spaces"))
    add = vocab.strings.add
    columns: dict[str, numpy.ndarray] = {}
    for column, attribute in STRING_ATTRIBUTES.items():
        if (values := row.get(column)) is not None:
            columns[attribute] = _keys([add(value) if value else 0 for value in values])
    if (morphs := row.get("morphs")) is not None:
        columns["MORPH"] = _keys([0 if m is None else vocab.morphology.add(m) for m in morphs])
    if (ents := row.get("ents")) is not None:
        columns["ENT_IOB"] = _keys([_IOB[tag[0]] if tag else 0 for tag in ents])
        columns["ENT_TYPE"] = _keys([add(tag[2:]) if tag and tag[2:] else 0 for tag in ents])
    if (heads := row.get("heads")) is not None:
        columns["HEAD"] = _signed([0 if head is None else head - i for i, head in enumerate(heads)])
    if (starts := row.get("sent_starts")) is not None:
        columns["SENT_START"] = _signed([_SENTENCE_START[start] for start in starts])
    if columns:
        doc.from_array(list(columns), numpy.column_stack(list(columns.values())))  # type: ignore[arg-type]
    for group in row.get("spans") or ():
        spans = [_span(doc, span) for span in group["spans"]]
        attrs = srsly.msgpack_loads(group["attrs"]) if group.get("attrs") else {}
        doc.spans[group["name"]] = SpanGroup(doc, name=group["name"], attrs=attrs, spans=spans)
    cats = row.get("cats") or ()
    doc.cats = cats if isinstance(cats, dict) else {cat["label"]: cat["value"] for cat in cats}
    if row.get("user_data"):
        doc.user_data.update(srsly.msgpack_loads(row["user_data"], use_list=False))
    return doc


def unannotated_doc(nlp: Language, row: Row) -> Doc:
    """Return the Doc to predict on, which has no annotation.

    The text is tokenized afresh. As in spaCy's reader, words without known spaces stay as they are.
    """
    if row.get("spaces") is None:
        return Doc(nlp.vocab, words=row["words"], spaces=[True] * len(row["words"]))
    spaced = zip(row["words"], row["spaces"], strict=True)
    return nlp.make_doc("".join([f"{word} " if space else word for word, space in spaced]))


def _span(doc: Doc, span: Row) -> Span:
    ids: Row = {"kb_id": span.get("kb_id") or 0, "span_id": span.get("id") or 0}
    return Span(doc, span["start"], span["end"], span["label"], **ids)


def _keys(values: Sequence[int]) -> numpy.ndarray:
    return numpy.array(values, dtype="uint64")


def _signed(values: Sequence[int]) -> numpy.ndarray:
    return numpy.array(values, dtype="int64").astype("uint64")


def to_row(doc: Doc) -> Row:
    """Return a Doc as a row, without the columns that it has no annotation for."""
    names = ["ORTH", "SPACY", "ENT_IOB", "ENT_TYPE", "MORPH", "HEAD", "SENT_START"]
    names += STRING_ATTRIBUTES.values()
    array = doc.to_array(names)  # type: ignore[arg-type]
    keys = dict(zip(names, array.T.tolist(), strict=True))
    signed = dict(zip(names, array.T.astype("int64"), strict=True))
    strings = doc.vocab.strings
    words = _strings_of(keys["ORTH"], strings)
    lowered = list(map(str.lower, words))
    row: Row = {"words": words}
    if doc.has_unknown_spaces:
        row["text"] = " ".join(words)
    else:
        row["spaces"] = list(map(bool, keys["SPACY"]))
        row["text"] = joined(words, row["spaces"])
    for column, attribute in {**STRING_ATTRIBUTES, "morphs": "MORPH"}.items():
        if attribute == "NORM":  # Early spaCy 3 saved norms without their strings.
            known = {key: strings[key] for key in set(keys[attribute]) if key in strings}
            row[column] = [
                known.get(key, lower) or None
                for key, lower in zip(keys[attribute], lowered, strict=True)
            ]
        elif any(keys[attribute]):
            row[column] = _strings_of(keys[attribute], strings)
    if not any(row["norms"]) or row["norms"] == lowered:
        del row["norms"]
    if "morphs" in row:
        row["morphs"] = ["" if morph == "_" else morph for morph in row["morphs"]]
    if "deps" in row or signed["HEAD"].any():
        arcs = enumerate(zip(signed["HEAD"].tolist(), keys["DEP"], strict=True))
        row["heads"] = [i + offset if dep or offset else None for i, (offset, dep) in arcs]
    # spaCy marks the first token of every Doc, which says nothing about its sentences.
    if signed["SENT_START"][1:].any() or (signed["SENT_START"][:1] != 1).any():
        row["sent_starts"] = [
            start > 0 if start else None for start in signed["SENT_START"].tolist()
        ]
    if any(keys["ENT_IOB"]):
        # spaCy's codes are 0 for unknown, 1 for I, 2 for O and 3 for B.
        tags = {
            label: (None, f"I-{strings[label]}", "O", f"B-{strings[label]}")
            for label in set(keys["ENT_TYPE"])
        }
        row["ents"] = [
            tags[label][iob] for iob, label in zip(keys["ENT_IOB"], keys["ENT_TYPE"], strict=True)
        ]
    if doc.spans:
        row["spans"] = [_group(name, group) for name, group in doc.spans.items()]
    if doc.cats:
        row["cats"] = [
            {"label": label, "value": float(value)}
            for label, value in doc.cats.items()
            if value is not None
        ]
    if doc.user_data:
        row["user_data"] = srsly.msgpack_dumps(doc.user_data)
    return row


def _strings_of(keys: list[int], strings: Any) -> list[Any]:
    """Return each key's string, or None for 0. spaCy decodes a string whenever it is asked."""
    known = {key: strings[key] if key else None for key in set(keys)}
    return list(map(known.__getitem__, keys))


def _group(name: str, group: SpanGroup) -> Row:
    spans = [
        {
            "start": span.start,
            "end": span.end,
            "label": span.label_,
            "kb_id": span.kb_id_ or None,
            "id": span.id_ or None,
        }
        for span in group
    ]
    attrs = srsly.msgpack_dumps(group.attrs) if group.attrs else None
    return {"name": name, "spans": spans, "attrs": attrs}
