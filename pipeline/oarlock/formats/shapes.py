"""Tools' records, rewritten as the plain object that `objects` reads. `SHAPES` lists the tools."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any, NamedTuple

from oarlock.formats.record import Rejected, shown
from oarlock.formats.tags import are_tags, is_tag
from oarlock.formats.values import first, folded, whole

Fields = dict[str, Any]


def as_object(raw: Any) -> Fields | None:
    """Return a raw record as an object, or None if it is no record.

    spaCy's `[text, {annotations}]` becomes one object, as does a text paired with its spans, tags
    or class, and a list of tagged words.
    """
    if isinstance(raw, dict):
        return raw
    if isinstance(raw, list) and raw and all(map(_is_tagged_word, raw)):
        return {"tokens": [token[0] for token in raw], "ner_tags": [token[-1] for token in raw]}
    if not isinstance(raw, list) or len(raw) != 2:
        return None
    text, annotation = raw
    if not isinstance(text, str):
        length = len(_listed(text))
        is_tagged = length > 0 and length == len(_listed(annotation)) and are_tags(annotation)
        if not (is_tagged and all(isinstance(word, str) for word in text)):
            return None
    if isinstance(annotation, dict):
        return {**annotation, "text": text}
    return {"text": text, "label": annotation} if isinstance(annotation, list | str | int) else None


def _is_tagged_word(value: Any) -> bool:
    match value:
        case [str(word), *_, str(tag)]:
            return " " not in word and is_tag(tag)
    return False


def is_record(raw: Any) -> bool:
    """Say whether a value is an object, or a pair of a text and its annotation."""
    return as_object(raw) is not None


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def objects_in(value: Any) -> list[Fields]:
    """Return the objects in a list, with folded keys. A value that is no list holds none."""
    return [folded(item) for item in _listed(value) if isinstance(item, dict)]


def _dataturks(fields: Fields) -> None:
    """Rewrite a Dataturks record, whose spans end at their last character and not after it."""
    given = fields.pop("annotation", None)
    if isinstance(given, dict):
        fields["label"] = first(given, ("labels", "label"))
    elif given is not None:
        spans = []
        for annotation in objects_in(given):
            for point in objects_in(annotation.get("points")) or [{}]:
                last = whole(point.get("end"))
                end = None if last is None else last + 1
                spans.append({**point, "label": annotation.get("label"), "end": end})
        fields["spans"] = spans


def _is_dataturks(fields: Fields) -> bool:
    given = fields.get("annotation")
    is_class = isinstance(given, dict) and "content" in fields and "labels" in given
    return is_class or any("points" in annotation for annotation in objects_in(given))


def _ubiai(fields: Fields) -> None:
    """Rewrite a UBIAI record, whose `tokens` are its spans."""
    if "tokens" in fields:
        spans = objects_in(fields.pop("tokens"))
        fields["spans"] = [{**span, "label": span.get("entitylabel")} for span in spans]


def _is_ubiai(fields: Fields) -> bool:
    spans = objects_in(fields.get("tokens"))
    return bool(spans) and "entitylabel" in spans[0]


def _gliner(fields: Fields) -> None:
    """Rewrite a GLiNER record, whose spans count tokens and end at their last token."""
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


def _is_gliner(fields: Fields) -> bool:
    return isinstance(fields.get("tokenized_text"), list) and "ner" in fields


def _spacy_2(fields: Fields) -> None:
    """Rewrite a paragraph of spaCy 2's JSON, in which a head is an offset from its token."""
    paragraphs = objects_in(fields.get("paragraphs"))
    if len(paragraphs) == 1:
        del fields["paragraphs"]
        fields.update(paragraphs[0])
    elif "sentences" not in fields:
        raise Rejected("bad-record", "it is not one paragraph. Save the file as a JSON array")
    given = objects_in(fields.pop("sentences", None))
    sentences = [objects_in(sentence.get("tokens")) for sentence in given]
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
        fields["sent_starts"] = [at == 0 for sentence in sentences for at in range(len(sentence))]
    if cats := objects_in(fields.pop("cats", None)):
        fields["cats"] = {str(cat.get("label")): cat.get("value") for cat in cats}
    if "ner_tags" in fields:
        for key in ("entities", "links"):
            fields.pop(key, None)  # They repeat the tags.


def _is_spacy_2(fields: Fields) -> bool:
    paragraph = next(iter(objects_in(fields.get("paragraphs"))), fields)
    sentences = objects_in(paragraph.get("sentences"))
    if not sentences:
        return False
    return any("orth" in token for token in objects_in(sentences[0].get("tokens")))


def paragraphs_of(raw: Any) -> list[Any]:
    """Return the paragraphs of a spaCy 2 document, each of which is a Doc, or else `[raw]`."""
    is_document = isinstance(raw, dict) and "paragraphs" in raw and _is_spacy_2(raw)
    return raw["paragraphs"] if is_document else [raw]


class Shape(NamedTuple):
    """How to recognise one tool's records, and how to rewrite one of them in place."""

    matches: Callable[[Fields], bool]
    """Whether a record shows that its file has this shape."""
    rewrite: Callable[[Fields], None]


SHAPES = {
    "Dataturks": Shape(_is_dataturks, _dataturks),
    "UBIAI": Shape(_is_ubiai, _ubiai),
    "GLiNER": Shape(_is_gliner, _gliner),
    "spaCy 2": Shape(_is_spacy_2, _spacy_2),
}


def shape_of(sample: list[Fields]) -> str | None:
    """Return the name of the first shape that any of the records has, or None."""
    return next((name for name, shape in SHAPES.items() if any(map(shape.matches, sample))), None)


def reshaped(fields: Fields, shape: str) -> Fields:
    """Return a copy of a tool's record, rewritten as a plain object."""
    copy = dict(fields)
    SHAPES[shape].rewrite(copy)
    return folded(copy)
