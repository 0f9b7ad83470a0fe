"""Documents as a spreadsheet shows them, and as Prodigy, Label Studio and doccano import them."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any
from xml.etree import ElementTree

import orjson

from oarlock.corpus.marks import CATS, ENTS, Mark, marks_of, span_marks
from oarlock.corpus.schema import Row, offsets
from oarlock.formats.keys import SPAN_KEYS

JsonRecord = dict[str, Any]

_OF_PRODIGY = {"_input_hash", "_task_hash", "_view_id"}
_ANNOTATING = {
    *("tokens", "cats", "label", "labels", "answer", "accept", "options", *SPAN_KEYS),
    *_OF_PRODIGY,
}
"""A tool would take these keys for annotation, as would Oarlock in the tool's export."""


@dataclass
class Contents:
    """What must be known of all the rows before the first is written.

    The dicts serve as sets that keep their order.
    """

    columns: dict[str, None] = field(default_factory=dict)
    span_labels: dict[str, None] = field(default_factory=dict)
    categories: dict[str, None] = field(default_factory=dict)
    has_spans: bool = False
    has_ids: bool = False
    docs: int = 0
    given: Counter[str] = field(default_factory=Counter)
    """How many rows have an id, and how many have each column with a value."""
    is_exclusive: bool = True

    @classmethod
    def of(cls, rows: Iterable[Row]) -> "Contents":
        """Go through the rows, and return which columns, labels and kinds of label they have."""
        contents = cls()
        for row in rows:
            marks = marks_of(row)
            contents.columns.update(dict.fromkeys(columns := columns_of(row)))
            contents.docs += 1
            contents.given.update(
                key for key, one in (columns | text_and_id(row)).items() if one is not None
            )
            contents.span_labels.update(dict.fromkeys(mark.label for mark in span_marks(marks)))
            if has_spans(row):
                contents.has_spans = True
            if row.get("id"):
                contents.has_ids = True
            if cats := row.get("cats"):
                contents.categories.update(dict.fromkeys(cat["label"] for cat in cats))
                sums_to_one = abs(sum(cat["value"] for cat in cats) - 1) < 1e-3
                # With --min-score, a single-label classifier may give a text no class.
                counts = (1,) if row.get("predictions") is None or len(cats) == 1 else (0, 1)
                if not sums_to_one or len(_classes(marks)) not in counts:
                    contents.is_exclusive = False
        return contents


def columns_of(row: Row) -> JsonRecord:
    """Return the input's other columns, which a row keeps as JSON in `meta`."""
    return orjson.loads(row.get("meta") or "{}")


def beside(own: JsonRecord, others: JsonRecord, reserved: Iterable[str] = ()) -> JsonRecord:
    """Return the input's columns and then Oarlock's own, but with the id first.

    A column of the input whose name is taken or `reserved` becomes `input_NAME`.
    """
    taken = {*own, *reserved}
    joined = {"id": own["id"]} if "id" in own else {}
    for name, value in others.items():
        if name.strip().lower() in taken:
            name = input_name(name, {*others, *taken})
        joined[name] = value
    return joined | own


def input_name(name: str, taken: Container[str]) -> str:
    """Return a free name for a column of the input, whose own name a prediction needs."""
    free = f"input_{name}"
    return input_name(free, taken) if free in taken else free


def has_spans(row: Row) -> bool:
    """Say whether a row's entities or spans are annotated, if only as absent."""
    return bool(row.get("ents") or row.get("spans"))


def text_and_id(row: Row) -> JsonRecord:
    """Return what every record begins with: the row's id, if it has one, and its text."""
    return {"id": row["id"], "text": row["text"]} if row.get("id") else {"text": row["text"]}


def _classes(marks: list[Mark]) -> list[Mark]:
    return [mark for mark in marks if mark.kind == CATS]


def _scored(mark: Mark) -> JsonRecord:
    return {} if mark.score is None else {"score": mark.score}


def _lowest_score(marks: list[Mark]) -> float | None:
    return min((mark.score for mark in marks if mark.score is not None), default=None)


def span_records(text: str, marks: Iterable[Mark]) -> list[JsonRecord]:
    """Return each mark as an object with its offsets, label and text, and its score if any."""
    return [
        {
            "start": mark.start,
            "end": mark.end,
            "label": mark.label,
            "text": text[mark.start : mark.end],
            **_scored(mark),
        }
        for mark in marks
    ]


def class_columns(marks: list[Mark], is_exclusive: bool) -> JsonRecord:
    """Return the `label` and `score` of a document's class, as lists if several can apply."""
    classes = _classes(marks)
    if not is_exclusive:
        labels = [mark.label for mark in classes]
        return {"label": labels, "score": [mark.score for mark in classes]}
    if not classes:
        return {"label": None, "score": None}
    return {"label": classes[0].label, "score": classes[0].score}


def table(rows: Iterable[Row], contents: Contents) -> Iterator[list[Any]]:
    """Yield a spreadsheet's header and then its rows.

    Without categories, `score` is that of the least sure entity.
    """
    own = ["id", "text"] if contents.has_ids else ["text"]
    if contents.has_spans:
        own.append(ENTS)
    if contents.categories:
        own.append("label")
    own.append("score")
    yield list(beside(dict.fromkeys(own), contents.columns, SPAN_KEYS))
    for row in rows:
        marks = marks_of(row)
        cells = {**text_and_id(row), "score": _lowest_score(marks)}
        if has_spans(row):
            cells[ENTS] = span_records(row["text"], span_marks(marks))
        if row.get("cats"):
            cells.update(class_columns(marks, contents.is_exclusive))
        if row.get("predictions") is None:
            del cells["score"]
        others = {**contents.columns, **columns_of(row)}
        values = beside({name: cells.get(name) for name in own}, others, SPAN_KEYS).values()
        yield [
            orjson.dumps(value).decode() if isinstance(value, list | dict) else value
            for value in values
        ]


def prodigy(row: Row, contents: Contents) -> JsonRecord:
    """Return a row as a Prodigy task, with its tokens and spans, and its classes as choices."""
    record = text_and_id(row)
    marks = marks_of(row)
    if contents.has_spans:
        text = row["text"]
        starts, ends = offsets(row)
        edges = zip(starts, ends, [*starts[1:], len(text)], strict=True)
        record["tokens"] = [
            {
                "text": text[start:end],
                "start": start,
                "end": end,
                "id": number,
                "ws": end < next_start,
            }
            for number, (start, end, next_start) in enumerate(edges)
        ]
        for token, tag in zip(record["tokens"], row.get("ents") or (), strict=False):
            if tag is None:
                token["ent_unknown"] = True
        if has_spans(row):
            record["spans"] = span_records(text, span_marks(marks))
        for span in record.get("spans", ()):
            span["token_start"] = bisect_right(starts, span["start"]) - 1
            span["token_end"] = bisect_left(ends, span["end"])
    if contents.categories:
        # A choice that is offered and not accepted does not apply.
        offered = [cat["label"] for cat in row.get("cats") or ()] or contents.categories
        record["options"] = [{"id": label, "text": label} for label in offered]
        if row.get("cats"):
            record["accept"] = [mark.label for mark in _classes(marks)]
    others = columns_of(row)
    # Prodigy shows `meta` on the card. There, a `score` would mark a yes-or-no question.
    if (lowest := _lowest_score(marks)) is not None:
        shown = others.pop("meta") if isinstance(others.get("meta"), dict) else {}
        record["meta"] = {**shown, "confidence": lowest}
    # With a model's labels it is another task, which Prodigy must not take for the answered one.
    is_same_task = row.get("predictions") is None
    return beside(record, others, _ANNOTATING - _OF_PRODIGY if is_same_task else _ANNOTATING)


def doccano(row: Row, contents: Contents) -> JsonRecord:
    """Return a row as a record that doccano imports."""
    record = text_and_id(row)
    marks = marks_of(row)
    spans = [
        [_utf16_offset(row["text"], mark.start), _utf16_offset(row["text"], mark.end), mark.label]
        for mark in span_marks(marks)
    ]
    classes = [mark.label for mark in _classes(marks)]
    if contents.has_spans and contents.categories:
        record.update(entities=spans, cats=classes)
    else:
        record["label"] = spans if contents.has_spans else classes
    if row.get("predictions") is not None:
        record["score"] = 1.0 if (lowest := _lowest_score(marks)) is None else lowest
    # doccano's whole import fails on a key that some rows lack or have as null.
    columns = columns_of(row)
    if record.get("id") and contents.given["id"] < contents.docs:
        columns["id"] = record.pop("id")
    regular = {key: one for key, one in columns.items() if contents.given[key] == contents.docs}
    if any(contents.given[key] < contents.docs for key in contents.columns) or (
        0 < contents.given["id"] < contents.docs
    ):
        record["extra"] = {key: one for key, one in columns.items() if key not in regular}
    return beside(record, regular, _ANNOTATING)


def _utf16_offset(text: str, offset: int) -> int:
    """Return an offset as doccano's editor counts it: in JavaScript, an emoji takes two places."""
    return len(text[:offset].encode("utf-16-le")) // 2


def label_studio(row: Row, contents: Contents) -> JsonRecord:
    """Return a row as a Label Studio task, with its spans and classes as a prediction."""
    marks = marks_of(row)
    results = []
    for mark in span_marks(marks):
        value = {"start": mark.start, "end": mark.end, "text": row["text"][mark.start : mark.end]}
        about = {"from_name": "label", "type": "labels", **_scored(mark)}
        results.append({**about, "value": {**value, "labels": [mark.label]}})
    if row.get("cats"):
        classes = [mark.label for mark in _classes(marks)]
        results.append({"from_name": "category", "type": "choices", "value": {"choices": classes}})
    prediction: JsonRecord = {
        "model_version": "oarlock",
        "result": [
            {"id": f"r{number}", "to_name": "text", **result}
            for number, result in enumerate(results)
        ],
    }
    if (lowest := _lowest_score(marks)) is not None:
        prediction["score"] = lowest
    return {"data": beside(text_and_id(row), columns_of(row)), "predictions": [prediction]}


def labelling_config(contents: Contents) -> bytes:
    """Return the XML that sets up a Label Studio project for these labels."""
    view = ElementTree.Element("View")
    add = ElementTree.SubElement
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
"""Each tool has a function that makes its record, and the kinds of file that it imports."""
