"""Labels, spans and categories, from the values that annotation tools write for them."""

import ast
import json
import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

from oarlock.formats.record import CharSpan, Problem, Record, Rejected, shown

EVERYWHERE = (0, 1 << 31)
_SEQUENCES = (list, tuple)
_NESTED = (dict, list, tuple)
_PLACE_ENDINGS = ("", "_offset", "offset", "_char", "_idx", "_index", "_pos", "_position")
STARTS = tuple(f"{name}{ending}" for name in ("start", "begin") for ending in _PLACE_ENDINGS)
ENDS = (*(f"end{ending}" for ending in _PLACE_ENDINGS), "stop")
PLACES = ("span", "offset", "offsets", "position", "pos", "range", "char_span", "location")
"""Under these keys, a span may give its start and its end as a pair."""
SPAN_LABELS = (
    *("label", "labels", "type", "entity_type", "entity_label"),
    *("entity", "entity_group", "tag", "category"),
)
QUOTES = ("text", "entity_text", "mention", "span", "word", "value", "name", "entity")
OPENINGS = ("[", "{", "('", '("', "((", "()")
"""A cell that spells a list or a mapping begins with one of these."""
NO_SAVED_VALUE = "#NO-SAVED-VALUE!"
"""This stands in a workbook's cell for a formula that has never been calculated."""
_CELL_ERRORS = {"#N/A", "#REF!", "#VALUE!", "#DIV/0!", "#NAME?", "#NUM!", "#NULL!", "#SPILL!"}
_NUMPY_SCALAR = re.compile(r"""np\.\w+\(('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|-?[\d.]+)\)""")
# NumPy prints an array with spaces, and Python would join its strings into one.
_NUMPY_ITEM = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|-?\d+""")
_NUMPY_ARRAY = re.compile(rf"\[\s*(?:(?:{_NUMPY_ITEM.pattern})\s+)+(?:{_NUMPY_ITEM.pattern})\s*\]")


def folded(mapping: Mapping[Any, Any]) -> dict[str, Any]:
    """Return the mapping with its keys stripped and in lower case, and without its nulls.

    People type keys in any letter case, and a null means the same as an absent key.
    """
    return {str(key).strip().lower(): value for key, value in mapping.items() if value is not None}


def first(mapping: Mapping[str, Any], keys: Sequence[str]) -> Any:
    """Return the value of the first of the keys that the mapping has, or None."""
    for key in keys:
        if key in mapping:
            return mapping[key]
    return None


def whole(value: Any) -> int | None:
    """Return the whole number that a value is or spells, or None. A string may have no sign."""
    if type(value) is int:
        return value
    if isinstance(value, str) and len(value) < 19:
        digits = value.strip().removesuffix(".0")  # pandas adds this in a column that has gaps.
        return int(digits) if digits.isdecimal() else None
    return int(value) if isinstance(value, float) and value.is_integer() else None


def label_of(value: Any, names: Sequence[str] = ()) -> str | None:
    """Return a value as a label, or None if it gives none, as an empty cell does.

    With `names`, a number is an index into them, and Hugging Face's -1 gives no label.
    """
    if value is None:
        return None
    if names and isinstance(value, str) and value.strip() in ("-1", "-1.0"):
        return None
    if names and (number := whole(value)) is not None:
        if number >= len(names):
            raise Rejected("bad-label", f"label {number} has no name. Check --label-names")
        return names[number] if number >= 0 else None
    if isinstance(value, str):
        return checked_cell(value).strip() or None
    if isinstance(value, float):
        if math.isnan(value):
            return None
        return str(int(value)) if value.is_integer() else str(value)
    if isinstance(value, int):
        return str(value).lower()
    raise Rejected("bad-label", f"{shown(value)} is not a label")


def checked_cell(cell: str) -> str:
    """Return a cell's text, or reject what a spreadsheet has left in the place of its value."""
    if cell == NO_SAVED_VALUE:
        raise Rejected(
            "bad-cell", "a formula has no saved value. Open the file in a spreadsheet, and save it"
        )
    if cell in _CELL_ERRORS:
        raise Rejected("bad-cell", f"a cell holds the error {cell}. Mend its formula")
    return cell


def is_span(value: Any) -> bool:
    """Say whether a value is nested, as a span is and a label is not."""
    return isinstance(value, _NESTED)


def literal(cell: str) -> Any:
    """Return the list or mapping that a cell spells in JSON, Python or NumPy.

    A tuple or a set becomes a list. Any other cell is returned as it is, and an empty one as None.
    """
    text = cell.strip()
    if not text.startswith(OPENINGS):
        return cell or None
    if "np." in text:
        text = _NUMPY_SCALAR.sub(r"\1", text)
    if _NUMPY_ARRAY.fullmatch(text):
        text = f"[{','.join(_NUMPY_ITEM.findall(text))}]"
    for read in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = read(text)
            if isinstance(value, tuple | set):
                return sorted(value) if isinstance(value, set) else list(value)
            return value if isinstance(value, list | dict) else cell
    return cell


def are_spans(values: Any) -> bool:
    """Say whether a value is a list whose first item has a start, an end and a label."""
    match values:
        case [dict() as span, *_]:
            fields = folded(span)
            return None not in _offsets(fields) and bool(fields.keys() & SPAN_LABELS)
        case [[int(), int(), str(), *_], *_]:
            return True
    return False


def _offsets(fields: dict[str, Any]) -> tuple[Any, Any]:
    """Return a span's start and end, which it gives apart, as a pair, or with a length."""
    start, end = first(fields, STARTS), first(fields, ENDS)
    if end is None and "length" in fields:
        offset, length = whole(first(fields, (*STARTS, "offset"))), whole(fields["length"])
        if offset is not None and length is not None:
            return offset, offset + length
    if start is None and end is None:
        for key in PLACES:
            match fields.get(key):
                case [_, _] as pair if None not in map(whole, pair):
                    return pair[0], pair[1]
    return start, end


def _in_characters(start: int, end: int, quote: str, text: str) -> tuple[int, int]:
    """Return offsets that count words as characters, if those words are the span's quote."""
    if text[start:end] == quote or end - start + 1 < len(quote.split()):
        return start, end
    words = [match.span() for match in islice(re.finditer(r"\S+", text), end + 1)]
    for last in (end, end - 1):
        if 0 <= start <= last < len(words) and text[words[start][0] : words[last][1]] == quote:
            return words[start][0], words[last][1]
    return start, end


def _quotes(value: Any, start: Any, end: Any, text: str) -> bool:
    """Say whether a value is the text at a span's offsets, in any of the ways that they count."""
    start, end = whole(start), whole(end)
    if not (isinstance(value, str) and value) or start is None or end is None:
        return False
    if not 0 <= start <= end:
        return False
    start, end = _in_characters(start, end, value, text)
    return value in (text[start:end], text[start : end + 1])


def _from_list(items: Sequence[Any], text: str) -> tuple[Any, Any, Any, Any]:
    """Return the start, end, label and quote of a span that is a list, in whichever order."""
    numbers = [whole(item) is not None for item in items]
    at = next((at for at in range(len(items) - 1) if numbers[at] and numbers[at + 1]), 0)
    start, end = items[at : at + 2]
    label, *others = *items[:at], *items[at + 2 :]
    if others and _quotes(others[0], start, end, text):
        return start, end, label, others[0]
    if others and isinstance(others[0], str) and _quotes(label, start, end, text):
        return start, end, others[0], label
    return start, end, label, None


def _from_object(span: dict[str, Any], text: str) -> tuple[Any, Any, Any, Any]:
    """Return the start, end, label and quote of a span that is an object with folded keys."""
    start, end = _offsets(span)
    named = next((key for key in SPAN_LABELS if key in span), "")
    quotes = [span[key] for key in QUOTES if key in span and key != named]
    if "text" not in span and (start, end) != (None, None):
        # Another key may hold a normalised form, so it counts only if the text bears it out.
        quotes = [quote for quote in quotes if _quotes(quote, start, end, text)]
    return start, end, span.get(named), next(iter(quotes), None)


def spans_by_phrase(value: Any) -> list[dict[str, Any]] | None:
    """Return `{label: {phrase: [[start, end]]}}` as a list of spans, or None for any other value.

    The phrase's length shows whether the end is that of its last character.
    """
    if not (isinstance(value, dict) and value and all(type(v) is dict for v in value.values())):
        return None
    spans = []
    for label, phrases in value.items():
        for phrase, places in phrases.items():
            for place in places if isinstance(places, list) else [None]:
                match place:
                    case [int(start), int(end)]:
                        stop = end + 1 if end + 1 - start == len(phrase) else end
                        spans.append({"start": start, "end": stop, "label": label, "text": phrase})
                    case _:
                        return None
    return spans


def read_spans(values: Any, record: Record) -> list[CharSpan]:
    """Return the spans that are given as `[start, end, label]`, objects or labelled strings.

    Any other is reported in the record's problems, and its place counts as not annotated.
    """
    if not isinstance(values, _SEQUENCES):
        raise Rejected("bad-span", f"{shown(values)} is not a list of spans")
    spans = []
    quoted = []
    text = record.text or " ".join(record.row.get("words", ()))
    for value in values:
        quote = kb_id = start = end = label = None
        if isinstance(value, dict):
            fields = folded(value)
            start, end, label, quote = _from_object(fields, text)
            kb_id = label_of(fields.get("kb_id"))
        elif isinstance(value, _SEQUENCES) and len(value) == 3 and type(value[0]) is int:
            start, end, label = value
        elif isinstance(value, _SEQUENCES) and len(value) >= 3:
            start, end, label, quote = _from_list(value, text)
        elif isinstance(value, _SEQUENCES) and len(value) == 2:
            quote, label = value
        if not isinstance(quote, str) or not quote:
            quote = None
        labels = _labels(label)
        if start is None and end is None and quote and quote.strip() and labels:
            quoted += [(quote.strip(), name) for name in labels]
            continue
        start, end = whole(start), whole(end)
        if start is None or end is None or not labels:
            detail = f"{shown(value)} lacks a start, an end or a label, so it is left out"
            record.problems.append(Problem("bad-span", detail))
            record.unknown.append(EVERYWHERE if start is None or end is None else (start, end))
            continue
        if quote and 0 <= start <= end:
            start, end = _in_characters(start, end, quote, text)
        for name in labels:
            spans.append(CharSpan(start, end, name, quote, kb_id))
    if quoted:
        spans += _located(quoted, text, record)
    return spans


def _located(quoted: list[tuple[str, str]], text: str, record: Record) -> list[CharSpan]:
    """Return spans for labelled strings, and report those whose place in the text is not certain.

    A string's place is certain if, outside longer strings, it occurs no more often than it is
    listed.
    """
    spans: list[CharSpan] = []
    taken: dict[int, tuple[int, int]] = {}
    times_listed = Counter(quoted)
    longest_first = sorted(times_listed, key=lambda pair: -len(pair[0]))
    for quote, label in longest_first:
        places = [match.span() for match in re.finditer(re.escape(quote), text)]
        places = [place for place in places if _is_whole_words(text, *place)] or places
        # A place is inside a longer string if that holds its first and its last character.
        free = [
            (start, end)
            for start, end in places
            if start not in taken or taken[start] == (start, end) or end > taken[start][1]
        ]
        places = free or places
        if 0 < len(places) <= times_listed[quote, label]:
            spans += [CharSpan(start, end, label) for start, end in places]
            for place in places:
                taken.update({at: place for at in range(*place) if at not in taken})
            continue
        kind = "span-ambiguous" if places else "span-not-found"
        finding = f"occurs {len(places)} times in" if places else "is not in"
        detail = f"{shown(quote)} {finding} the text, so it is left out. Give its offsets"
        record.problems.append(Problem(kind, detail))
        record.unknown += places or [EVERYWHERE]
    return spans


def _is_whole_words(text: str, start: int, end: int) -> bool:
    return not (text[start - 1 : start].isalnum() or text[end : end + 1].isalnum())


def _labels(given: Any) -> list[str]:
    """Return the labels of a span, which may give one or a list of them."""
    if isinstance(given, str):
        name = given.strip()
        return [name] if name else []
    items = given if isinstance(given, list) else [given]
    labels = []
    for item in items:
        if not is_span(item) and (label := label_of(item)):
            labels.append(label)
    return labels


def are_vectors(values: list[Any]) -> bool:
    """Say whether all values are lists of one length that have a 0 or a 1 for each class."""
    lengths = {len(value) if isinstance(value, list) else 0 for value in values}
    if len(lengths) != 1 or max(lengths) < 2:
        return False
    if max(lengths) == 2 and len(values) <= 2:  # These may be the classes 0 and 1 themselves.
        return False
    return all(item in (0, 1) for value in values for item in value)


def read_vector(vector: list[Any], size: int, names: Sequence[str]) -> dict[str, float]:
    """Return the categories of a list of 0s and 1s. Without `names`, their places name them."""
    if len(vector) != (wanted := len(names) or size):
        remedy = "Check --label-names" if names else "Give every record a value for each class"
        raise Rejected("bad-category", f"{shown(vector)} does not have {wanted} values. {remedy}")
    return read_cats(dict(zip(names or range(size), vector, strict=True)))


def read_cats(values: Mapping[Any, Any]) -> dict[str, float]:
    """Return each category as 0.0 or 1.0. Empty values are left out, and others are rejected."""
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
        cats[str(name).strip()] = 1.0 if truth in ("1", "1.0", "true") else 0.0
    return cats
