"""A record from a JSON object or a table's row: Prodigy, doccano, spaCy, Hugging Face."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import orjson

from oarlock.errors import InputError
from oarlock.formats import labelstudio, tokens
from oarlock.formats.record import Layout, NotAnnotations, ReadOptions, Record, Rejected, shown
from oarlock.formats.sources import Source
from oarlock.formats.tags import scheme_of
from oarlock.formats.values import folded, is_span, label_of, read_cats, read_spans, whole

TEXT_KEYS = (
    *("text", "sentence", "content", "document", "utterance", "review", "tweet", "message"),
    *("body", "comment", "query", "question", "data"),
)
LABEL_KEYS = (
    "label",
    "labels",
    "category",
    "categories",
    "class",
    "intent",
    "sentiment",
    "topic",
    "target",
)
SPAN_KEYS = ("spans", "entities", "ents")
OPTIONS = ("text_column", "label_columns", "label_names")
SAMPLE = 1000


def settle(source: Source, layout: Layout, options: ReadOptions, raws: Iterable[Any]) -> Layout:
    """Find which keys hold text and labels, and what an empty list of labels means."""
    records = (_as_object(raw) for raw in raws)
    sample = [next(records, None) for _ in range(SAMPLE)]
    objects = [folded(raw) for raw in sample if raw is not None]
    keys = list(dict.fromkeys(key for fields in objects for key in fields))
    strings = {key for fields in objects for key, value in fields.items() if isinstance(value, str)}
    wanted = (options.text_column or "").strip().lower()
    labels = [name.strip().lower() for name in options.label_columns]
    studio = any(map(labelstudio.is_task, objects))
    for name in [] if studio else filter(None, [wanted, *labels]):
        if name not in keys:
            raise InputError(
                f"{source} has no {name!r}, only {_listed(keys)}. Choose one of these."
            )
    text = wanted or next((key for key in TEXT_KEYS if key in strings), None)
    text = text or ("text" if "text" in keys else None)
    if objects and not (text or studio or set(keys) & set(tokens.WORD_KEYS)):
        raise NotAnnotations(
            f"{source}: none of {_listed(keys)} is known to hold the text. "
            "Name the one that does with --text-column."
        )
    if options.text_only:
        text = wanted if studio else text
        return replace(layout, details={**layout.details, "text": text, "text_only": True})
    details = {
        **layout.details,
        "text": wanted if studio else text,
        "labels": labels or [key for key in LABEL_KEYS if key in keys][:1],
        "label_columns": list(options.label_columns),
        "names": list(options.label_names) or layout.details.get("names", []),
        "tags": tokens.tag_key(objects, labels),
    }
    if details["tags"]:
        details["labels"] = [key for key in details["labels"] if key != details["tags"]]
        tags = [fields[details["tags"]] for fields in objects if details["tags"] in fields]
        tags = [value for value in tags if isinstance(value, list)]
        if not details["names"] and any(whole(tag) is not None for value in tags for tag in value):
            raise InputError(
                f"{source}: {details['tags']} holds numbers, and the file does not name them. "
                "Give their names in order, as in --label-names O,B-PER,I-PER."
            )
        details["scheme"] = "iob2" if details["names"] else scheme_of(tags)
    layout = replace(layout, details=details)
    kinds = {kind for raw in sample if raw is not None for kind in _kinds(raw, layout)}
    if not kinds and (studio or details["labels"]):
        kinds = next(filter(None, (_kinds(raw, layout) for raw in records if raw)), kinds)
    details["kinds"] = sorted(kinds)
    known = {text, "id", "meta", *SPAN_KEYS, *tokens.WORD_KEYS}
    if not (kinds or studio or details["tags"]) and (unused := [k for k in keys if k not in known]):
        hint = f"no labels were found. If one of {_listed(unused)} holds them, use --label-column"
        return replace(layout, notes=[*layout.notes, hint])
    return layout


def _listed(keys: list[str]) -> str:
    return ", ".join(map(shown, keys[:12]))


def _kinds(raw: Any, layout: Layout) -> set[str]:
    try:
        record = parse(raw, layout)
    except Rejected:
        return set()
    return {kind for kind in ("spans", "cats") if getattr(record, kind)}


def _as_object(raw: Any) -> dict[str, Any] | None:
    """spaCy's `[text, {annotations}]` is read as one object."""
    if isinstance(raw, list) and list(map(type, raw[:3])) == [str, dict]:
        return {**raw[1], "text": raw[0]}
    return raw if isinstance(raw, dict) else None


def is_record(raw: Any) -> bool:
    return _as_object(raw) is not None


def parse(raw: Any, layout: Layout) -> Record:
    whole_object = _as_object(raw)
    if whole_object is None:
        raise Rejected("bad-record", f"{shown(raw)} is not an object with a text")
    details = layout.details
    fields = folded(whole_object)
    labelled = not details.get("text_only")
    if labelstudio.is_task(fields):
        record, others = labelstudio.read_data(fields, details["text"], TEXT_KEYS)
        if submitted := labelled:
            labelstudio.read_annotation(fields, record)
    else:
        record = Record(text=_text(fields.pop(details["text"], None)))
        if labelled or record.text is None:
            tokens.read(fields, details, record)
        submitted = labelled and _read_labels(fields, details, record)
        others = _unread(whole_object, fields) if fields else {}
    kinds = details.get("kinds", ())
    if submitted and record.spans is None and "spans" in kinds and "ents" not in record.row:
        record.spans = []
    elif submitted and record.cats is None and list(kinds) == ["cats"]:
        record.cats, record.only_positive = {}, True
    if others:
        _keep(others, record)
    return record


def _unread(given: dict[str, Any], fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in given.items() if str(key).strip().lower() in fields}


def _text(value: Any) -> str | None:
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, int | float) and value == value:
        return orjson.dumps(value).decode() if abs(value) < 1 << 63 else str(value)
    raise Rejected("bad-record", f"the text is {shown(value)}, not a string")


def _read_labels(fields: dict[str, Any], details: dict[str, Any], record: Record) -> bool:
    """Move spans and categories out of `fields`. True if someone submitted the record as done."""
    answer = (
        fields.pop("answer") if fields.get("answer") in ("accept", "reject", "ignore") else None
    )
    for key in SPAN_KEYS:
        value = fields.pop(key, None)
        if isinstance(value, dict):
            record.groups = {str(name): read_spans(group, record) for name, group in value.items()}
        elif value is not None:
            record.spans = (record.spans or []) + read_spans(value, record)
    # In Prodigy's yes-or-no tasks, "reject" is the negative class.
    binary = answer and isinstance(fields.get("label"), str) and not record.spans
    if answer == "ignore" or (answer == "reject" and not binary):
        raise Rejected("not-accepted", f"the annotator answered {answer!r}")
    if binary and not fields.get("accept") and (name := label_of(fields.pop("label"))):
        record.cats = {name: float(answer == "accept")}
        return False
    if answer and isinstance(chosen := fields.get("accept"), list):
        offered = fields.pop("options", None)
        offered = offered if isinstance(offered, list) else []
        names = [label_of(one.get("id") if isinstance(one, dict) else one) for one in offered]
        record.cats = {name: 0.0 for name in names if name}
        record.cats.update({name: 1.0 for name in map(label_of, chosen) if name})
        record.only_positive = not offered
        del fields["accept"]
    if len(details["labels"]) > 1:
        given = zip(details["label_columns"], details["labels"], strict=True)
        record.cats = read_cats({name: fields.pop(key, None) for name, key in given})
        return False
    submitted = answer == "accept"
    for key in ("cats", *details["labels"]):
        if key in fields:
            submitted |= _read_label(fields.pop(key), details["names"], record)
    return submitted


def _read_label(value: Any, names: list[str], record: Record) -> bool:
    if isinstance(value, dict):
        record.cats = {**(record.cats or {}), **read_cats(value)}
    elif isinstance(value, list) and any(map(is_span, value)):
        record.spans = (record.spans or []) + read_spans(value, record)
    elif labels := [
        label_of(one, names) for one in (value if isinstance(value, list) else [value])
    ]:
        if any(labels):
            record.cats = {**(record.cats or {}), **{label: 1.0 for label in labels if label}}
            record.only_positive = True
    else:
        return True
    return False


def _keep(others: dict[str, Any], record: Record) -> None:
    """The id and all fields that were not read go into the corpus as they are."""
    for key in [key for key in others if str(key).strip().lower() == "id"][:1]:
        if isinstance(others[key], str | int):
            record.row["id"] = str(others.pop(key))
    if others:
        try:
            record.row["meta"] = orjson.dumps(others, str, orjson.OPT_NON_STR_KEYS).decode()
        except TypeError as error:
            raise Rejected("bad-record", f"its other fields cannot be stored: {error}") from None
