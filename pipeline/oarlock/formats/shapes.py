"""Tools' records, rewritten as the plain object that `objects` reads. Each tool is a row below."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any, NamedTuple

from oarlock.formats.record import Rejected, shown
from oarlock.formats.tags import are_tags
from oarlock.formats.values import first, folded, whole

Fields = dict[str, Any]


def as_object(raw: Any) -> Fields | None:
    """spaCy's `[text, {annotations}]` is one object, as is a text with its spans, tags or class."""
    if isinstance(raw, dict):
        return raw
    if not isinstance(raw, list) or len(raw) != 2:
        return None
    text, notes = raw
    if not isinstance(text, str):
        is_tagged = 0 < len(_listed(text)) == len(_listed(notes)) and are_tags(notes)
        if not (is_tagged and all(isinstance(word, str) for word in text)):
            return None
    if isinstance(notes, dict):
        return {**notes, "text": text}
    return {"text": text, "label": notes} if isinstance(notes, list | str | int) else None


def is_record(raw: Any) -> bool:
    return as_object(raw) is not None


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def objects_in(value: Any) -> list[Fields]:
    return [folded(one) for one in _listed(value) if isinstance(one, dict)]


def _dataturks(fields: Fields) -> None:
    """Its end is the last character, not the one after."""
    given = fields.pop("annotation", None)
    if isinstance(given, dict):
        fields["label"] = first(given, ("labels", "label"))
    elif given is not None:
        fields["spans"] = [
            {**point, "label": note.get("label"), "end": None if end is None else end + 1}
            for note in objects_in(given)
            for point in objects_in(note.get("points")) or [{}]
            for end in [whole(point.get("end"))]
        ]


def _is_dataturks(fields: Fields) -> bool:
    given = fields.get("annotation")
    is_class = isinstance(given, dict) and "content" in fields and "labels" in given
    return is_class or any("points" in note for note in objects_in(given))


def _ubiai(fields: Fields) -> None:
    if "tokens" in fields:
        marked = objects_in(fields.pop("tokens"))
        fields["spans"] = [{**one, "label": one.get("entitylabel")} for one in marked]


def _gliner(fields: Fields) -> None:
    """Its spans count tokens, and end at the last."""
    words = fields["tokens"] = fields.pop("tokenized_text", None)
    if not isinstance(words, list) or not all(isinstance(word, str) for word in words):
        raise Rejected("bad-tokens", f"{shown(words)} is not a list of tokens")
    starts = [0, *accumulate(len(word) + 1 for word in words)]

    def span(given: Any) -> Any:
        match given:
            case [int(start), int(last), label, *_] if 0 <= start <= last < len(words):
                return [starts[start], starts[last + 1] - 1, label]
        return {"tokens": given}

    if "ner" in fields:
        fields["spans"] = list(map(span, _listed(fields.pop("ner"))))


def _spacy_2(fields: Fields) -> None:
    """A paragraph. A token's head counts from the token."""
    if len(inner := objects_in(fields.get("paragraphs"))) == 1:
        del fields["paragraphs"]
        fields.update(inner[0])
    elif "sentences" not in fields:
        raise Rejected("bad-record", "it is not one paragraph. Save the file as a JSON array")
    sentences = [objects_in(one.get("tokens")) for one in objects_in(fields.pop("sentences", None))]
    tokens = [token for sentence in sentences for token in sentence]
    fields.update(text=fields.pop("raw", None), tokens=[token.get("orth") for token in tokens])
    names = {"tag": "tags", "pos": "pos", "morph": "morphs", "lemma": "lemmas", "dep": "deps"}
    for name, key in {**names, "ner": "ner_tags"}.items():
        values = [None if token.get(name) in ("-", "") else token.get(name) for token in tokens]
        if any(values):
            fields[key] = values
    if "deps" in fields:
        fields["deps"] = ["ROOT" if dep == "root" else dep for dep in fields["deps"]]
        offsets = enumerate(whole(token.get("head")) for token in tokens)
        fields["heads"] = [None if offset is None else at + offset for at, offset in offsets]
    elif len(sentences) > 1:
        fields["sent_starts"] = [not at for sentence in sentences for at in range(len(sentence))]
    if cats := objects_in(fields.pop("cats", None)):
        fields["cats"] = {str(one.get("label")): one.get("value") for one in cats}
    for key in ("entities", "links") if "ner_tags" in fields else ():
        fields.pop(key, None)  # They repeat the tags.


def _is_spacy_2(fields: Fields) -> bool:
    paragraph = next(iter(objects_in(fields.get("paragraphs"))), fields)
    sentences = objects_in(paragraph.get("sentences"))
    return any("orth" in token for one in sentences[:1] for token in objects_in(one.get("tokens")))


def paragraphs_of(raw: Any) -> list[Any]:
    """A document of spaCy 2 holds paragraphs, and each of those is a Doc."""
    is_document = isinstance(raw, dict) and "paragraphs" in raw and _is_spacy_2(raw)
    return raw["paragraphs"] if is_document else [raw]


class Shape(NamedTuple):
    matches: Callable[[Fields], bool]
    """Whether a record shows that its file has this shape."""
    rewrite: Callable[[Fields], None]


SHAPES = {
    "Dataturks": Shape(_is_dataturks, _dataturks),
    "UBIAI": Shape(
        lambda f: any("entitylabel" in t for t in objects_in(f.get("tokens"))[:1]), _ubiai
    ),
    "GLiNER": Shape(
        lambda fields: isinstance(fields.get("tokenized_text"), list) and "ner" in fields, _gliner
    ),
    "spaCy 2": Shape(_is_spacy_2, _spacy_2),
}


def shape_of(sample: list[Fields]) -> str | None:
    return next((name for name, shape in SHAPES.items() if any(map(shape.matches, sample))), None)


def reshaped(fields: Fields, shape: str) -> Fields:
    SHAPES[shape].rewrite(changed := dict(fields))
    return folded(changed)
