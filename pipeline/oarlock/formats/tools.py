"""Documents as a spreadsheet shows them, and as Prodigy, Label Studio and doccano import them."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any
from xml.etree import ElementTree

import orjson

from oarlock.corpus.marks import CATS, ENTS, Mark, marks_of, span_marks
from oarlock.corpus.schema import Row, offsets
from oarlock.formats.keys import SPAN_KEYS

JsonRecord = dict[str, Any]

_ANNOTATING = {
    *("tokens", "cats", "label", "labels", "answer", "accept", "options", *SPAN_KEYS),
    *("_input_hash", "_task_hash", "_view_id"),
}
"""Keys that a tool would take for annotation, as would Oarlock in the tool's export."""


@dataclass
class Contents:
    """What must be known of all the rows before the first is written. Dicts keep the order."""

    columns: dict[str, None] = field(default_factory=dict)
    span_labels: dict[str, None] = field(default_factory=dict)
    categories: dict[str, None] = field(default_factory=dict)
    has_spans: bool = False
    has_ids: bool = False
    is_exclusive: bool = True

    @classmethod
    def of(cls, rows: Iterable[Row]) -> "Contents":
        found = cls()
        for row in rows:
            marks = marks_of(row)
            found.columns.update(dict.fromkeys(columns_of(row)))
            found.span_labels.update(dict.fromkeys(mark.label for mark in span_marks(marks)))
            found.has_spans |= bool(row.get("ents") or row.get("spans"))
            found.has_ids |= bool(row.get("id"))
            if cats := row.get("cats"):
                found.categories.update(dict.fromkeys(one["label"] for one in cats))
                is_whole = abs(sum(one["value"] for one in cats) - 1) < 1e-3
                found.is_exclusive &= is_whole and len(_classes(marks)) == 1
        return found


def columns_of(row: Row) -> JsonRecord:
    return orjson.loads(row.get("meta") or "{}")


def beside(own: JsonRecord, others: JsonRecord, reserved: Iterable[str] = ()) -> JsonRecord:
    """Return the input's columns, and then ours. One whose name is taken becomes `input_NAME`."""
    taken = {*own, *reserved}
    joined = {"id": own["id"]} if "id" in own else {}
    for name, value in others.items():
        is_taken = name.strip().lower() in taken
        joined[input_name(name, {*others, *taken}) if is_taken else name] = value
    return joined | own


def input_name(name: str, taken: Container[str]) -> str:
    """Return a free name for a column of the input, whose own name a prediction needs."""
    free = f"input_{name}"
    return input_name(free, taken) if free in taken else free


def text_and_id(row: Row) -> JsonRecord:
    """Return what every record begins with: the row's id, if it has one, and its text."""
    return {"id": row["id"], "text": row["text"]} if row.get("id") else {"text": row["text"]}


def _classes(marks: list[Mark]) -> list[Mark]:
    return [mark for mark in marks if mark.kind == CATS]


def _scored(mark: Mark) -> JsonRecord:
    return {} if mark.score is None else {"score": mark.score}


def _lowest(marks: list[Mark]) -> float | None:
    return min((mark.score for mark in marks if mark.score is not None), default=None)


def span_records(text: str, marks: Iterable[Mark]) -> list[JsonRecord]:
    return [
        {
            "start": m.start,
            "end": m.end,
            "label": m.label,
            "text": text[m.start : m.end],
            **_scored(m),
        }
        for m in marks
    ]


def class_columns(marks: list[Mark], is_exclusive: bool) -> JsonRecord:
    """Lists, if several categories can apply."""
    found: JsonRecord = {
        "label": [m.label for m in _classes(marks)],
        "score": [m.score for m in _classes(marks)],
    }
    return {name: next(iter(some), None) for name, some in found.items()} if is_exclusive else found


def table(rows: Iterable[Row], contents: Contents) -> Iterator[list[Any]]:
    """The header and the rows. Without categories, `score` is that of the least sure entity."""
    own = ["id"] * contents.has_ids + ["text"] + [ENTS] * contents.has_spans
    own += ["label"] * bool(contents.categories) + ["score"]
    yield list(beside(dict.fromkeys(own), contents.columns, SPAN_KEYS))
    for row in rows:
        marks = marks_of(row)
        cells = {**text_and_id(row), "score": _lowest(marks)}
        if row.get("ents") or row.get("spans"):
            cells[ENTS] = span_records(row["text"], span_marks(marks))
        if row.get("cats"):
            cells.update(class_columns(marks, contents.is_exclusive))
        if row.get("predictions") is None:
            del cells["score"]
        others = {**contents.columns, **columns_of(row)}
        values = beside({name: cells.get(name) for name in own}, others, SPAN_KEYS).values()
        yield [orjson.dumps(v).decode() if isinstance(v, list | dict) else v for v in values]


def prodigy(row: Row, contents: Contents) -> JsonRecord:
    record, marks = text_and_id(row), marks_of(row)
    if contents.has_spans:
        (starts, ends), text = offsets(row), row["text"]
        record["tokens"] = [
            {"text": text[a:b], "start": a, "end": b, "id": number, "ws": b < following}
            for number, (a, b, following) in enumerate(
                zip(starts, ends, [*starts[1:], len(text)], strict=True)
            )
        ]
        record["spans"] = span_records(text, span_marks(marks))
        for span in record["spans"]:
            span["token_start"] = bisect_right(starts, span["start"]) - 1
            span["token_end"] = bisect_left(ends, span["end"])
    if contents.categories:
        record["options"] = [{"id": label, "text": label} for label in contents.categories]
        record["accept"] = [mark.label for mark in _classes(marks)]
    others = columns_of(row)
    # Prodigy shows `meta` on the card. There, a `score` would mark a yes-or-no question.
    if (lowest := _lowest(marks)) is not None:
        shown = others.pop("meta") if isinstance(others.get("meta"), dict) else {}
        record["meta"] = {**shown, "confidence": lowest}
    return beside(record, others, _ANNOTATING)


def doccano(row: Row, contents: Contents) -> JsonRecord:
    """Its editor counts as JavaScript does, so an emoji takes two places."""
    record, marks = text_and_id(row), marks_of(row)
    spans = [
        [*(len(row["text"][:at].encode("utf-16-le")) // 2 for at in mark[1:3]), mark.label]
        for mark in span_marks(marks)
    ]
    classes = [mark.label for mark in _classes(marks)]
    if contents.has_spans and contents.categories:
        record.update(entities=spans, cats=classes)
    else:
        record["label"] = spans if contents.has_spans else classes
    if (lowest := _lowest(marks)) is not None:
        record["score"] = lowest
    return beside(record, columns_of(row), _ANNOTATING)


def label_studio(row: Row, contents: Contents) -> JsonRecord:
    marks, results = marks_of(row), []
    for mark in span_marks(marks):
        value = {"start": mark.start, "end": mark.end, "text": row["text"][mark.start : mark.end]}
        about = {"from_name": "label", "type": "labels", **_scored(mark)}
        results.append({**about, "value": {**value, "labels": [mark.label]}})
    if classes := [mark.label for mark in _classes(marks)]:
        results.append({"from_name": "category", "type": "choices", "value": {"choices": classes}})
    prediction: JsonRecord = {
        "model_version": "oarlock",
        "result": [{"id": f"r{n}", "to_name": "text", **one} for n, one in enumerate(results)],
    }
    if (lowest := _lowest(marks)) is not None:
        prediction["score"] = lowest
    return {"data": beside(text_and_id(row), columns_of(row)), "predictions": [prediction]}


def labelling_config(contents: Contents) -> bytes:
    """For Label Studio's project."""
    view, add = ElementTree.Element("View"), ElementTree.SubElement
    if contents.span_labels:
        control = add(view, "Labels", name="label", toName="text")
        for label in sorted(contents.span_labels):
            add(control, "Label", value=label)
    add(view, "Text", name="text", value="$text")
    if contents.categories:
        choice = "single" if contents.is_exclusive else "multiple"
        control = add(view, "Choices", name="category", toName="text", choice=choice)
        for label in contents.categories:
            add(control, "Choice", value=label)
    ElementTree.indent(view)
    return ElementTree.tostring(view, "utf-8") + b"\n"


TOOLS: dict[str, tuple[Callable[[Row, Contents], JsonRecord], tuple[str, ...]]] = {
    "prodigy": (prodigy, (".jsonl", ".json")),
    "label-studio": (label_studio, (".json",)),
    "doccano": (doccano, (".jsonl", ".json")),
}
"""Each tool's record, and the kinds of file that it imports."""
