"""Which keys of a file's objects, or columns of its table, hold what, as found from a sample."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from oarlock.errors import InputError
from oarlock.formats import labelstudio, tokens
from oarlock.formats.record import NotAnnotations, ReadOptions, Rejected, shown
from oarlock.formats.shapes import is_record
from oarlock.formats.sources import Source
from oarlock.formats.tags import scheme_of
from oarlock.formats.values import OPENINGS, are_spans, are_vectors, label_of, literal, whole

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
    """Return every key that the objects have, in the order of first appearance."""
    return list(dict.fromkeys(key for fields in objects for key in fields))


def listed(keys: Sequence[str]) -> str:
    """Return the first twelve keys as a list for a message."""
    return ", ".join(map(shown, keys[:12]))


def chosen(source: Source, options: ReadOptions, keys: Sequence[str]) -> tuple[str, list[str]]:
    """Return the keys of the text and the labels that the options name. All must be in `keys`."""
    text = (options.text_column or "").strip().lower()
    labels = [name.strip().lower() for name in options.label_columns]
    for name in filter(None, [text, *labels]):
        if name not in keys:
            raise InputError(f"{source} has no {name!r}, only {listed(keys)}. Choose one of these.")
    return text, labels


def settle(
    source: Source, objects: Sample, options: ReadOptions, given: dict[str, Any]
) -> dict[str, Any]:
    """Return a layout's details, which say what each key holds.

    `given` has the details that the file's container has found.
    """
    details = {**given, "text_only": options.text_only, "is_named": bool(options.text_column)}
    details.update(names=list(options.label_names) or given.get("names", []), labels=[], spans=[])
    if any(map(labelstudio.is_task, objects)):
        text = (options.text_column or "").strip().lower()
        controls = [] if options.text_only else _controls(source, objects, options)
        return {**details, "text": text, "studio": True, "controls": controls}
    keys = keys_of(objects)
    text, labels = chosen(source, options, keys)
    text = text or _text_key(source, objects, keys)
    details["text"] = text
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
    """Replace the strings under the keys in `literals` by the lists or mappings they spell.

    `fields` is changed in place and returned. A key whose string is empty is deleted.
    """
    for key in literals:
        if isinstance(fields.get(key), str):
            fields[key] = literal(fields[key])
            if fields[key] is None:
                del fields[key]
    return fields


def _text_key(source: Source, objects: Sample, keys: list[str]) -> str:
    """Return the key that holds the text, or "" if there are only tokens or no objects."""
    strings = {key for fields in objects for key, value in fields.items() if isinstance(value, str)}
    lists = {key for fields in objects for key, value in fields.items() if isinstance(value, list)}
    for key in TEXT_KEYS:
        if key in strings:
            return key
    if "text" in keys:
        return "text"
    if not objects or set(keys) & set(tokens.WORD_KEYS):
        return ""
    for key in (*TEXT_KEYS[:-1], "tokenized_text"):
        if key in lists:
            return key
    sets = [
        key for key in keys if key in lists and is_record(next(iter(objects[0].get(key, ())), None))
    ]
    if len(objects) == 1 and len(sets) > 1:
        raise NotAnnotations(
            f"{source} holds several lists of records: {listed(sets)}. Save each as a file of its "
            "own, so that they stay apart."
        )
    remedy = "Name the one that does with --text-column"
    if not strings and not any(tokens.are_words(value) for value in objects[0].values()):
        remedy = 'Save the file with a record for each text, such as {"text": ..., "label": ...}'
    raise NotAnnotations(f"{source}: none of {listed(keys)} is known to hold the text. {remedy}.")


def _literal_keys(objects: Sample, keys: list[str], text: str, is_table: bool) -> list[str]:
    """Return the keys whose strings spell lists. A text that happens to be `[1]` stays a text."""
    literals = []
    for key in keys:
        values = (fields.get(key) for fields in objects)
        cells = [value for value in values if isinstance(value, str) and value]
        bracketed = [cell for cell in cells if cell.lstrip().startswith(OPENINGS)]
        if key == text:
            is_literal = _are_word_lists(bracketed, at_least=0.8 * len(cells))
        else:
            is_literal = bool(bracketed) or (is_table and key in _LISTS)
        if is_literal:
            literals.append(key)
    return literals


def _are_word_lists(cells: list[str], at_least: float) -> bool:
    """Say whether at least this many of the cells spell a list that starts with a string."""
    if not cells or len(cells) < at_least:
        return False
    lists = [value for value in map(literal, cells) if isinstance(value, list) and value]
    word_lists = [value for value in lists if isinstance(value[0], str)]
    return len(word_lists) >= at_least


def _controls(source: Source, tasks: Sample, options: ReadOptions) -> list[str]:
    """Return the Label Studio controls that hold the classes: those named, or the only one."""
    controls = labelstudio.controls(tasks)
    wanted = [name.strip().lower() for name in options.label_columns]
    if controls and wanted:
        _, named = chosen(source, ReadOptions(label_columns=tuple(wanted)), controls)
        return named
    return only(source, controls, "sets of choices")


def only(source: Source, keys: list[str], what: str) -> list[str]:
    """Return the keys if there is at most one, and otherwise ask the user to choose."""
    if len(keys) > 1:
        raise InputError(
            f"{source}: {listed(keys)} are separate {what}. Choose one with --label-column."
        )
    return keys


def _label_keys(
    source: Source, objects: Sample, details: dict[str, Any], words: str | None, named: list[str]
) -> dict[str, Any]:
    """Return the details that say which keys hold classes, spans and tags."""
    keys = keys_of(objects)
    is_flat = labelstudio.is_flat(keys)
    tags = tokens.tag_keys(objects, words, named or tokens.TAG_KEYS)
    if named:
        tags = [key for key in tags if key in named]
        labels = named
    else:
        only(source, tags, "sets of tags")
        if is_flat:
            labels = labelstudio.flat_controls(objects, details["text"], LABEL_KEYS)
            only(source, labels, "sets of choices, or other columns")
        else:
            labels = [key for key in LABEL_KEYS if key in keys and key not in tags][:1]
    labels = [key for key in labels if key not in tags]
    candidates = keys if is_flat else _MAYBE_SPANS
    others = [key for key in candidates if key not in (*SPAN_KEYS, *labels)]
    spans = [key for key in others if any(are_spans(fields.get(key)) for fields in objects)]
    roles: dict[str, Any] = {"labels": labels, "spans": spans, "flat": is_flat}
    roles["tags"] = next(iter(tags), None)
    if len(labels) == 1:
        values = [fields[labels[0]] for fields in objects if labels[0] in fields]
        roles["joiner"] = _joiner(values, keys)
        if are_vectors(values):
            roles["vector"] = len(values[0])
    if tags:
        roles["scheme"] = _scheme(source, objects, tags[0], details["names"])
    return roles


def _scheme(source: Source, objects: Sample, key: str, names: list[str]) -> str:
    """Return the scheme of the tags under a key. Tags that are numbers must have names."""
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


def _joiner(values: list[Any], keys: list[str]) -> str | None:
    """Return the mark that joins a text's labels in one cell, if there is one.

    `C#` and `Sea|Boats` are labels of their own, so most parts must also occur alone. For doccano's
    #, one such part is enough, and so is its column of comments.
    """
    labels = {value.strip() for value in values if isinstance(value, str)}
    has_decimals = all(re.fullmatch(r"-?\d+,[05]", label) for label in labels if "," in label)
    for mark in "#;|" if has_decimals else "#,;|":
        lists = (label.split(mark) for label in labels if mark in label)
        parts = {part.strip() for some in lists if all(some) for part in some}
        if 2 * len(parts & labels) > len(parts):
            return mark
        if mark == "#" and parts and (parts & labels or "comments" in keys):
            return mark
    return None
