"""A record from a JSON object or a table's row: Prodigy, doccano, spaCy, Hugging Face."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

import orjson

from oarlock.formats import keys, labelstudio, shapes, tokens
from oarlock.formats.record import (
    NOT_ACCEPTED,
    Declined,
    Layout,
    ReadOptions,
    Record,
    Rejected,
    shown,
)
from oarlock.formats.sources import Source
from oarlock.formats.tags import are_tag_names, join_tagged_spans, spelling_of
from oarlock.formats.values import (
    EVERYWHERE,
    checked_cell,
    folded,
    is_span,
    label_of,
    literal,
    read_cats,
    read_spans,
    read_vector,
    spans_by_phrase,
)

OPTIONS = ("text_column", "label_columns", "label_names")
SAMPLE = 1000


def settle(source: Source, layout: Layout, options: ReadOptions, raws: Iterable[Any]) -> Layout:
    """Find which keys hold text and labels, and what an empty list of labels means."""
    given = filter(None, map(shapes.as_object, raws))
    sample = list(islice(given, SAMPLE))
    objects = list(map(folded, sample))
    if shape := shapes.shape_of(objects):
        originals, objects = objects, []
        for fields in originals:
            with suppress(Rejected):
                objects.append(shapes.reshaped(fields, shape))
    details = keys.settle(source, objects, options, {**layout.details, "shape": shape})
    layout = replace(layout, details=details)
    if options.text_only:
        return layout
    records = [_parse_or_empty(raw, layout) for raw in sample]
    if not any(map(_kinds, records)) and (details.get("studio") or details["labels"]):
        # The sample has no labels, so the first record after it that has any shows their kind.
        for raw in given:
            record = _parse_or_empty(raw, layout)
            if _kinds(record):
                records.append(record)
                break
    details["kinds"] = sorted(set().union(*map(_kinds, records)))
    if len(details["kinds"]) > 1:  # An empty list then speaks only of its own key's kind.
        details["class_keys"] = [
            key
            for key in ("cats", *details["labels"])
            if any(_holds_classes(fields.get(key)) for fields in objects)
        ]
    labels = {span.label for record in records for span in record.spans or ()}
    if are_tag_names(labels):
        details["span_spelling"] = spelling_of(labels)
    if counting := tokens.span_counting(records):
        details["span_counting"] = counting
    return replace(layout, notes=[*layout.notes, *_notes(details, keys.keys_of(objects), options)])


def _notes(details: dict[str, Any], present: list[str], options: ReadOptions) -> Iterator[str]:
    """Yield what a user should know of how the labels were found. `present` has the file's keys."""
    if counting := details.get("span_counting"):
        end = "its last token" if counting == "inclusive" else "the token after it"
        yield f"the spans' offsets were read as counting tokens, and a span's end as {end}"
    if (joiner := details.get("joiner")) and joiner != "#":
        yield f"a label with {joiner!r} was read as several, because its parts also stand alone"
    if "vector" in details and not details["names"]:
        yield "each list of 0s and 1s was read as the classes 0, 1 and so on. See --label-names"
    read = *details["labels"], details.get("tags")
    passed_over = [key for key in keys.LABEL_KEYS if key in present and key not in read]
    if passed_over and details["labels"] and not options.label_columns:
        yield (
            f"the labels were read from {keys.listed(details['labels'])}, and not from "
            f"{keys.listed(passed_over)}. --label-column chooses"
        )
        return
    known = {details["text"], "id", "meta", *keys.SPAN_KEYS, *tokens.WORD_KEYS}
    unused = [key for key in present if key not in known]
    has_labels = any(map(details.get, ("kinds", "studio", "tags", "shape")))
    if unused and not has_labels and "unit" not in details:
        others = keys.listed(unused)
        yield f"no labels were found. If one of {others} holds them, use --label-column"


def _holds_classes(value: Any) -> bool:
    items = literal(value) if isinstance(value, str) else value
    return bool(items) and not (isinstance(items, list) and any(map(is_span, items)))


def _parse_or_empty(raw: Any, layout: Layout) -> Record:
    try:
        return parse(raw, layout)
    except Rejected:
        return Record()


def _kinds(record: Record) -> set[str]:
    """Return which of `spans` and `cats` the record has any of."""
    return {kind for kind in ("spans", "cats") if getattr(record, kind)}


def parse(raw: Any, layout: Layout) -> Record:
    """Return the record that an object holds, reading its keys as the layout has settled."""
    whole_object = shapes.as_object(raw)
    if whole_object is None:
        raise Rejected("bad-record", f"{shown(raw)} is not an object with a text")
    details = layout.details
    fields = folded(whole_object)
    if details["shape"]:
        whole_object = shapes.reshaped(fields, details["shape"])
        fields = dict(whole_object)
    labelled = not details["text_only"]
    is_task = labelstudio.is_task(fields)
    if is_task:
        record, others = labelstudio.read_data(fields, details["text"], keys.TEXT_KEYS)
        submitted = labelled
        if labelled:
            labelstudio.read_annotation(fields, record, details.get("controls", ()))
    else:
        keys.unpacked(fields, details.get("literals", ()))
        if (key := details.get("words")) in fields:
            is_text = key == details["text"] and isinstance(fields[key], str)
            words = fields[key] if is_text else fields.pop(key)
            fields["tokens"] = tokens.listed(words)
        record = Record(text=_text(fields.pop(details["text"], None)))
        if labelled or record.text is None:
            tokens.read(fields, details, record)
        submitted = labelled and _read_labels(fields, details, record)
        if details.get("flat") and details["spans"] and fields.get("annotation_id"):
            submitted = True
        others = _unread(whole_object, fields) if fields else {}
    if is_task or details.get("flat"):
        labelstudio.check_text(record, details["is_named"])
    if record.spans and "span_counting" in details:
        tokens.count_characters(record, details["span_counting"])
    if record.spans and "span_spelling" in details:
        join_tagged_spans(record, details["span_spelling"])
    # A record that was submitted without labels is annotated: none of them applies.
    record.is_submitted = submitted
    kinds = details.get("kinds", ())
    if submitted and record.spans is None and "spans" in kinds and "ents" not in record.row:
        record.spans = []
    elif submitted and record.cats is None and list(kinds) == ["cats"]:
        record.cats = {}
        record.only_positive = True
    if others:
        _keep(others, record)
    return record


def _unread(given: dict[str, Any], fields: dict[str, Any]) -> dict[str, Any]:
    """Return the items that are still in `fields`, under the keys as the file spells them."""
    return {key: value for key, value in given.items() if str(key).strip().lower() in fields}


def _text(value: Any) -> str | None:
    """Return a text as it is and a number as text, and reject anything else but None."""
    if value is None or isinstance(value, str):
        return value and checked_cell(value)
    if isinstance(value, int | float) and value == value:
        return orjson.dumps(value).decode() if abs(value) < 1 << 63 else str(value)
    raise Rejected("bad-record", f"the text is {shown(value)}, not a string")


def _read_labels(fields: dict[str, Any], details: dict[str, Any], record: Record) -> bool:
    """Move spans and categories from `fields` into the record.

    Return whether someone submitted the record as done.
    """
    answer = None
    if fields.get("answer") in ("accept", "reject", "ignore"):
        answer = fields.pop("answer")
    for key in (*keys.SPAN_KEYS, *details["spans"]):
        value = fields.pop(key, None)
        value = spans_by_phrase(value) or _strings_as_list(value, record)
        if isinstance(value, dict) and (key == "spans" or any(value.values())):
            record.groups = {str(name): read_spans(group, record) for name, group in value.items()}
        elif isinstance(value, dict):
            record.spans = record.spans or []
        elif value is not None:
            record.spans = (record.spans or []) + read_spans(value, record)
            record.counts_utf16 |= _is_doccanos(value, fields)
    # In Prodigy's yes-or-no tasks, "reject" is the negative class.
    binary = answer and isinstance(fields.get("label"), str) and not record.spans
    if answer == "ignore":
        raise Rejected(NOT_ACCEPTED, "the annotator answered 'ignore'")
    if answer == "reject" and not binary:
        if isinstance(fields.get("id"), str | int):
            record.row["id"] = str(fields["id"])
        raise Declined(record)
    if answer and record.spans and _asks_about_a_span(fields):
        record.unknown.append(EVERYWHERE)
        record.groups = record.groups or {}  # A group of spans would claim to be complete.
    if binary and not fields.get("accept"):
        name = label_of(fields.pop("label"))
        if name:
            record.cats = {name: 1.0 if answer == "accept" else 0.0}
            return False
    if (answer or fields.get("options")) and isinstance(fields.get("accept"), list):
        offered = fields.pop("options", None)
        if not isinstance(offered, list):
            offered = []
        ids = [option.get("id") if isinstance(option, dict) else option for option in offered]
        record.cats = {name: 0.0 for name in map(label_of, ids) if name}
        record.cats.update({name: 1.0 for name in map(label_of, fields.pop("accept")) if name})
        record.only_positive = not offered
    if len(details["labels"]) > 1:
        given = zip(details["label_columns"], details["labels"], strict=True)
        record.cats = read_cats({name: fields.pop(key, None) for name, key in given})
        return False
    submitted = answer == "accept"
    for key in ("cats", *details["labels"]):
        if key in fields:
            is_empty_list = _read_label(fields.pop(key), details, record)
            if is_empty_list and key in details.get("class_keys", ()):
                record.cats, record.only_positive = record.cats or {}, True
            else:
                submitted = submitted or is_empty_list
    return submitted


def _is_doccanos(spans: list[Any], fields: dict[str, Any]) -> bool:
    """Say whether a record with these spans under `entities` has one of doccano's shapes."""
    has_offsets = any(isinstance(span, dict) and "start_offset" in span for span in spans[:1])
    return has_offsets or any(isinstance(fields.get(key), list) for key in ("comments", "cats"))


def _asks_about_a_span(fields: dict[str, Any]) -> bool:
    """Say whether the record is from one of Prodigy's yes-or-no views of spans.

    Such a view, as in `ner.teach`, says nothing of the other tokens.
    """
    meta = fields.get("meta")
    is_scored = isinstance(meta, dict) and "score" in meta and "_task_hash" in fields
    view = fields.get("_view_id", "ner" if is_scored else None)
    return view in ("ner", "spans") and not fields.get("no_missing")


def _strings_as_list(value: Any, record: Record) -> Any:
    """Return entities that are given as a mapping as `(string, label)` pairs.

    The mapping may be `{label: [string]}`, `{label: string}` or `{string: label}`. Any other value
    is returned as it is.
    """
    if not isinstance(value, dict):
        return value
    pairs = []
    for key, inner in value.items():
        items = inner if isinstance(inner, list) else [inner]
        pairs += [(item, key) for item in items if item is not None]
    if not pairs or not all(isinstance(item, str) for item, _ in pairs):
        return value
    text = record.text or ""
    keys_in_text = sum(str(key) in text for _, key in pairs)
    items_in_text = sum(item in text for item, _ in pairs)
    if keys_in_text > items_in_text:
        return [(key, item) for item, key in pairs]
    return pairs


def _read_label(value: Any, details: dict[str, Any], record: Record) -> bool:
    """Add the classes or spans in a value to the record.

    Return whether the value is an empty list, which says that no label applies.
    """
    names = details["names"]
    if value == {}:
        value = []
    if not isinstance(value, str) and (choices := labelstudio.choices_of(value)) is not None:
        value = choices
    elif (joiner := details.get("joiner")) and isinstance(value, str) and all(value.split(joiner)):
        value = value.split(joiner)
    if spans := spans_by_phrase(value):
        value = spans
    if isinstance(value, dict):
        record.cats = {**(record.cats or {}), **read_cats(value)}
    elif isinstance(value, list) and "vector" in details:
        record.cats = {**(record.cats or {}), **read_vector(value, details["vector"], names)}
    elif isinstance(value, list) and any(map(is_span, value)):
        record.spans = (record.spans or []) + read_spans(value, record)
        record.counts_utf16 |= isinstance(value[0], list)
    else:
        items = value if isinstance(value, list) else [value]
        if not items:
            return True
        labels = [label_of(item, names) for item in items]
        if any(labels):
            record.cats = {**(record.cats or {}), **{label: 1.0 for label in labels if label}}
            record.only_positive = True
    return False


def _keep(others: dict[str, Any], record: Record) -> None:
    """Put the id, and all fields that were not read, into the record's row as they are."""
    id_keys = [key for key in others if str(key).strip().lower() == "id"]
    if id_keys and isinstance(others[id_keys[0]], str | int):
        record.row["id"] = str(others.pop(id_keys[0]))
    if others:
        try:
            record.row["meta"] = orjson.dumps(others, str, orjson.OPT_NON_STR_KEYS).decode()
        except TypeError as error:
            raise Rejected("bad-record", f"its other fields cannot be stored: {error}") from None
