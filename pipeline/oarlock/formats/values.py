"""Labels, spans and categories, from the values that annotation tools write for them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from oarlock.formats.record import CharSpan, Problem, Record, Rejected, shown

EVERYWHERE = (0, 1 << 31)
_SEQUENCES = (list, tuple)
_NESTED = (dict, list, tuple)
_STARTS = ("start", "start_offset", "startoffset", "start_char", "begin")
_ENDS = ("end", "end_offset", "endoffset", "end_char")
_LABELS = ("label", "labels", "type", "entity", "entity_group", "tag")


def folded(mapping: Mapping[Any, Any]) -> dict[str, Any]:
    """Keys as people type them, in any letter case. A null is an absent key."""
    return {str(key).strip().lower(): value for key, value in mapping.items() if value is not None}


def first(mapping: Mapping[str, Any], keys: Sequence[str]) -> Any:
    for key in keys:
        if key in mapping:
            return mapping[key]
    return None


def whole(value: Any) -> int | None:
    if type(value) is int:
        return value
    if isinstance(value, str) and value.strip().isdecimal() and len(value) < 19:
        return int(value)
    return int(value) if isinstance(value, float) and value.is_integer() else None


def label_of(value: Any, names: Sequence[str] = ()) -> str | None:
    """None where there is no label, as in an empty cell or Hugging Face's -1."""
    if value is None:
        return None
    if names and (number := whole(value)) is not None:
        if number >= len(names):
            raise Rejected("bad-label", f"label {number} has no name. Check --label-names")
        return names[number] if number >= 0 else None
    if isinstance(value, str):
        return value.strip() or None
    if isinstance(value, float):
        return None if math.isnan(value) else str(int(value) if value.is_integer() else value)
    if isinstance(value, int):
        return str(value).lower()
    raise Rejected("bad-label", f"{shown(value)} is not a label")


def is_span(value: Any) -> bool:
    return isinstance(value, _NESTED)


def read_spans(values: Any, record: Record) -> list[CharSpan]:
    """Spans as `[start, end, label]` or as objects. One that is neither is reported."""
    if not isinstance(values, _SEQUENCES):
        raise Rejected("bad-span", f"{shown(values)} is not a list of spans")
    spans = []
    for value in values:
        quote = kb_id = start = end = label = None
        if isinstance(value, dict):
            fields = folded(value)
            start, end, label = first(fields, _STARTS), first(fields, _ENDS), first(fields, _LABELS)
            quote, kb_id = fields.get("text"), label_of(fields.get("kb_id"))
        elif isinstance(value, _SEQUENCES) and len(value) >= 3:
            start, end, label = value[:3]
        start, end, labels = whole(start), whole(end), _labels(label)
        if start is None or end is None or not labels:
            detail = f"{shown(value)} lacks a start, an end or a label, so it is left out"
            record.problems.append(Problem("bad-span", detail))
            record.unknown.append(EVERYWHERE if start is None or end is None else (start, end))
            continue
        quote = quote if isinstance(quote, str) and quote else None
        for name in labels:
            spans.append(CharSpan(start, end, name, quote, kb_id))
    return spans


def _labels(given: Any) -> list[str]:
    if isinstance(given, str):
        return [name] if (name := given.strip()) else []
    several = given if isinstance(given, list) else [given]
    return [label for one in several if not is_span(one) and (label := label_of(one))]


def read_cats(values: Mapping[Any, Any]) -> dict[str, float]:
    cats = {}
    for name, value in values.items():
        if value is None or value == "" or value != value:
            continue
        truth = str(value).strip().lower() if isinstance(value, str | int | float) else ""
        if truth not in ("0", "1", "0.0", "1.0", "false", "true"):
            raise Rejected(
                "bad-category",
                f"category {shown(name)} is {shown(value)}, and must be 0 or 1. "
                "Give each class a category of its own",
            )
        cats[str(name).strip()] = float(truth in ("1", "1.0", "true"))
    return cats
