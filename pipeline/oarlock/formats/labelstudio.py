"""Label Studio's exports: whole tasks, and the flat rows of its CSV and JSON-MIN."""

import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from oarlock.formats.record import Problem, Record, Rejected, shown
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
    return isinstance(fields.get("data"), dict) and any(
        key in fields for key in (*_RESULTS, "predictions")
    )


def read_data(
    task: dict[str, Any], text_key: str, usual_keys: Sequence[str]
) -> tuple[Record, dict[str, Any]]:
    """The record, and the task's other data."""
    data = folded(task["data"])
    strings = [key for key, value in data.items() if isinstance(value, str)]
    likely = [text_key] if text_key else [*usual_keys, *(strings if len(strings) == 1 else ())]
    key = next((key for key in likely if key in strings), None)
    if key is None:
        raise Rejected("bad-record", "its data has no text. Name the field with --text-column")
    others = {name: value for name, value in task["data"].items() if name.strip().lower() != key}
    return Record(text=data[key]), {"id": task["id"], **others} if "id" in task else others


def is_flat(keys: Collection[str]) -> bool:
    return len({"annotation_id", "annotator", "lead_time"} & set(keys)) > 1


def flat_controls(
    objects: list[dict[str, Any]], text: str | None, usual: Sequence[str]
) -> list[str]:
    """The columns that hold choices. Those of the task's data cannot be told from one choice."""
    keys = dict.fromkeys(key for fields in objects for key in fields)
    others = [key for key in keys if key not in _BOOKKEEPING and key != text]
    others = [key for key in others if not any(are_spans(f.get(key)) for f in objects)]
    chosen = [key for key in others if any(choices_of(f.get(key)) for f in objects)]
    has_spans = any(map(are_spans, (value for fields in objects for value in fields.values())))
    found = [key for key in others if key in chosen or key in usual]
    return found or others[: 0 if has_spans else None]


def controls(tasks: list[dict[str, Any]]) -> list[str]:
    """The names of the controls whose choices are about a whole text."""
    notes = (note for task in tasks for note in objects_in(first(task, _RESULTS)))
    return list(dict.fromkeys(name for note in notes for name, _ in _choices(note)))


def choices_of(value: Any) -> list[Any] | None:
    """The classes of a Choices or a Taxonomy control. A path's steps are joined by slashes."""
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
    """A text that the user has named may be an address, unless spans count in something else."""
    if _ELSEWHERE.fullmatch(record.text or "") and (record.spans or not is_named):
        raise Rejected(
            "text-elsewhere",
            f"the export holds only where the text is, {shown(record.text)}, which is never "
            "fetched. Import the texts themselves into Label Studio, and export again",
        )


def read_annotation(task: dict[str, Any], record: Record, wanted: Sequence[str]) -> None:
    """`wanted` names the controls whose choices are the classes, if there are any."""
    done = [one for one in objects_in(first(task, _RESULTS)) if not one.get("was_cancelled")]
    if not done:
        raise Rejected("not-accepted", "the task was skipped, or nobody has annotated it")
    chosen = next((one for one in done if one.get("ground_truth")), done[-1])
    if any(_values(one) != _values(chosen) for one in done):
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
    for result in objects_in(annotation.get("result")):
        if (choices := choices_of(result.get("value"))) is not None:
            yield str(result.get("from_name", "")).lower(), choices


def _values(annotation: dict[str, Any]) -> list[dict[str, Any]]:
    """Relations sit in the same list, and have no value."""
    return objects_in([result.get("value") for result in objects_in(annotation.get("result"))])
