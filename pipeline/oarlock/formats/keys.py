"""Which keys of a file's objects, or columns of its table, hold what. Settled once, on a sample."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from oarlock.errors import InputError
from oarlock.formats import labelstudio, tokens
from oarlock.formats.record import NotAnnotations, ReadOptions, Rejected, shown
from oarlock.formats.sources import Source
from oarlock.formats.tags import scheme_of
from oarlock.formats.values import are_spans, label_of, literal, whole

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
_MAYBE_SPANS = ("annotations", "annotation", "mentions", "ner")
_LISTS = {*tokens.WORD_KEYS, *SPAN_KEYS, *LABEL_KEYS, "ner_tags", "tags", "cats"}

Sample = list[dict[str, Any]]


def keys_of(objects: Sample) -> list[str]:
    return list(dict.fromkeys(key for fields in objects for key in fields))


def listed(keys: Sequence[str]) -> str:
    return ", ".join(map(shown, keys[:12]))


def chosen(source: Source, options: ReadOptions, keys: Sequence[str]) -> tuple[str, list[str]]:
    """The text's key and the labels' that the options name."""
    text = (options.text_column or "").strip().lower()
    labels = [name.strip().lower() for name in options.label_columns]
    for name in filter(None, [text, *labels]):
        if name not in keys:
            raise InputError(f"{source} has no {name!r}, only {listed(keys)}. Choose one of these.")
    return text, labels


def settle(
    source: Source, objects: Sample, options: ReadOptions, given: dict[str, Any]
) -> dict[str, Any]:
    """A layout's details. `given` are those that the file's container has found."""
    details = {**given, "text_only": options.text_only, "is_named": bool(options.text_column)}
    details.update(names=list(options.label_names) or given.get("names", []), labels=[], spans=[])
    if any(map(labelstudio.is_task, objects)):
        text = (options.text_column or "").strip().lower()
        controls = [] if options.text_only else _controls(source, objects, options)
        return {**details, "text": text, "studio": True, "controls": controls}
    keys = keys_of(objects)
    text, labels = chosen(source, options, keys)
    details["text"] = text = text or _text_key(source, objects, keys)
    literals = _literal_keys(objects, keys, text, is_table="columns" in given)
    objects = [unpacked(dict(fields), literals) for fields in objects]
    words = tokens.words_key(objects, text)
    has_lists = any(isinstance(fields.get(words or ""), list) for fields in objects)
    if not options.text_only:
        details.update(_label_keys(source, objects, details, words, labels))
        details["label_columns"] = list(options.label_columns)
    if (has_lists and words not in tokens.WORD_KEYS) or (details.get("tags") and not has_lists):
        details["words"] = words
    used = {*_LISTS, words, details.get("tags"), *details["labels"], *details["spans"]}
    return {**details, "literals": [key for key in literals if key in used]}


def unpacked(fields: dict[str, Any], literals: Sequence[str]) -> dict[str, Any]:
    for key in literals:
        if isinstance(fields.get(key), str):
            fields[key] = literal(fields[key])
            if fields[key] is None:
                del fields[key]
    return fields


def _text_key(source: Source, objects: Sample, keys: list[str]) -> str:
    strings = {key for fields in objects for key, value in fields.items() if isinstance(value, str)}
    lists = {key for fields in objects for key, value in fields.items() if isinstance(value, list)}
    found = [key for key in TEXT_KEYS if key in strings] + ["text"] * ("text" in keys)
    if found or not objects or set(keys) & set(tokens.WORD_KEYS):
        return next(iter(found), "")
    if found := [key for key in (*TEXT_KEYS[:-1], "tokenized_text") if key in lists]:
        return found[0]
    raise NotAnnotations(
        f"{source}: none of {listed(keys)} is known to hold the text. "
        "Name the one that does with --text-column."
    )


def _literal_keys(objects: Sample, keys: list[str], text: str, is_table: bool) -> list[str]:
    """Those whose strings spell lists. A text that happens to be `[1]` stays a text."""
    found = []
    for key in keys:
        cells = [cell for fields in objects if isinstance(cell := fields.get(key), str) and cell]
        opening = [cell for cell in cells if cell.lstrip().startswith(("[", "{"))]
        if key != text:
            is_literal = bool(opening) or (is_table and key in _LISTS)
        else:
            values = map(literal, opening if len(opening) >= 0.8 * len(cells) else ())
            lists = [value for value in values if isinstance(value, list) and value]
            is_literal = (
                0 < len([one for one in lists if isinstance(one[0], str)]) >= 0.8 * len(cells)
            )
        if is_literal:
            found.append(key)
    return found


def _controls(source: Source, tasks: Sample, options: ReadOptions) -> list[str]:
    found = labelstudio.controls(tasks)
    wanted = [name.strip().lower() for name in options.label_columns]
    if found and wanted:
        return chosen(source, ReadOptions(label_columns=tuple(wanted)), found)[1]
    return only(source, found, "sets of choices")


def only(source: Source, keys: list[str], what: str) -> list[str]:
    if len(keys) > 1:
        raise InputError(
            f"{source}: {listed(keys)} are separate {what}. Choose one with --label-column."
        )
    return keys


def _label_keys(
    source: Source, objects: Sample, details: dict[str, Any], words: str | None, named: list[str]
) -> dict[str, Any]:
    keys, is_flat = keys_of(objects), labelstudio.is_flat(keys_of(objects))
    tags = tokens.tag_keys(objects, words, named or tokens.TAG_KEYS)
    tags = [key for key in tags if key in named] if named else only(source, tags, "sets of tags")
    labels = named or [key for key in LABEL_KEYS if key in keys and key not in tags][:1]
    if is_flat and not named:
        labels = labelstudio.flat_controls(objects, details["text"], LABEL_KEYS)
        labels = only(source, labels, "sets of choices, or other columns")
    labels = [key for key in labels if key not in tags]
    maybe = [key for key in (keys if is_flat else _MAYBE_SPANS) if key not in (*SPAN_KEYS, *labels)]
    spans = [key for key in maybe if any(are_spans(fields.get(key)) for fields in objects)]
    found = {"labels": labels, "spans": spans, "tags": next(iter(tags), None), "flat": is_flat}
    if len(labels) == 1:
        found["joined"] = _are_joined([fields.get(labels[0]) for fields in objects], keys)
    if tags:
        found["scheme"] = _scheme(source, objects, tags[0], details["names"])
    return found


def _scheme(source: Source, objects: Sample, key: str, names: list[str]) -> str:
    rows = [tokens.listed(fields.get(key), tags=True) or [] for fields in objects]
    if not names and any(whole(tag) or type(tag) is int for row in rows for tag in row):
        raise InputError(
            f"{source}: {key} holds numbers, and the file does not name them. "
            "Give their names in order, as in --label-names O,B-PER,I-PER."
        )
    named = []
    for row in rows:
        with suppress(Rejected):
            named.append([label_of(tag, names) for tag in row])
    return scheme_of(named)


def _are_joined(values: list[Any], keys: list[str]) -> bool:
    """doccano's CSV joins a text's labels with #. `C#` and `FOOD#PRICE` are labels of their own."""
    labels = {value for value in values if isinstance(value, str)}
    parts = {
        part
        for label in labels
        if all(label.split("#")) and "#" in label
        for part in label.split("#")
    }
    return bool(parts & labels) or (bool(parts) and "comments" in keys)
