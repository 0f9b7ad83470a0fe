"""Label Studio's exports: whole tasks, and the flat rows of its CSV and JSON-MIN."""

import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from oarlock.formats.record import NOT_ACCEPTED, Problem, Record, Rejected, shown
from oarlock.formats.shapes import objects_in
from oarlock.formats.values import are_spans, first, folded, label_of, read_spans

_RESULTS = ("annotations", "completions")
_BOOKKEEPING = {
    "annotation_id",
    "annotator",
    "created_at",
    "updated_at",
    "lead_time",
    "id",
    "agreement",
}
_ELSEWHERE = re.compile(r"(/data/|\w+://)\S+|/data/(upload|local-files)/.*")


def is_task(fields: dict[str, Any]) -> bool:
    """Say whether an object is a whole task, with its data and annotations or predictions."""
    return isinstance(fields.get("data"), dict) and any(
        key in fields for key in (*_RESULTS, "predictions")
    )


def read_data(
    task: dict[str, Any], text_key: str, usual_keys: Sequence[str]
) -> tuple[Record, dict[str, Any]]:
    """Return a record of the task's text, and the task's id and other data."""
    data = folded(task["data"])
    strings = [key for key, value in data.items() if isinstance(value, str)]
    if text_key:
        likely: Sequence[str] = [text_key]
    elif len(strings) == 1:
        likely = strings
    else:
        likely = usual_keys
    key = next((key for key in likely if key in strings), None)
    if key is None:
        raise Rejected("bad-record", "its data has no text. Name the field with --text-column")
    others = {name: value for name, value in task["data"].items() if name.strip().lower() != key}
    if "id" in task:
        others = {"id": task["id"], **others}
    return Record(text=data[key]), others


def is_flat(keys: Collection[str]) -> bool:
    """Say whether the keys are those of a flat export, which is CSV or JSON-MIN."""
    return len({"annotation_id", "annotator", "lead_time"} & set(keys)) > 1


def flat_controls(
    objects: list[dict[str, Any]], text: str | None, usual: Sequence[str]
) -> list[str]:
    """Return the columns of a flat export that may hold choices.

    A column of the task's data cannot be told from a single choice. So if no column plainly holds
    choices and there are no spans, all the other columns are returned.
    """
    keys = dict.fromkeys(key for fields in objects for key in fields)
    with_spans = {key for key in keys if any(are_spans(fields.get(key)) for fields in objects)}
    others = [key for key in keys if key not in {*_BOOKKEEPING, text, *with_spans}]
    with_choices = [key for key in others if any(choices_of(fields.get(key)) for fields in objects)]
    likely = [key for key in others if key in with_choices or key in usual]
    if likely or with_spans:
        return likely
    return others


def controls(tasks: list[dict[str, Any]]) -> list[str]:
    """Return the names of the controls whose choices are about a whole text."""
    names = []
    for task in tasks:
        for annotation in objects_in(first(task, _RESULTS)):
            names += [name for name, _ in _choices(annotation)]
    return list(dict.fromkeys(names))


def choices_of(value: Any) -> list[Any] | None:
    """Return the classes in the value of a Choices or Taxonomy control, or None for any other.

    The steps of a taxonomy's path are joined by slashes.
    """
    match value:
        case {"start": _}:
            return None
        case {"choices": list(names)}:
            return names
        case {"taxonomy": list(paths)}:
            return ["/".join(map(str, path)) if isinstance(path, list) else path for path in paths]
        case [{"taxonomy": _} as only]:
            return choices_of(only)
    return None


def check_text(record: Record, is_named: bool) -> None:
    """Reject a record whose text is only the address of the real text.

    A text whose column the user has named may be an address, unless it has spans, whose offsets
    must then count in something else.
    """
    if _ELSEWHERE.fullmatch(record.text or "") and (record.spans or not is_named):
        raise Rejected(
            "text-elsewhere",
            f"the export holds only where the text is, {shown(record.text)}, which is never "
            "fetched. Import the texts themselves into Label Studio, and export again",
        )


def read_annotation(task: dict[str, Any], record: Record, wanted: Sequence[str]) -> None:
    """Add the spans and classes of the task's ground truth, or last annotation, to the record.

    `wanted` names the controls whose choices are the classes. If it is empty, all controls count.
    """
    annotations = objects_in(first(task, _RESULTS))
    done = [annotation for annotation in annotations if not annotation.get("was_cancelled")]
    if not done:
        raise Rejected(NOT_ACCEPTED, "the task was skipped, or nobody has annotated it")
    chosen = next((annotation for annotation in done if annotation.get("ground_truth")), done[-1])
    if any(_values(annotation) != _values(chosen) for annotation in done):
        which = "the ground truth" if chosen.get("ground_truth") else "the last"
        detail = f"the task has {len(done)} annotations that differ, and {which} was used"
        record.problems.append(Problem("several-annotations", detail))
    for value in _values(chosen):
        if "labels" in value:
            record.spans = (record.spans or []) + read_spans([value], record)
    for control, choices in _choices(chosen):
        if control in wanted or not wanted:
            prefix = f"{control}/" if len(wanted) > 1 else ""
            names = (prefix + name for name in filter(None, map(label_of, choices)))
            record.cats = {**(record.cats or {}), **dict.fromkeys(names, 1.0)}
            record.only_positive = True


def _choices(annotation: dict[str, Any]) -> Iterator[tuple[str, list[Any]]]:
    """Yield the name and the chosen classes of each control that is about the whole text."""
    for result in objects_in(annotation.get("result")):
        if (choices := choices_of(result.get("value"))) is not None:
            yield str(result.get("from_name", "")).lower(), choices


def _values(annotation: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the values of an annotation's results. Relations are results too, but have none."""
    return objects_in([result.get("value") for result in objects_in(annotation.get("result"))])
